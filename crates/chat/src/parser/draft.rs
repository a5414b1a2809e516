//! Markup that is a call or prose depending on what follows it: a call within reasoning, or one that lacks its marker.
//!
//! A second parser reads ahead as if it were a call, while the first holds the text back. Only the verdict is kept.

use super::markup::Markup;
use super::{Kind, Parser, Part, garbled};
use crate::format::pattern::{NoMatch, find_text, first, window};

pub(super) struct Draft {
    parser: Parser,
    doubt: Doubt,
    /// The bytes that the second parser has had.
    pub seen: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    /// It stands in reasoning, which has this closing marker. It is a call if the reply has nothing else after it.
    InReasoning(&'static str),
    /// It has no marker. It is a call if it can be read and a closing marker follows.
    Unmarked,
    /// It has a slip and stands where a quotation would. It must also be the end of the reply.
    Quoted,
    /// It has its opening marker, but that stands where a quotation would, or before words. It is a call if it ends the
    /// reply. One that cannot be read must also name an offered tool and be closed.
    Opened,
}

impl Draft {
    pub fn new(parser: Parser, doubt: Doubt) -> Self {
        Self { parser, doubt, seen: 0 }
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.doubt, Doubt::InReasoning(_))
    }

    /// Whether `text`, which grows from one use to the next, begins with a call. `None` to wait.
    pub fn judge(&mut self, text: &str, markup: &Markup, ended: bool, cut: bool) -> Option<bool> {
        while let Some(c) = text[self.seen..].chars().next() {
            let rest = &text[self.seen..];
            let stop = match self.doubt {
                Doubt::InReasoning(close) => first([find_text(close, rest)], ended),
                _ if self.parser.calls == 0 => Err(NoMatch::Never),
                _ => first([find_text(markup.calls.marker(), rest)], ended),
            };
            match stop.map(|len| (len, window(&rest[len..]))) {
                Err(NoMatch::NotYet) => return None,
                Err(NoMatch::Never) | Ok((0, _)) => {}
                Ok((_, (after, false))) if self.is_in_reasoning() && after.trim().is_empty() => break,
                // An answer follows the reasoning, or a proper call follows this one.
                Ok(_) => return Some(false),
            }
            let parts = self.parser.push(&rest[..c.len_utf8()]);
            self.seen += c.len_utf8();
            if self.is_refuted_by(&parts) {
                return Some(false);
            }
            if self.doubt == Doubt::Unmarked && self.parser.has_closed_call() {
                return Some(true);
            }
        }
        if !ended {
            return None;
        }
        let parts = self.parser.finish(false);
        let has_closer = markup.closers.iter().any(|closer| text.trim_end().ends_with(closer));
        let is_closed = match self.doubt {
            Doubt::InReasoning(_) => true,
            Doubt::Opened if self.parser.has_bad_call => has_closer && garbled::only_name(text, markup).is_some(),
            Doubt::Opened => !text.trim_end().ends_with(['`', ',', ';']),
            _ if markup.closers.is_empty() => self.doubt == Doubt::Unmarked,
            _ => has_closer,
        };
        Some(!cut && is_closed && self.parser.calls > 0 && !self.is_refuted_by(&parts))
    }

    fn is_refuted_by(&self, parts: &[Part]) -> bool {
        let has_prose = parts.iter().any(|part| matches!(part, Part::Open(Kind::Text | Kind::Reasoning)));
        let may_be_bad = self.is_in_reasoning() || (self.doubt == Doubt::Opened && self.parser.calls == 1);
        has_prose || (self.parser.has_bad_call && !may_be_bad)
    }
}

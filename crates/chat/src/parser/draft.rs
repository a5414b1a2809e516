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
    is_in_code: bool,
}

/// Calls that stayed reasoning because words followed them.
pub(super) struct DraftedCalls {
    /// Without special tokens.
    pub text: String,
    /// Where they end in the reply.
    pub end: usize,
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
    /// reply, or if it is whole and a new sentence follows. One that cannot be read must end the reply, name an offered
    /// tool and be closed.
    Opened,
}

impl Draft {
    pub fn new(parser: Parser, doubt: Doubt, is_in_code: bool) -> Self {
        Self { parser, doubt, seen: 0, is_in_code }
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
                return Some(self.doubt == Doubt::Opened && self.ends_sentence(text, markup));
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

    /// The calls that `text` begins with, if all could be read and name offered tools.
    pub fn whole_calls<'a>(&self, text: &'a str) -> Option<&'a str> {
        (self.parser.calls > 0 && !self.parser.has_bad_call).then(|| &text[..self.parser.calls_end])
    }

    /// Whether a new sentence follows whole calls. One that quotes them would go on, or have its punctuation.
    fn ends_sentence(&self, text: &str, markup: &Markup) -> bool {
        let Some(calls) = self.whole_calls(text).filter(|_| !self.is_in_code) else { return false };
        let is_closed = match markup.closers.last() {
            Some(closer) => calls.trim_end().ends_with(closer),
            None => calls.trim_end().ends_with(['}', ']']),
        };
        is_closed && text[calls.len()..].starts_with(char::is_uppercase)
    }

    fn is_refuted_by(&self, parts: &[Part]) -> bool {
        let has_prose = parts.iter().any(|part| matches!(part, Part::Open(Kind::Text | Kind::Reasoning)));
        let may_be_bad = self.is_in_reasoning() || (self.doubt == Doubt::Opened && self.parser.calls == 1);
        has_prose || (self.parser.has_bad_call && !may_be_bad)
    }
}

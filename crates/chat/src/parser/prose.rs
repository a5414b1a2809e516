//! The parser in text and in reasoning, where it looks for markup.

use super::draft::{Doubt, Draft, DraftedCalls};
use super::markup::Head;
use super::{Kind, Parser, ParserState};
use crate::format::Thinking;
use crate::format::pattern::{NoMatch, Piece, find, find_text, first};

impl Parser {
    pub(super) fn text(&mut self, c: char, rest: &str) -> Option<usize> {
        if self.layout.is_plain() {
            self.blocks.prose(Kind::Text, rest);
            return Some(rest.len());
        }
        if (self.layout.verbatim && self.blocks.is_open()) || self.blocks.continues_word(c) {
            return self.prose(Kind::Text, c);
        }
        let is_gap = match self.blocks.is_open() {
            true => c == '\n' && self.layout.calls.is_some(),
            false => c == '\n' || (c.is_whitespace() && !self.layout.verbatim),
        };
        if is_gap {
            self.blocks.hold(c);
            return Some(c.len_utf8());
        }
        // A grammar that leaves no room for reasoning writes only the answer, whatever that looks like.
        let is_all_answer = self.layout.verbatim && !self.layout.may_reason;
        let thinking = self.layout.thinking.filter(|thinking| !is_all_answer || !thinking.answer.is_empty());
        let mut found = thinking.map_or(Err(NoMatch::Never), |thinking| self.block_start(thinking, rest));
        if found == Err(NoMatch::Never) {
            found = self.call_start(rest);
        }
        if found == Err(NoMatch::Never) {
            found = self.frame(thinking, rest);
        }
        match found {
            Ok(len) => Some(len),
            Err(NoMatch::NotYet) => None,
            Err(NoMatch::Never) => self.prose(Kind::Text, c),
        }
    }

    pub(super) fn reasoning(&mut self, c: char, rest: &str) -> Option<usize> {
        let thinking = self.layout.thinking?;
        // A model may repeat the marker that its prompt ends with, or begin its answer without closing.
        let repeat = (!self.blocks.is_open()).then_some((thinking.open, false));
        let answers = thinking.fillers().filter(|_| !self.blocks.may_quote() || self.is_special(0));
        let markers = [thinking.close].into_iter().chain(answers).map(|marker| (marker, true)).chain(repeat);
        match first(markers.map(|(marker, closes)| Ok((find_text(marker, rest)?, closes))), self.ended) {
            Err(NoMatch::NotYet) => return None,
            Ok((len, false)) => return Some(len),
            Ok((len, true)) => {
                self.blocks.close(true);
                (self.state, self.drafted) = (ParserState::Text, None);
                return Some(len);
            }
            Err(NoMatch::Never) => {}
        }
        if c == '\n' {
            self.blocks.hold(c);
            return Some(1);
        }
        let may_call = self.at >= self.refuted_until && !self.blocks.continues_word(c) && !self.blocks.opens_code();
        let markup = self.markup.as_ref().filter(|markup| markup.is_lenient && may_call);
        match markup.map(|markup| markup.first_head(rest, self.ended)) {
            Some(Err(NoMatch::NotYet)) => None,
            Some(Ok(head)) if head.is_marked && (head.name.is_some() || !self.blocks.may_quote()) => {
                Some(self.begin_draft(Doubt::InReasoning(thinking.close)))
            }
            _ => self.prose(Kind::Reasoning, c),
        }
    }

    pub(super) fn draft(&mut self, rest: &str) -> Option<usize> {
        let ParserState::Draft(draft) = &mut self.state else { return None };
        let is_call = draft.judge(rest, self.markup.as_ref()?, self.ended, self.cut)?;
        match is_call {
            true => self.confirmed_at = Some(self.at),
            false => self.refuted_until = self.at + draft.seen.max(1),
        }
        self.quotes_markup = !is_call && !draft.is_in_reasoning();
        let stays_reasoning = draft.is_in_reasoning() && !is_call;
        if let Some(calls) = draft.whole_calls(rest).filter(|_| stays_reasoning) {
            self.drafted = Some(DraftedCalls { text: self.without_specials(calls), end: self.at + calls.len() });
        }
        self.state = if stays_reasoning { ParserState::Reasoning } else { ParserState::Text };
        Some(0)
    }

    fn begin_draft(&mut self, doubt: Doubt) -> usize {
        let ahead = Self::in_text(&self.layout, self.markup.clone());
        let ahead = Self { confirmed_at: Some(0), refuted_until: usize::MAX, ..ahead };
        self.state = ParserState::Draft(Box::new(Draft::new(ahead, doubt, self.blocks.is_in_code())));
        0
    }

    fn prose(&mut self, kind: Kind, c: char) -> Option<usize> {
        if !self.is_special(0) {
            self.blocks.prose(kind, c.encode_utf8(&mut [0; 4]));
        }
        Some(c.len_utf8())
    }

    /// The start of reasoning, or of an answer.
    fn block_start(&mut self, thinking: &Thinking, rest: &str) -> Result<usize, NoMatch> {
        let fillers = thinking.fillers().map(|filler| Ok((find(&[Piece::Text(filler)], rest)?.len, false)));
        let opening = self.opening(thinking.open, rest).map(|len| (len, true));
        let (len, reasons) = first([opening].into_iter().chain(fillers), self.ended)?;
        self.begin_block(reasons);
        Ok(len)
    }

    fn begin_block(&mut self, reasons: bool) {
        self.blocks.close(true);
        self.quotes_markup = false;
        if reasons {
            self.state = ParserState::Reasoning;
        }
    }

    /// Reasoning may begin anywhere, unless its marker stands in a sentence as a word would.
    fn opening(&self, open: &'static str, rest: &str) -> Result<usize, NoMatch> {
        let len = find(&[Piece::Text(open)], rest)?.len;
        if !self.blocks.is_between_words() {
            return Ok(len);
        }
        let next = rest[len..].chars().next().ok_or(NoMatch::NotYet)?;
        if !self.blocks.opens_code() && (next.is_alphanumeric() || next == '\n') {
            Ok(len)
        } else {
            Err(NoMatch::Never)
        }
    }

    fn call_start(&mut self, rest: &str) -> Result<usize, NoMatch> {
        let markup = self.markup.as_ref().filter(|_| !self.blocks.opens_code()).ok_or(NoMatch::Never)?;
        // Under a grammar, only what the grammar took for a call is one.
        if !markup.is_lenient && markup.calls.marker().is_empty() && self.blocks.is_open() {
            return Err(NoMatch::Never);
        }
        let head @ Head { is_exact, is_marked, .. } = markup.first_head(rest, self.ended)?;
        let may_quote = self.blocks.may_quote();
        if is_exact || (is_marked && !may_quote) || self.confirmed_at == Some(self.at) {
            Ok(self.begin_call(&head))
        } else if self.at >= self.refuted_until {
            let doubt = match markup.opener(rest, true) {
                Ok(_) => Doubt::Opened,
                Err(_) if may_quote => Doubt::Quoted,
                Err(_) => Doubt::Unmarked,
            };
            Ok(self.begin_draft(doubt))
        } else {
            Err(NoMatch::Never)
        }
    }

    /// Markup that holds nothing: a header, or a closing marker that closes nothing.
    fn frame(&mut self, thinking: Option<&Thinking>, rest: &str) -> Result<usize, NoMatch> {
        let (markup, ended) = (self.markup.as_deref(), self.ended);
        let openers = [thinking.map(|it| it.open), markup.map(|it| it.calls.marker())].into_iter().flatten();
        let is_opener = first(openers.filter(|it| it.starts_with(['<', '['])).map(|it| find_text(it, rest)), ended);
        if !self.blocks.may_quote() {
            let headers = thinking.into_iter().flat_map(|thinking| thinking.headers);
            let headers = headers.map(|&(header, reasons)| Ok((find(header, rest)?.len, reasons)));
            let closers =
                thinking.map(|it| it.close).into_iter().chain(markup.iter().flat_map(|it| &it.closers).copied());
            let closers = closers.filter(|_| !self.quotes_markup && !self.layout.verbatim);
            match first(headers.chain(closers.map(|closer| Ok((find_text(closer, rest)?, false)))), ended) {
                Err(NoMatch::Never) => {}
                found => return found.inspect(|&(_, reasons)| self.begin_block(reasons)).map(|(len, _)| len),
            }
        }
        is_opener?;
        self.quotes_markup = true;
        Err(NoMatch::Never)
    }
}

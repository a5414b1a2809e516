//! The parser within and between calls.

use std::mem;

use super::arguments::ArgumentReader;
use super::consumed::Consumed;
use super::garbled::{self, EndSearch};
use super::markup::Head;
use super::{Kind, Parser, ParserState};
use crate::format::pattern::{Lenient, NoMatch, Pattern, Piece, find, find_text, find_with, first};

/// A member beside the arguments of a call that is written as JSON, such as its id.
const MEMBER: Pattern = &[Piece::Text("\""), Piece::Key, Piece::Text("\": \""), Piece::Id, Piece::Text("\"")];

/// The same with any words as its value.
const TEXT_MEMBER: Pattern = &[Piece::Text("\""), Piece::Id, Piece::Text("\": \""), Piece::Key, Piece::Text("\"")];

/// The bytes of a sentence or two. More than that after a call in reasoning shows that the model has moved on.
const MAX_AFTERWORD: usize = 300;

const AFTER_CALL: ParserState = ParserState::Tail { closed: false };

impl Parser {
    /// Returns the bytes of the head.
    pub(super) fn begin_call(&mut self, head: &Head) -> usize {
        self.state = match head.name {
            Some(name) => self.open_call(name).map_or(ParserState::Over, ParserState::Arguments),
            None => ParserState::Garbled(EndSearch::from_head(), None),
        };
        head.len
    }

    /// `None` if the request has no room for another call.
    fn open_call(&mut self, name: &str) -> Option<Box<ArgumentReader>> {
        self.blocks.close(true);
        if self.calls > 0 && !self.layout.parallel {
            return None;
        }
        let tool = self.layout.tool(name);
        self.calls += 1;
        self.has_bad_call |= tool.is_none();
        self.quotes_markup = false;
        self.blocks.open(Kind::Call { name: name.into(), free_text: tool.is_some_and(|tool| tool.takes_text()) });
        Some(Box::new(ArgumentReader::new(&self.layout, name)))
    }

    pub(super) fn has_closed_call(&self) -> bool {
        matches!(self.state, ParserState::Tail { closed: true })
    }

    pub(super) fn arguments(&mut self, c: char, rest: &str) -> Option<usize> {
        let ParserState::Arguments(reader) = &mut self.state else { return None };
        match reader.step(c, rest, self.markup.as_ref()?, self.ended, &mut self.blocks) {
            Consumed::Took(len) => Some(len),
            Consumed::Wait => None,
            Consumed::Ended(len) => {
                self.blocks.close(true);
                self.state = AFTER_CALL;
                Some(len)
            }
            Consumed::Unreadable => {
                if let ParserState::Arguments(reader) = mem::replace(&mut self.state, ParserState::Over) {
                    self.state = ParserState::Garbled(EndSearch::from_arguments(), Some(reader));
                }
                self.has_bad_call = true;
                Some(0)
            }
        }
    }

    pub(super) fn garbled(&mut self, rest: &str) -> Option<usize> {
        let (ParserState::Garbled(search, _), Some(markup)) = (&mut self.state, self.markup.clone()) else {
            return None;
        };
        let text = &rest[..search.find(rest, &markup, self.ended)?];
        if self.cut && text.len() == rest.len() {
            return Some(text.len());
        }
        // After a call, an opening marker that opens nothing was meant as a closing one.
        if self.calls > 0 && !search.has_body {
            self.state = AFTER_CALL;
            return Some(text.len());
        }
        let unread = self.without_specials(text);
        let mut reader = match mem::replace(&mut self.state, AFTER_CALL) {
            ParserState::Garbled(_, reader) => reader,
            _ => None,
        };
        if reader.is_none() {
            if let Some(calls) = garbled::read(text, &markup, &self.layout) {
                for (name, arguments) in calls {
                    match self.open_call(&name) {
                        Some(mut reader) => reader.give(&arguments, &mut self.blocks),
                        None => self.state = ParserState::Over,
                    }
                }
                self.blocks.close(true);
                return Some(text.len());
            }
            let name = garbled::name(text, &markup, &self.layout);
            reader = self.open_call(name);
        }
        match reader {
            Some(mut reader) => {
                let complete = self.reject(&mut reader, &unread);
                self.blocks.close(complete);
            }
            None => self.state = ParserState::Over,
        }
        Some(text.len())
    }

    /// Returns whether the call is complete.
    pub(super) fn reject(&mut self, reader: &mut ArgumentReader, unread: &str) -> bool {
        self.has_bad_call = true;
        reader.reject(unread, &mut self.blocks)
    }

    /// The model ended its turn within reasoning. If it had just written a call there, nothing tells whether that was
    /// meant, so the client gets one that it refuses. Returns whether it does.
    pub(super) fn reject_drafted(&mut self) -> bool {
        let drafted = self.drafted.take().filter(|drafted| self.calls == 0 && self.at - drafted.end <= MAX_AFTERWORD);
        let (Some(drafted), Some(markup)) = (drafted, &self.markup) else { return false };
        let name = garbled::name(&drafted.text, markup, &self.layout);
        self.open_call(name).is_some_and(|mut reader| self.reject(&mut reader, &drafted.text))
    }

    /// Closing markers and brackets may come any number of times, or not at all.
    pub(super) fn tail(&mut self, c: char, rest: &str, closed: bool) -> Option<usize> {
        let (markup, ended) = (self.markup.clone()?, self.ended);
        let is_fence = c == '`' && !closed && !markup.closers.is_empty();
        if c.is_whitespace() || "}]),;".contains(c) || is_fence {
            return Some(c.len_utf8());
        }
        let closers = markup.closers.iter().map(|closer| Ok((find_text(closer, rest)?, Some(closer))));
        let members =
            [find_with(MEMBER, rest, Some(Lenient { known: &["id".into()], ended })), find(TEXT_MEMBER, rest)];
        let members = members.into_iter().filter(|_| !closed).map(|member| Ok((member?.len, None)));
        match first(closers.chain(members), ended) {
            Ok((len, closer)) => {
                self.state =
                    ParserState::Tail { closed: closed || (closer.is_some() && closer == markup.closers.last()) };
                return Some(len);
            }
            Err(NoMatch::NotYet) => return None,
            Err(NoMatch::Never) => {}
        }
        match if closed { Err(NoMatch::Never) } else { markup.next_head(rest, ended) } {
            Ok(head) => Some(self.begin_call(&head)),
            Err(NoMatch::NotYet) => None,
            Err(NoMatch::Never) => {
                (self.state, self.calls_end) = (ParserState::Text, self.at);
                Some(0)
            }
        }
    }
}

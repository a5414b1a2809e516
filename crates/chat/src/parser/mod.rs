//! A reply's text, as it streams, into blocks of reasoning, text and tool calls.
//!
//! Whatever the model writes, three things hold: the arguments of a complete call are a JSON object, no special token
//! reaches prose, and the blocks do not depend on how the text was cut into pieces. The work is linear in the text.
//!
//! Markup becomes a call only once the tool's name and what must follow it have come, so a marker that is merely quoted
//! stays prose. No slip is known by its format: each is forgiven by the format's description and the tool's schema.

mod arguments;
mod blocks;
mod calls;
mod consumed;
mod draft;
mod garbled;
mod json;
mod markup;
mod notation;
mod prose;
mod signature;
mod tagged;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use dalsegno_plan::Token;

use crate::ReplyLayout;
use crate::format::Calls;
use arguments::ArgumentReader;
use blocks::Blocks;
pub use blocks::{Kind, Part};
use draft::{Draft, DraftedCalls};
use garbled::EndSearch;
use markup::Markup;

/// Splits one reply into blocks.
pub struct Parser {
    layout: Arc<ReplyLayout>,
    /// `None` if the reply calls nothing.
    markup: Option<Arc<Markup>>,
    /// Text that may still become markup.
    pending: String,
    /// The bytes of the reply that have been read, by which the places below count too.
    at: usize,
    /// Where special tokens stand.
    specials: VecDeque<Range<usize>>,
    /// Where a draft begins that turned out to be a call.
    confirmed_at: Option<usize>,
    /// The end of the last draft that did not. No other begins before it.
    refuted_until: usize,
    /// The last whole calls in the reasoning that is still open.
    drafted: Option<DraftedCalls>,
    state: ParserState,
    blocks: Blocks,
    calls: usize,
    /// Where text last went on after a call.
    calls_end: usize,
    /// A call could not be read, or names a tool that was not offered.
    has_bad_call: bool,
    /// The text has quoted an opening marker, so closing ones are quoted too.
    quotes_markup: bool,
    /// No more text will come.
    ended: bool,
    /// And it was not the model that ended it.
    cut: bool,
}

enum ParserState {
    Text,
    Reasoning,
    Draft(Box<Draft>),
    Arguments(Box<ArgumentReader>),
    /// In a call whose head, or whose arguments from here on, cannot be read as they stream.
    Garbled(EndSearch, Option<Box<ArgumentReader>>),
    /// After a call's arguments, where its closing markers or another call may come. `closed` after the outermost.
    Tail {
        closed: bool,
    },
    /// A call began that the request has no room for.
    Over,
}

impl Parser {
    /// A parser at the start of a reply.
    pub fn new(layout: &Arc<ReplyLayout>) -> Self {
        let state = if layout.starts_in_reasoning { ParserState::Reasoning } else { ParserState::Text };
        Self { state, ..Self::in_text(layout, layout.calls.map(|calls| Arc::new(Markup::new(calls, layout)))) }
    }

    fn in_text(layout: &Arc<ReplyLayout>, markup: Option<Arc<Markup>>) -> Self {
        Self {
            layout: layout.clone(),
            markup,
            pending: String::new(),
            at: 0,
            specials: VecDeque::new(),
            confirmed_at: None,
            refuted_until: 0,
            drafted: None,
            state: ParserState::Text,
            blocks: Blocks::default(),
            calls: 0,
            calls_end: 0,
            has_bad_call: false,
            quotes_markup: false,
            ended: false,
            cut: false,
        }
    }

    /// Takes the next piece of the reply, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.pending.push_str(text);
        self.run();
        self.blocks.take()
    }

    /// The same for the text of one token. A special token is markup or nothing, unlike text that spells one.
    pub fn push_token(&mut self, token: Token, text: &str) -> Vec<Part> {
        if self.layout.markers.contains(&token) {
            let start = self.at + self.pending.len();
            self.specials.push_back(start..start + text.len());
        }
        self.push(text)
    }

    /// Ends the reply, which was `cut` if the model itself did not end it.
    pub fn finish(&mut self, cut: bool) -> Vec<Part> {
        if cut && self.is_inside_markup() {
            self.pending.clear();
        }
        (self.ended, self.cut) = (true, cut);
        self.run();
        let complete = match mem::replace(&mut self.state, ParserState::Over) {
            ParserState::Arguments(_) | ParserState::Garbled(_, Some(_)) if cut => false,
            ParserState::Arguments(mut reader) => reader.finish(&mut self.blocks) || self.reject(&mut reader, ""),
            ParserState::Garbled(_, Some(mut reader)) => self.reject(&mut reader, ""),
            ParserState::Reasoning => {
                let has_call = !cut && self.reject_drafted();
                self.blocks.close(has_call);
                has_call
            }
            _ => !cut,
        };
        self.blocks.finish(complete);
        self.blocks.take()
    }

    /// Whether the text so far ends inside reasoning.
    pub fn is_reasoning(&self) -> bool {
        match &self.state {
            ParserState::Draft(draft) => draft.is_in_reasoning(),
            state => matches!(state, ParserState::Reasoning),
        }
    }

    /// Whether the reply should end here, having made all the calls that it may.
    pub fn is_over(&self) -> bool {
        matches!(self.state, ParserState::Over)
    }

    /// Whether what is held back has gone too far into a call to be shown as text.
    fn is_inside_markup(&self) -> bool {
        let marker = self.layout.calls.map_or("", Calls::marker);
        let past_marker = self.pending.strip_prefix(marker).is_some_and(|rest| !rest.trim().is_empty());
        match self.state {
            ParserState::Text => !marker.is_empty() && past_marker,
            ParserState::Tail { .. } | ParserState::Garbled(..) => true,
            _ => false,
        }
    }

    /// Each state reads from `rest`, which begins with `c`, and returns the bytes that it took, or `None` to wait.
    fn run(&mut self) {
        let (mut pending, start) = (mem::take(&mut self.pending), self.at);
        while let Some(c) = pending[self.at - start..].chars().next() {
            let rest = &pending[self.at - start..];
            let taken = match self.state {
                ParserState::Text => self.text(c, rest),
                ParserState::Reasoning => self.reasoning(c, rest),
                ParserState::Draft(_) => self.draft(rest),
                ParserState::Arguments(_) => self.arguments(c, rest),
                ParserState::Garbled(..) => self.garbled(rest),
                ParserState::Tail { closed } => self.tail(c, rest, closed),
                ParserState::Over => Some(rest.len()),
            };
            let Some(taken) = taken else { break };
            self.at += taken;
            while self.specials.pop_front_if(|special| special.end <= self.at).is_some() {}
        }
        pending.drain(..self.at - start);
        self.pending = pending;
    }

    /// `text`, which is the start of what is left to read, without its special tokens.
    fn without_specials(&self, text: &str) -> String {
        text.char_indices().filter(|&(at, _)| !self.is_special(at)).map(|(_, c)| c).collect()
    }

    /// Whether the byte at `offset` in what is left to read belongs to a special token.
    fn is_special(&self, offset: usize) -> bool {
        let at = self.at + offset;
        self.specials.get(self.specials.partition_point(|special| special.end <= at)).is_some_and(|it| it.start <= at)
    }
}

//! From the engine's events to ours: tokens are decoded, the text is parsed into blocks, and stop strings end it.
//!
//! Stop strings apply to the answer alone. In reasoning they would end a reply before it says anything, and in a call
//! they would break its arguments.

use std::collections::VecDeque;
use std::mem;

use dalsegno_chat::{Decoder, Kind, Parser, Part, StopMatcher, call_id};
use dalsegno_engine as engine;

use crate::indent::IndentLimit;
use crate::{Block, Call, Delta, End, Event, Finish, OutputToken, Usage};

pub(crate) struct Assembler {
    decoder: Decoder,
    parser: Parser,
    stops: StopMatcher,
    indent: IndentLimit,
    /// Waits for its log-probabilities, which come before any other event.
    echo: Option<Delta>,
    /// What the ids of calls are made from.
    id_seed: String,
    /// Tokens that no event has carried yet.
    steps: Vec<OutputToken>,
    offset: usize,
    open: Option<Block>,
    /// Whether the parser is in a block of text, which opens here once some of it is clear of the stop strings.
    in_text: bool,
    calls: usize,
    has_whole_call: bool,
    reasoning_tokens: usize,
    pub ready: VecDeque<Event>,
}

impl Assembler {
    pub fn new(
        decoder: Decoder,
        parser: Parser,
        stops: StopMatcher,
        indent: IndentLimit,
        echo: Option<Delta>,
        id_seed: String,
    ) -> Self {
        Self {
            offset: echo.as_ref().map_or(0, |echo| echo.text.chars().count()),
            decoder,
            parser,
            stops,
            indent,
            echo,
            id_seed,
            steps: Vec::new(),
            open: None,
            in_text: false,
            calls: 0,
            has_whole_call: false,
            reasoning_tokens: 0,
            ready: VecDeque::new(),
        }
    }

    /// Whether the last event is among those that are ready.
    pub fn has_ended(&self) -> bool {
        matches!(self.ready.back(), Some(Event::End(_)))
    }

    pub fn take(&mut self, event: engine::Event, usage: engine::Usage) {
        self.ready.extend(self.echo.take().map(Event::Prompt));
        match event {
            engine::Event::PromptLogprobs(scores) => {
                if let Some(Event::Prompt(echo)) = self.ready.back_mut() {
                    echo.steps.iter_mut().skip(1).zip(scores).for_each(|(step, scores)| step.logprobs = Some(scores));
                }
            }
            engine::Event::Token { token, logprobs, stop } => {
                self.steps.push(OutputToken { token, logprobs, offset: self.offset });
                let text = if stop { String::new() } else { self.decoder.push(token) };
                self.offset += text.chars().count();
                let was_reasoning = self.parser.is_reasoning();
                let parts = self.parser.push_token(token, &text);
                let opens_reasoning = parts.contains(&Part::Open(Kind::Reasoning));
                self.reasoning_tokens += usize::from(was_reasoning || opens_reasoning || self.parser.is_reasoning());
                self.emit(parts);
                if self.stops.stopped().is_some() || self.parser.is_over() {
                    self.end(Finish::StopToken, usage);
                } else if self.indent.is_reached() {
                    self.finish(Finish::Length, usage);
                }
            }
            engine::Event::End { finish: engine::Finish::Stop, .. } => self.finish(Finish::StopToken, usage),
            engine::Event::End { .. } => self.finish(Finish::Length, usage),
        }
    }

    /// Gives out all that is held back, and then the last event.
    pub fn finish(&mut self, finish: Finish, usage: engine::Usage) {
        let mut parts = self.parser.push(&self.decoder.finish());
        parts.extend(self.parser.finish(finish != Finish::StopToken));
        self.emit(parts);
        self.end(finish, usage);
    }

    fn emit(&mut self, parts: Vec<Part>) {
        for part in parts {
            match part {
                _ if self.stops.stopped().is_some() => break,
                Part::Open(Kind::Text) => self.in_text = true,
                Part::Open(Kind::Reasoning) => self.open(Block::Reasoning),
                Part::Open(Kind::Call { name, free_text }) => {
                    let (index, id) = (self.calls, call_id(&format!("{} {}", self.id_seed, self.calls)));
                    self.calls += 1;
                    self.open(Block::Call(Call { index, id, name, free_text }));
                }
                Part::Delta(text) => {
                    let text = if self.in_text { self.stops.push(&self.indent.push(text)) } else { text };
                    self.delta(text);
                }
                Part::Close { complete } => {
                    let held = self.stops.finish();
                    self.delta(held);
                    self.close(complete);
                }
            }
        }
    }

    fn open(&mut self, block: Block) {
        self.ready.push_back(Event::Open(block.clone()));
        self.open = Some(block);
    }

    fn delta(&mut self, text: String) {
        if text.is_empty() {
            return;
        }
        let event = match self.open {
            Some(Block::Reasoning) => Event::Reasoning,
            Some(Block::Call(_)) => Event::Arguments,
            Some(Block::Text) => Event::Text,
            None => {
                self.open(Block::Text);
                Event::Text
            }
        };
        self.ready.push_back(event(Delta { text, steps: mem::take(&mut self.steps) }));
    }

    fn close(&mut self, complete: bool) {
        self.in_text = false;
        if let Some(block) = self.open.take() {
            self.has_whole_call |= complete && matches!(block, Block::Call(_));
            self.ready.push_back(Event::Close { complete });
        }
    }

    fn end(&mut self, finish: Finish, usage: engine::Usage) {
        self.close(true);
        let stop = self.stops.stopped().map(String::from);
        let finish = match finish {
            _ if stop.is_some() => Finish::StopString,
            Finish::StopToken if self.has_whole_call => Finish::ToolCalls,
            finish => finish,
        };
        let usage = Usage {
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            completion_tokens: usage.generated_tokens,
            reasoning_tokens: self.reasoning_tokens,
            drafted_tokens: usage.drafted_tokens,
            accepted_tokens: usage.accepted_tokens,
            prompt_time: usage.prompt_time,
            completion_time: usage.generation_time,
        };
        self.ready.push_back(Event::End(End { finish, stop, steps: mem::take(&mut self.steps), usage }));
    }
}

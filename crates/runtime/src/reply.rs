//! From the engine's tokens to reply events, which every dialect renders.
//!
//! Events are a function of the tokens alone. The engine may run ahead of a slow reader, but a stop string is looked
//! for token by token, and whatever lies beyond it is never seen or counted.

use std::collections::VecDeque;
use std::mem;
use std::task::{Context, Poll, Waker, ready};

use dalsegno_chat::{Decoder, StopMatcher};
use dalsegno_engine::{self as engine, EngineError};

use crate::{Block, Delta, End, Event, Finish, Step, Usage};

/// The events of one choice, which end with [`Event::End`] or an error. Iterate to block, or poll it. Dropping it
/// cancels the request.
pub struct Reply {
    /// `None` once the reply has ended.
    tokens: Option<engine::Reply>,
    text: Text,
}

impl Reply {
    pub(crate) fn new(tokens: engine::Reply, decoder: Decoder, stops: StopMatcher, echo: Option<Delta>) -> Self {
        let offset = echo.as_ref().map_or(0, |echo| echo.text.chars().count());
        let text = Text { decoder, stops, echo, steps: Vec::new(), offset, open: false, ready: VecDeque::new() };
        Self { tokens: Some(tokens), text }
    }

    /// The next event, for async callers.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, EngineError>>> {
        self.advance(|tokens| tokens.poll_next(context))
    }

    /// Ends the reply as [`Finish::Cancelled`], after the tokens that it has by now. Read on to get those and the end.
    pub fn cancel(&mut self) {
        let Some(mut tokens) = self.tokens.take() else { return };
        while let Poll::Ready(Some(Ok(event))) = tokens.poll_next(&mut Context::from_waker(Waker::noop())) {
            self.text.take(event, tokens.usage());
            if matches!(self.text.ready.back(), Some(Event::End(_))) {
                return;
            }
        }
        let rest = self.text.decoder.finish();
        self.text.emit(rest, Some(Finish::Cancelled), tokens.usage());
    }

    fn advance(
        &mut self,
        mut next: impl FnMut(&mut engine::Reply) -> Poll<Option<Result<engine::Event, EngineError>>>,
    ) -> Poll<Option<Result<Event, EngineError>>> {
        while self.text.ready.is_empty()
            && let Some(tokens) = &mut self.tokens
        {
            match ready!(next(tokens)) {
                Some(Ok(event)) => self.text.take(event, tokens.usage()),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => break,
            }
            if matches!(self.text.ready.back(), Some(Event::End(_))) {
                self.tokens = None;
            }
        }
        Poll::Ready(self.text.ready.pop_front().map(Ok))
    }
}

impl Iterator for Reply {
    type Item = Result<Event, EngineError>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.advance(|tokens| Poll::Ready(tokens.next())) {
            Poll::Ready(event) => event,
            Poll::Pending => unreachable!("a blocking read is always ready"),
        }
    }
}

/// Turns the engine's events into ours.
struct Text {
    decoder: Decoder,
    stops: StopMatcher,
    /// Waits for its log-probabilities, which come before any other event.
    echo: Option<Delta>,
    /// Tokens that no event has carried yet.
    steps: Vec<Step>,
    offset: usize,
    open: bool,
    ready: VecDeque<Event>,
}

impl Text {
    fn take(&mut self, event: engine::Event, usage: engine::Usage) {
        self.ready.extend(self.echo.take().map(Event::Prompt));
        let mut finish = None;
        let decoded = match event {
            engine::Event::PromptLogprobs(scores) => {
                if let Some(Event::Prompt(echo)) = self.ready.back_mut() {
                    echo.steps.iter_mut().skip(1).zip(scores).for_each(|(step, scores)| step.logprobs = Some(scores));
                }
                return;
            }
            engine::Event::Token { token, logprobs, stop } => {
                self.steps.push(Step { token, logprobs, offset: self.offset });
                if stop { String::new() } else { self.decoder.push(token) }
            }
            engine::Event::End { finish: reason, .. } => {
                finish = Some(if reason == engine::Finish::Stop { Finish::StopToken } else { Finish::Length });
                self.decoder.finish()
            }
        };
        self.emit(decoded, finish, usage);
    }

    fn emit(&mut self, decoded: String, mut finish: Option<Finish>, usage: engine::Usage) {
        self.offset += decoded.chars().count();
        let mut text = self.stops.push(&decoded);
        if self.stops.stopped().is_some() {
            finish = Some(Finish::StopString);
        } else if finish.is_some() {
            text += &self.stops.finish();
        }
        if !text.is_empty() {
            if !mem::replace(&mut self.open, true) {
                self.ready.push_back(Event::Open(Block::Text));
            }
            self.ready.push_back(Event::Text(Delta { text, steps: mem::take(&mut self.steps) }));
        }
        if let Some(finish) = finish {
            let usage = Usage {
                prompt_tokens: usage.prompt_tokens,
                completion_tokens: usage.generated_tokens,
                prompt_time: usage.prompt_time,
                completion_time: usage.generation_time,
                ..Usage::default()
            };
            self.ready.extend(self.open.then_some(Event::Close { complete: finish == Finish::StopToken }));
            let stop = self.stops.stopped().map(String::from);
            self.ready.push_back(Event::End(End { finish, stop, steps: mem::take(&mut self.steps), usage }));
        }
    }
}

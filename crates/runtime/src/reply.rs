//! From the engine's tokens to reply events, which every dialect renders.
//!
//! Events are a function of the tokens alone. The engine may run ahead of a slow reader, but a stop string is looked
//! for token by token, and whatever lies beyond it is never seen or counted.

use std::collections::VecDeque;
use std::mem;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use dalsegno_chat::{Decoder, StopMatcher};
use dalsegno_engine::{self as engine, EngineError, Logprobs, Token};

/// What a [`Reply`] yields, in the order of the variants.
#[derive(Clone, Debug)]
pub enum Event {
    /// The prompt, if it is echoed.
    Prompt(Delta),
    /// More of the reply. Its text is never empty.
    Text(Delta),
    /// The last event.
    End(End),
}

/// Whole characters, and the tokens since the last delta.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// Never part of a stop string that ends the reply.
    pub text: String,
    /// Several, if some had to wait for the rest of a character or of a possible stop string.
    pub steps: Vec<Step>,
}

/// One token.
#[derive(Clone, Debug)]
pub struct Step {
    /// Its id.
    pub token: Token,
    /// Present if they were asked for, except on a prompt's first token.
    pub logprobs: Option<Logprobs>,
    /// The characters before it, counted from the start of the first delta.
    pub offset: usize,
}

/// How a reply ended.
#[derive(Clone, Debug)]
pub struct End {
    /// Why.
    pub finish: Finish,
    /// The last tokens, which gave no text: a stop token, or those of a stop string.
    pub steps: Vec<Step>,
    /// Its counts and timings.
    pub usage: Usage,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model picked one of its stop tokens.
    StopToken,
    /// The text reached one of the request's stop strings.
    StopString,
    /// It reached its token limit or the end of the context.
    Length,
}

/// A reply's counts and timings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// One for each generated [`Step`].
    pub completion_tokens: usize,
    /// From leaving the queue to the first token.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub completion_time: Duration,
}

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
        let text = Text { decoder, stops, echo, steps: Vec::new(), offset, ready: VecDeque::new() };
        Self { tokens: Some(tokens), text }
    }

    /// The next event, for async callers.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, EngineError>>> {
        self.advance(|tokens| tokens.poll_next(context))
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
        self.offset += decoded.chars().count();
        let mut text = self.stops.push(&decoded);
        if self.stops.stopped().is_some() {
            finish = Some(Finish::StopString);
        } else if finish.is_some() {
            text += &self.stops.finish();
        }
        if !text.is_empty() {
            self.ready.push_back(Event::Text(Delta { text, steps: mem::take(&mut self.steps) }));
        }
        if let Some(finish) = finish {
            let usage = Usage {
                prompt_tokens: usage.prompt_tokens,
                completion_tokens: usage.generated_tokens,
                prompt_time: usage.prompt_time,
                completion_time: usage.generation_time,
            };
            self.ready.push_back(Event::End(End { finish, steps: mem::take(&mut self.steps), usage }));
        }
    }
}

//! One reply as it is generated.
//!
//! Events are a function of the tokens alone. The engine may run ahead of a slow reader, but a stop string is looked
//! for token by token, and whatever lies beyond it is never seen or counted.

use std::task::{Context, Poll, Waker, ready};

use dalsegno_engine::{self as engine, EngineError, Watch};

use crate::assembler::Assembler;
use crate::{Event, Finish};

/// The events of one choice, which end with [`Event::End`] or an error. Iterate to block, or poll it. Dropping it
/// cancels the request.
pub struct Reply {
    /// `None` once the reply has ended.
    tokens: Option<engine::Reply>,
    events: Assembler,
    watch: Watch,
}

impl Reply {
    pub(crate) fn new(tokens: engine::Reply, events: Assembler) -> Self {
        Self { watch: tokens.watch(), tokens: Some(tokens), events }
    }

    /// A view of its progress, for other threads.
    pub fn watch(&self) -> Watch {
        self.watch.clone()
    }

    /// The next event, for async callers.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, EngineError>>> {
        self.advance(|tokens| tokens.poll_next(context))
    }

    /// Ends the reply as [`Finish::Cancelled`], after the tokens that it has by now. Read on to get those and the end.
    pub fn cancel(&mut self) {
        let Some(mut tokens) = self.tokens.take() else { return };
        while let Poll::Ready(Some(Ok(event))) = tokens.poll_next(&mut Context::from_waker(Waker::noop())) {
            self.events.take(event, tokens.usage());
            if self.events.has_ended() {
                return;
            }
        }
        self.events.finish(Finish::Cancelled, tokens.usage());
    }

    fn advance(
        &mut self,
        mut next: impl FnMut(&mut engine::Reply) -> Poll<Option<Result<engine::Event, EngineError>>>,
    ) -> Poll<Option<Result<Event, EngineError>>> {
        while self.events.ready.is_empty()
            && let Some(tokens) = &mut self.tokens
        {
            match ready!(next(tokens)) {
                Some(Ok(event)) => self.events.take(event, tokens.usage()),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => break,
            }
            if self.events.has_ended() {
                self.tokens = None;
            }
        }
        Poll::Ready(self.events.ready.pop_front().map(Ok))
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

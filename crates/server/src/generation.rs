//! A request from its body to its last event, for every dialect.
//!
//! Parsing, templates and tokenizing run off the async threads. Events are pulled as the client reads, and dropping
//! a [`Generation`], as a disconnect does, cancels all of its choices.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use dalsegno_runtime::{Event, Model, Options, Prompt, Reply, Usage};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, SetOnce};

use crate::error::ApiError;
use crate::json::{self, Field};
use crate::log::RequestLog;
use crate::state::{MAX_QUEUE, State};

/// Bytes in a request's body.
const MAX_BODY: usize = 16 << 20;

/// Choices in one request, over all of its prompts.
pub const MAX_CHOICES: usize = 128;

/// What a dialect wants generated.
pub struct Ask {
    pub model: Option<String>,
    /// Each with the path of the field that it came from.
    pub prompts: Vec<(String, Prompt)>,
    /// Replies to each prompt.
    pub choices: usize,
    pub options: Options,
}

/// Reads a body and hands its JSON to `parse`.
pub async fn read<T: Send + 'static>(body: Body, parse: fn(&Field) -> Result<T, ApiError>) -> Result<T, ApiError> {
    let mut bytes = Vec::with_capacity((body.size_hint().lower() as usize).min(1 << 20));
    let mut length = 0;
    let mut chunks = body.into_data_stream();
    // A client that is still sending when the socket closes sees a reset instead of the refusal. So a body that is
    // too long is read on for a while, but not kept.
    while length <= 8 * MAX_BODY
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("the body could not be read: {error}"))
        })?;
        length += chunk.len();
        if length <= MAX_BODY {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY {
        let message = format!("the body is larger than {} MiB", MAX_BODY >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    blocking(move || parse(&Field::root(&json::parse(&bytes)?))).await?
}

/// Runs work that may take more than a moment on a thread that serves no sockets.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed =
        |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the server failed; see its log");
    tokio::task::spawn_blocking(work).await.map_err(failed)
}

/// The running choices of one request, numbered prompt by prompt.
pub struct Generation {
    model: Arc<Model>,
    events: SelectAll<BoxStream<'static, Result<(usize, Event), ApiError>>>,
    choices_per_prompt: usize,
    choices: usize,
    running: usize,
    usage: Usage,
    failure: Option<&'static str>,
    stopping: Arc<SetOnce<()>>,
    log: RequestLog,
    _place: OwnedSemaphorePermit,
}

impl Generation {
    /// Starts every choice, or none if any prompt is refused.
    pub async fn start(state: &State, log: RequestLog, ask: Ask) -> Result<Self, ApiError> {
        let served = state.model(ask.model.as_deref()).await?;
        let choices = ask.prompts.len() * ask.choices;
        let place = served.queue.clone().try_acquire_many_owned(choices as u32).map_err(|_| {
            let message = format!("this model's queue of {MAX_QUEUE} replies is full; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;

        let model = served.model.clone();
        let choices_per_prompt = ask.choices;
        let replies = blocking(move || start_all(&model, &ask)).await??;
        let events = stream::select_all(replies.into_iter().enumerate().map(|(index, mut reply)| {
            stream::poll_fn(move |context| reply.poll_next(context)).map(move |event| Ok((index, event?))).boxed()
        }));
        Ok(Self {
            model: served.model.clone(),
            events,
            choices_per_prompt,
            choices,
            running: choices,
            usage: Usage::default(),
            failure: None,
            stopping: state.stopping.clone(),
            log,
            _place: place,
        })
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    /// Whether every choice has ended.
    pub fn is_complete(&self) -> bool {
        self.running == 0
    }

    /// The totals of the choices that have ended. A prompt counts once, however many choices it has.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The next event and the index of its choice. An error ends all choices.
    pub async fn next(&mut self) -> Option<Result<(usize, Event), ApiError>> {
        if self.is_complete() || self.failure.is_some() {
            return None;
        }
        let next = tokio::select! {
            biased;
            _ = self.stopping.wait() => {
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down"))
            }
            event = self.events.next() => event?,
        };
        match &next {
            Ok((index, Event::End(end))) => self.count(*index, end.usage),
            Ok(_) => {}
            Err(error) => {
                self.failure = Some(error.code);
                self.events.clear();
            }
        }
        Some(next)
    }

    fn count(&mut self, index: usize, usage: Usage) {
        self.running -= 1;
        if index.is_multiple_of(self.choices_per_prompt) {
            self.usage.prompt_tokens += usage.prompt_tokens;
        }
        self.usage.completion_tokens += usage.completion_tokens;
        self.usage.prompt_time = self.usage.prompt_time.max(usage.prompt_time);
        self.usage.completion_time = self.usage.completion_time.max(usage.completion_time);
    }
}

fn start_all(model: &Model, ask: &Ask) -> Result<Vec<Reply>, ApiError> {
    let mut replies = Vec::new();
    for (param, prompt) in &ask.prompts {
        let refused = |error| ApiError::refused(error, param);
        let job = model.prepare(prompt, &ask.options).map_err(refused)?;
        for choice in 0..ask.choices as u32 {
            replies.push(model.start(&job, choice).map_err(refused)?);
        }
    }
    Ok(replies)
}

impl Drop for Generation {
    fn drop(&mut self) {
        let outcome = match self.failure {
            Some(code) => format!("error={code}"),
            None if !self.is_complete() => "cancelled".into(),
            None => format!("prompt={} completion={}", self.usage.prompt_tokens, self.usage.completion_tokens),
        };
        self.log.outcome(format!("model={} {outcome}", self.model.name()));
    }
}

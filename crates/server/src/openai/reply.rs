//! Renders a generation as one object or as server-sent chunks.
//!
//! Both forms are made of [`Part`]s: a chunk holds the part that one event adds to a choice, and the whole object
//! holds their sum. So the joined chunks always equal the unstreamed reply.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::time::Duration;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use dalsegno_runtime::{Event, Finish, Model, Step, Usage, draw_seed};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::OpenAiError;
use super::request::Form;
use crate::error::ApiError;
use crate::generation::{Ask, Generation, blocking};
use crate::json::Field;
use crate::state::unix_time;

/// A stream that has been silent for this long, in the queue or in a prefill, sends a comment.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// What sets chat completions and text completions apart.
pub trait Route: Send + 'static {
    /// Starts the id of a reply.
    const ID_PREFIX: &str;
    /// The `object` of a whole reply.
    const OBJECT: &str;
    /// The `object` of a chunk.
    const CHUNK_OBJECT: &str;

    fn parse(body: &Field) -> Result<(Ask, Form), ApiError>;

    /// The key and value that hold a choice's text in a whole reply.
    fn content(text: String) -> (&'static str, Value);

    /// The same in a chunk.
    fn delta(text: String) -> (&'static str, Value);

    /// The same in the chunk that opens each choice, if the route sends one.
    fn opening() -> Option<(&'static str, Value)>;

    fn logprobs(model: &Model, steps: &[Step]) -> Value;
}

/// Some or all of one choice.
#[derive(Default)]
struct Part {
    text: String,
    /// Echoed steps of the prompt come first.
    steps: Vec<Step>,
    echoed: usize,
    finish: Option<Finish>,
}

impl Part {
    fn add(&mut self, event: Event) {
        match event {
            Event::Prompt(delta) => {
                self.text += &delta.text;
                self.echoed += delta.steps.len();
                self.steps.extend(delta.steps);
            }
            Event::Text(delta) => {
                self.text += &delta.text;
                self.steps.extend(delta.steps);
            }
            Event::End(end) => {
                self.steps.extend(end.steps);
                self.finish = Some(end.finish);
            }
            _ => {}
        }
    }
}

/// A generation, and what every object made from it repeats.
struct Writer<R> {
    generation: Generation,
    form: Form,
    id: String,
    created: u64,
    route: PhantomData<R>,
}

impl<R: Route> Writer<R> {
    fn new(generation: Generation, form: Form) -> Self {
        let id = format!("{}-{:014x}{:014x}", R::ID_PREFIX, draw_seed(), draw_seed());
        Self { generation, form, id, created: unix_time(), route: PhantomData }
    }

    fn object(&self, kind: &str, choices: Vec<Value>) -> Value {
        let mut object = json!({
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.generation.model().name(),
            "seed": self.form.seed,
        });
        object["choices"] = choices.into();
        if self.generation.is_complete() {
            object["timings"] = timings(self.generation.usage());
        }
        object
    }

    fn choice(&self, index: usize, part: Part, content: impl FnOnce(String) -> (&'static str, Value)) -> Value {
        let mut choice = json!({"index": index});
        let (key, content) = content(part.text);
        choice[key] = content;
        let scored = self.form.logprobs && !(self.form.stream && part.steps.is_empty());
        choice["logprobs"] = scored.then(|| R::logprobs(self.generation.model(), &part.steps)).into();
        choice["finish_reason"] = part.finish.map(finish_reason).into();
        if self.form.token_ids {
            choice["token_ids"] = part.steps[part.echoed..].iter().map(|step| step.token).collect();
        }
        choice
    }

    fn chunk(&self, choice: Value) -> String {
        let mut chunk = self.object(R::CHUNK_OBJECT, vec![choice]);
        if self.form.include_usage {
            chunk["usage"] = Value::Null;
        }
        chunk.to_string()
    }

    fn opening_chunks(&self) -> Vec<String> {
        let choice = |index| R::opening().map(|opening| self.choice(index, Part::default(), |_| opening));
        (0..self.generation.choices()).filter_map(choice).map(|choice| self.chunk(choice)).collect()
    }

    /// The chunks that the next event makes.
    async fn next_chunks(&mut self) -> Option<Vec<String>> {
        let (index, event) = match self.generation.next().await? {
            Ok(next) => next,
            Err(error) => return Some(vec![OpenAiError(error).body().to_string(), "[DONE]".into()]),
        };
        let mut part = Part::default();
        part.add(event);
        let mut chunks = vec![self.chunk(self.choice(index, part, R::delta))];
        if self.generation.is_complete() {
            if self.form.include_usage {
                let mut chunk = self.object(R::CHUNK_OBJECT, Vec::new());
                chunk["usage"] = usage(self.generation.usage());
                chunks.push(chunk.to_string());
            }
            chunks.push("[DONE]".into());
        }
        Some(chunks)
    }
}

/// Waits for every choice and answers with one object.
pub async fn whole<R: Route>(mut generation: Generation, form: Form) -> Result<Response, ApiError> {
    let mut parts: Vec<Part> = (0..generation.choices()).map(|_| Part::default()).collect();
    while let Some((index, event)) = generation.next().await.transpose()? {
        parts[index].add(event);
    }
    let writer = Writer::<R>::new(generation, form);
    // With log-probabilities this can be many megabytes.
    blocking(move || {
        let choices = parts.into_iter().enumerate().map(|(index, part)| writer.choice(index, part, R::content));
        let mut object = writer.object(R::OBJECT, choices.collect());
        object["usage"] = usage(writer.generation.usage());
        Json(object).into_response()
    })
    .await
}

/// Answers at once with a stream.
pub fn streamed<R: Route>(generation: Generation, form: Form) -> Response {
    let writer = Writer::<R>::new(generation, form);
    let opening = stream::iter(writer.opening_chunks());
    let rest = stream::unfold(writer, |mut writer| async { Some((stream::iter(writer.next_chunks().await?), writer)) });
    let events = opening.chain(rest.flatten()).map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
    // The header keeps nginx from holding deltas back.
    let stream = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive"));
    ([("x-accel-buffering", "no")], stream).into_response()
}

fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::StopToken | Finish::StopString => "stop",
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
        Finish::Cancelled => "cancelled",
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    })
}

fn timings(usage: Usage) -> Value {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
    json!({
        "cache_n": 0,
        "prompt_n": usage.prompt_tokens,
        "prompt_ms": milliseconds(usage.prompt_time),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": milliseconds(usage.completion_time),
        "draft_n": 0,
        "draft_n_accepted": 0,
    })
}

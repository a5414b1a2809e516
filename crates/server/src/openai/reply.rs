//! Renders a generation as one object or as server-sent chunks.
//!
//! Both forms are made of [`Part`]s: a chunk holds the part that one event adds to a choice, and the whole object
//! holds their sum. So the joined chunks always equal the unstreamed reply.

use std::marker::PhantomData;
use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use dalsegno_runtime::{Event, Finish, Model, Step, Usage};
use serde_json::{Value, json};

use super::error_body;
use super::request::Form;
use crate::error::ApiError;
use crate::generation::{Ask, Generation, blocking};
use crate::json::Field;
use crate::state::unix_time;
use crate::stream::{Frames, SSE, Writer};

/// What sets chat completions and text completions apart.
pub trait Route: Send + Sync + 'static {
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

/// What every object of one reply repeats.
pub struct Objects<R> {
    form: Form,
    id: String,
    created: u64,
    route: PhantomData<R>,
}

impl<R: Route> Objects<R> {
    pub fn new(id: String, form: Form) -> Self {
        Self { form, id, created: unix_time(), route: PhantomData }
    }

    /// Waits for every choice and answers with one object.
    pub async fn whole(self, mut generation: Generation) -> Result<Response, ApiError> {
        let mut parts: Vec<Part> = (0..generation.choices()).map(|_| Part::default()).collect();
        while let Some((index, event)) = generation.next().await.transpose()? {
            parts[index].add(event);
        }
        // With log-probabilities this can be many megabytes.
        blocking(move || {
            let choice = |(index, part)| self.choice(&generation, index, part, R::content);
            let mut object = self.object(&generation, R::OBJECT, parts.into_iter().enumerate().map(choice).collect());
            object["usage"] = usage(generation.usage());
            Json(object).into_response()
        })
        .await
    }

    fn object(&self, generation: &Generation, kind: &str, choices: Vec<Value>) -> Value {
        let mut object = json!({
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": generation.model().name(),
            "seed": self.form.seed,
        });
        object["choices"] = choices.into();
        if generation.is_complete() {
            object["timings"] = timings(generation.usage());
        }
        object
    }

    fn choice(
        &self,
        generation: &Generation,
        index: usize,
        part: Part,
        content: impl FnOnce(String) -> (&'static str, Value),
    ) -> Value {
        let mut choice = json!({"index": index});
        let (key, content) = content(part.text);
        choice[key] = content;
        let scored = self.form.logprobs && !(self.form.stream && part.steps.is_empty());
        choice["logprobs"] = scored.then(|| R::logprobs(generation.model(), &part.steps)).into();
        choice["finish_reason"] = part.finish.map(finish_reason).into();
        if self.form.token_ids {
            choice["token_ids"] = part.steps[part.echoed..].iter().map(|step| step.token).collect();
        }
        choice
    }

    fn chunk(&self, generation: &Generation, choice: Value) -> Value {
        let mut chunk = self.object(generation, R::CHUNK_OBJECT, vec![choice]);
        if self.form.include_usage {
            chunk["usage"] = Value::Null;
        }
        chunk
    }
}

impl<R: Route> Writer for Objects<R> {
    const CONTENT_TYPE: &str = SSE;

    fn open(&mut self, generation: &Generation, out: &mut Frames) {
        for index in 0..generation.choices() {
            let Some(opening) = R::opening() else { return };
            out.data(self.chunk(generation, self.choice(generation, index, Part::default(), |_| opening)));
        }
    }

    async fn event(
        &mut self,
        generation: &Generation,
        index: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        let mut part = Part::default();
        part.add(event);
        out.data(self.chunk(generation, self.choice(generation, index, part, R::delta)));
        if generation.is_complete() {
            if self.form.include_usage {
                let mut chunk = self.object(generation, R::CHUNK_OBJECT, Vec::new());
                chunk["usage"] = usage(generation.usage());
                out.data(chunk);
            }
            out.data("[DONE]");
        }
        Ok(())
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.comment("keep-alive");
    }

    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        out.data(error_body(error));
        out.data("[DONE]");
    }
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

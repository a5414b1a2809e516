//! Renders a chat or text completion as one object or as server-sent chunks.
//!
//! A chunk holds what one event adds to a choice, and the whole object holds their sum. So the joined chunks always
//! equal the unstreamed reply.

use std::marker::PhantomData;
use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use dalsegno_runtime::{Block, Event, Finish, Model, Output, Step, Usage};
use serde_json::{Value, json};

use super::error_body;
use super::request::Form;
use crate::error::ApiError;
use crate::generation::{Ask, Generation};
use crate::json::Field;
use crate::state::unix_time;
use crate::stream::{Frames, SSE, Writer};
use crate::support::blocking;

/// What sets chat completions and text completions apart.
pub trait Route: Send + Sync + 'static {
    /// Starts the id of a reply.
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and the key of a choice's content in it.
    const WHOLE: (&str, &str);
    /// The same for a chunk.
    const CHUNK: (&str, &str);

    fn parse(body: &Field) -> Result<(Ask, Form), ApiError>;

    /// A choice's content in a whole reply.
    fn content(output: &Output, form: &Form) -> Value;

    /// The content of the chunk that opens each choice, if the route sends one.
    fn opening() -> Option<Value>;

    /// The content of an event's chunk, if it makes one. `block` is the last that opened.
    fn delta(event: &Event, block: &Block, form: &Form) -> Option<Value>;

    /// The content of a chunk that adds none.
    fn nothing() -> Value;

    fn logprobs(model: &Model, steps: &[Step]) -> Value;
}

/// What every object of one reply repeats.
pub struct Objects<R> {
    form: Form,
    id: String,
    created: u64,
    /// The name that was asked for, until the model is found.
    model: String,
    /// The last block of each choice that has not ended.
    blocks: Vec<Option<Block>>,
    opened: bool,
    route: PhantomData<R>,
}

impl<R: Route> Objects<R> {
    pub fn new(id: String, ask: &Ask, form: Form) -> Self {
        let model = ask.model.clone().unwrap_or_default();
        let blocks = vec![Some(Block::Text); ask.prompts.len() * ask.choices];
        Self { form, id, created: unix_time(), model, blocks, opened: false, route: PhantomData }
    }

    /// Waits for every choice and answers with one object.
    pub async fn whole(mut self, mut generation: Generation) -> Result<Response, ApiError> {
        self.model = generation.name().into();
        let outputs = generation.outputs().await?;
        // With log-probabilities this can be many megabytes.
        blocking(move || {
            let choices = outputs.iter().enumerate().map(|(index, output)| {
                let finish = output.end.as_ref().map(|end| end.finish);
                let mut choice = self.choice(index, R::WHOLE.1, R::content(output, &self.form), finish);
                self.add_tokens(&mut choice, generation.model(), &output.prompt.steps, &output.steps);
                choice
            });
            let mut object = self.object(R::WHOLE.0, choices.collect());
            object["timings"] = timings(generation.usage());
            object["usage"] = usage(generation.usage());
            Json(object).into_response()
        })
        .await
    }

    fn object(&self, kind: &str, choices: Vec<Value>) -> Value {
        let mut object = json!({"id": self.id, "object": kind, "created": self.created, "model": self.model, "seed": self.form.seed});
        object["choices"] = choices.into();
        object
    }

    fn choice(&self, index: usize, key: &str, content: Value, finish: Option<Finish>) -> Value {
        let reason = finish.map(|finish| match finish {
            Finish::StopToken | Finish::StopString => "stop",
            Finish::Length => "length",
            Finish::ToolCalls if self.form.functions => "function_call",
            Finish::ToolCalls => "tool_calls",
            Finish::Cancelled => "cancelled",
        });
        let mut choice = json!({"index": index, key: content, "logprobs": null, "finish_reason": reason});
        if self.form.token_ids {
            choice["token_ids"] = json!([]);
        }
        choice
    }

    fn add_tokens(&self, choice: &mut Value, model: Option<&Model>, echoed: &[Step], generated: &[Step]) {
        if self.form.logprobs && !(self.form.stream && echoed.is_empty() && generated.is_empty()) {
            choice["logprobs"] = model.map(|model| R::logprobs(model, &[echoed, generated].concat())).into();
        }
        if self.form.token_ids {
            choice["token_ids"] = generated.iter().map(|step| step.token).collect();
        }
    }

    fn chunk(&self, choice: Value) -> Value {
        let mut chunk = self.object(R::CHUNK.0, vec![choice]);
        if self.form.include_usage {
            chunk["usage"] = Value::Null;
        }
        chunk
    }

    fn open_choices(&mut self, out: &mut Frames) {
        let Some(opening) = R::opening().filter(|_| !self.opened) else { return };
        self.opened = true;
        for index in 0..self.blocks.len() {
            out.data(self.chunk(self.choice(index, R::CHUNK.1, opening.clone(), None)));
        }
    }
}

impl<R: Route> Writer for Objects<R> {
    const CONTENT_TYPE: &str = SSE;

    fn open(&mut self, generation: &Generation, out: &mut Frames) {
        self.model = generation.name().into();
        self.open_choices(out);
    }

    async fn event(
        &mut self,
        generation: &Generation,
        index: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        if let Event::Open(block) = &event {
            self.blocks[index] = Some(block.clone());
        }
        let (echoed, generated, finish): (&[Step], &[Step], _) = match &event {
            Event::Prompt(delta) => (&delta.steps, &[], None),
            Event::Reasoning(delta) | Event::Text(delta) | Event::Arguments(delta) => (&[], &delta.steps, None),
            Event::Open(_) | Event::Close { .. } => (&[], &[], None),
            Event::End(end) => (&[], &end.steps, Some(end.finish)),
        };
        let content = match finish {
            Some(_) => self.blocks[index].take().map(|_| R::nothing()),
            None => self.blocks[index].as_ref().and_then(|block| R::delta(&event, block, &self.form)),
        };
        let Some(content) = content else { return Ok(()) };
        let mut choice = self.choice(index, R::CHUNK.1, content, finish);
        self.add_tokens(&mut choice, generation.model(), echoed, generated);
        let mut chunk = self.chunk(choice);
        if !generation.is_complete() {
            out.data(chunk);
            return Ok(());
        }
        chunk["timings"] = timings(generation.usage());
        out.data(&chunk);
        if self.form.include_usage {
            chunk["choices"] = json!([]);
            chunk["usage"] = usage(generation.usage());
            out.data(chunk);
        }
        out.data("[DONE]");
        Ok(())
    }

    /// An empty chunk follows the comment, since an SDK hides comments from its caller's idle timer.
    fn keep_alive(&mut self, out: &mut Frames) {
        out.comment("keep-alive");
        self.open_choices(out);
        if let Some(index) = self.blocks.iter().position(Option::is_some) {
            out.data(self.chunk(self.choice(index, R::CHUNK.1, R::nothing(), None)));
        }
    }

    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        out.data(error_body(error));
        out.data("[DONE]");
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

/// As in llama.cpp, `prompt_n` counts only the tokens that were computed.
pub fn timings(usage: Usage) -> Value {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prompt_tokens - usage.cached_tokens,
        "prompt_ms": milliseconds(usage.prompt_time),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": milliseconds(usage.completion_time),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
    })
}

//! Renders reply events as a response's events.
//!
//! The last event holds the whole response, made of the very items that were streamed. An unstreamed request gets that
//! object alone. It is stored before it is sent, so a client can always go on from a response that it has seen end.

use std::sync::Arc;

use axum::response::Response;
use dalsegno_runtime::{End, Event, Finish, Usage};
use serde_json::{Value, json};

use super::items::OpenItem;
use super::request::Request;
use super::store::ItemText;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::lazy::Lazy;
use crate::openai::reply::timings;
use crate::openai::{error_body, token_logprobs};
use crate::state::unix_time;
use crate::stream::{Frames, SSE, Writer};
use crate::support::on_own_thread;

pub struct ResponseWriter {
    request: Arc<Request>,
    /// Its own fields. `output` is filled in at the end.
    response: Value,
    items: Vec<Value>,
    open: Option<OpenItem>,
    /// Events sent so far.
    sent: usize,
}

impl ResponseWriter {
    pub fn new(request: Arc<Request>) -> Self {
        Self { response: request.response.clone(), request, items: Vec::new(), open: None, sent: 0 }
    }

    /// Waits for the end, and answers with the response.
    pub async fn whole(mut self, mut generation: Generation) -> Result<Response, ApiError> {
        self.describe(&generation);
        while let Some((_, event)) = generation.next().await.transpose()? {
            self.advance(&generation, event).await?;
        }
        Ok(Lazy::raw(self.request.response_text(&self.response)).respond((generation, self.request)))
    }

    fn describe(&mut self, generation: &Generation) {
        self.response["model"] = generation.name().into();
        if let Some(seed) = generation.profile_seed() {
            self.response["seed"] = seed.clone().into();
        }
    }

    /// The events that a reply event makes.
    async fn advance(&mut self, generation: &Generation, event: Event) -> Result<Vec<Value>, ApiError> {
        let index = self.items.len();
        let mut events = match (event, &mut self.open) {
            (Event::Open(block), open) => open.insert(OpenItem::new(&block, &self.request)).added(),
            (Event::Text(delta), Some(open)) => {
                let logprobs = generation.model().map(|model| token_logprobs(model.clone(), delta.steps).collect());
                open.delta(&delta.text, logprobs.unwrap_or_default()).into_iter().collect()
            }
            (Event::Reasoning(delta) | Event::Arguments(delta), Some(open)) => {
                open.delta(&delta.text, Vec::new()).into_iter().collect()
            }
            (Event::Close { complete }, Some(open)) => {
                let item = open.item(if complete { "completed" } else { "incomplete" });
                let events = open.done(&item);
                self.items.push(item);
                self.open = None;
                events
            }
            (Event::End(end), _) => return Ok(vec![self.end(&end).await?]),
            _ => Vec::new(),
        };
        events.iter_mut().for_each(|event| event["output_index"] = index.into());
        Ok(events)
    }

    async fn end(&mut self, end: &End) -> Result<Value, ApiError> {
        // The protocol has no event for a cancelled response.
        let (status, event) = match end.finish {
            Finish::StopToken | Finish::StopString | Finish::ToolCalls => ("completed", "completed"),
            Finish::Length => ("incomplete", "incomplete"),
            Finish::Cancelled => ("cancelled", "incomplete"),
        };
        let response = &mut self.response;
        response["status"] = status.into();
        response["completed_at"] = (status == "completed").then(unix_time).into();
        if end.finish == Finish::Length {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["output"] = self.items.as_slice().into();
        response["usage"] = usage(end.usage);
        response["timings"] = timings(end.usage);
        if response["store"] == true {
            let (request, text) = (self.request.clone(), self.request.response_text(response));
            let output = Vec::from_iter(self.items.iter().map(ItemText::new));
            let save = move || request.scoped.save(&request.id, request.items.iter().chain(&output), &text);
            response["store"] = on_own_thread(save).await?.into();
        }
        Ok(self.lifecycle(event))
    }

    fn lifecycle(&self, stage: &str) -> Value {
        json!({"type": format!("response.{stage}"), "response": self.response})
    }

    /// Sends an event, after `response.created` if it is the first.
    fn send(&mut self, event: Value, out: &mut Frames) {
        let created = (self.sent == 0).then(|| self.lifecycle("created"));
        for mut event in created.into_iter().chain([event]) {
            event["sequence_number"] = self.sent.into();
            self.sent += 1;
            match event.as_object_mut().and_then(|fields| fields.shift_remove("response")) {
                Some(own) => {
                    let response = Lazy::raw(self.request.response_text(&own));
                    out.named(&event, Lazy::object(&event, [("response", response)]).into_text());
                }
                None => out.event(&event),
            }
        }
    }
}

impl Writer for ResponseWriter {
    const CONTENT_TYPE: &str = SSE;

    fn open(&mut self, generation: &Generation, out: &mut Frames) {
        self.describe(generation);
        self.keep_alive(out);
    }

    async fn event(
        &mut self,
        generation: &Generation,
        _: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        self.advance(generation, event).await?.into_iter().for_each(|event| self.send(event, out));
        Ok(())
    }

    /// A comment would not reset Codex's idle timer.
    fn keep_alive(&mut self, out: &mut Frames) {
        self.send(self.lifecycle("in_progress"), out);
    }

    /// An open item gets no `done` event, since agents would run a call that has one.
    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        self.items.extend(self.open.take().map(|open| open.item("incomplete")));
        let mut failed = self.lifecycle("failed");
        let response = &mut failed["response"];
        response["status"] = "failed".into();
        response["error"] = error_body(error)["error"].take();
        response["output"] = self.items.as_slice().into();
        response["store"] = false.into();
        self.send(failed, out);
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        // Writes are what OpenAI bills for; there is nothing to count here, but its SDK requires the field.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}

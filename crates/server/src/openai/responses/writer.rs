//! Renders reply events as a response's events.
//!
//! The last event holds the whole response, made of the very items that were streamed. An unstreamed request gets that
//! object alone. It is stored before it is sent, so a client can always go on from a response that it has seen end.
//! On a WebSocket each event is a line, and else a server-sent event.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use dalsegno_runtime::{Event, Finish, Usage};
use serde_json::{Value, json};

use super::compaction::{self, Summary};
use super::items::OpenItem;
use super::request::{Purpose, Request};
use super::store::ItemText;
use crate::clock::unix_time;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::lazy::Lazy;
use crate::openai::reply::timings;
use crate::openai::{error_body, token_logprobs};
use crate::stream::{Frames, SSE, Writer};
use crate::support::on_own_thread;

pub struct ResponseWriter {
    request: Arc<Request>,
    /// Its own fields. `output` is filled in at the end.
    response: Value,
    items: Vec<Value>,
    open: Option<OpenItem>,
    /// The only item of a compaction.
    summary: Option<Summary>,
    /// Events sent so far.
    sent: usize,
}

impl ResponseWriter {
    pub fn new(request: Arc<Request>) -> Self {
        let summary = (request.purpose == Purpose::Compaction).then(Summary::new);
        Self { response: request.response.clone(), request, items: Vec::new(), open: None, summary, sent: 0 }
    }

    /// Waits for the end, and gives the response's own fields.
    pub async fn finish(mut self, generation: &mut Generation) -> Result<Value, ApiError> {
        self.describe(generation);
        while let Some((_, event)) = generation.next().await.transpose()? {
            if let Err(error) = self.advance(generation, event).await {
                generation.fail(&error);
                return Err(error);
            }
        }
        Ok(self.response)
    }

    /// Writes all events of a response for which the model does not run.
    pub async fn without_output(&mut self, model: &str, out: &mut Frames) -> Result<(), ApiError> {
        self.response["model"] = model.into();
        self.keep_alive(out);
        self.end(Finish::StopToken, Usage::default()).await?.into_iter().for_each(|event| self.send(event, out));
        Ok(())
    }

    fn describe(&mut self, generation: &Generation) {
        self.response["model"] = generation.name().into();
        if let Some(seed) = generation.profile_seed() {
            self.response["seed"] = seed.clone().into();
        }
    }

    /// The events that a reply event makes.
    async fn advance(&mut self, generation: &Generation, event: Event) -> Result<Vec<Value>, ApiError> {
        let (index, is_interrupted) = (self.items.len(), self.is_interrupted());
        let mut events = match (event, &mut self.open) {
            (Event::End(end), _) => {
                if let (Some(_), Some(model)) = (&self.summary, generation.model()) {
                    compaction::check_room(&end, model.context())?;
                }
                return self.end(end.finish, end.usage).await;
            }
            (event, _) if self.summary.is_some() => match (event, &mut self.summary) {
                (Event::Text(delta), Some(summary)) => summary.delta(&delta.text),
                _ => Vec::new(),
            },
            (Event::Open(block), open) => open.insert(OpenItem::new(&block, &self.request)).added(),
            (Event::Text(delta), Some(open)) => {
                let logprobs = generation.model().map(|model| token_logprobs(model.clone(), delta.steps).collect());
                open.delta(&delta.text, logprobs.unwrap_or_default()).into_iter().collect()
            }
            (Event::Reasoning(delta) | Event::Arguments(delta), Some(open)) => {
                open.delta(&delta.text, Vec::new()).into_iter().collect()
            }
            (Event::Close { complete: false }, open) if is_interrupted => {
                Vec::from_iter(open.take().map(|open| open.interrupted(&self.request.id)))
            }
            (Event::Close { complete }, Some(open)) => {
                let item = open.item(if complete { "completed" } else { "incomplete" });
                let events = open.done(&item);
                self.items.push(item);
                self.open = None;
                events
            }
            _ => Vec::new(),
        };
        events.iter_mut().for_each(|event| event["output_index"] = index.into());
        Ok(events)
    }

    async fn end(&mut self, mut finish: Finish, counts: Usage) -> Result<Vec<Value>, ApiError> {
        let (mut events, mut can_go_on) = (Vec::new(), true);
        match self.summary.take() {
            // The request's items are no longer the whole conversation.
            Some(_) if finish == Finish::Cancelled => can_go_on = false,
            Some(summary) => {
                let item = summary.into_item()?;
                events.push(json!({"type": "response.output_item.done", "output_index": 0, "item": item}));
                self.items.push(item);
                // A summary is of use even if it was cut short.
                finish = Finish::StopToken;
            }
            None => {}
        }
        // The protocol has no event for a cancelled response.
        let (status, event, reason) = match finish {
            Finish::StopToken | Finish::StopString | Finish::ToolCalls => ("completed", "completed", None),
            Finish::Length => ("incomplete", "incomplete", Some("max_output_tokens")),
            Finish::Cancelled if self.is_interrupted() => ("incomplete", "incomplete", Some("interrupted")),
            Finish::Cancelled => ("cancelled", "incomplete", None),
        };
        let response = &mut self.response;
        response["status"] = status.into();
        response["completed_at"] = (status == "completed").then(unix_time).into();
        response["incomplete_details"] = reason.map(|reason| json!({"reason": reason})).into();
        response["output"] = self.items.as_slice().into();
        response["usage"] = usage(counts);
        response["timings"] = timings(counts);
        let is_stored = can_go_on && self.keep().await?;
        self.response["store"] = is_stored.into();
        events.push(self.lifecycle(event));
        Ok(events)
    }

    /// Stores the response, or else has its lane remember it. Says whether it was stored.
    async fn keep(&self) -> Result<bool, ApiError> {
        let output = || Vec::from_iter(self.items.iter().map(ItemText::new));
        let mut is_stored = false;
        if self.response["store"] == true {
            let (request, text, output) = (self.request.clone(), self.request.response_text(&self.response), output());
            let save = move || request.scoped.save(&request.id, request.items.iter().chain(&output), &text);
            is_stored = on_own_thread(save).await?;
        }
        match &self.request.lane {
            Some(lane) if is_stored => lane.forget(),
            Some(lane) => lane.remember(&self.request, &output()).await,
            None => {}
        }
        Ok(is_stored)
    }

    fn is_interrupted(&self) -> bool {
        self.request.is_interrupted.load(Ordering::Relaxed)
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
            if let Some(name) = self.request.lane_name() {
                event["stream_id"] = name.into();
            }
            let own = event.as_object_mut().and_then(|fields| fields.shift_remove("response"));
            let response = own.map(|own| ("response", Lazy::raw(self.request.response_text(&own))));
            let text = Lazy::object(&event, response).into_text();
            if self.request.lane.is_some() { out.line(text) } else { out.named(&event, text) }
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

//! Renders a reply as one object or as lines of JSON.
//!
//! Each is made from an [`Output`]: the whole reply's, or that of the events since the last line. Arguments are objects
//! here, so a call waits until it is whole, and one that was cut short is left out.

use std::mem;
use std::time::{Duration, Instant};

use dalsegno_runtime::{Block, Event, Finish, Item, Output};
use serde_json::{Value, json};

use super::request::Form;
use super::{NDJSON, error_body};
use crate::clock::{timestamp, unix_time};
use crate::error::ApiError;
use crate::generation::Generation;
use crate::lazy::Lazy;
use crate::openai;
use crate::stream::{Frames, Writer};

pub struct Lines {
    id: String,
    /// As the client spelled it.
    model: String,
    form: Form,
    started: Instant,
    /// What no line has carried yet.
    unsent: Output,
}

impl Lines {
    pub fn new(id: String, model: String, form: Form) -> Self {
        Self { id, model, form, started: Instant::now(), unsent: Output::default() }
    }

    /// A last line without text.
    pub fn done(&self, reason: &str) -> Value {
        finished(self.line(&Output::default()), reason)
    }

    /// The line for `output`, with the counts if the reply ends there.
    pub fn render(&self, generation: &Generation, output: Output) -> Lazy {
        let line = self.counted_line(generation, &output);
        let model = generation.model().filter(|_| self.form.logprobs && !output.steps.is_empty());
        Lazy::object(
            &line,
            model.map(|model| ("logprobs", Lazy::array(openai::token_logprobs(model.clone(), output.steps)))),
        )
    }

    fn counted_line(&self, generation: &Generation, output: &Output) -> Value {
        let line = self.line(output);
        let Some(end) = &output.end else { return line };
        let reason = match end.finish {
            Finish::StopToken | Finish::StopString | Finish::ToolCalls => "stop",
            Finish::Length => "length",
            Finish::Cancelled => "cancelled",
        };
        // Clients divide by these times.
        let nanoseconds = |time: Duration| Value::from((time.as_nanos() as u64).max(1));
        let (mut line, usage, total) = (finished(line, reason), end.usage, self.started.elapsed());
        line["total_duration"] = nanoseconds(total);
        line["load_duration"] = nanoseconds(total.saturating_sub(usage.prompt_time + usage.completion_time));
        line["prompt_eval_count"] = usage.prompt_tokens.into();
        line["prompt_eval_cached_count"] = usage.cached_tokens.into();
        line["prompt_eval_duration"] = nanoseconds(usage.prompt_time);
        line["eval_count"] = usage.completion_tokens.into();
        line["eval_duration"] = nanoseconds(usage.completion_time);
        line["reasoning_count"] = usage.reasoning_tokens.into();
        line["seed"] = generation.profile_seed().unwrap_or(&self.form.seed).clone().into();
        line
    }

    fn line(&self, output: &Output) -> Value {
        let mut line = json!({"id": self.id, "model": self.model, "created_at": timestamp(unix_time())});
        let fields = if self.form.chat {
            line["message"] = json!({"role": "assistant", "content": output.text()});
            &mut line["message"]
        } else {
            line["response"] = output.text().into();
            &mut line
        };
        let (thinking, calls) = (output.reasoning(), output.items.iter().filter_map(tool_call).collect::<Vec<_>>());
        if !thinking.is_empty() {
            fields["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            fields["tool_calls"] = calls.into();
        }
        line["done"] = false.into();
        line
    }
}

impl Writer for Lines {
    const CONTENT_TYPE: &str = NDJSON;

    fn open(&mut self, _: &Generation, _: &mut Frames) {}

    async fn event(
        &mut self,
        generation: &Generation,
        _: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        self.unsent.push(&event);
        let reopened = match event {
            Event::Reasoning(_) => Some(Block::Reasoning),
            Event::Text(_) => Some(Block::Text),
            Event::Close { .. } if self.unsent.items.last().and_then(tool_call).is_some() => None,
            Event::End(_) => None,
            _ => return Ok(()),
        };
        let output = mem::take(&mut self.unsent);
        out.line(self.render(generation, output).into_text());
        reopened.into_iter().for_each(|block| self.unsent.push(&Event::Open(block)));
        Ok(())
    }

    /// A blank line would break clients' parsers.
    fn keep_alive(&mut self, out: &mut Frames) {
        out.line(self.line(&Output::default()));
    }

    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        let mut line = error_body(error);
        line["status"] = error.status.as_u16().into();
        out.line(line);
    }
}

fn finished(mut line: Value, reason: &str) -> Value {
    line["done"] = true.into();
    line["done_reason"] = reason.into();
    line
}

fn tool_call(item: &Item) -> Option<Value> {
    let (Block::Call(call), true) = (&item.block, item.complete) else { return None };
    let arguments: Value = serde_json::from_str(&item.text).ok()?;
    let function = json!({"index": call.index, "name": call.name, "arguments": arguments});
    Some(json!({"id": format!("call_{}", call.id), "function": function}))
}

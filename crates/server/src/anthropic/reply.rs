//! Renders a reply as one message or as server-sent events. Each block of the reply is one block of content.

use dalsegno_runtime::{Block, End, Event, Finish, Item, Output, Usage};
use serde_json::{Map, Number, Value, json};

use super::error_body;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::stream::{Frames, SSE, Writer};

/// Clients drop thinking that has no signature. Ours vouches for nothing, and none is ever checked.
const SIGNATURE: &str = "ZGFsc2Vnbm8=";

pub struct MessageWriter {
    id: String,
    seed: Number,
    /// The blocks that have closed.
    index: usize,
    thinking: bool,
}

impl MessageWriter {
    pub fn new(id: String, seed: Number) -> Self {
        Self { id, seed, index: 0, thinking: false }
    }

    /// The message as far as `output` goes.
    pub fn message(&self, generation: &Generation, output: &Output) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": generation.name(),
            "content": output.items.iter().map(content).collect::<Value>(),
            "stop_reason": output.end.as_ref().map(stop_reason),
            "stop_sequence": output.end.as_ref().and_then(|end| end.stop.as_ref()),
            "usage": usage(generation.usage()),
            "seed": generation.profile_seed().unwrap_or(&self.seed),
        })
    }

    fn delta(&self, kind: &str, key: &str, text: &str) -> Value {
        json!({"type": "content_block_delta", "index": self.index, "delta": {"type": kind, key: text}})
    }
}

impl Writer for MessageWriter {
    const CONTENT_TYPE: &str = SSE;

    fn open(&mut self, generation: &Generation, out: &mut Frames) {
        out.event(&json!({"type": "message_start", "message": self.message(generation, &Output::default())}));
    }

    async fn event(
        &mut self,
        generation: &Generation,
        _: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        match event {
            Event::Prompt(_) => {}
            Event::Open(block) => {
                self.thinking = block == Block::Reasoning;
                let empty = content(&Item { block, text: String::new(), complete: false });
                out.event(&json!({"type": "content_block_start", "index": self.index, "content_block": empty}));
            }
            Event::Reasoning(delta) => out.event(&self.delta("thinking_delta", "thinking", &delta.text)),
            Event::Text(delta) => out.event(&self.delta("text_delta", "text", &delta.text)),
            Event::Arguments(delta) => out.event(&self.delta("input_json_delta", "partial_json", &delta.text)),
            Event::Close { .. } => {
                if self.thinking {
                    out.event(&self.delta("signature_delta", "signature", SIGNATURE));
                }
                out.event(&json!({"type": "content_block_stop", "index": self.index}));
                self.index += 1;
            }
            Event::End(end) => {
                let delta = json!({"stop_reason": stop_reason(&end), "stop_sequence": end.stop});
                out.event(&json!({"type": "message_delta", "delta": delta, "usage": usage(generation.usage())}));
                out.event(&json!({"type": "message_stop"}));
            }
        }
        Ok(())
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.event(&json!({"type": "ping"}));
    }

    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        out.event(&error_body(error));
    }
}

fn content(item: &Item) -> Value {
    match &item.block {
        Block::Text => json!({"type": "text", "text": item.text}),
        Block::Reasoning => {
            let signature = if item.text.is_empty() { "" } else { SIGNATURE };
            json!({"type": "thinking", "thinking": item.text, "signature": signature})
        }
        Block::Call(call) => {
            // The input must be an object, which that of a call cut short is not.
            let input: Map<String, Value> = serde_json::from_str(&item.text).unwrap_or_default();
            json!({"type": "tool_use", "id": format!("toolu_{}", call.id), "name": call.name, "input": input})
        }
    }
}

fn stop_reason(end: &End) -> &'static str {
    match end.finish {
        Finish::StopToken => "end_turn",
        Finish::StopString => "stop_sequence",
        Finish::Length => "max_tokens",
        Finish::ToolCalls => "tool_use",
        Finish::Cancelled => "cancelled",
    }
}

/// The three counts of input add up to the prompt. Writing to the cache is not counted apart.
fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    })
}

//! An output item in each of its states, and the events that lead from one state to the next.

use dalsegno_runtime::Block;
use serde_json::{Value, json};

use super::request::Request;
use super::toolbox::Origin;
use crate::openai::call_id;
use crate::support::new_id;

/// Starts the `encrypted_content` of reasoning. The plain text follows: the client has it anyway, but some replay only
/// this field.
pub const REASONING_TAG: &str = "plain:";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
    Search,
}

/// The item that is being generated.
pub struct OpenItem {
    kind: Kind,
    /// The fields that never change.
    head: Value,
    text: String,
    logprobs: Vec<Value>,
    carries_reasoning: bool,
}

impl OpenItem {
    pub fn new(block: &Block, request: &Request) -> Self {
        let (kind, prefix, mut head) = match block {
            Block::Reasoning => (Kind::Reasoning, "rs_", json!({"type": "reasoning", "summary": []})),
            Block::Text => (Kind::Message, "msg_", json!({"type": "message", "role": "assistant"})),
            Block::Call(call) => {
                let origin = request.origins.get(&call.name);
                let (kind, prefix, mut head) = match origin {
                    Some(Origin::Search) => {
                        (Kind::Search, "tsc_", json!({"type": "tool_search_call", "execution": "client"}))
                    }
                    _ if call.free_text => {
                        (Kind::Custom, "ctc_", json!({"type": "custom_tool_call", "name": call.name}))
                    }
                    _ => (Kind::Function, "fc_", json!({"type": "function_call", "name": call.name})),
                };
                if let Some(Origin::Namespaced { namespace, name }) = origin {
                    head["name"] = name.as_str().into();
                    head["namespace"] = namespace.as_str().into();
                }
                head["call_id"] = call_id(call).into();
                (kind, prefix, head)
            }
        };
        head["id"] = new_id(prefix).into();
        Self { kind, head, text: String::new(), logprobs: Vec::new(), carries_reasoning: request.carries_reasoning }
    }

    /// The events that announce it.
    pub fn added(&self) -> Vec<Value> {
        let item = json!({"type": "response.output_item.added", "item": self.item("in_progress")});
        [item].into_iter().chain(self.part_event("added")).collect()
    }

    /// Adds text, and gives its event.
    pub fn delta(&mut self, text: &str, logprobs: Vec<Value>) -> Option<Value> {
        self.text += text;
        let event = self.text_event("delta", "delta", text, &logprobs);
        self.logprobs.extend(logprobs);
        event
    }

    /// The events that end it. `item` is its last state.
    pub fn done(&self, item: &Value) -> Vec<Value> {
        let key = match self.kind {
            Kind::Reasoning | Kind::Message => "text",
            Kind::Custom => "input",
            Kind::Function | Kind::Search => "arguments",
        };
        let text = self.text_event("done", key, &self.text, &self.logprobs);
        let item = json!({"type": "response.output_item.done", "item": item});
        [text, self.part_event("done"), Some(item)].into_iter().flatten().collect()
    }

    /// The event that withdraws it.
    pub fn interrupted(&self, response_id: &str) -> Value {
        json!({"type": "response.output_item.interrupted", "response_id": response_id, "item_id": self.head["id"]})
    }

    /// The item as it stands.
    pub fn item(&self, status: &str) -> Value {
        let mut item = self.head.clone();
        item["status"] = status.into();
        let text = self.text.as_str();
        match self.kind {
            Kind::Reasoning | Kind::Message => {
                item["content"] = self.part().filter(|_| !text.is_empty()).into_iter().collect()
            }
            Kind::Function => item["arguments"] = text.into(),
            Kind::Custom => item["input"] = text.into(),
            Kind::Search => item["arguments"] = serde_json::from_str(text).unwrap_or_else(|_| json!({})),
        }
        if self.kind == Kind::Reasoning && self.carries_reasoning && !text.is_empty() {
            item["encrypted_content"] = format!("{REASONING_TAG}{text}").into();
        }
        item
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}))
            }
            Kind::Function | Kind::Custom | Kind::Search => None,
        }
    }

    fn part_event(&self, stage: &str) -> Option<Value> {
        let kind = format!("response.content_part.{stage}");
        self.part().map(|part| json!({"type": kind, "item_id": self.head["id"], "content_index": 0, "part": part}))
    }

    fn text_event(&self, stage: &str, key: &str, text: &str, logprobs: &[Value]) -> Option<Value> {
        let subject = match self.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Function => "function_call_arguments",
            Kind::Custom => "custom_tool_call_input",
            Kind::Search => return None,
        };
        let mut event = json!({"type": format!("response.{subject}.{stage}"), "item_id": self.head["id"], key: text});
        if matches!(self.kind, Kind::Reasoning | Kind::Message) {
            event["content_index"] = 0.into();
        }
        if self.kind == Kind::Message {
            event["logprobs"] = logprobs.into();
        }
        // Earlier releases of the SDK require it.
        if self.kind == Kind::Function && stage == "done" {
            event["name"] = self.head["name"].clone();
        }
        Some(event)
    }
}

//! Rules about a conversation's messages that more than one dialect follows.
//!
//! Clients replay their history, so one refusal ends a conversation for good. Whatever a tool or an earlier turn put
//! there is therefore accepted.

use dalsegno_runtime::{ATTACHMENT, Message, Role, ToolCall};
use serde_json::Value;

use crate::error::ApiError;
use crate::json::Field;

/// Whether the model has answered before, so that a refusal would cost the client its conversation.
pub fn has_begun(messages: &Field) -> Result<bool, ApiError> {
    Ok(messages.items()?.any(|message| message.value()["role"] == "assistant"))
}

/// What a text model sees of an image or a file. Only a conversation that has not `begun` is told that it cannot work.
pub fn attachment(part: &Field, begun: bool) -> Result<&'static str, ApiError> {
    if begun { Ok(ATTACHMENT) } else { Err(part.unsupported("this model reads only text")) }
}

/// A call's arguments, as an object or as the text of one.
pub fn arguments(field: &Field) -> Value {
    match field.value() {
        object @ Value::Object(_) => object.clone(),
        Value::String(text) => ToolCall::parse_arguments(text),
        Value::Null => ToolCall::parse_arguments(""),
        other => ToolCall::parse_arguments(&other.to_string()),
    }
}

/// Whether the last message is the start of the reply, written by the client.
pub fn ends_in_prefill(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty())
}

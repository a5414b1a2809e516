//! The one form of a chat request. Every API dialect translates into it, so equal content gives equal tokens.

use serde_json::{Map, Value};

/// Everything that a chat template reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The turns so far, oldest first.
    pub messages: Vec<Message>,
    /// Tool definitions in the form that templates expect: `{"type": "function", "function": {...}}`.
    pub tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`. They cannot replace `messages` or `tools`.
    pub template_kwargs: Map<String, Value>,
}

/// Who wrote a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Instructions; OpenAI's `developer` too.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// The result of a [`ToolCall`].
    Tool,
}

impl Role {
    /// The name that templates know the role by.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One turn of a [`Conversation`].
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text, with any parts joined. Absent content is empty.
    pub content: String,
    /// The participant's name, or that of the tool that gave a result.
    pub name: Option<String>,
    /// What the assistant thought before it answered.
    pub reasoning: Option<String>,
    /// The calls that the assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool result answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), name: None, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }
}

/// A function call in an assistant's turn.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// What its result refers to it by.
    pub id: Option<String>,
    /// The function.
    pub name: String,
    /// An object, as templates expect, in the order that the model wrote its keys.
    pub arguments: Value,
}

impl ToolCall {
    /// Reads arguments that a dialect carries as JSON text. Text that is no object, such as a call that the token
    /// limit cut short, stays a string.
    pub fn parse_arguments(text: &str) -> Value {
        match serde_json::from_str(text) {
            Ok(object @ Value::Object(_)) => object,
            _ if text.trim().is_empty() => Value::Object(Map::new()),
            _ => Value::String(text.to_owned()),
        }
    }
}

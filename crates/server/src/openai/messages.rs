//! Reads OpenAI's `messages` into the one form that templates see.
//!
//! Clients replay their history, so one refusal ends a conversation for good. Whatever a tool or an earlier reply
//! put there is therefore accepted.

use dalsegno_runtime::{Message, Role, ToolCall};
use serde_json::Value;

use crate::error::ApiError;
use crate::json::Field;

/// What a text model sees of an image, a sound or a file in a tool's result.
const PLACEHOLDER: &str = "[attachment omitted]";

pub fn parse(messages: &Field) -> Result<Vec<Message>, ApiError> {
    match messages.items()?.len() {
        0 if messages.is_absent() => Err(messages.missing()),
        0 => Err(messages.invalid("must hold at least one message")),
        _ => messages.items()?.map(|item| message(&item)).collect(),
    }
}

fn message(message: &Field) -> Result<Message, ApiError> {
    let role = message.get("role")?;
    let role = match role.required_string()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(role.invalid("must be system, developer, user, assistant or tool")),
    };
    let text = |key| Ok::<_, ApiError>(message.get(key)?.string()?.map(String::from));
    let tool_calls = message.get("tool_calls")?.items()?.map(|call| tool_call(&call)).collect::<Result<_, _>>()?;
    Ok(Message {
        role,
        content: content(&message.get("content")?, role)?,
        name: text("name")?,
        reasoning: text("reasoning_content")?.or(text("reasoning")?),
        tool_calls,
        tool_call_id: text("tool_call_id")?,
    })
}

/// Parts are joined as they are, so that text gives the same tokens however it is cut.
fn content(content: &Field, role: Role) -> Result<String, ApiError> {
    match content.value() {
        Value::String(text) => Ok(text.clone()),
        Value::Null | Value::Array(_) => content.items()?.map(|item| part(&item, role)).collect(),
        _ => Err(content.expected("a string or an array of parts")),
    }
}

fn part<'a>(part: &Field<'a>, role: Role) -> Result<&'a str, ApiError> {
    if let Value::String(text) = part.value() {
        return Ok(text);
    }
    match part.get("type")?.string()? {
        None | Some("text" | "input_text" | "output_text") => part.get("text")?.required_string(),
        Some("refusal") => part.get("refusal")?.required_string(),
        Some(_) if role == Role::Tool => Ok(PLACEHOLDER),
        Some(_) if role == Role::Assistant => Ok(""),
        Some(_) => Err(part.unsupported("this model reads only parts of the type `text`")),
    }
}

fn tool_call(call: &Field) -> Result<ToolCall, ApiError> {
    let function = call.get("function")?;
    let arguments = function.get("arguments")?;
    Ok(ToolCall {
        id: call.get("id")?.string()?.map(String::from),
        name: function.get("name")?.required_string()?.into(),
        arguments: match arguments.value() {
            object @ Value::Object(_) => object.clone(),
            _ => ToolCall::parse_arguments(arguments.string()?.unwrap_or_default()),
        },
    })
}

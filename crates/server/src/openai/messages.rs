//! Reads OpenAI's messages into the one form that templates see.

use dalsegno_runtime::{Message, Role, ToolCall};
use serde_json::Value;

use super::tools;
use crate::error::ApiError;
use crate::history;
use crate::json::Field;

/// The `messages` of a chat completion.
pub fn parse(field: &Field) -> Result<Vec<Message>, ApiError> {
    let begun = history::has_begun(field)?;
    match field.items()?.len() {
        0 if field.is_absent() => Err(field.missing()),
        0 => Err(field.invalid("must hold at least one message")),
        _ => field.items()?.map(|item| message(&item, begun)).collect(),
    }
}

/// `begun` says whether the model has answered before.
pub fn message(message: &Field, begun: bool) -> Result<Message, ApiError> {
    let role = message.get("role")?;
    let role = match role.required_string()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(role.invalid("must be system, developer, user, assistant or tool")),
    };
    let text = |key| Ok::<_, ApiError>(message.get(key)?.string()?.filter(|text| !text.is_empty()).map(String::from));
    let (calls, function_call) = (message.get("tool_calls")?, message.get("function_call")?);
    let calls = calls.items()?.chain([function_call]).filter(|call| !call.is_absent());
    Ok(Message {
        role,
        content: content(&message.get("content")?, role, begun)?,
        name: text("name")?,
        reasoning: text("reasoning_content")?.or(text("reasoning")?),
        tool_calls: calls.map(|call| tool_call(&call)).collect::<Result<_, _>>()?,
        tool_call_id: text("tool_call_id")?,
    })
}

/// Parts are joined as they are, so that text gives the same tokens however it is cut.
pub fn content(content: &Field, role: Role, begun: bool) -> Result<String, ApiError> {
    let other = |part: &Field| match role {
        Role::Assistant => Ok(""),
        _ => history::attachment(part, begun || role == Role::Tool),
    };
    match content.value() {
        Value::String(text) => Ok(text.clone()),
        Value::Null | Value::Array(_) => {
            content.items()?.map(|part| text(&part)?.map_or_else(|| other(&part), Ok)).collect()
        }
        _ => Err(content.expected("a string or an array of parts")),
    }
}

/// `None` for a part that is not text.
fn text<'a>(part: &Field<'a>) -> Result<Option<&'a str>, ApiError> {
    if let Value::String(text) = part.value() {
        return Ok(Some(text));
    }
    match part.get("type")?.string()? {
        None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => {
            part.get("text")?.required_string().map(Some)
        }
        Some("refusal") => part.get("refusal")?.required_string().map(Some),
        Some(_) => Ok(None),
    }
}

fn tool_call(call: &Field) -> Result<ToolCall, ApiError> {
    let (kind, details) = tools::unwrap(call)?;
    let id = call.get("id")?.string()?.map(String::from);
    Ok(ToolCall { id, name: tools::name(&details)?, arguments: arguments(&details, kind == "custom")? })
}

/// The arguments of a call, whole or cut short.
pub fn arguments(details: &Field, free_text: bool) -> Result<Value, ApiError> {
    if free_text {
        return Ok(ToolCall::text_arguments(details.get("input")?.string()?.unwrap_or_default()));
    }
    Ok(history::arguments(&details.get("arguments")?))
}

//! Reads `system` and `messages`. Blocks of text are joined as they are, so that text gives the same tokens however it
//! is cut.

use dalsegno_runtime::{Message, Role, ToolCall};
use serde_json::Value;

use crate::error::ApiError;
use crate::history;
use crate::json::Field;

/// Claude Code begins its system prompt with such a line. It differs between conversations, so none could share a
/// cached prefix with another.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// What the model sees of a tool that failed without a word.
const SILENT_ERROR: &str = "[error]";

pub fn parse(system: &Field, turns: &Field) -> Result<Vec<Message>, ApiError> {
    let mut messages = Vec::new();
    let instructions = instructions(system)?;
    if !instructions.is_empty() {
        messages.push(Message::new(Role::System, instructions));
    }
    match turns.items()?.len() {
        0 if turns.is_absent() => return Err(turns.missing()),
        0 => return Err(turns.invalid("must hold at least one message")),
        _ => {}
    }
    let begun = history::has_begun(turns)?;
    for turn in turns.items()? {
        let (role, content) = (turn.get("role")?, turn.get("content")?);
        match role.required_string()? {
            "system" => messages.push(Message::new(Role::System, self::instructions(&content)?)),
            "user" => user(&content, begun, &mut messages)?,
            "assistant" => messages.push(assistant(&content)?),
            _ => return Err(role.invalid("must be user, assistant or system")),
        }
    }
    Ok(messages)
}

/// Content as a list of blocks, of which a string is one.
fn blocks<'a>(content: &Field<'a>) -> Result<Vec<Field<'a>>, ApiError> {
    match content.value() {
        Value::String(_) => Ok(vec![content.clone()]),
        Value::Null | Value::Array(_) => Ok(content.items()?.collect()),
        _ => Err(content.expected("a string or an array of blocks")),
    }
}

fn kind<'a>(block: &Field<'a>) -> Result<&'a str, ApiError> {
    if block.value().is_string() { Ok("text") } else { Ok(block.get("type")?.string()?.unwrap_or("text")) }
}

/// The text in a block, or `None` if it holds something else.
fn text(block: &Field) -> Result<Option<String>, ApiError> {
    let string = |field: Field| Ok(Some(field.string()?.unwrap_or_default().into()));
    match kind(block)? {
        _ if block.value().is_string() => string(block.clone()),
        "text" => string(block.get("text")?),
        "tool_reference" => string(block.get("tool_name")?),
        "search_result" => joined(&block.get("content")?).map(Some),
        "document" => match block.get("source")? {
            source if kind(&source)? == "text" => string(source.get("data")?),
            source if kind(&source)? == "content" => joined(&source.get("content")?).map(Some),
            _ => Ok(None),
        },
        _ => Ok(None),
    }
}

fn text_or_attachment(block: &Field, begun: bool) -> Result<String, ApiError> {
    text(block)?.map_or_else(|| history::attachment(block, begun).map(String::from), Ok)
}

/// Content that a tool gave, which is never refused for what it holds.
fn joined(content: &Field) -> Result<String, ApiError> {
    blocks(content)?.iter().map(|block| text_or_attachment(block, true)).collect()
}

/// Blocks that are not text steer Anthropic's own servers.
fn instructions(content: &Field) -> Result<String, ApiError> {
    let mut instructions = String::new();
    for block in blocks(content)? {
        let text = text(&block)?.unwrap_or_default();
        instructions += match text.strip_prefix(BILLING_LINE) {
            Some(line) => line.split_once('\n').map_or("", |(_, rest)| rest),
            None => &text,
        };
    }
    Ok(instructions)
}

/// Each tool result becomes a message of its own. They come first, as templates want them right after their calls.
fn user(content: &Field, begun: bool, messages: &mut Vec<Message>) -> Result<(), ApiError> {
    let (mut said, before) = (String::new(), messages.len());
    for block in blocks(content)? {
        if kind(&block)? != "tool_result" {
            said += &text_or_attachment(&block, begun)?;
            continue;
        }
        let mut result = Message::new(Role::Tool, joined(&block.get("content")?)?);
        if block.get("is_error")?.flag()? && result.content.is_empty() {
            result.content = SILENT_ERROR.into();
        }
        result.tool_call_id = block.get("tool_use_id")?.string()?.map(String::from);
        messages.push(result);
    }
    if !said.is_empty() || messages.len() == before {
        messages.push(Message::new(Role::User, said));
    }
    Ok(())
}

/// Blocks that only Anthropic's models could read, such as redacted thinking and the work of hosted tools, are left out.
fn assistant(content: &Field) -> Result<Message, ApiError> {
    let mut message = Message::new(Role::Assistant, "");
    for block in blocks(content)? {
        match kind(&block)? {
            "thinking" => {
                *message.reasoning.get_or_insert_default() += block.get("thinking")?.string()?.unwrap_or_default();
            }
            "tool_use" => message.tool_calls.push(ToolCall {
                id: block.get("id")?.string()?.map(String::from),
                name: block.get("name")?.required_string()?.into(),
                arguments: history::arguments(&block.get("input")?),
            }),
            _ => message.content += &text(&block)?.unwrap_or_default(),
        }
    }
    Ok(message)
}

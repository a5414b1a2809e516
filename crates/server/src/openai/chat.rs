//! `/v1/chat/completions`.

use dalsegno_runtime::{Conversation, MAX_TOP_LOGPROBS, Model, Prompt, Step, Token};
use serde_json::{Value, json};

use super::messages;
use super::reply::Route;
use super::request::{self, Form};
use crate::error::ApiError;
use crate::generation::Ask;
use crate::json::Field;

pub struct Chat;

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn parse(body: &Field) -> Result<(Ask, Form), ApiError> {
        let messages = messages::parse(&body.get("messages")?)?;
        check_tools(&body.get("tools")?, &body.get("tool_choice")?)?;
        check_tools(&body.get("functions")?, &body.get("function_call")?)?;
        let modalities = body.get("modalities")?;
        if modalities.items()?.any(|modality| modality.value() != "text") {
            return Err(modalities.unsupported("models give only text"));
        }

        let mut template_kwargs = body.get("chat_template_kwargs")?.object()?.cloned().unwrap_or_default();
        if let Some(effort) = body.get("reasoning_effort")?.string()? {
            template_kwargs.entry("reasoning_effort").or_insert(effort.into());
        }
        let conversation = Conversation { messages, template_kwargs, ..Conversation::default() };

        let top_logprobs = body.get("top_logprobs")?;
        let alternatives = top_logprobs.count(0, MAX_TOP_LOGPROBS)?.unwrap_or(0);
        let logprobs = body.get("logprobs")?.flag()?;
        if alternatives > 0 && !logprobs {
            return Err(top_logprobs.invalid("needs `logprobs` to be true"));
        }
        request::parse(body, vec![("messages".into(), Prompt::Chat(conversation))], logprobs.then_some(alternatives))
    }

    fn content(text: String) -> (&'static str, Value) {
        ("message", json!({"role": "assistant", "content": text, "refusal": null}))
    }

    fn delta(text: String) -> (&'static str, Value) {
        ("delta", if text.is_empty() { json!({}) } else { json!({"content": text}) })
    }

    fn opening() -> Option<(&'static str, Value)> {
        Some(("delta", json!({"role": "assistant", "content": ""})))
    }

    fn logprobs(model: &Model, steps: &[Step]) -> Value {
        let entry = |&(token, logprob): &(Token, f32)| {
            let bytes = model.token_bytes(token);
            json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
        };
        let content = steps.iter().filter_map(|step| {
            let logprobs = step.logprobs.as_ref()?;
            let mut chosen = entry(&(step.token, logprobs.chosen));
            chosen["top_logprobs"] = logprobs.top.iter().map(entry).collect();
            Some(chosen)
        });
        json!({"content": content.collect::<Value>(), "refusal": null})
    }
}

/// Refuses a request whose reply might have to be a tool call.
fn check_tools(tools: &Field, choice: &Field) -> Result<(), ApiError> {
    const REASON: &str = "this release has no tool calls";
    let offered = tools.items()?.len() > 0;
    match choice.value() {
        none if none == "none" => Ok(()),
        _ if offered => Err(tools.unsupported(REASON)),
        auto if auto.is_null() || auto == "auto" => Ok(()),
        _ => Err(choice.unsupported(REASON)),
    }
}

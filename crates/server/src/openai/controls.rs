//! What chat completions and Responses both say about a conversation, beside its messages and tools.
//!
//! OpenAI has no switch or budget for reasoning, so those are read as other servers spell them.

use dalsegno_runtime::{Conversation, Message, Reasoning, Tool};

use super::tools;
use crate::error::ApiError;
use crate::json::Field;
use crate::options;

pub fn conversation(body: &Field, messages: Vec<Message>, tools: Vec<Tool>) -> Result<Conversation, ApiError> {
    Ok(Conversation {
        messages,
        tools,
        tool_choice: tools::choice(&body.get("tool_choice")?)?,
        parallel_tool_calls: body.get("parallel_tool_calls")?.switch()?,
        reasoning: reasoning(body)?,
        continue_final_message: body.get("continue_final_message")?.flag()?,
        template_kwargs: body.get("chat_template_kwargs")?.object()?.cloned().unwrap_or_default(),
    })
}

fn reasoning(body: &Field) -> Result<Reasoning, ApiError> {
    let mut reasoning = options::effort(&first(body, &["reasoning_effort", "reasoning.effort"])?)?;
    let thinking = body.get("thinking")?.get("type")?.string()?.map(|kind| kind != "disabled");
    let enabled = first(body, &["reasoning.enabled", "enable_thinking"])?.switch()?;
    reasoning.enabled = enabled.or(thinking).or(reasoning.enabled);

    let spellings = [
        "reasoning_budget",
        "reasoning.max_tokens",
        "thinking.budget_tokens",
        "thinking_budget",
        "thinking_budget_tokens",
        "thinking_token_budget",
    ];
    // -1 is no budget.
    let budget = first(body, &spellings)?.integer(-1, usize::MAX as i128)?;
    reasoning.budget = budget.and_then(|budget| budget.try_into().ok());
    Ok(reasoning)
}

/// The first of some dotted paths that holds anything, or else an absent field.
fn first<'a>(body: &Field<'a>, paths: &[&str]) -> Result<Field<'a>, ApiError> {
    let mut field = body.clone();
    for path in paths {
        field = path.split('.').try_fold(body.clone(), |field, key| field.get(key))?;
        if !field.is_absent() {
            break;
        }
    }
    Ok(field)
}

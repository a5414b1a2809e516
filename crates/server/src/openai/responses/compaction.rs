//! Compaction: the model sums a conversation up, and a `compaction` item then stands for all but what its users said.
//!
//! The summary is asked for in a last message, below the same instructions and tools, so that the conversation comes
//! from the cache. The item holds it as plain text, so any server can take it back and nothing has to be stored.

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use dalsegno_runtime::{Conversation, End, Finish, Message, Role, ToolChoice};
use serde_json::{Value, json};

use super::request::{Purpose, Request};
use super::store::{Item, ItemText};
use super::stored::spell_out;
use super::writer::ResponseWriter;
use crate::call::Call;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::generation_request::GenerationRequest;
use crate::lazy::Lazy;
use crate::support::new_id;

/// The type of the last input item of a response that compacts.
pub const TRIGGER: &str = "compaction_trigger";

/// Starts the `encrypted_content` of an item. Clients keep such items, so another form needs another tag.
const SUMMARY_TAG: &str = "summary-1:";

const INSTRUCTION: &str = "This conversation is about to be replaced by a summary, from which you will carry on. Write \
    that summary now. Say what the user wants, what has been done and found, what was decided, and what is left to do. \
    Keep the names, paths, commands and figures that you will need. Be brief, call no tool, and write nothing else.";

const PREFACE: &str = "Earlier turns of this conversation were replaced by this summary. Carry on from it.";

/// The summary and the users' messages may each take this part of the context.
const CONTEXT_PART: usize = 4;

/// A summary that the end of the context cuts is of no use with fewer tokens.
const LEAST_TOKENS: usize = 256;

/// Bytes in a usual token.
const TOKEN_BYTES: usize = 4;

/// Turns a conversation into the request for its summary.
pub fn ask_for_summary(conversation: &mut Conversation) {
    conversation.messages.push(Message::new(Role::User, INSTRUCTION));
    conversation.tool_choice = ToolChoice::None;
    conversation.continue_final_message = false;
}

/// What the model sees of an item, if Dalsegno made it.
pub fn message(encrypted_content: &str) -> Option<Message> {
    let summary = encrypted_content.strip_prefix(SUMMARY_TAG)?;
    Some(Message::new(Role::User, format!("{PREFACE}\n\n{summary}")))
}

/// Bounds the summary, and leaves the request only the items that outlast it: instructions, and the newest of the
/// users' messages.
pub async fn fit(call: &Call, ask: &mut GenerationRequest, request: &mut Request) -> Result<(), ApiError> {
    let tokens = call.state.model(ask.model.as_deref()).await?.context / CONTEXT_PART;
    ask.default_max_tokens = Some(tokens.max(1));
    let mut room = tokens * TOKEN_BYTES;
    let mut outlasts = |item: &ItemText| match item.author {
        Some(Role::System) => true,
        Some(Role::User) => room.checked_sub(item.json.len()).inspect(|&left| room = left).is_some(),
        _ => false,
    };
    request.items.reverse();
    request.items.retain(&mut outlasts);
    request.items.reverse();
    Ok(())
}

/// Refuses a summary for which the conversation left next to no room.
pub fn check_room(end: &End, context: usize) -> Result<(), ApiError> {
    let room = context.saturating_sub(end.usage.prompt_tokens);
    if end.finish == Finish::Length && room < LEAST_TOKENS && end.usage.completion_tokens >= room {
        let problem = format!("leaves only {room} of the context's {context} tokens for a summary");
        return Err(ApiError::field("context_length_exceeded", "input", problem));
    }
    Ok(())
}

/// The `compaction` item that is being generated.
pub struct Summary {
    id: String,
    text: String,
}

impl Summary {
    pub fn new() -> Self {
        Self { id: new_id("cmp_"), text: String::new() }
    }

    /// Adds text, and gives its events.
    pub fn delta(&mut self, text: &str) -> Vec<Value> {
        let item = json!({"type": "compaction", "id": self.id, "encrypted_content": ""});
        let is_first = self.text.is_empty() && !text.is_empty();
        let added = is_first.then(|| json!({"type": "response.output_item.added", "item": item}));
        self.text += text;
        let progress =
            (!text.is_empty()).then(|| json!({"type": "response.compaction.compacting", "item_id": self.id}));
        added.into_iter().chain(progress).collect()
    }

    /// Without a summary the client must keep its conversation, so that is a failure.
    pub fn into_item(self) -> Result<Value, ApiError> {
        let text = self.text.trim();
        if text.is_empty() {
            let message = "the model wrote no summary; try again, with more room in the context or less reasoning";
            return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", message));
        }
        Ok(json!({"type": "compaction", "id": self.id, "encrypted_content": format!("{SUMMARY_TAG}{text}")}))
    }
}

/// `POST /v1/responses/compact`.
pub async fn compact(mut call: Call, body: Body) -> Result<Response, ApiError> {
    let (mut ask, request) = super::read(&call, body, Purpose::Compaction).await?;
    let request = super::begin(&mut call, &mut ask, request).await?;
    let mut generation = Generation::start(call, request.id.clone(), ask).await?;
    let mut response = ResponseWriter::new(request.clone()).finish(&mut generation).await?;
    let Some(summary) = response["output"].get_mut(0).map(Value::take) else {
        return Err(ApiError::new(StatusCode::CONFLICT, "cancelled", "the compaction was cancelled"));
    };
    let head = json!({
        "id": request.id,
        "object": "response.compaction",
        "created_at": response["created_at"],
        "usage": response["usage"],
        "seed": response["seed"],
    });
    let retained = (0..request.items.len()).filter_map(move |index| {
        let ItemText { id, json, .. } = &request.items[index];
        Item::parse(id.clone().unwrap_or_else(|| new_id("msg_")), json).ok().map(spell_out)
    });
    Ok(Lazy::object(&head, [("output", Lazy::array(retained.chain([summary])))]).respond(generation))
}

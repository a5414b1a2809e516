//! A caller's view of the store, the routes that read and delete what it holds, and the sweep of what has expired.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::Response;
use dalsegno_runtime::ConversationId;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::store::{self, Hash, Item, ItemText, Owner, Store, StoreError, Stored};
use crate::admission::{Permit, PermitKind};
use crate::body::JsonShape;
use crate::call::Call;
use crate::conversations;
use crate::error::ApiError;
use crate::lazy::Lazy;
use crate::state::State;
use crate::support::{blocking, on_own_thread};

/// Items in a page, by default and at most, as at OpenAI.
const PAGE: usize = 20;
const MAX_PAGE: usize = 100;

/// The least and the most time between two sweeps. Each that finds something reads the names in the cache's folder.
const SWEEP_REST: Duration = Duration::from_secs(1);
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

/// The forms that what is read from the store takes at once: as a tree, as messages or a page, and as text again.
const COPIES: usize = 3;

type Id = Result<Path<String>, PathRejection>;
type Parameters = Query<HashMap<String, String>>;

/// The responses of one key. Calls that give a result from the store block.
#[derive(Clone)]
pub struct ScopedStore {
    store: Arc<Store>,
    owner: Owner,
    /// For what one request has read from the store, or keeps for it.
    memory: Arc<Permit>,
}

impl ScopedStore {
    pub fn new(call: &Call) -> Self {
        let memory = Arc::new(call.state.admission.empty(PermitKind::Request));
        Self { store: call.state.responses.clone(), owner: call.caller.scope(), memory }
    }

    pub fn is_locked(&self) -> bool {
        self.store.is_locked()
    }

    pub fn hashes(&self, items: &[ItemText]) -> Vec<Hash> {
        store::hashes(&self.owner, items)
    }

    /// The conversation of a response that is about to run. If it is never stored, no client will delete it, so it is
    /// tied to items that are or may be. The reply does not wait for that.
    pub fn begin(&self, id: &str, history: Vec<Hash>) -> ConversationId {
        let (scoped, own) = (self.clone(), id.to_owned());
        let note = move || drop(scoped.report(scoped.store.note_continuation(&scoped.owner, &own, &history)));
        drop(thread::Builder::new().spawn(note));
        conversations::of_response(&self.owner, id)
    }

    /// Says whether it was kept. A full disk or a read-only home does not cost the client its reply.
    pub fn save<'a>(&self, id: &str, items: impl IntoIterator<Item = &'a ItemText>, response: &str) -> bool {
        self.report(self.store.save(&self.owner, id, items, response)).is_ok()
    }

    pub fn load(&self, id: &str) -> Result<Option<Stored>, ApiError> {
        let mut room = Ok(());
        let stored = self.store.load(&self.owner, id, |json| self.admit(json, &mut room));
        room.and(self.report(stored))
    }

    pub fn item(&self, id: &str) -> Result<Option<Item>, ApiError> {
        let mut room = Ok(());
        let item = self.store.item(&self.owner, id, |json| self.admit(json, &mut room));
        room.and(self.report(item))
    }

    /// Parses items that were kept elsewhere, if there is room.
    pub fn parse_all(&self, items: &[ItemText]) -> Option<Vec<Item>> {
        let parse = |item: &ItemText| match self.admit(&item.json, &mut Ok(())) {
            true => Item::parse(String::new(), &item.json).ok(),
            false => None,
        };
        items.iter().map(parse).collect()
    }

    /// Reserves the memory to parse stored JSON, and says whether there was `room`.
    fn admit(&self, json: &str, room: &mut Result<(), ApiError>) -> bool {
        *room = self.memory.try_resize(self.memory.bytes() + COPIES * JsonShape::of(json.as_bytes()).parsed_bytes());
        room.is_ok()
    }

    /// From now on the request holds one form of what it has read, and `bytes` more.
    pub fn keep(&self, bytes: usize) -> Result<(), ApiError> {
        self.memory.try_resize(self.memory.bytes() / COPIES + bytes)
    }

    fn report<T>(&self, result: Result<T, StoreError>) -> Result<T, ApiError> {
        result.map_err(|error| {
            let place = self.store.path().map(|path| format!(" in {}", path.display())).unwrap_or_default();
            tracing::warn!("responses cannot be stored{place}: {error}");
            let message = "stored responses are out of reach; see the server's log";
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "store_failed", message)
        })
    }
}

/// Answers with the JSON that `work` makes of the response that a path names. Another key's response is as unknown as
/// any other.
async fn find(
    call: Call,
    id: Id,
    work: impl FnOnce(&ScopedStore, &str) -> Result<Option<String>, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let scoped = ScopedStore::new(&call);
    let _reader = call.state.responses.reader.lock().await;
    blocking(move || {
        let json = work(&scoped, &id)?.ok_or_else(|| not_found(&id))?;
        scoped.memory.try_resize(json.len())?;
        Ok(Lazy::raw(json).respond(scoped))
    })
    .await?
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", format!("no response `{id:.200}` is stored"))
}

/// `GET /v1/responses/{id}`.
pub async fn retrieve(call: Call, id: Id, Query(query): Parameters) -> Result<Response, ApiError> {
    if query.get("stream").is_some_and(|stream| stream == "true") {
        return Err(ApiError::field("unsupported_parameter", "stream", "cannot be honoured: events are not stored"));
    }
    find(call, id, |scoped, id| scoped.report(scoped.store.response(&scoped.owner, id))).await
}

/// `DELETE /v1/responses/{id}`.
pub async fn delete(call: Call, id: Id) -> Result<Json<Value>, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let (scoped, wanted) = (ScopedStore::new(&call), id.clone());
    let was_stored = on_own_thread(move || scoped.report(scoped.store.delete(&scoped.owner, &wanted))).await??;
    // One that failed or was cancelled is not stored, but has been in the cache.
    sweep(&call.state, Some(conversations::of_response(&call.caller.scope(), &id))).await?;
    let deleted = was_stored.then(|| Json(json!({"id": id, "object": "response", "deleted": true})));
    deleted.ok_or_else(|| not_found(&id))
}

/// Erases responses as they expire or are pushed out, and those that a stopped server left half erased.
pub async fn sweep_responses(state: Arc<State>) {
    let mut has_failed = false;
    loop {
        let swept = sweep(&state, None).await;
        if let Some(error) = swept.as_ref().err().filter(|_| !has_failed) {
            tracing::warn!("{}", error.message);
        }
        has_failed = swept.is_err();
        sleep(SWEEP_REST).await;
        let _ = timeout(SWEEP_PERIOD, state.responses.due.notified()).await;
    }
}

/// Purges the cache of the responses that have left the store, and of `also`. If the store cannot be used just now,
/// its list waits for the next sweep.
async fn sweep(state: &State, also: Option<ConversationId>) -> Result<(), ApiError> {
    let (reader, writer) = (state.responses.clone(), state.responses.clone());
    let deleted = on_own_thread(move || reader.deleted()).await?.unwrap_or_default();
    if also.is_some() || !deleted.is_empty() {
        let ids = deleted.iter().map(|(owner, id)| conversations::of_response(owner, id));
        conversations::purge(state, ids.chain(also).collect()).await?;
    }
    if !deleted.is_empty() {
        let _ = on_own_thread(move || writer.note_purged(&deleted)).await?;
    }
    Ok(())
}

/// `GET /v1/responses/{id}/input_items`.
pub async fn input_items(call: Call, id: Id, Query(query): Parameters) -> Result<Response, ApiError> {
    find(call, id, move |scoped, id| scoped.load(id)?.map(|stored| page(stored, &query)).transpose()).await
}

fn page(Stored { response, mut items }: Stored, query: &HashMap<String, String>) -> Result<String, ApiError> {
    let invalid = |name, problem: &str| ApiError::field("invalid_value", name, problem);
    items.truncate(items.len().saturating_sub(response["output"].as_array().map_or(0, Vec::len)));
    match query.get("order").map(String::as_str) {
        Some("asc") => {}
        None | Some("desc") => items.reverse(),
        Some(_) => return Err(invalid("order", "must be asc or desc")),
    }
    if let Some(after) = query.get("after") {
        // The last match, so that paging ends even if a client gave two items one id.
        let seen = items.iter().rposition(|item| item.id == *after);
        items.drain(..=seen.ok_or_else(|| invalid("after", "names no item of this response's input"))?);
    }
    let limit = query.get("limit").map_or(Some(PAGE), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_PAGE).contains(limit));
    let limit = limit.ok_or_else(|| invalid("limit", &format!("must be from 1 to {MAX_PAGE}")))?;
    let has_more = items.len() > limit;
    let data: Vec<Value> = items.into_iter().take(limit).map(spell_out).collect();
    let [first, last] = [data.first(), data.last()].map(|item| item.map(|item| item["id"].clone()));
    Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}).to_string())
}

/// Fills in what a request may leave out of an item, but a list may not.
pub fn spell_out(Item { id, value: mut item, .. }: Item) -> Value {
    item["id"] = id.into();
    for (key, default) in [("type", "message"), ("status", "completed")] {
        if item[key].is_null() {
            item[key] = default.into();
        }
    }
    if let Some(text) = item["content"].as_str() {
        item["content"] = match item["role"] == "assistant" {
            true => json!([{"type": "output_text", "text": text, "annotations": []}]),
            false => json!([{"type": "input_text", "text": text}]),
        };
    }
    item
}

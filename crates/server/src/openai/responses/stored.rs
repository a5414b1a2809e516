//! A caller's view of the store, and the routes that read and delete what it holds.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::store::{Item, Owner, Store, StoreError, Stored};
use crate::call::Call;
use crate::error::ApiError;
use crate::support::blocking;

/// Items in a page, by default and at most, as at OpenAI.
const PAGE: usize = 20;
const MAX_PAGE: usize = 100;

type Id = Result<Path<String>, PathRejection>;
type Parameters = Query<HashMap<String, String>>;

/// The responses of one key. Every call blocks.
pub struct Shelf {
    store: Arc<Store>,
    owner: Owner,
}

impl Shelf {
    pub fn new(call: &Call) -> Self {
        Self { store: call.state.responses.clone(), owner: call.caller.scope() }
    }

    /// Says whether it was kept. A full disk or a read-only home does not cost the client its reply.
    pub fn save(&self, id: &str, input: &[Value], response: &Value) -> bool {
        self.report(self.store.save(&self.owner, id, input, response)).is_ok()
    }

    pub fn load(&self, id: &str) -> Result<Option<Stored>, ApiError> {
        self.report(self.store.load(&self.owner, id))
    }

    pub fn item(&self, id: &str) -> Result<Option<Item>, ApiError> {
        self.report(self.store.item(&self.owner, id))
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

/// Runs `work` on the response that a path names. Another key's response is as unknown as any other.
async fn find(
    call: Call,
    id: Id,
    work: impl FnOnce(&Shelf, &str) -> Result<Option<Value>, ApiError> + Send + 'static,
) -> Result<Json<Value>, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let message = format!("no response `{id:.200}` is stored");
    let found = blocking(move || work(&Shelf::new(&call), &id)).await??;
    found.map(Json).ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "response_not_found", message))
}

/// `GET /v1/responses/{id}`.
pub async fn retrieve(call: Call, id: Id, Query(query): Parameters) -> Result<Json<Value>, ApiError> {
    if query.get("stream").is_some_and(|stream| stream == "true") {
        return Err(ApiError::field("unsupported_parameter", "stream", "cannot be honoured: events are not stored"));
    }
    find(call, id, |shelf, id| Ok(shelf.load(id)?.map(|stored| stored.response))).await
}

/// `DELETE /v1/responses/{id}`.
pub async fn delete(call: Call, id: Id) -> Result<Json<Value>, ApiError> {
    find(call, id, |shelf, id| {
        let deleted = shelf.report(shelf.store.delete(&shelf.owner, id))?;
        Ok(deleted.then(|| json!({"id": id, "object": "response", "deleted": true})))
    })
    .await
}

/// `GET /v1/responses/{id}/input_items`.
pub async fn input_items(call: Call, id: Id, Query(query): Parameters) -> Result<Json<Value>, ApiError> {
    find(call, id, move |shelf, id| shelf.load(id)?.map(|stored| page(stored, &query)).transpose()).await
}

fn page(Stored { response, mut items }: Stored, query: &HashMap<String, String>) -> Result<Value, ApiError> {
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
    Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}))
}

/// Fills in what a request may leave out of an item, but a list may not.
fn spell_out(Item { id, value: mut item, .. }: Item) -> Value {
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

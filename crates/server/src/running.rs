//! The requests that are running or waiting, by the id that their client got, and the route that cancels one.
//!
//! Cancelling reaches the engine directly, so it frees a stream even if its client has stopped reading.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use dalsegno_runtime::{EngineError, Event, Reply, Watch};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::call::Admin;
use crate::error::ApiError;
use crate::support::{blocking, lock};

/// The registry.
#[derive(Clone, Default)]
pub struct Running(Arc<Mutex<HashMap<String, RunState>>>);

enum RunState {
    /// Its prompt is not with the engine yet, but a keep-alive may have told the client its id.
    Starting(Arc<Notify>),
    Started(Vec<SharedReply>),
    Cancelled,
}

/// A request's entry, for as long as this lives.
pub struct Registration {
    running: Running,
    id: String,
    cancelled: Arc<Notify>,
}

impl Running {
    pub fn register(&self, id: String) -> Registration {
        let cancelled = Arc::new(Notify::new());
        lock(&self.0).insert(id.clone(), RunState::Starting(cancelled.clone()));
        Registration { running: self.clone(), id, cancelled }
    }

    /// Ends every choice of a request. Says whether there is such a request. It may block.
    pub fn cancel(&self, id: &str) -> bool {
        let stage = lock(&self.0).get_mut(id).map(|stage| mem::replace(stage, RunState::Cancelled));
        match &stage {
            Some(RunState::Starting(cancelled)) => cancelled.notify_one(),
            Some(RunState::Started(choices)) => cancel_all(choices),
            _ => {}
        }
        stage.is_some()
    }
}

impl Registration {
    /// Waits for a cancellation that comes before the choices have started.
    pub async fn cancelled(&self) {
        self.cancelled.notified().await;
    }

    /// Names the choices that have started, and ends them if the request was cancelled meanwhile.
    pub fn attach(&self, choices: Vec<SharedReply>) {
        match lock(&self.running.0).get_mut(&self.id) {
            Some(stage @ RunState::Starting(_)) => *stage = RunState::Started(choices),
            _ => cancel_all(&choices),
        }
    }
}

/// Goes backwards, so that no waiting choice takes the place that a running one leaves.
fn cancel_all(choices: &[SharedReply]) {
    for choice in choices.iter().rev() {
        let (reply, reader) = &mut *lock(&choice.0);
        reply.cancel();
        reader.wake_by_ref();
    }
}

/// A reply that one task reads and another may cancel, with the reader to wake if so.
#[derive(Clone)]
pub struct SharedReply(Arc<Mutex<(Reply, Waker)>>);

impl SharedReply {
    pub fn new(reply: Reply) -> Self {
        Self(Arc::new(Mutex::new((reply, Waker::noop().clone()))))
    }

    pub fn watch(&self) -> Watch {
        lock(&self.0).0.watch()
    }

    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Result<Event, EngineError>>> {
        let (reply, reader) = &mut *lock(&self.0);
        reader.clone_from(context.waker());
        reply.poll_next(context)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.running.0).remove(&self.id);
    }
}

/// `POST /v1/requests/{id}/cancel`.
pub async fn cancel(Admin(call): Admin, id: Result<Path<String>, PathRejection>) -> Result<Json<Value>, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let (running, wanted) = (call.state.running.clone(), id.clone());
    // Cancelling decodes the tokens that a stalled client has not read.
    if !blocking(move || running.cancel(&wanted)).await? {
        let message = format!("no request `{id:.200}` is running or waiting");
        return Err(ApiError::new(StatusCode::NOT_FOUND, "request_not_found", message));
    }
    Ok(Json(json!({"id": id, "object": "request", "status": "cancelled"})))
}

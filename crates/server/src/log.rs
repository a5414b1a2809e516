//! The one log line of a request, written when the last of its work ends. It never holds a prompt, a reply or a key.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::Request;
use axum::http::header::USER_AGENT;
use axum::http::{Method, StatusCode};
use serde_json::Value;

use crate::error::ApiError;

/// Collects what the line says. A streamed reply keeps a clone for as long as it runs.
#[derive(Clone)]
pub struct RequestLog(Arc<Line>);

struct Line {
    /// `None` for a message on a WebSocket.
    method: Option<Method>,
    path: String,
    client: Option<String>,
    error_body: fn(&ApiError) -> Value,
    started: Instant,
    status: OnceLock<StatusCode>,
    outcome: OnceLock<String>,
}

impl RequestLog {
    /// `error_body` is that of the request's dialect.
    pub fn new(request: &Request, error_body: fn(&ApiError) -> Value) -> Self {
        let client = request.headers().get(USER_AGENT).and_then(|agent| agent.to_str().ok());
        Self(Arc::new(Line {
            method: Some(request.method().clone()),
            // The query is left out because some clients put their key there.
            path: format!("{:.200}", request.uri().path()),
            client: client.map(|agent| format!("{agent:.200}")),
            error_body,
            started: Instant::now(),
            status: OnceLock::new(),
            outcome: OnceLock::new(),
        }))
    }

    /// The log of a message on the WebSocket that this request opened.
    pub fn for_message(&self) -> Self {
        Self(Arc::new(Line {
            method: None,
            path: self.0.path.clone(),
            client: self.0.client.clone(),
            error_body: self.0.error_body,
            started: Instant::now(),
            status: OnceLock::new(),
            outcome: OnceLock::new(),
        }))
    }

    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// What the client calls itself. It is not in the line.
    pub fn client(&self) -> Option<&str> {
        self.0.client.as_deref()
    }

    /// An error in the words that the client gets. They are not in the line.
    pub fn message(&self, error: &ApiError) -> String {
        let body = &(self.0.error_body)(error)["error"];
        body.as_str().or(body["message"].as_str()).unwrap_or_default().into()
    }

    pub fn seconds(&self) -> f64 {
        self.0.started.elapsed().as_secs_f64()
    }

    pub fn has_outcome(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    pub fn status(&self, status: StatusCode) {
        self.0.status.get_or_init(|| status);
    }

    pub fn failure(&self, error: &ApiError) {
        self.outcome(format!("error={}", error.code));
    }

    /// Says what came of the request. The first outcome stands.
    pub fn outcome(&self, outcome: String) {
        self.0.outcome.get_or_init(|| outcome);
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let status = self.status.get().map_or("disconnected", StatusCode::as_str);
        let method = self.method.as_ref().map_or("WS", Method::as_str);
        let mut line = format!("{method} {} {status} {:.3}s", self.path, self.started.elapsed().as_secs_f64());
        if let Some(outcome) = self.outcome.get() {
            let _ = write!(line, " {outcome}");
        }
        // An open dashboard asks several times a second, and so does a chat whose reply grows.
        let is_poll = (method == "GET" && (self.path.starts_with("/admin/") || self.path == "/metrics"))
            || self.path == "/admin/markdown";
        if is_poll && self.outcome.get().is_none() {
            tracing::debug!("{line}");
        } else {
            tracing::info!("{line}");
        }
    }
}

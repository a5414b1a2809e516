//! The one log line of a request, written when the last of its work ends. It never holds a prompt, a reply or a key.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::Request;
use axum::http::StatusCode;

use crate::error::ApiError;

/// Collects what the line says. A streamed reply keeps a clone for as long as it runs.
#[derive(Clone)]
pub struct RequestLog(Arc<Line>);

struct Line {
    request: String,
    started: Instant,
    status: OnceLock<StatusCode>,
    outcome: OnceLock<String>,
}

impl RequestLog {
    pub fn new(request: &Request) -> Self {
        // The query is left out because some clients put their key there.
        let request = format!("{} {:.200}", request.method(), request.uri().path());
        Self(Arc::new(Line { request, started: Instant::now(), status: OnceLock::new(), outcome: OnceLock::new() }))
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
        let mut line = format!("{} {status} {:.3}s", self.request, self.started.elapsed().as_secs_f64());
        if let Some(outcome) = self.outcome.get() {
            let _ = write!(line, " {outcome}");
        }
        tracing::info!("{line}");
    }
}

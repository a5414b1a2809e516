//! `GET /admin/requests`, `/admin/stats` and `/metrics`.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::live::Live;
use super::prometheus;
use super::record::Record;
use crate::call::Admin;
use crate::state::State;
use crate::support::lock;

/// The oldest of a long queue are the ones that run.
const LISTED: usize = 200;

pub fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/admin/requests", get(requests))
        .route("/admin/stats", get(stats))
        .route("/metrics", get(metrics))
}

async fn requests(Admin(call): Admin) -> Json<Value> {
    let books = lock(&call.state.monitor.books);
    let running: Vec<Record> = books.running.values().take(LISTED).map(Live::record).collect();
    let (unlisted, recent) = (books.running.len() - running.len(), books.recent.clone());
    drop(books);
    Json(json!({"running": running, "unlisted": unlisted, "recent": recent}))
}

async fn stats(Admin(call): Admin) -> Json<Value> {
    let monitor = &call.state.monitor;
    let usage = monitor.usage.with(|| lock(&monitor.books).totals.clone());
    let models: Value = usage.totals.0.iter().map(|(model, counts)| (model, counts.json())).collect();
    let samples = lock(&monitor.books).samples.kept.clone();
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_seconds": monitor.started.elapsed().as_secs_f64(),
        "samples": samples,
        "usage": {"since": usage.since, "total": usage.totals.sum().json(), "models": models},
    }))
}

async fn metrics(Admin(call): Admin) -> impl IntoResponse {
    let mut page = prometheus::Page::default();
    page.books(&lock(&call.state.monitor.books));
    call.state.pool.get().inspect(|pool| page.pool(pool));
    ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], page.text)
}

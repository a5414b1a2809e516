//! OpenAI's dialect: chat completions, text completions and the list of models.

mod chat;
mod completions;
mod messages;
mod reply;
mod request;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{self, Path};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::call::Call;
use crate::error::ApiError;
use crate::generation::{Generation, new_id};
use crate::state::{Served, State};
use crate::stream;
use reply::Route;

/// The routes below `/v1`.
pub fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/chat/completions", post(generate::<chat::Chat>))
        .route("/completions", post(generate::<completions::Completions>))
        .route("/models", get(list_models))
        .route("/models/{*id}", get(get_model))
}

async fn generate<R: Route>(call: Call, body: Body) -> Result<Response, ApiError> {
    let (ask, form) = call.read(body, R::parse).await?;
    let id = new_id(R::ID_PREFIX);
    if form.stream {
        return stream::respond(call, id.clone(), ask, reply::Objects::<R>::new(id, form)).await;
    }
    let generation = Generation::start(call, id.clone(), ask).await?;
    reply::Objects::<R>::new(id, form).whole(generation).await
}

async fn list_models(extract::State(state): extract::State<Arc<State>>) -> Json<Value> {
    let models: Vec<Value> = state.models.wait().await.iter().map(describe).collect();
    Json(json!({"object": "list", "data": models}))
}

async fn get_model(
    extract::State(state): extract::State<Arc<State>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|_| ApiError::field("invalid_value", "model", "must be UTF-8"))?;
    Ok(Json(describe(state.model(Some(&id)).await?)))
}

fn describe(served: &Served) -> Value {
    json!({
        "id": served.model.name(),
        "object": "model",
        "created": served.loaded_at,
        "owned_by": "dalsegno",
        "max_model_len": served.model.context(),
    })
}

/// An error in OpenAI's shape.
pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}

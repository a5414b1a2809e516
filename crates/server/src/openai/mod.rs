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
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::generation::{self, Generation};
use crate::log::RequestLog;
use crate::state::{Served, State};
use reply::Route;

/// The routes below `/v1`.
pub fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/chat/completions", post(generate::<chat::Chat>))
        .route("/completions", post(generate::<completions::Completions>))
        .route("/models", get(list_models))
        .route("/models/{*id}", get(get_model))
}

async fn generate<R: Route>(
    extract::State(state): extract::State<Arc<State>>,
    Extension(log): Extension<RequestLog>,
    body: Body,
) -> Result<Response, OpenAiError> {
    let (ask, form) = generation::read(body, R::parse).await?;
    let generation = Generation::start(&state, log, ask).await?;
    if form.stream {
        return Ok(reply::streamed::<R>(generation, form));
    }
    Ok(reply::whole::<R>(generation, form).await?)
}

async fn list_models(extract::State(state): extract::State<Arc<State>>) -> Json<Value> {
    let models: Vec<Value> = state.models.wait().await.iter().map(describe).collect();
    Json(json!({"object": "list", "data": models}))
}

async fn get_model(
    extract::State(state): extract::State<Arc<State>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, OpenAiError> {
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
pub struct OpenAiError(pub ApiError);

impl OpenAiError {
    fn body(&self) -> Value {
        let ApiError { status, code, param, message } = &self.0;
        let kind = match *status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }
}

impl From<ApiError> for OpenAiError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        let mut response = (self.0.status, Json(self.body())).into_response();
        match self.0.status {
            StatusCode::TOO_MANY_REQUESTS => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1)),
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            _ => None,
        };
        // For the request's log line.
        response.extensions_mut().insert(self.0);
        response
    }
}

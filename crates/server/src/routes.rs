//! The table of routes, and what every request passes on its way there: the guards, CORS and the log.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{self, ConnectInfo, Request};
use axum::http::header::{HOST, RETRY_AFTER, UPGRADE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use crate::admission::PermitKind;
use crate::call::Call;
use crate::connection::Surplus;
use crate::error::ApiError;
use crate::log::RequestLog;
use crate::state::State;
use crate::{
    access, admin, anthropic, conversations, infill, monitor, ollama, openai, openapi, properties, rerank, running,
    tokens, web,
};

type Shared = extract::State<Arc<State>>;

/// Every route but those of the web pages, without `/v1`.
pub fn api() -> Router<Arc<State>> {
    openai::routes()
        .route_layer(middleware::from_fn(anthropic::answer_for_models))
        .merge(anthropic::routes())
        .merge(ollama::routes())
        .merge(tokens::routes())
        .merge(admin::routes())
        .merge(monitor::routes())
        .route("/cache/conversations/{id}", delete(conversations::delete))
        .route("/openapi.json", get(openapi::document))
        .route("/infill", post(infill::infill))
        .route("/props", get(properties::props))
        .route("/tokenizer_info", get(properties::tokenizer_info))
        .route("/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/requests/{id}/cancel", post(running::cancel))
        .route("/health", get(health))
}

pub fn router(state: Arc<State>) -> Router {
    let api = api();
    // Clients disagree on whether a base URL includes `/v1`, so users end up with none or two.
    Router::new()
        .nest("/v1/v1", api.clone())
        .nest("/v1", api.clone())
        .merge(api)
        .merge(web::routes())
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(state.clone(), admit))
        .layer(access::cors())
        .layer(middleware::from_fn_with_state(state.clone(), check_site))
        .with_state(state)
}

/// How the client that sent this request expects an error to look.
fn error_shape(request: &Request) -> fn(&ApiError) -> Value {
    match request {
        _ if ollama::is_speaking(request) => ollama::error_body,
        _ if anthropic::is_speaking(request) => anthropic::error_body,
        _ => openai::error_body,
    }
}

/// The outermost layer: it refuses other sites before CORS can answer them, and logs and counts every response.
async fn check_site(extract::State(state): Shared, mut request: Request, next: Next) -> Response {
    // Health checks come from supervisors, and the pages' files go to browsers. Neither has a key or needs a log.
    let path = request.uri().path();
    let is_open = path.trim_start_matches("/v1") == "/health" || web::is_file(path);
    let shape = error_shape(&request);
    let log = (!is_open).then(|| RequestLog::new(&request, shape));
    let response = match state.access.check_site(request.headers()) {
        Ok(()) => {
            request.extensions_mut().insert(log.clone());
            next.run(request).await
        }
        Err(error) => {
            log.iter().for_each(|log| log.failure(&error));
            render(&error, shape)
        }
    };
    state.monitor.count_response(response.status());
    log.inspect(|log| log.status(response.status()));
    response
}

/// Checks the key, and gives any error the shape of the request's dialect.
async fn admit(
    extract::State(state): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Extension(log): Extension<Option<RequestLog>>,
    mut request: Request,
    next: Next,
) -> Response {
    let shape = error_shape(&request);
    let mut response = match &log {
        None => next.run(request).await,
        _ if request.extensions().get::<Surplus>().is_some() => ApiError::too_many_connections().into_response(),
        Some(log) => match state.access.identify(request.headers(), peer.ip()) {
            Err(error) => error.into_response(),
            Ok(caller) => {
                let conversation = conversations::of_request(&caller, request.headers());
                let memory = Arc::new(state.admission.empty(PermitKind::Request));
                let call = Call { state: state.clone(), caller, conversation, log: log.clone(), memory };
                request.extensions_mut().insert(call);
                let response = next.run(request).await;
                response.extensions().get().inspect(|error| state.monitor.count_refusal(log, conversation, error));
                response
            }
        },
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        log.iter().for_each(|log| log.failure(&error));
        response = render(&error, shape);
    }
    response
}

fn render(error: &ApiError, shape: fn(&ApiError) -> Value) -> Response {
    let advice = match error.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
        StatusCode::UPGRADE_REQUIRED => Some([(UPGRADE, "websocket")]),
        _ => None,
    };
    (error.status, advice, Json(error.body(shape))).into_response()
}

async fn health(extract::State(state): Shared) -> Response {
    let (code, status) = match state.pool.get() {
        None => (StatusCode::SERVICE_UNAVAILABLE, "loading"),
        Some(pool) if pool.is_healthy() => (StatusCode::OK, "ok"),
        Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "failed"),
    };
    (code, Json(json!({"status": status}))).into_response()
}

async fn not_found(uri: Uri, headers: HeaderMap) -> ApiError {
    let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or("localhost");
    let message = format!(
        "there is no route {:.200}; the base URL is http://{host}/v1 for OpenAI's clients, and http://{host} for \
         Anthropic's and Ollama's",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method) -> ApiError {
    let message = format!("this route does not take {method}");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

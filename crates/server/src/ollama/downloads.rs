//! `/api/pull` and `/api/delete`, which are admin routes. They take hub ids and the server's own names, so
//! neither can name a path or a host.

use std::any::Any;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dalsegno_hub::{HubError, ModelId, Progress};
use dalsegno_runtime::Room;
use dalsegno_runtime::catalog::ModelSource;
use dalsegno_runtime::pool::{ModelPool, PoolError, Target};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use utoipa::ToSchema;

use super::models::OllamaModelName;
use super::{NDJSON, error_body};
use crate::call::Admin;
use crate::error::ApiError;
use crate::stream::{self, Frames, GRACE, KEEP_ALIVE};

/// The least time between two lines of progress.
const PACE: Duration = Duration::from_millis(100);

#[derive(Deserialize, ToSchema)]
pub struct PullBody {
    #[serde(rename = "..")]
    name: OllamaModelName,
    /// True by default: the progress comes as lines of JSON.
    stream: Option<bool>,
}

/// How far a download has come.
#[derive(Clone)]
enum DownloadState {
    Going(Value),
    /// With why another quantization than the usual one was taken, if it was.
    Ended(Result<Option<String>, ApiError>),
}

pub async fn pull(Admin(call): Admin, body: Body) -> Result<Response, ApiError> {
    let parse = |body: PullBody| Ok((required(body.name)?, body.stream.unwrap_or(true)));
    let ((param, name), streamed) = call.read(body, parse).await?;
    let pool = call.state.pool.wait().await;
    // Scripts pull a model to make sure of it.
    if pool.has(&name).await? {
        let Target { name: listed, served, .. } = pool.resolve(Some(&name)).await?;
        if listed != served.name || !matches!(served.found.source, ModelSource::Hub | ModelSource::Named) {
            let warning = "it is on this machine, and is not brought up to date";
            return Ok(Json(json!({"status": "success", "warning": warning})).into_response());
        }
    }
    let Ok(id) = name.trim_end_matches(":latest").parse() else {
        // `ollama run` pulls whatever it does not find, so this may be a slip.
        let nearest = pool.resolve(Some(&name)).await.err().map(|error| format!(", and {error}")).unwrap_or_default();
        let problem = "must be a hub id (org/repo[@REVISION][:QUANT]): nothing is downloaded from ollama.com";
        return Err(ApiError::invalid(param, format_args!("{problem}{nearest}")));
    };
    let mut stages = download(id, pool.clone())?;
    if !streamed {
        let ended = stages.wait_for(|stage| matches!(stage, DownloadState::Ended(_))).await.map(|stage| stage.clone());
        return Ok(Json(line(ended.map_err(|_| ApiError::internal())?)?).into_response());
    }
    let _ = timeout(GRACE, stages.changed()).await;
    line(stages.borrow().clone())?;
    stages.mark_changed();
    let lines = futures_util::stream::unfold(Some(stages), async |stages| {
        let mut stages = stages?;
        sleep(PACE).await;
        let stage = match timeout(KEEP_ALIVE, stages.changed()).await {
            Ok(Err(_)) => DownloadState::Ended(Err(ApiError::internal())),
            _ => stages.borrow_and_update().clone(),
        };
        let (going, mut out) = (matches!(stage, DownloadState::Going(_)), Frames::default());
        out.line(line(stage).unwrap_or_else(|error| error_body(&error)));
        Some((out, going.then_some(stages)))
    });
    let mut first = Frames::default();
    first.line(manifest());
    Ok(stream::response(NDJSON, futures_util::stream::iter([first]).chain(lines)))
}

fn manifest() -> Value {
    json!({"status": "pulling manifest"})
}

fn line(stage: DownloadState) -> Result<Value, ApiError> {
    match stage {
        DownloadState::Going(progress) => Ok(progress),
        DownloadState::Ended(result) => Ok(match result? {
            Some(note) => json!({"status": "success", "warning": note}),
            None => json!({"status": "success"}),
        }),
    }
}

/// Downloads on a thread of its own, since it takes too long for those that tokenize. It goes on if the client leaves.
fn download(id: ModelId, pool: Arc<ModelPool>) -> Result<watch::Receiver<DownloadState>, ApiError> {
    let (report, stages) = watch::channel(DownloadState::Going(manifest()));
    let runtime = Handle::current();
    let work = move || {
        // Clients draw one bar for each digest, and the progress is that of all files together.
        let digest = format!("sha256:{}", blake3::hash(id.to_string().as_bytes()));
        let mut warning = None;
        let mut progress = |Progress { file, done, total, note, .. }: Progress| {
            let status = note.map_or_else(|| format!("pulling {file}"), |note| format!("pulling {file} ({note})"));
            let line = json!({"status": status, "digest": digest, "total": total, "completed": done});
            report.send_replace(DownloadState::Going(line));
            warning = note.map(String::from);
        };
        let reserve = |bytes| Some(Box::new(runtime.block_on(pool.reserve_request(bytes)).ok()?) as Box<dyn Any>);
        let result = Room::Server(&pool.options.load, pool.machine(), &reserve).pull(&id, &mut progress);
        report.send_replace(DownloadState::Ended(result.map(|_| warning).map_err(refusal)));
    };
    thread::Builder::new().name("download".into()).spawn(work).map_err(|_| ApiError::internal())?;
    Ok(stages)
}

/// In Ollama a copy keeps the weights that it shares, so weights that an alias has are not removed here.
pub async fn delete(Admin(call): Admin, body: Body) -> Result<StatusCode, ApiError> {
    let (_, name) = call.read(body, required).await?;
    let remove = move |pool: &ModelPool| match pool.removal(&name)? {
        (removal, aliases) if aliases.is_empty() => pool.remove(&removal),
        (_, aliases) => {
            Err(PoolError::InUse(format!("its weights are those of {} too; remove that first", aliases.join(", "))))
        }
    };
    call.state.change(remove).await.map(|_| StatusCode::OK)
}

fn required(body: OllamaModelName) -> Result<(&'static str, String), ApiError> {
    let (param, name) = body.read()?;
    Ok((param, name.ok_or_else(|| ApiError::missing(param))?))
}

fn refusal(error: HubError) -> ApiError {
    let (status, code) = match error {
        HubError::NotCached { .. } | HubError::NotFound { .. } | HubError::Unauthorized { .. } => {
            (StatusCode::NOT_FOUND, "model_not_found")
        }
        HubError::BadId { .. }
        | HubError::Forbidden { .. }
        | HubError::NoModel { .. }
        | HubError::Offline { .. }
        | HubError::Refused { .. }
        | HubError::Quant { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
        HubError::Status { .. }
        | HubError::RateLimit { .. }
        | HubError::Network { .. }
        | HubError::Protocol { .. }
        | HubError::Checksum { .. } => (StatusCode::BAD_GATEWAY, "download_failed"),
        HubError::NoRoom { .. } => (StatusCode::INSUFFICIENT_STORAGE, "download_failed"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "download_failed"),
    };
    ApiError::new(status, code, error.to_string())
}

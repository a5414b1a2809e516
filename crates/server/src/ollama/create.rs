//! `/api/create`, `/api/copy` and `/api/blobs`: what `ollama create` and `ollama cp` call. They are admin routes.

use std::collections::BTreeMap;
use std::io;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dalsegno_hub::Uploads;
use dalsegno_runtime::pool::{Origin, PoolError, Preset, UploadedFiles};
use dalsegno_runtime::settings::{Profile, SettingsError};
use dalsegno_runtime::{Home, Removal, is_go_template};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::NDJSON;
use super::models::OllamaModelName;
use crate::body::too_slow;
use crate::call::{Admin, Call};
use crate::error::ApiError;
use crate::stream::{self, Frames};
use crate::support::{blocking, on_own_thread};
use crate::wire::omit_empty;

#[derive(Deserialize, ToSchema)]
pub struct CreateBody {
    #[serde(rename = "..")]
    name: OllamaModelName,
    /// The model to build on, whose own preset is inherited.
    #[serde(default, deserialize_with = "omit_empty")]
    from: Option<String>,
    /// Or the digests from `/api/blobs` of a GGUF file, or of a folder of safetensors, by the names of the files.
    #[serde(default)]
    files: BTreeMap<String, String>,
    /// The same for a LoRA adapter.
    #[serde(default)]
    adapters: BTreeMap<String, String>,
    /// The chat template, in Go's syntax or in Jinja.
    #[serde(default, deserialize_with = "omit_empty")]
    template: Option<String>,
    /// The system message.
    #[serde(default, deserialize_with = "omit_empty")]
    system: Option<String>,
    /// Defaults for `options`, and `num_ctx`.
    #[serde(default)]
    parameters: Map<String, Value>,
    /// The turns that every conversation starts with.
    #[serde(default)]
    messages: Vec<Value>,
    /// Refused.
    #[serde(default, deserialize_with = "omit_empty")]
    quantize: Option<String>,
    /// True by default: the status comes as lines of JSON.
    stream: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct CopyBody {
    /// A name from `/api/tags`.
    source: String,
    /// The further name, which shares the weights.
    destination: String,
}

pub async fn create(Admin(call): Admin, body: Body) -> Result<Response, ApiError> {
    let body: CreateBody = call.read(body, Ok).await?;
    let (param, name) = body.name.read()?;
    let name = name.ok_or_else(|| ApiError::missing(param))?;
    if body.quantize.is_some() {
        return Err(ApiError::unsupported("quantize", "create it as it is, and then run `dalsegno jobs quantize`"));
    }
    let origin = match body.from {
        _ if !body.files.is_empty() => Origin::Uploaded(uploaded("files", body.files)?),
        Some(from) => Origin::Listed(from),
        None => return Err(ApiError::field("missing_required_parameter", "from", "or `files` is required")),
    };
    let profile = Profile::from_modelfile(&body.parameters, &body.messages)
        .map_err(|error| ApiError::invalid(&error.key, format_args!("cannot be used: {}", error.problem)))?;
    let ignored = body.parameters.keys().filter(|name| !Profile::knows_parameter(name));
    let mut notes = Vec::from_iter(ignored.map(|name| format!("ignoring the parameter {name:.100}")));
    let chat_template = match body.template {
        Some(template) if !template.contains("{{") && !template.contains("{%") => {
            return Err(ApiError::invalid("template", "has no place for the prompt, such as {{ .Prompt }}"));
        }
        Some(template) if would_lose_tools(&call, &origin, &template).await? => {
            notes.push("keeping the model's own template, since tools are not read from Go's".into());
            None
        }
        template => template,
    };
    if let Origin::Uploaded(_) = origin {
        let name = name.clone();
        if let Some(replaced) = call.state.change(move |pool| Ok(pool.replaced_by(&name))).await? {
            call.state.pool.wait().await.unload_for(&Removal::Own(replaced)).await;
        }
    }
    let profile = Profile { system: body.system, chat_template, ..profile };
    let preset = Preset { origin, adapter: uploaded("adapters", body.adapters)?, profile };
    call.state.change(move |pool| pool.create(&name, preset)).await?;

    if body.stream == Some(false) {
        let mut last = json!({"status": "success"});
        if !notes.is_empty() {
            last["warning"] = notes.join("; ").into();
        }
        return Ok(Json(last).into_response());
    }
    let mut lines = Frames::default();
    notes.into_iter().chain(["success".into()]).for_each(|status| lines.line(json!({"status": status})));
    Ok(stream::response(NDJSON, futures_util::stream::iter([lines])))
}

/// Such a template has as a rule been copied from the model's own Modelfile, to stand for the one that it has.
async fn would_lose_tools(call: &Call, origin: &Origin, template: &str) -> Result<bool, ApiError> {
    let (Origin::Listed(from), true) = (origin, is_go_template(template) && template.contains(".Tools")) else {
        return Ok(false);
    };
    Ok(call.state.abilities(call.state.model(Some(from)).await?.served).await?.template.is_some())
}

pub async fn copy(Admin(call): Admin, body: Body) -> Result<StatusCode, ApiError> {
    let CopyBody { source, destination } = call.read(body, Ok).await?;
    let preset = Preset { origin: Origin::Listed(source), adapter: UploadedFiles::new(), profile: Profile::default() };
    call.state.change(move |pool| pool.create(&destination, preset)).await?;
    Ok(StatusCode::OK)
}

fn uploads() -> Result<Uploads, PoolError> {
    Ok(Uploads(Home::find().ok_or(SettingsError::NoHome)?.uploads_dir()))
}

fn upload_path(param: &str, digest: &str) -> Result<std::path::PathBuf, ApiError> {
    uploads()?.path(digest).ok_or_else(|| ApiError::invalid(param, "needs `sha256:` and 64 hex digits"))
}

fn uploaded(param: &str, digests: BTreeMap<String, String>) -> Result<UploadedFiles, ApiError> {
    digests.into_iter().map(|(name, digest)| Ok((name, upload_path(param, &digest)?))).collect()
}

type Digest = Result<Path<String>, PathRejection>;

pub async fn has_blob(Admin(_): Admin, digest: Digest) -> Result<StatusCode, ApiError> {
    let path = upload_path("digest", &digest.map(|Path(digest)| digest).unwrap_or_default())?;
    Ok(if blocking(move || path.is_file()).await? { StatusCode::OK } else { StatusCode::NOT_FOUND })
}

/// The body goes to the disk as it comes, so it has no limit.
pub async fn add_blob(Admin(call): Admin, digest: Digest, body: Body) -> Result<StatusCode, ApiError> {
    let (uploads, path) = (uploads()?, upload_path("digest", &digest.map(|Path(digest)| digest).unwrap_or_default())?);
    let mut upload = blocking(move || uploads.begin(path)).await?.map_err(PoolError::Store)?;
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = timeout(call.state.limits.client_timeout, chunks.next()).await.map_err(|_| too_slow())? {
        let chunk = chunk.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("the body could not be read: {error}"))
        })?;
        let write = move || -> io::Result<_> { upload.write(&chunk).map(|()| upload) };
        upload = blocking(write).await?.map_err(PoolError::Store)?;
    }
    match on_own_thread(move || upload.finish()).await?.map_err(PoolError::Store)? {
        true => Ok(StatusCode::CREATED),
        false => Err(ApiError::invalid("digest", "is not the SHA-256 of the body")),
    }
}

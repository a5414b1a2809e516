//! The routes that free the disk of a model, or of a download that never ended.

use axum::Json;
use axum::body::Body;
use dalsegno_hub::{Hub, ModelId};
use dalsegno_runtime::RemoveError;
use serde_json::{Value, json};

use super::ModelBody;
use crate::call::Admin;
use crate::error::ApiError;
use crate::support::on_own_thread;

/// A model that is idle is unloaded first, even if it is pinned.
pub async fn model(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let ModelBody { model } = call.read(body, Ok).await?;
    let (pool, name) = (call.state.pool.wait().await, model.clone());
    let (removal, aliases) = call.state.change(move |pool| pool.removal(&name)).await?;
    pool.unload_for(&removal).await;
    let freed = call.state.change(move |pool| pool.remove(&removal)).await?;
    Ok(Json(json!({"name": model, "freed": freed, "broken_aliases": aliases})))
}

pub async fn download(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let ModelBody { model } = call.read(body, Ok).await?;
    let id: ModelId = model.parse().map_err(|_| ApiError::invalid("model", "must be a name from `unfinished`"))?;
    let freed = on_own_thread(move || Hub::from_env()?.remove_unfinished(&id)).await?.map_err(RemoveError::Hub)?;
    Ok(Json(json!({"name": model, "freed": freed})))
}

/// Blocks to list the downloads that have not ended.
pub fn unfinished() -> Value {
    let all = Hub::from_env().and_then(|hub| hub.unfinished()).unwrap_or_default().into_iter();
    all.map(|it| json!({"name": it.id.to_string(), "size": it.size, "running": it.is_running})).collect()
}

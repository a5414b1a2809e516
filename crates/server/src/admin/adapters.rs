//! `/admin/adapters`: the LoRA adapters, and the routes that add and remove one. `docs/reference/admin.md` describes
//! them.

use axum::Json;
use axum::body::Body;
use dalsegno_runtime::MemoryId;
use dalsegno_runtime::pool::{AddedAdapter, ModelPool};
use dalsegno_runtime::settings::AdapterSource;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::NameBody;
use crate::call::Admin;
use crate::error::ApiError;

#[derive(Deserialize, ToSchema)]
pub struct AdapterBody {
    /// The model name that is to choose the adapter.
    name: String,
    /// Its folder or GGUF file, on the server's machine.
    path: String,
    /// Its base, if its files do not settle that.
    model: Option<String>,
}

pub async fn list(Admin(call): Admin) -> Json<Value> {
    Json(json!({"adapters": call.state.pool.wait().await.adapters().iter().map(describe).collect::<Value>()}))
}

pub async fn add(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let AdapterBody { name, path, model } = call.read(body, Ok).await?;
    let source = AdapterSource { name, path: path.into(), model };
    Ok(Json(describe(&call.state.pool.wait().await.keep_adapter(source).await?)))
}

pub async fn remove(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let NameBody { name } = call.read(body, Ok).await?;
    let remove = move |pool: &ModelPool| {
        let is_written = pool.settings().lora.iter().any(|it| it.name == name);
        let mut adapter = pool.remove_adapter(&name)?.as_ref().map_or_else(|| json!({"name": name}), describe);
        if !is_written && pool.options.adapters.iter().any(|it| it.name == name) {
            adapter["warning"] = "--lora or DALSEGNO_LORA will add it again at the next start".into();
        }
        Ok(Json(adapter))
    };
    call.state.change(remove).await
}

fn describe(AddedAdapter { name, path, model, lora, bytes }: &AddedAdapter) -> Value {
    // The host and the first device are listed even if it takes none of them.
    let listed = MemoryId::all().enumerate().filter(|&(index, memory)| index < 2 || bytes[memory] > 0);
    json!({
        "name": name,
        "model": model,
        "path": path.to_string_lossy(),
        "rank": lora.rank,
        "digest": lora.digest(),
        "memory": Value::from_iter(listed.map(|(_, memory)| (memory.name(), bytes[memory]))),
    })
}

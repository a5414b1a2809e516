//! `/api/tags`, `/api/ps` and `/api/show`. None of them loads a model.

use axum::Json;
use axum::body::Body;
use serde_json::{Value, json};

use crate::call::Call;
use crate::error::ApiError;
use crate::json::Field;
use crate::pool::Served;
use crate::state::timestamp;

/// A model stays until it is unloaded. Clients need a date all the same, and some cannot count past this century.
const NEVER: &str = "2099-12-31T00:00:00Z";

pub async fn tags(call: Call) -> Json<Value> {
    Json(json!({"models": call.state.models.wait().await.iter().map(entry).collect::<Value>()}))
}

pub async fn running(call: Call) -> Json<Value> {
    let running = call.state.models.wait().await.iter().filter_map(|served| {
        let on_gpu = !served.loaded()?.device().starts_with("CPU");
        let mut entry = entry(served);
        entry["expires_at"] = NEVER.into();
        entry["size_vram"] = if on_gpu { served.summary.bytes } else { 0 }.into();
        entry["context_length"] = served.context.into();
        Some(entry)
    });
    Json(json!({"models": running.collect::<Value>()}))
}

pub async fn show(call: Call, body: Body) -> Result<Json<Value>, ApiError> {
    let name = call.read(body, |body| Ok(name(body)?.string()?.map(String::from))).await?;
    let served = call.state.model(name.as_deref()).await?;
    let family = family(served);
    let capabilities = [("completion", true), ("tools", served.has_template), ("thinking", served.can_reason)];
    Ok(Json(json!({
        "modelfile": "",
        "parameters": format!("num_ctx {}", served.context),
        "template": "",
        "details": details(served),
        "model_info": {
            "general.architecture": family,
            "general.basename": served.name,
            "general.parameter_count": served.summary.parameters,
            format!("{family}.context_length"): served.context,
        },
        "capabilities": capabilities.iter().filter(|(_, has)| *has).map(|(name, _)| *name).collect::<Value>(),
        "modified_at": timestamp(served.loaded_at),
    })))
}

/// The field that names the model. Older clients call it `name`.
pub fn name<'a>(body: &Field<'a>) -> Result<Field<'a>, ApiError> {
    let (model, name) = (body.get("model")?, body.get("name")?);
    Ok(if model.is_absent() && !name.is_absent() { name } else { model })
}

fn entry(served: &Served) -> Value {
    // Clients only compare digests and show their first digits. Hashing the weights would take longer than a load.
    let digest = blake3::hash(format!("{} {}", served.name, served.summary.bytes).as_bytes());
    json!({
        "name": served.name,
        "model": served.name,
        "modified_at": timestamp(served.loaded_at),
        "size": served.summary.bytes,
        "digest": digest.to_string(),
        "details": details(served),
    })
}

fn details(served: &Served) -> Value {
    let summary = &served.summary;
    let parameters = match summary.parameters as f64 {
        count if count >= 1e9 => format!("{:.1}B", count / 1e9),
        count if count >= 1e6 => format!("{:.2}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    };
    json!({
        "parent_model": "",
        "format": summary.format.to_lowercase(),
        "family": family(served),
        "families": [family(served)],
        "parameter_size": parameters,
        "quantization_level": summary.weight_types.first().map(|(name, _)| name.to_uppercase()),
    })
}

fn family(served: &Served) -> &str {
    served.summary.family.as_deref().unwrap_or("unknown")
}

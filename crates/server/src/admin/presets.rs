//! `/admin/aliases` and `/admin/profiles`: the routes that set and remove one. `GET /admin/models` lists both.

use axum::Json;
use axum::body::Body;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::call::Admin;
use crate::error::ApiError;

#[derive(Deserialize, ToSchema)]
pub struct AliasBody {
    /// The further name.
    name: String,
    /// A model or an adapter, perhaps with `:PROFILE`.
    model: String,
}

#[derive(Deserialize, ToSchema)]
pub struct ProfileBody {
    /// What follows the colon in `MODEL:PROFILE`.
    name: String,
    /// Keys of a profile, which replace those that it has. Null removes one.
    settings: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
pub struct NameBody {
    /// As it is listed.
    pub(super) name: String,
}

pub async fn set_alias(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let AliasBody { name, model } = call.read(body, Ok).await?;
    let (name, model) = call.state.change(move |pool| pool.set_alias(&name, &model)).await?;
    Ok(Json(json!({"name": name, "model": model})))
}

pub async fn remove_alias(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let NameBody { name } = call.read(body, Ok).await?;
    call.state.change(move |pool| pool.remove_alias(&name).map(|()| Json(json!({"name": name})))).await
}

pub async fn set_profile(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let ProfileBody { name, settings } = call.read(body, Ok).await?;
    call.state
        .change(move |pool| Ok(Json(json!({"name": name, "settings": pool.set_profile(&name, &settings)?}))))
        .await
}

pub async fn remove_profile(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let NameBody { name } = call.read(body, Ok).await?;
    call.state.change(move |pool| pool.remove_profile(&name).map(|()| Json(json!({"name": name})))).await
}

//! `/admin/jobs`: lists, starts, shows, cancels and clears jobs.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Admin, Call};
use crate::error::ApiError;
use crate::jobs::{JobId, JobStore, Request};

type Id = Result<Path<JobId>, PathRejection>;

pub async fn list(Admin(call): Admin) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"jobs": call.state.jobs.read(JobStore::list).await?})))
}

pub async fn submit(Admin(call): Admin, body: Body) -> Result<Json<Value>, ApiError> {
    let parse = |body: Value| {
        let invalid =
            |error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", format!("this is no job: {error}"));
        Request::deserialize(body).map_err(invalid)
    };
    let request = call.read(body, parse).await?;
    find(&call, call.state.jobs.submit(call.state.pool.wait().await, request).await?).await
}

pub async fn show(Admin(call): Admin, id: Id) -> Result<Json<Value>, ApiError> {
    find(&call, id.map_err(|_| not_found())?.0).await
}

/// A job that has ended stays as it is.
pub async fn cancel(Admin(call): Admin, id: Id) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|_| not_found())?;
    let was_ours = call.state.jobs.cancel(id).await?;
    let job = find(&call, id).await?;
    if !was_ours && job["ended_at"].is_null() {
        let message = format!("job {id} belongs to another server with the same home folder; cancel it there");
        return Err(ApiError::new(StatusCode::CONFLICT, "job_elsewhere", message));
    }
    Ok(job)
}

pub async fn clear(Admin(call): Admin) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"cleared": call.state.jobs.read(JobStore::clear).await?})))
}

async fn find(call: &Call, id: JobId) -> Result<Json<Value>, ApiError> {
    call.state.jobs.read(move |store| store.get(id)).await?.map(Json).ok_or_else(not_found)
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "job_not_found", "there is no such job; /admin/jobs lists them")
}

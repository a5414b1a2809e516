//! What requests share: the loaded models, found by name alone, and the order to stop.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use dalsegno_runtime::Model;
use tokio::sync::{Semaphore, SetOnce};

use crate::error::ApiError;
use crate::running::Running;
use crate::{Access, Limits};

pub struct State {
    pub access: Access,
    pub limits: Limits,
    pub running: Running,
    /// One permit for each byte that large bodies may hold between them.
    pub body_bytes: Semaphore,
    /// Set once every model can serve.
    pub models: SetOnce<Vec<Served>>,
    /// Set when replies that are still running must end.
    pub stopping: SetOnce<()>,
}

/// A loaded model and its queue.
#[derive(Clone)]
pub struct Served {
    pub model: Arc<Model>,
    /// One permit for each choice that is running or waiting.
    pub queue: Arc<Semaphore>,
    pub loaded_at: u64,
}

impl Served {
    pub fn new(model: Model, queue: usize) -> Self {
        Self { model: Arc::new(model), queue: Arc::new(Semaphore::new(queue)), loaded_at: unix_time() }
    }
}

impl State {
    pub fn new(access: Access, limits: Limits) -> Self {
        Self {
            access,
            limits,
            running: Running::default(),
            body_bytes: Semaphore::new(crate::limits::ALL_BODIES),
            models: SetOnce::new(),
            stopping: SetOnce::new(),
        }
    }

    /// Looks a name up among the loaded models; it never reaches the file system. No name means the only model.
    pub async fn model(&self, name: Option<&str>) -> Result<&Served, ApiError> {
        let models = self.models.wait().await;
        let names = || models.iter().map(|served| format!("`{}`", served.model.name())).collect::<Vec<_>>().join(", ");
        match (name.filter(|name| !name.is_empty()), models.as_slice()) {
            (None, [only]) => Ok(only),
            (None, _) => {
                let problem = format!("is required; this server has {}", names());
                Err(ApiError::field("missing_required_parameter", "model", problem))
            }
            (Some(name), _) => models.iter().find(|served| served.model.name() == name).ok_or_else(|| {
                let message = format!("there is no model `{name:.200}`; this server has {}", names());
                ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).with_param("model")
            }),
        }
    }
}

/// Seconds since 1970.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

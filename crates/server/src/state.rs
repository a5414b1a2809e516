//! What requests share: the models, found by name alone, and the order to stop.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use chrono::{DateTime, SecondsFormat};
use tokio::sync::{Semaphore, SetOnce};

use crate::error::ApiError;
use crate::openai::Store;
use crate::pool::Served;
use crate::running::Running;
use crate::{Access, Limits};

pub struct State {
    pub access: Access,
    pub limits: Limits,
    pub running: Running,
    pub responses: Arc<Store>,
    /// One permit for each byte that large bodies may hold between them.
    pub body_bytes: Semaphore,
    /// Set once every model can serve.
    pub models: SetOnce<Vec<Served>>,
    /// Set when replies that are still running must end.
    pub stopping: SetOnce<()>,
}

impl State {
    pub fn new(access: Access, limits: Limits, responses: Store) -> Self {
        Self {
            access,
            limits,
            running: Running::default(),
            responses: Arc::new(responses),
            body_bytes: Semaphore::new(crate::limits::ALL_BODIES),
            models: SetOnce::new(),
            stopping: SetOnce::new(),
        }
    }

    /// Looks a name up among the models; it never reaches the file system. No name means the only model.
    pub async fn model(&self, name: Option<&str>) -> Result<&Served, ApiError> {
        let models = self.models.wait().await;
        let names = || models.iter().map(|served| format!("`{}`", served.name)).collect::<Vec<_>>().join(", ");
        let named = |name: &str| models.iter().find(|served| served.name == name);
        match (name.filter(|name| !name.is_empty()), models.as_slice()) {
            (None, [only]) => Ok(only),
            (None, _) => {
                let problem = format!("is required; this server has {}", names());
                Err(ApiError::field("missing_required_parameter", "model", problem))
            }
            // Ollama's clients add the tag.
            (Some(name), _) => named(name).or_else(|| named(name.strip_suffix(":latest")?)).ok_or_else(|| {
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

/// A [`unix_time`] as RFC 3339 writes it.
pub fn timestamp(seconds: u64) -> String {
    DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Secs, true)
}

//! The models that the server was started with. One that is unloaded stays listed, and the next request loads it again.
//!
//! There is never a second copy of a model: replies that outlive an unload keep it, and a request then takes it back.

use std::sync::{Arc, Mutex, Weak};

use axum::http::StatusCode;
use dalsegno_runtime::{LoadError, Model, Summary};
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::generation::blocking;
use crate::running::lock;
use crate::state::unix_time;

/// A loaded model, and the way to load it again.
pub struct Loaded {
    /// The model.
    pub model: Model,
    /// Gives one that is the same.
    pub reload: Box<dyn Fn() -> Result<Model, LoadError> + Send + Sync>,
}

/// A model's queue, and what is known of it whether or not it is loaded.
pub struct Served {
    pub name: String,
    pub context: usize,
    pub summary: Summary,
    pub has_template: bool,
    pub can_reason: bool,
    pub loaded_at: u64,
    /// One permit for each choice that is running or waiting.
    pub queue: Arc<Semaphore>,
    slot: Arc<Slot>,
}

struct Slot {
    reload: Box<dyn Fn() -> Result<Model, LoadError> + Send + Sync>,
    /// Keeps the model loaded. Its lock is held through a load or an unload, even if the client that asked has left.
    kept: Arc<tokio::sync::Mutex<Option<Arc<Model>>>>,
    alive: Mutex<Weak<Model>>,
}

impl Served {
    pub fn new(Loaded { model, reload }: Loaded, queue: usize) -> Self {
        let model = Arc::new(model);
        Self {
            name: model.name().into(),
            context: model.context(),
            summary: model.summary().clone(),
            has_template: model.has_template(),
            can_reason: model.can_reason(),
            loaded_at: unix_time(),
            queue: Arc::new(Semaphore::new(queue)),
            slot: Arc::new(Slot { reload, alive: Arc::downgrade(&model).into(), kept: Arc::new(Some(model).into()) }),
        }
    }

    /// The model, if it is in memory.
    pub fn loaded(&self) -> Option<Arc<Model>> {
        lock(&self.slot.alive).upgrade()
    }

    /// The model, loaded again if need be.
    pub async fn load(&self) -> Result<Arc<Model>, ApiError> {
        let mut kept = self.slot.kept.clone().lock_owned().await;
        if let Some(model) = self.loaded() {
            return Ok(kept.insert(model).clone());
        }
        let slot = self.slot.clone();
        blocking(move || {
            let model = Arc::new((slot.reload)().map_err(|error| {
                tracing::error!("{error}");
                let message = "the model could not be loaded again; see the server's log";
                ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", message)
            })?);
            *lock(&slot.alive) = Arc::downgrade(&model);
            Ok(kept.insert(model).clone())
        })
        .await?
    }

    /// Frees the model's memory, at once or when its running replies have ended.
    pub async fn unload(&self) -> Result<(), ApiError> {
        let mut kept = self.slot.kept.clone().lock_owned().await;
        blocking(move || drop(kept.take())).await
    }
}

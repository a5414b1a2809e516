//! What is known of a model whether or not it is loaded.

use std::sync::{Arc, Mutex, OnceLock};

use axum::http::StatusCode;
use dalsegno_runtime::{Abilities, Encoder, Fit, Guard, LoadOptions, Model, Task};
use tokio::sync::Semaphore;

use super::ModelSettings;
use super::catalog::Found;
use super::keeper::{Held, number};
use super::table::Key;
use crate::error::ApiError;
use crate::support::lock;

pub struct Served {
    pub name: String,
    pub found: Found,
    pub fit: Fit,
    /// One permit for each choice that is running or waiting.
    pub queue: Arc<Semaphore>,
    /// Held by the request whose batch an encoder is running. The others wait in order.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) key: Key,
    options: LoadOptions,
    settings: Arc<Mutex<ModelSettings>>,
    abilities: OnceLock<Abilities>,
    failure: Mutex<Option<String>>,
}

impl Served {
    /// Reads the model's headers.
    pub(super) fn new(
        found: &Found,
        options: LoadOptions,
        settings: Arc<Mutex<ModelSettings>>,
        guard: &Guard,
        queue: usize,
    ) -> Result<Self, String> {
        Ok(Self {
            name: found.located.name.clone(),
            found: found.clone(),
            fit: Fit::new(&found.located, &options, guard).map_err(|error| error.to_string())?,
            queue: Arc::new(Semaphore::new(queue)),
            turn: Arc::default(),
            key: number(),
            options,
            settings,
            abilities: OnceLock::new(),
            failure: Mutex::new(None),
        })
    }

    pub fn settings(&self) -> ModelSettings {
        lock(&self.settings).clone()
    }

    /// Why its latest load or its engine failed.
    pub fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }

    pub(super) fn note_failure(&self, failure: Option<String>) {
        *lock(&self.failure) = failure;
    }

    /// It blocks to read the template of a model that has never been loaded, one such model at a time.
    pub fn abilities(&self) -> Result<Abilities, ApiError> {
        static READING: Mutex<()> = Mutex::new(());
        if self.fit.task != Task::Generate {
            return Ok(Abilities { has_template: false, can_reason: false });
        }
        if let Some(&known) = self.abilities.get() {
            return Ok(known);
        }
        let _turn = lock(&READING);
        let read = Abilities::read(&self.found.located).map_err(|error| unusable(&self.found, &error.to_string()))?;
        Ok(*self.abilities.get_or_init(|| read))
    }

    /// For a request that it cannot answer.
    pub fn wrong_task(&self) -> ApiError {
        ApiError::field("wrong_model_type", "model", format_args!("names `{}`, {}", self.name, self.fit.task.advice()))
    }

    /// Waits for its memory, and reads its weights.
    pub(super) fn load(self: Arc<Self>, guard: &Guard, batch: usize) -> Result<Held, ApiError> {
        let (seat, located, options) = (guard.seat(&self.fit, batch), &self.found.located, self.options.clone());
        let announce = |device: &str, context: usize| {
            tracing::info!("loaded {} on {device}, with a context of {context} tokens", self.name);
        };
        let loaded = match self.fit.task {
            _ if !self.found.is_current() => Err("its files have just changed; ask again".into()),
            Task::Generate => Model::load_in(seat, located, options).map_err(|error| error.to_string()).map(|model| {
                announce(model.device(), model.context());
                self.abilities.get_or_init(|| model.abilities());
                Held::Model(self.clone(), model.into())
            }),
            _ => Encoder::load_in(seat, located, options).map_err(|error| error.to_string()).map(|encoder| {
                announce(encoder.device(), self.fit.context());
                Held::Encoder(self.clone(), encoder.into())
            }),
        };
        self.note_failure(loaded.as_ref().err().cloned());
        let loaded = loaded.inspect_err(|cause| tracing::error!("cannot load {}: {cause}", self.name));
        loaded.map_err(|cause| unusable(&self.found, &cause))
    }
}

/// Tells a client why a model cannot be loaded, but not where the server keeps it.
pub(super) fn unusable(found: &Found, cause: &str) -> ApiError {
    let name = &found.located.name;
    let cause = cause.replace(&*found.located.path.to_string_lossy(), name);
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", format!("`{name}` cannot be loaded: {cause}"))
}

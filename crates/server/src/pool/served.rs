//! What is known of a model whether or not it is loaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use dalsegno_runtime::{Abilities, Encoder, Fit, Guard, LoadError, LoadOptions, Located, Model, Task};
use tokio::sync::Semaphore;

use super::ModelSettings;
use super::catalog::Found;
use super::keeper::{Held, number};
use super::table::Key;
use crate::error::ApiError;
use crate::support::lock;

/// How long files that could not be loaded are left alone unless they change. Each try may unload other models.
const RETRY_AFTER: Duration = Duration::from_secs(60);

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
    /// When its files last proved to be at fault, and how.
    damage: Mutex<Option<(Instant, ApiError)>>,
    is_retired: AtomicBool,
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
            damage: Mutex::new(None),
            is_retired: AtomicBool::new(false),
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

    pub(super) fn check_recent_failure(&self) -> Result<(), ApiError> {
        lock(&self.damage)
            .clone()
            .filter(|(time, _)| time.elapsed() < RETRY_AFTER)
            .map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Notes that the list of models has it no more, though requests that found it there may still ask for it.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    pub(super) fn known_abilities(&self) -> Option<Abilities> {
        let none = Abilities { has_template: false, can_reason: false };
        if self.fit.task == Task::Generate { self.abilities.get().copied() } else { Some(none) }
    }

    /// Blocks to read its tokenizer and its template.
    pub(super) fn read_abilities(&self) -> Result<Abilities, ApiError> {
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
        let explain = |error: LoadError| {
            if matches!(error, LoadError::Checkpoint(_) | LoadError::Family(_) | LoadError::Chat(_)) {
                *lock(&self.damage) = Some((Instant::now(), unusable(&self.found, &error.to_string())));
            }
            error.to_string()
        };
        let loaded = match self.fit.task {
            _ if !self.found.is_current() => Err("its files have just changed; ask again".into()),
            Task::Generate => Model::load_in(seat, located, options).map_err(explain).map(|model| {
                announce(model.device(), model.context());
                self.abilities.get_or_init(|| model.abilities());
                Held::Model(self.clone(), model.into())
            }),
            _ => Encoder::load_in(seat, located, options).map_err(explain).map(|encoder| {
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
    let Located { name, path } = &found.located;
    let mut cause = cause.replace(&*path.to_string_lossy(), name);
    // The other parts of a split file lie beside it.
    if let Some(folder) = path.parent().filter(|folder| folder.file_name().is_some()) {
        cause = cause.replace(&*folder.join("").to_string_lossy(), "");
    }
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", format!("`{name}` cannot be loaded: {cause}"))
}

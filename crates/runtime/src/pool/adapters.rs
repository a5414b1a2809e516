//! LoRA adapters, each a further name for its base model.
//!
//! An adapter has its memory from when it is added until it has been removed and its last reply has ended, whether or
//! not its base is loaded. So the ledger counts it as a pinned model.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use dalsegno_memory::{Bytes, Purpose};

use super::{CatalogEntry, ModelPool, ModelSource, PoolError, Served, blocking, lock};
use crate::{LoadError, Lora, LoraFolder};

const MAX_NAME_BYTES: usize = 200;

/// An adapter to add. As text it is `NAME=DIR` or `NAME@MODEL=DIR`.
#[derive(Clone, Debug)]
pub struct AdapterSource {
    /// What requests call it.
    pub name: String,
    /// Its folder.
    pub path: PathBuf,
    /// Its base. `None` leaves that to its config and its shapes.
    pub model: Option<String>,
}

impl FromStr for AdapterSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(name, path)| !name.is_empty() && !path.is_empty());
        let (name, path) = parts.ok_or("write NAME=DIR, or NAME@MODEL=DIR to say which model it is for")?;
        let (name, model) = name.split_once('@').map_or((name, None), |(name, model)| (name, Some(model.into())));
        Ok(Self { name: name.into(), path: path.into(), model })
    }
}

/// An adapter that has been added.
#[derive(Clone)]
pub struct AddedAdapter {
    /// What requests call it.
    pub name: String,
    /// Its folder.
    pub path: PathBuf,
    /// Its base's own name.
    pub model: String,
    /// Its weights.
    pub lora: Lora,
    /// What they take.
    pub bytes: Bytes,
}

impl ModelPool {
    /// Those that have been added, by name.
    pub fn adapters(&self) -> Vec<AddedAdapter> {
        lock(&self.adapters).values().cloned().collect()
    }

    pub(super) fn adapter(&self, name: &str) -> Option<AddedAdapter> {
        lock(&self.adapters).get(name).cloned()
    }

    /// Checks an adapter, waits for its memory and reads it.
    pub async fn add_adapter(self: &Arc<Self>, source: AdapterSource) -> Result<AddedAdapter, PoolError> {
        let _adding = self.adding.lock().await;
        let AdapterSource { name, path, model } = source;
        let named = match model {
            Some(model) => Some(self.resolve(Some(&model)).await?.served),
            None => None,
        };
        let (pool, own_name, own_path) = (self.clone(), name.clone(), path.clone());
        let (folder, base, bytes) = blocking(move || {
            let entries = pool.rescan();
            pool.check_name(&own_name, &entries)?;
            let folder = LoraFolder::open(&own_path)?;
            let base = named.map_or_else(|| pool.base_of(&folder, &entries), Ok)?;
            let bytes = folder.fit(&base.found.located).and_then(|fit| fit.bytes(&base.fit))?;
            Ok((folder, base, bytes))
        })
        .await?;

        let fit = &base.fit;
        let beside = [("adapter", bytes), ("pinned_models", base.pinned_beside())];
        let checked = fit.check_beside(fit.smallest_size(), 0, &beside);
        checked.map_err(|error| PoolError::TooLarge(format!("`{name}` with its base"), error))?;
        let reservation = self.reserve(Purpose::Adapter, bytes).await?;
        let located = base.found.located.clone();
        let lora = blocking(move || Ok(folder.fit(&located)?.read(reservation)?)).await?;
        tracing::info!("added {name}, an adapter of rank {} for {}", lora.rank, base.name);
        let added = AddedAdapter { name: name.clone(), path, model: base.name.clone(), lora, bytes };
        lock(&self.adapters).insert(name, added.clone());
        Ok(added)
    }

    /// Requests that have it already go on to their end.
    pub fn remove_adapter(&self, name: &str) -> Result<AddedAdapter, PoolError> {
        lock(&self.adapters).remove(name).ok_or_else(|| PoolError::UnknownAdapter(name.into()))
    }

    fn check_name(&self, name: &str, entries: &[Arc<CatalogEntry>]) -> Result<(), PoolError> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            return Err(PoolError::InvalidName(MAX_NAME_BYTES));
        }
        if self.parse(Some(name), entries).is_some()
            || self.options.aliases.contains_key(name)
            || self.adapter(name).is_some()
        {
            return Err(PoolError::NameTaken(name.into()));
        }
        Ok(())
    }

    /// The first that it fits of the models that its config names, and then of those that were named at the start.
    fn base_of(&self, folder: &LoraFolder, entries: &[Arc<CatalogEntry>]) -> Result<Arc<Served>, PoolError> {
        let is_in_config = |entry: &CatalogEntry| folder.names(&entry.found.located.name);
        let is_named = |entry: &CatalogEntry| entry.found.source == ModelSource::Named;
        let is_candidate = |entry: &CatalogEntry| is_in_config(entry) || is_named(entry) || entries.len() == 1;
        let mut candidates: Vec<_> = entries.iter().filter(|entry| is_candidate(entry)).collect();
        candidates.sort_by_key(|entry| (!is_in_config(entry), !is_named(entry)));
        let mut first_refusal = None;
        for entry in candidates {
            match folder.fit(&entry.found.located) {
                Ok(_) => return self.open_usable(entry),
                Err(LoadError::Task(_)) => {}
                Err(error) => first_refusal = first_refusal.or(Some(error.into())),
            }
        }
        Err(first_refusal.unwrap_or_else(|| {
            let problem = "is required, as the adapter's config names none of this server's (write NAME@MODEL=DIR)";
            PoolError::ModelRequired(problem.into())
        }))
    }
}

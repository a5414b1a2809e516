//! LoRA adapters: each a further name for its base model, or the `lora` of a profile.
//!
//! One that has a name has its memory from when it is added until it has been removed and its last reply has ended,
//! whether or not its base is loaded. So the ledger counts it as a pinned model. That of a profile is read for its
//! first request, and goes when its base is unloaded.

use std::path::{self, PathBuf};
use std::sync::Arc;

use dalsegno_memory::{Bytes, Purpose};

use super::changes::check_name;
use super::{ModelPool, PoolError, Served, Target, blocking, lock};
use crate::settings::{AdapterSettings, AdapterSource, expand_home};
use crate::{Lora, LoraFolder};

/// An adapter that has been added.
#[derive(Clone)]
pub struct AddedAdapter {
    /// What requests call it.
    pub name: String,
    /// Its folder or file.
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

    /// The adapter that a request runs with. It may wait for memory, so the caller must hold no lease.
    pub async fn lora(&self, Target { served, adapter, profile, .. }: &Target) -> Result<Option<Lora>, PoolError> {
        let (None, Some(path)) = (adapter, &profile.lora) else {
            return Ok(adapter.as_ref().map(|adapter| adapter.lora.clone()));
        };
        let known = || lock(&served.loras).get(path).cloned();
        if let Some(lora) = known() {
            return Ok(Some(lora));
        }
        let _adding = self.adding.lock().await;
        if let Some(lora) = known() {
            return Ok(Some(lora));
        }
        let file = expand_home(path);
        let (lora, _) = self.read_adapter("its adapter", file.clone(), served).await.map_err(|error| match error {
            PoolError::InvalidAdapter(error) => {
                served.unusable(&error.to_string().replace(&*file.to_string_lossy(), "its adapter"))
            }
            error => error,
        })?;
        lock(&served.loras).insert(path.clone(), lora.clone());
        Ok(Some(lora))
    }

    /// Adds an adapter, and writes it into the settings.
    pub async fn keep_adapter(self: &Arc<Self>, mut source: AdapterSource) -> Result<AddedAdapter, PoolError> {
        source.path = path::absolute(expand_home(&source.path)).unwrap_or(source.path);
        let added = self.add_adapter(source).await?;
        let (pool, AddedAdapter { name, path, model, .. }) = (self.clone(), added.clone());
        blocking(move || {
            let table = AdapterSettings { path, model };
            let saved = pool.file.change(|old, draft| {
                draft.update(&["adapter", &name], &old.adapter.get(&name), &table);
                Ok::<_, PoolError>(())
            });
            if saved.is_err() {
                lock(&pool.adapters).remove(&name);
            }
            pool.rescan();
            saved.map(|()| added)
        })
        .await
    }

    /// Checks an adapter, waits for its memory and reads it.
    pub(super) async fn add_adapter(self: &Arc<Self>, source: AdapterSource) -> Result<AddedAdapter, PoolError> {
        let _adding = self.adding.lock().await;
        let AdapterSource { name, path, model } = source;
        let (pool, own_name, own_path) = (self.clone(), name.clone(), path.clone());
        let base = blocking(move || {
            let snapshot = pool.rescan();
            let listing = &snapshot.listing;
            let named = model.map(|model| listing.find(&model)).transpose()?;
            check_name("name", &own_name)?;
            let is_added = lock(&pool.adapters).contains_key(&own_name);
            if is_added || listing.find_exactly(&own_name).is_some() || listing.alias_named(&own_name).is_some() {
                return Err(PoolError::NameTaken(own_name));
            }
            let base = match named {
                Some(resolved) => resolved.model,
                None => listing.base_of(&LoraFolder::open(&own_path)?)?.ok_or_else(|| {
                    let problem =
                        "is required, as the adapter's config names none of this server's (write NAME@MODEL=DIR)";
                    PoolError::ModelRequired(problem.into())
                })?,
            };
            pool.open_usable(&snapshot.entries[base], listing)
        })
        .await?;
        let (lora, bytes) = self.read_adapter(&format!("`{name}`"), path.clone(), &base).await?;
        tracing::info!("added {name}, an adapter of rank {} for {}", lora.rank, base.name);
        let added = AddedAdapter { name: name.clone(), path, model: base.name.clone(), lora, bytes };
        lock(&self.adapters).insert(name, added.clone());
        let pool = self.clone();
        blocking(move || {
            pool.rescan();
            Ok(added)
        })
        .await
    }

    async fn read_adapter(&self, title: &str, path: PathBuf, base: &Arc<Served>) -> Result<(Lora, Bytes), PoolError> {
        let own_base = base.clone();
        let (folder, bytes) = blocking(move || {
            let folder = LoraFolder::open(&path)?;
            let bytes = folder.fit(&own_base.found.located).and_then(|fit| fit.bytes(&own_base.fit))?;
            Ok((folder, bytes))
        })
        .await?;
        let fit = &base.fit;
        let beside = [("adapter", bytes), ("pinned_models", base.pinned_beside())];
        let checked = fit.check_beside(fit.smallest_size(), 0, &beside);
        checked.map_err(|error| PoolError::TooLarge(format!("{title} with its base"), error))?;
        let reservation = self.reserve(Purpose::Adapter, bytes).await?;
        let located = base.found.located.clone();
        Ok((blocking(move || Ok(folder.fit(&located)?.read(reservation)?)).await?, bytes))
    }

    /// Blocks to take an adapter out of the settings and the pool. Requests that have it already go on to their end.
    ///
    /// It gives `None` for one that was only in the settings, having been refused at the start.
    pub fn remove_adapter(&self, name: &str) -> Result<Option<AddedAdapter>, PoolError> {
        let settings = self.rescan().listing.settings.clone();
        let is_written = settings.adapter.contains_key(name) || settings.lora.iter().any(|it| it.name == name);
        if is_written {
            self.file.change(|_, draft| {
                draft.remove(&["adapter", name]);
                draft.remove_strings("lora", |text| text.parse().is_ok_and(|it: AdapterSource| it.name == name));
                Ok::<_, PoolError>(())
            })?;
        }
        let removed = lock(&self.adapters).remove(name);
        self.rescan();
        if is_written || removed.is_some() { Ok(removed) } else { Err(PoolError::UnknownAdapter(name.into())) }
    }
}

//! From the name in a request to a model and its profile.

use std::sync::Arc;

use super::{AddedAdapter, CatalogEntry, ModelPool, PoolError, Served, Snapshot, blocking, lock};
use crate::catalog::Resolved;
use crate::settings::Profile;

/// Names that an error lists.
const LISTED: usize = 20;

/// What a name stands for.
#[derive(Clone)]
pub struct Target {
    /// As lists show it: the alias, or else the adapter's or the model's own name.
    pub name: String,
    /// The model, or the adapter's base.
    pub served: Arc<Served>,
    /// See [`Served::context`].
    pub context: usize,
    /// All that its profiles, its table and its Modelfile say.
    pub profile: Profile,
    pub(super) adapter: Option<AddedAdapter>,
}

impl Target {
    /// As replies give it: the adapter's name, or else the model's.
    pub fn own_name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.served.found.located.name, |adapter| &adapter.name)
    }
}

impl Snapshot {
    fn entry(&self, resolved: &Resolved) -> Arc<CatalogEntry> {
        let entry = &self.entries[resolved.model];
        match &resolved.profiles[..] {
            [] => entry.clone(),
            [.., profile] => entry.variant(profile, self.listing.chosen_profile(resolved).load_settings()),
        }
    }

    /// The only model that was named at the start, or else the only one that there is.
    fn only(&self) -> Option<Resolved> {
        let named = self.entries.iter().take_while(|entry| entry.found.is_named).count();
        (named == 1 || self.entries.len() == 1).then(Resolved::default)
    }
}

impl ModelPool {
    /// No name means the only model that was named at the start, or else the only one that there is.
    pub async fn resolve(self: &Arc<Self>, name: Option<&str>) -> Result<Target, PoolError> {
        let name = name.filter(|name| !name.is_empty()).or(self.options.default_name.as_deref()).map(String::from);
        // A loaded model needs no scan of the disk.
        let snapshot = self.snapshot();
        let known = name.as_ref().map_or_else(|| snapshot.only(), |name| snapshot.listing.find_exactly(name));
        if let Some(resolved) =
            known.filter(|it| snapshot.entry(it).is_resident() && self.file.revision() == snapshot.revision)
        {
            return self.target(&snapshot, &resolved);
        }
        let pool = self.clone();
        blocking(move || {
            let snapshot = pool.rescan();
            let resolved = match name {
                Some(name) => snapshot.listing.find(&name)?,
                None => snapshot.only().ok_or_else(|| pool.model_required(&snapshot))?,
            };
            pool.target(&snapshot, &resolved)
        })
        .await
    }

    /// Whether something has this very name.
    pub async fn has(self: &Arc<Self>, name: &str) -> Result<bool, PoolError> {
        let (pool, name) = (self.clone(), name.to_owned());
        blocking(move || Ok(pool.rescan().listing.find_exactly(&name).is_some())).await
    }

    /// Every model, adapter and alias that can be asked for.
    pub async fn list(self: &Arc<Self>) -> Result<Vec<Target>, PoolError> {
        let pool = self.clone();
        blocking(move || Ok(pool.usable(&pool.rescan()).collect())).await
    }

    fn usable(&self, snapshot: &Snapshot) -> impl Iterator<Item = Target> {
        snapshot.listing.names().filter_map(|name| self.target(snapshot, &snapshot.listing.find_exactly(name)?).ok())
    }

    fn target(&self, snapshot: &Snapshot, resolved: &Resolved) -> Result<Target, PoolError> {
        let (listing, added) = (&snapshot.listing, |name: &String| lock(&self.adapters).get(name).cloned());
        let adapter =
            resolved.adapter.as_ref().map(|name| added(name).ok_or_else(|| listing.unknown(name))).transpose()?;
        let served = self.open_usable(&snapshot.entry(resolved), listing)?;
        let (name, profile) = (listing.name_of(resolved).into(), listing.profile(resolved));
        Ok(Target { name, context: served.context(), served, profile, adapter })
    }

    fn model_required(&self, snapshot: &Snapshot) -> PoolError {
        let mut names =
            Vec::from_iter(self.usable(snapshot).take(LISTED + 1).map(|target| format!("`{}`", target.name)));
        if let Some(last) = names.get_mut(LISTED) {
            *last = "more, which /v1/models lists".into();
        }
        let has =
            if names.is_empty() { "none yet; `dalsegno pull org/repo` gets one".into() } else { names.join(", ") };
        PoolError::ModelRequired(format!("is required; this server has {has}"))
    }
}

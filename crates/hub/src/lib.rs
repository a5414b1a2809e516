//! Internal to Dalsegno: model downloads and the standard hub cache.
//!
//! A file enters the cache only after its checksum has matched, and a model's weights are linked last, so a model that
//! looks complete is complete. Everything that the server says is checked before it becomes part of a path.

mod cache;
mod client;
mod download;
mod error;
mod id;
mod listing;
mod select;
mod settings;

use std::path::PathBuf;

pub use cache::CachedModel;
pub use download::Progress;
pub use error::HubError;
pub use id::ModelId;
pub use settings::Settings;

use cache::Repo;
use client::Client;
use listing::Listing;

/// The hub and its local cache.
pub struct Hub {
    settings: Settings,
}

impl Hub {
    /// A hub with the given settings. It touches neither the disk nor the network until it is used.
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }

    /// The hub that the `HF_*` environment variables describe.
    pub fn from_env() -> Result<Self, HubError> {
        Settings::from_variables(|name| std::env::var_os(name)).map(Self::new)
    }

    /// The model's folder or `.gguf` file, if the cache holds all of it.
    pub fn cached(&self, id: &ModelId) -> Option<PathBuf> {
        self.repo(id).find(id)
    }

    /// The model's folder or `.gguf` file: from the cache, with no use of the network, or else downloaded.
    pub fn resolve(&self, id: &ModelId, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, HubError> {
        self.cached(id).map_or_else(|| self.pull(id, progress), Ok)
    }

    /// Brings the model up to the newest revision of its repository and returns its folder or `.gguf` file.
    pub fn pull(&self, id: &ModelId, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf, HubError> {
        if self.settings.offline {
            return self.cached(id).ok_or_else(|| HubError::Offline { id: id.clone() });
        }
        let (client, repo) = (Client::new(&self.settings), self.repo(id));
        let listing = Listing::fetch(&client, id)?;
        let files = select::files(id, &listing.names(), |index| {
            let index = listing.describe(&client, index)?;
            download::blobs(&client, &repo, std::slice::from_ref(&index), &mut |_| ())?;
            let path = repo.blob(&index.hash);
            std::fs::read(&path).map_err(HubError::io(&path))
        })?;
        let remote: Vec<_> = files.all().map(|name| listing.describe(&client, name)).collect::<Result<_, _>>()?;
        download::blobs(&client, &repo, &remote, progress)?;
        for file in &remote {
            repo.link(listing.commit(), &file.name, &file.hash)?;
        }
        repo.set_main(listing.commit())?;
        Ok(files.path(&repo.snapshot(listing.commit())))
    }

    /// The complete models in the cache, by name. Each quantization of a GGUF repository is one.
    pub fn list(&self) -> Result<Vec<CachedModel>, HubError> {
        cache::list(&self.settings.cache)
    }

    /// Removes one quantization if `id` names one, and else the whole repository. Returns the bytes freed.
    pub fn remove(&self, id: &ModelId) -> Result<u64, HubError> {
        self.repo(id).remove(id)
    }

    fn repo(&self, id: &ModelId) -> Repo {
        Repo::new(&self.settings.cache, id)
    }
}

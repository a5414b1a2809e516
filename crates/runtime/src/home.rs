//! Where Dalsegno keeps its own files: under `$DALSEGNO_HOME`, or else in the platform's data and cache folders.

use std::env;
use std::path::{Path, PathBuf};

use directories::ProjectDirs;

/// Dalsegno's folders, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Home {
    data: PathBuf,
    cache: PathBuf,
}

impl Home {
    /// `None` for a user who has neither `$DALSEGNO_HOME` nor a home folder.
    pub fn find() -> Option<Self> {
        if let Some(root) = env::var_os("DALSEGNO_HOME").filter(|root| !root.is_empty()).map(PathBuf::from) {
            return Some(Self { cache: root.join("cache"), data: root });
        }
        let folders = ProjectDirs::from("", "", "dalsegno")?;
        Some(Self { data: folders.data_dir().into(), cache: folders.cache_dir().into() })
    }

    /// The settings of `serve`.
    pub fn settings_file(&self) -> PathBuf {
        self.data.join("settings.toml")
    }

    /// The stored responses of OpenAI's Responses API.
    pub fn responses_file(&self) -> PathBuf {
        self.data.join("responses.sqlite3")
    }

    /// The record of jobs.
    pub fn jobs_file(&self) -> PathBuf {
        self.data.join("jobs.sqlite3")
    }

    /// The totals of what servers have been asked for.
    pub fn usage_file(&self) -> PathBuf {
        self.data.join("usage.sqlite3")
    }

    /// The order in which the models in folders appeared, which decides their names.
    pub fn names_file(&self) -> PathBuf {
        self.data.join("names.json")
    }

    /// The log of the servers that `launch` starts.
    pub fn launch_log(&self) -> PathBuf {
        self.data.join("launch.log")
    }

    /// The metadata of models that `launch` writes for agents.
    pub fn launch_dir(&self) -> PathBuf {
        self.data.join("launch")
    }

    /// The models that jobs make. A server always looks here.
    pub fn models_dir(&self) -> PathBuf {
        self.data.join("models")
    }

    /// What can be computed again.
    pub fn cache_dir(&self) -> &Path {
        &self.cache
    }

    /// The repacked experts of models that do not fit in memory.
    pub fn experts_dir(&self) -> PathBuf {
        self.cache.join("experts")
    }

    /// Compiled GPU kernels.
    pub fn kernel_cache(&self) -> PathBuf {
        self.cache.join("kernels")
    }
}

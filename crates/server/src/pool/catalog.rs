//! The models on this machine: those named at the start, those in the model folders, and those in the hub cache.
//!
//! Of two with one name, the earlier in that order counts. A request's name is only ever compared with this list; it
//! never reaches the file system.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use dalsegno_hub::Hub;
use dalsegno_runtime::{Located, discover, files_of};

use super::Served;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Named,
    Folder,
    Hub,
}

/// A model's files as a scan saw them.
#[derive(Clone)]
pub struct Found {
    pub located: Located,
    pub source: Source,
    stamps: Vec<Stamp>,
}

/// What changes when a file is written, replaced or made readable.
#[derive(Clone, PartialEq, Eq)]
struct Stamp {
    modified: Option<SystemTime>,
    identity: [u64; 3],
}

/// A model in the list. Its headers are read when it is first asked about.
pub struct Entry {
    pub found: Found,
    /// The context and the streams that its settings asked for when it was listed.
    pub(super) shape: [Option<usize>; 2],
    pub(super) served: OnceLock<Result<Arc<Served>, String>>,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Named => "named",
            Self::Folder => "folder",
            Self::Hub => "hub",
        }
    }
}

impl Found {
    /// Whether the files are still as they were.
    pub fn is_current(&self) -> bool {
        stamps(&self.located.path) == self.stamps
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.located.path == other.located.path && self.stamps == other.stamps
    }

    /// When its newest file was written, in seconds since 1970.
    pub fn unix_time(&self) -> u64 {
        let newest = self.stamps.iter().filter_map(|stamp| stamp.modified).max();
        newest.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).map_or(0, |age| age.as_secs())
    }
}

pub(super) fn scan(named: &[Located], folders: &[PathBuf]) -> Vec<Found> {
    let cached = Hub::from_env().and_then(|hub| hub.list()).unwrap_or_default();
    let all = (named.iter().map(|located| (located.clone(), Source::Named)))
        .chain(folders.iter().flat_map(|folder| discover(folder)).map(|located| (located, Source::Folder)))
        .chain(cached.into_iter().map(|model| (Located { name: model.id.to_string(), path: model.path }, Source::Hub)));
    let mut found: Vec<Found> = Vec::new();
    for (located, source) in all {
        if found.iter().all(|other| other.located.name != located.name) {
            found.push(Found { stamps: stamps(&located.path), located, source });
        }
    }
    found
}

fn stamps(path: &Path) -> Vec<Stamp> {
    let stamp = |file: Metadata| Stamp {
        modified: file.modified().ok(),
        identity: [file.ino(), file.len(), file.mode().into()],
    };
    files_of(path).iter().filter_map(|file| file.metadata().ok()).map(stamp).collect()
}

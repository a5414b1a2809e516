//! What can go wrong, each with its remedy. No message holds the token or a signed URL.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::ModelId;

/// Twice the window over which the hub counts requests.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// A model cannot be found, downloaded or removed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum HubError {
    #[error("{text:?} is not a hub id; write org/repo[@REVISION][:QUANT], or the address of the model's page")]
    BadId { text: String },
    #[error("{name}: {problem}")]
    Setting { name: &'static str, problem: &'static str },
    #[error("{id} is not complete in the cache, and HF_HUB_OFFLINE is set; unset it to download the model")]
    Offline { id: ModelId },
    #[error("{id} is not in the cache; `dalsegno list` shows what is")]
    NotCached { id: ModelId },
    #[error("{id} has no unfinished download")]
    NothingUnfinished { id: ModelId },
    #[error("{id} is being downloaded; cancel that first")]
    Downloading { id: ModelId },
    #[error("{subject} was not found on the hub (404); check the spelling, and set HF_TOKEN if it is private")]
    NotFound { subject: String },
    #[error(
        "the hub refused {subject} (401): it does not exist, or is private or gated; check the spelling, or set \
         HF_TOKEN to a valid token that can read it"
    )]
    Unauthorized { subject: String },
    #[error(
        "the hub refused {subject} (403); check the spelling, and if the model is gated, accept its terms on its page \
         and set HF_TOKEN to a token of that account"
    )]
    Forbidden { subject: String },
    #[error("the hub answered {status} for {subject}; try again later")]
    Status { subject: String, status: u16 },
    #[error(
        "the hub's rate limit is used up (429 for {subject}); try again in {} s, or set HF_TOKEN for a higher limit",
        wait.as_secs()
    )]
    RateLimit { subject: String, wait: Duration },
    #[error(
        "cannot get {subject} from {host}: {problem}; check the network, HF_ENDPOINT and any proxy, then run the \
         command again (downloads resume)"
    )]
    Network { subject: String, host: String, problem: String },
    #[error("the hub's answer for {subject} is not usable: {problem}; check HF_ENDPOINT")]
    Protocol { subject: String, problem: String },
    #[error("{subject} does not match its checksum and was discarded; try again, and check any proxy or mirror")]
    Checksum { subject: String },
    #[error("{id} cannot be used: {problem}")]
    NoModel { id: ModelId, problem: String },
    #[error("{id} was not downloaded, since it would not load: {reason} (`dalsegno pull --force` gets it anyway)")]
    Refused { id: ModelId, reason: String },
    #[error("{id} matches no single GGUF file; write {}:QUANT with one of: {}", id.without_quant(), available.join(", "))]
    Quant { id: ModelId, available: Vec<String> },
    #[error(
        "the disk is full at {}; free some space or point HF_HOME at another disk, then run the command again \
         (downloads resume)",
        path.display()
    )]
    DiskFull { path: PathBuf },
    #[error(
        "{id} was not downloaded: it needs {} MiB more of the disk at {}, which has {} MiB free; free some space, point \
         HF_HOME at another disk, or take a smaller quantization",
        needed.div_ceil(1 << 20), path.display(), free >> 20
    )]
    NoRoom { id: ModelId, needed: u64, free: u64, path: PathBuf },
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
}

impl HubError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull { path: path.to_owned() },
            _ => Self::Io { path: path.to_owned(), error },
        }
    }

    pub(crate) fn protocol(subject: &str, problem: impl ToString) -> Self {
        Self::Protocol { subject: subject.to_owned(), problem: problem.to_string() }
    }

    /// Whether the same request may succeed a moment later.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::RateLimit { wait, .. } => *wait <= LONGEST_WAIT,
            _ => matches!(self, Self::Network { .. } | Self::Status { status: 408 | 429 | 500.., .. }),
        }
    }
}

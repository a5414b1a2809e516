//! Why the pool cannot give a request what it asks for. A message may go to a client, so only
//! those for an admin hold a path of the server's.

use dalsegno_memory::MemoryError;

use crate::catalog::NameError;
use crate::settings::{InvalidSetting, SettingsError};
use crate::{LoadError, Located, RemoveError, Task};

/// A refusal or a failure of the [`ModelPool`](super::ModelPool).
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    /// The request names no model, and none goes without saying. The text follows the field's name.
    #[error("`model` {0}")]
    ModelRequired(String),
    /// The name stands for nothing.
    #[error(transparent)]
    UnknownModel(#[from] NameError),
    /// The model of this name does another task.
    #[error("`model` names `{0}`, {advice}", advice = .1.advice())]
    WrongTask(String, Task),
    /// The model of this name cannot be loaded.
    #[error("`{0}` cannot be loaded: {1}")]
    Unusable(String, String),
    /// This could not fit even with only the pinned models beside it.
    #[error("{0} does not fit: {1}")]
    TooLarge(String, MemoryError),
    /// This field is wrong. The text follows its name.
    #[error("`{0}` {1}")]
    Invalid(String, String),
    /// A key of a table or a profile is.
    #[error(transparent)]
    InvalidSetting(#[from] InvalidSetting),
    /// A change is not in force, since it could not be kept.
    #[error("nothing was changed: {0}")]
    NotSaved(#[from] SettingsError),
    /// The settings have no such thing of this name.
    #[error("there is no {0} `{1:.200}`")]
    UnknownSetting(&'static str, String),
    /// Something needs what was to be removed.
    #[error("{0}")]
    InUse(String),
    /// It is not removed, or not wholly.
    #[error(transparent)]
    Remove(#[from] RemoveError),
    /// Uploaded files cannot be put in their place.
    #[error("cannot write in the server's home folder: {0}")]
    Store(std::io::Error),
    /// Something else has this name.
    #[error("a model, an alias or an adapter is named `{0}` already")]
    NameTaken(String),
    /// No adapter has this name.
    #[error("there is no adapter `{0:.200}`")]
    UnknownAdapter(String),
    /// An adapter's files cannot be used, or do not suit its base.
    #[error(transparent)]
    InvalidAdapter(#[from] LoadError),
    /// Some work panicked, or the pool has been closed.
    #[error("the server failed; see its log")]
    Internal,
}

impl PoolError {
    /// Says why a model cannot be loaded, but not where it is kept.
    pub(super) fn unusable(Located { name, path }: &Located, cause: &str) -> Self {
        let mut cause = cause.replace(&*path.to_string_lossy(), name);
        // The other parts of a split file lie beside it.
        if let Some(folder) = path.parent().filter(|folder| folder.file_name().is_some()) {
            cause = cause.replace(&*folder.join("").to_string_lossy(), "");
        }
        Self::Unusable(name.clone(), cause)
    }
}

/// Why the pool could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// No named model can be served, or an adapter is refused.
    #[error("{0}")]
    Models(String),
    /// The system has no thread to give.
    #[error("cannot start the model pool: {0}")]
    Thread(#[from] std::io::Error),
}

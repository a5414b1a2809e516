//! What [`bench`](crate::bench) and [`verify`](crate::verify) share: prompts that need no tokenizer, and an error.

use dalsegno_plan::sampling::noise_key;
use dalsegno_plan::{BackendError, Token};

use crate::{EngineError, SubmitError};

/// Why a benchmark or a verification could not be carried out.
#[derive(Debug, thiserror::Error)]
pub enum HarnessError {
    /// The back end failed.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// A request was refused.
    #[error(transparent)]
    Submit(#[from] SubmitError),
    /// A reply broke off.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// The check of the disk tier has nowhere to write.
    #[error("cannot make a temporary folder for the cache: {0}; set TMPDIR to one that can be written")]
    Folder(#[from] std::io::Error),
    /// The model's streams are too short.
    #[error("this needs a context of {needed} tokens, and the model has room for {context}")]
    Context {
        /// The longest prompt with its reply.
        needed: usize,
        /// What fits.
        context: usize,
    },
    /// The streams of a benchmark would have to take turns.
    #[error("{0} streams do not fit on the device together; ask for fewer, or for shorter prompts")]
    TooManyStreams(usize),
    /// A benchmark's segments came out shorter than it says.
    #[error("segments of {0} rows do not fit on the device")]
    Segment(usize),
}

/// Tokens drawn evenly from the vocabulary. Each seed gives another prompt.
pub(crate) fn seeded_prompt(seed: u64, length: usize, vocabulary: usize) -> Vec<Token> {
    (0..length).map(|position| (noise_key(seed, u32::MAX, position) % vocabulary as u64) as Token).collect()
}

//! What the engine asks of a device.
//!
//! A row's logits depend only on the tokens up to it: never on the other windows of its batch, on where its own
//! window starts or ends, on which pages it was given, or on what those pages held before.

use crate::sampling::{Pick, Picked};
use crate::{ReadError, Token};

/// Tokens in one page.
pub const PAGE_TOKENS: usize = 32;

/// A page that a back end handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageId(pub u32);

/// Consecutive tokens of one stream: a chunk of its prompt, or its newest token.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    /// The position of the first token. Earlier batches wrote every position before it.
    pub start: usize,
    /// At least one token, each inside the vocabulary.
    pub tokens: &'a [Token],
    /// The stream's pages from position 0, reaching at least to the last token.
    pub pages: &'a [PageId],
    /// How many rows at the end of the window need logits.
    pub outputs: usize,
}

/// What fits on a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one batch.
    pub rows: usize,
    /// Rows of one batch that may need logits.
    pub outputs: usize,
    /// Pages that the device's memory has room for.
    pub pages: usize,
}

/// Why a back end could not load or run a plan.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// The weights could not be read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// The model does not fit; the message gives the sizes.
    #[error("out of memory: {0}")]
    Memory(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Device(String),
}

/// A compiled plan on a device.
pub trait Backend: Send {
    /// The device and what runs on it, for people: `CPU (AVX2, 8 threads)`.
    fn describe(&self) -> String;

    /// What fits. It never changes.
    fn limits(&self) -> Limits;

    /// Hands out a page, whose memory is allocated no earlier than this. `None` if there is no room for another.
    fn take_page(&mut self) -> Option<PageId>;

    /// Takes a page back.
    fn free_page(&mut self, page: PageId);

    /// Runs the trunk over the windows, and the head over their outputs. It may return before the device is done.
    fn forward(&mut self, windows: &[Window<'_>]) -> Result<(), BackendError>;

    /// Waits for the last batch and makes one pick for each of its outputs, in order. This consumes the logits.
    /// An entry is `None` if its logits were not all finite.
    fn sample(&mut self, picks: &[Pick<'_>]) -> Result<Vec<Option<Picked>>, BackendError>;

    /// Waits for the last batch and copies out the logits of one of its outputs, before they are sampled.
    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError>;
}

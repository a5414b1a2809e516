//! What families share.

mod decoder;
mod dimensions;
mod rope;
pub(crate) mod windows;

pub(crate) use decoder::{AttentionParts, Decoder};

/// The most positions that a model may have. Past it, f32 cannot tell one position from the next.
const MAX_CONTEXT: usize = 1 << 24;

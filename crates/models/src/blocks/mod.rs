//! What families share.

mod attention;
mod decoder;
mod delta;
mod dimensions;
pub(crate) mod experts;
pub(crate) mod rope;
pub(crate) mod windows;

pub(crate) use attention::AttentionParts;
pub(crate) use decoder::{Decoder, Style};
pub(crate) use delta::DeltaParts;
pub(crate) use experts::{ExpertParts, Shared};

/// The most positions that a model may have. Past it, f32 cannot tell one position from the next.
const MAX_CONTEXT: usize = 1 << 24;

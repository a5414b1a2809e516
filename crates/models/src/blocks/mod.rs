//! What families share.

mod absorbed;
mod attention;
mod compressed;
mod corrected;
mod decoder;
mod delta;
mod dimensions;
pub(crate) mod experts;
mod full_heads;
mod latent;
mod layer_inputs;
mod parallel;
mod prediction;
pub(crate) mod rope;
mod strands;
pub(crate) mod windows;

pub(crate) use absorbed::AbsorbedParts;
pub(crate) use attention::{AttentionParts, Heads, Values};
pub(crate) use compressed::{CompressedParts, Compression};
pub(crate) use corrected::Choice;
pub(crate) use decoder::{Decoder, Style};
pub(crate) use delta::DeltaParts;
pub(crate) use dimensions::MAX_LAYERS;
pub(crate) use experts::{ExpertParts, Shared};
pub(crate) use full_heads::full_heads;
pub(crate) use prediction::PredictionParts;
pub(crate) use strands::Strands;

/// The most positions that a model may have. Past it, f32 cannot tell one position from the next.
const MAX_CONTEXT: usize = 1 << 24;

//! Dense Qwen3: a Llama that normalizes each query head and key head before it rotates them.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;

use super::qwen2;
use crate::Error;
use crate::blocks::{AttentionParts, Decoder, windows};
use crate::settings::Settings;

/// Beyond those of Qwen2.
const DEFAULTS: [(&str, usize); 1] = [("head_dim", 128)];

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_defaults(&qwen2::DEFAULTS);
    let bias = settings.is_on("attention_bias")?;
    let parts = AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, ..Default::default() };

    let mut decoder = Decoder::new(checkpoint, &settings)?;
    for (layer, window) in windows::qwen(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, ..parts })?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish()
}

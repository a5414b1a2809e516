//! Qwen1.5, Qwen2 and Qwen2.5: a Llama whose queries, keys and values always have biases.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;

use crate::Error;
use crate::blocks::{AttentionParts, Decoder, windows};
use crate::settings::Settings;

pub(super) const DEFAULTS: [(&str, usize); 4] = [
    ("max_position_embeddings", 32_768),
    ("num_key_value_heads", 32),
    ("sliding_window", 4096),
    ("max_window_layers", 28),
];

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);

    let mut decoder = Decoder::new(checkpoint, &settings)?;
    for (layer, window) in windows::qwen(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { input_bias: true, window, ..Default::default() })?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish()
}

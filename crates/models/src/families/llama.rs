//! Llama 1 to 3 and the many models that share its layers, such as SmolLM2. Mistral is a Llama with a sliding window.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;

use crate::Error;
use crate::blocks::{AttentionParts, Decoder, windows};
use crate::settings::Settings;

const LLAMA_DEFAULTS: [(&str, usize); 1] = [("max_position_embeddings", 2048)];
const MISTRAL_DEFAULTS: [(&str, usize); 3] =
    [("max_position_embeddings", 131_072), ("num_key_value_heads", 8), ("sliding_window", 4096)];

pub(super) fn llama(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&LLAMA_DEFAULTS);
    let (attention_bias, mlp_bias) = (settings.is_on("attention_bias")?, settings.is_on("mlp_bias")?);
    let parts = AttentionParts { input_bias: attention_bias, output_bias: attention_bias, ..Default::default() };

    let mut decoder = Decoder::new(checkpoint, &settings)?;
    for layer in 0..decoder.layers() {
        decoder.attention(layer, parts)?;
        decoder.mlp(layer, mlp_bias)?;
    }
    decoder.finish()
}

pub(super) fn mistral(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&MISTRAL_DEFAULTS);

    let mut decoder = Decoder::new(checkpoint, &settings)?;
    for (layer, window) in windows::mistral(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, ..Default::default() })?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish()
}

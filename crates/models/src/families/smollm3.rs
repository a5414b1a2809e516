//! SmolLM3: a Llama in which every fourth layer has no positions.

use dalsegno_checkpoint::{Checkpoint, Error as FileError};
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::{AttentionParts, Decoder, windows};
use crate::import::gguf::Gguf;
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("smollm3", plan)],
    gguf: &[("smollm3", from_gguf)],
    shapes: &[("tiny-smollm3", tiny_smollm3)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 4] = [
    ("max_position_embeddings", 32_768),
    ("num_key_value_heads", 4),
    ("rope_theta", 2_000_000),
    ("no_rope_layer_interval", 4),
];

/// Despite its name, this has a 1 for each layer that does have RoPE.
const ROTATES: &str = "no_rope_layers";

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    let (attention_bias, mlp_bias) = (settings.is_on("attention_bias")?, settings.is_on("mlp_bias")?);
    let parts = AttentionParts { input_bias: attention_bias, output_bias: attention_bias, ..Default::default() };

    let mut decoder = Decoder::new(checkpoint, &settings.clone().without(&[ROTATES]))?;
    let layers = decoder.layers();
    let rotates = rotating_layers(&settings, layers.len())?;
    let window = if settings.is_on("use_sliding_window")? { windows::size(&settings)? } else { None };
    let windows = windows::by_layer(&settings, layers.len(), window, |layer| !rotates[layer])?;
    for ((layer, window), rotates) in layers.iter().zip(windows).zip(rotates) {
        decoder.attention(layer, AttentionParts { window, without_positions: !rotates, ..parts })?;
        decoder.mlp(layer, mlp_bias)?;
    }
    decoder.finish()
}

fn rotating_layers(settings: &Settings, layers: usize) -> Result<Vec<bool>, Error> {
    let period = settings.required_count("no_rope_layer_interval", 1..=u32::MAX as usize)?;
    let stated = settings.list(ROTATES, layers, "of 0 or 1", |flag| (flag == 0 || flag == 1).then(|| flag == 1))?;
    Ok(stated.unwrap_or_else(|| (1..=layers).map(|count| !count.is_multiple_of(period)).collect()))
}

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.deinterleave_queries_and_keys();
    file.rename_tensors(&[])
}

fn tiny_smollm3() -> Value {
    let changes = json!({
        "model_type": "smollm3", "intermediate_size": 256, "num_key_value_heads": 2, "no_rope_layer_interval": 2,
    });
    changed(llama::tiny_llama(), changes)
}

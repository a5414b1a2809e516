//! Olmo 3: attention and the MLP read the residual as it is, and what they add is normalized. Queries have one norm over
//! all heads, and so do keys. Most layers slide, and only the others have scaled positions.

use dalsegno_checkpoint::gguf::Value as Key;
use dalsegno_checkpoint::{Checkpoint, Error as FileError};
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::rope::{self, RopeTables};
use crate::blocks::{AttentionParts, Decoder, Style, windows};
use crate::import::gguf::{Gguf, POST_NORMS};
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("olmo3", plan)],
    gguf: &[("olmo2", from_gguf), ("olmo3", from_ollama)],
    shapes: &[("tiny-olmo3", tiny_olmo3)],
    style: STYLE,
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 3] =
    [("max_position_embeddings", 2048), ("sliding_window", 4096), ("sliding_window_pattern", 4)];
const STYLE: Style = Style { pre_norms: false, post_norms: true, rope: rope_tables, ..Style::LLAMA };

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_default("rms_norm_eps", 1e-5);
    let bias = settings.is_on("attention_bias")?;
    let parts = AttentionParts { input_bias: bias, output_bias: bias, wide_norms: true, ..Default::default() };

    let mut decoder = Decoder::styled(checkpoint, &settings, STYLE)?;
    let layers = decoder.layers();
    for (layer, window) in layers.iter().zip(windows::periodic(&settings, layers.len())?) {
        decoder.attention(layer, AttentionParts { window, ..parts })?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish()
}

fn rope_tables(model: &Settings, head_size: usize) -> Result<RopeTables, Error> {
    rope::by_layer_type(model, head_size, [("rope_theta", 500_000.0); 2])
}

/// A file without a window is an OLMo 2, which differs in nothing else.
fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "olmo3");
    file.read_windows();
    if file.count("sliding_window").unwrap_or(0) == 0 {
        file.remove("layer_types");
        file.set("sliding_window_pattern", 1);
    }
    // The later key overrides the earlier.
    let sliding = file.settings(&[("rope.freq_base", "rope_theta"), ("rope.freq_base_swa", "rope_theta")]);
    let full = file.remove("rope_parameters");
    file.set("rope_parameters", json!({ "full_attention": full, "sliding_attention": sliding }));
    file.rename_tensors(POST_NORMS)
}

/// Ollama keeps YaRN's whole factor under the key of what multiplies it, and takes the tokenizer for Llama 3's.
fn from_ollama(file: &mut Gguf<'_>) -> Result<(), FileError> {
    if let Some(factor) = file.rope().remove("attn_factor") {
        file.rope().insert("attention_factor".into(), factor);
    }
    file.amend("tokenizer.ggml.pre", Key::String("dbrx".into()));
    from_gguf(file)
}

fn tiny_olmo3() -> Value {
    let changes = json!({
        "model_type": "olmo3", "intermediate_size": 256, "num_key_value_heads": 2, "sliding_window": 72,
        "sliding_window_pattern": 2,
    });
    changed(llama::tiny_llama(), changes)
}

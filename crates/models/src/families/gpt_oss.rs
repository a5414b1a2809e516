//! gpt-oss: sliding and full layers in turn, with a sink for each head, and experts with biases and a clamped gate.

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Stacking, Stored};
use dalsegno_plan::{Activation, Plan, Score};
use serde_json::{Value, json};

use super::Family;
use crate::Error;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Decoder, ExpertParts, Style, windows};
use crate::import::gguf::{Gguf, Renames};
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("gpt_oss", plan)],
    safetensors: from_safetensors,
    gguf: &[("gpt-oss", from_gguf), ("gptoss", from_ollama)],
    mlx_experts_module: "experts",
    shapes: &[("gpt-oss-20b", gpt_oss_20b), ("tiny-gpt-oss", tiny_gpt_oss)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 7] = [
    ("max_position_embeddings", 131_072),
    ("num_key_value_heads", 8),
    ("head_dim", 64),
    ("rope_theta", 150_000),
    ("sliding_window", 128),
    ("sliding_window_pattern", 2),
    ("num_experts_per_tok", 4),
];
const DEFAULT_EXPERTS: usize = 128;

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let settings = Settings::new(checkpoint.config())
        .with_defaults(&DEFAULTS)
        .with_default("rms_norm_eps", 1e-5)
        .or_else("rope_parameters", yarn);
    let activation = Activation::Clamped {
        slope: settings.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: settings.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
        shift: 1.0,
    };
    let bias = settings.flag("attention_bias")?.unwrap_or(true);
    let attention = AttentionParts { input_bias: bias, output_bias: bias, sinks: Some("sinks"), ..Default::default() };
    let experts = ExpertParts {
        biased: true,
        router: "mlp.router",
        ..ExpertParts::read(&settings, DEFAULT_EXPERTS, "intermediate_size", Score::Softmax)?
    };

    let style = Style { activation, ..Style::LLAMA };
    let mut decoder = Decoder::styled(checkpoint, &settings.clone().without(&COUNT_KEYS), style)?;
    let layers = decoder.layers();
    for (layer, window) in layers.iter().zip(windows::periodic(&settings, layers.len())?) {
        decoder.attention(layer, AttentionParts { window, ..attention })?;
        decoder.experts(layer, &experts)?;
    }
    decoder.finish()
}

fn from_safetensors(stored: &mut Stored) -> Result<(), FileError> {
    stored.unstack_experts(Stacking::Alternating)
}

const GGUF_NAMES: Renames = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("ffn_gate_inp", "mlp.router"),
    // Ollama's.
    ("attn_sinks", "self_attn.sinks"),
    ("attn_out", "self_attn.o_proj"),
];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "gpt_oss");
    file.stop_names = Some(&["<|endoftext|>", "<|return|>", "<|call|>"]);
    file.read_windows();
    if let Some(width) = file.count("moe_intermediate_size") {
        file.set("intermediate_size", width);
    }
    // Older converters drop this, which the published models state.
    file.rope().entry("truncate").or_insert(false.into());
    file.rename_tensors(GGUF_NAMES)
}

/// Ollama's files name neither YaRN nor the way to split text. Its first ones have OpenAI's own layout, in which
/// the gate's rows alternate with the up matrix's.
fn from_ollama(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.supply_splits("gpt-4o");
    if file.rope().contains_key("factor") {
        file.rope().insert("rope_type".into(), "yarn".into());
    }
    from_gguf(file)?;
    file.stored.unstack_experts(Stacking::Alternating)
}

fn gpt_oss_20b() -> Value {
    json!({
        "model_type": "gpt_oss", "vocab_size": 201_088, "num_hidden_layers": 24, "hidden_size": 2880,
        "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
        "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    })
}

fn tiny_gpt_oss() -> Value {
    let changes = json!({
        "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256,
        "num_attention_heads": 8, "num_key_value_heads": 1, "num_local_experts": 6, "num_experts_per_tok": 2,
        "sliding_window": 72, "swiglu_limit": 1.5,
    });
    changed(gpt_oss_20b(), changes)
}

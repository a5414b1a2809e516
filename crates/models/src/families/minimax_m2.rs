//! MiniMax-M2: attention with one norm over all query heads and one over all key heads, and experts in every layer.

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Stored};
use dalsegno_plan::{MAX_HEAD_SIZE, Plan, Score, Write};
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::dimensions::MAX_MLP_WIDTH;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Choice, Decoder, ExpertParts, Style, rope};
use crate::import::gguf::{Gguf, deepseek};
use crate::import::{NUMBERED_MATRICES, respell};
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("minimax_m2", plan)],
    safetensors: from_safetensors,
    gguf: &[("minimax-m2", from_gguf)],
    shapes: &[("tiny-minimax-m2", tiny_minimax_m2)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 8] = [
    ("intermediate_size", 1536),
    ("max_position_embeddings", 196_608),
    ("num_key_value_heads", 8),
    ("head_dim", 128),
    ("rope_theta", 5_000_000),
    ("num_experts_per_tok", 8),
    ("n_shared_experts", 0),
    ("routed_scaling_factor", 1),
];

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    settings.require_neutral("qk_norm_type", |kind| kind == "per_layer")?;
    let head_size = settings.required_count("head_dim", 1..=MAX_HEAD_SIZE)?;
    let rotated = settings.count("rotary_dim", 2..=head_size)?.unwrap_or(head_size);
    let width = settings.required_count("intermediate_size", 1..=MAX_MLP_WIDTH)?;
    let settings = settings
        .with_default(rope::SHARE, rotated as f64 / head_size as f64)
        .with_default("moe_intermediate_size", width);
    let experts = ExpertParts::corrected(&settings, &[("sigmoid", Score::Sigmoid)])?;

    let style = Style { rope: rope::partial, ..Style::LLAMA };
    let mut decoder = Decoder::styled(checkpoint, &settings.without(&COUNT_KEYS), style)?;
    for layer in &decoder.layers() {
        decoder.attention(layer, AttentionParts { wide_norms: true, ..Default::default() })?;
        decoder.corrected_experts(layer, &experts, Choice::Corrected, Write::Add)?;
    }
    decoder.finish()
}

fn from_safetensors(stored: &mut Stored) -> Result<(), FileError> {
    let own = [(".block_sparse_moe.", ".mlp."), (".mlp.e_score_", ".mlp.gate.e_score_")];
    respell(stored, &[&own, NUMBERED_MATRICES].concat())
}

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "minimax_m2");
    file.read_score_function("scoring_func");
    file.rename_tensors(&[deepseek::CORRECTION])
}

fn tiny_minimax_m2() -> Value {
    let changes = json!({
        "model_type": "minimax_m2", "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64,
        "rotary_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2,
    });
    changed(llama::tiny_llama(), changes)
}

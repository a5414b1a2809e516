//! GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek-V3's experts and MTP.

use dalsegno_checkpoint::{Checkpoint, Error as FileError};
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::corrected::sparse_layers;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Decoder, ExpertParts, Style, rope};
use crate::import::gguf::{Gguf, Renames, deepseek};
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("glm4_moe", plan)],
    gguf: &[("glm4moe", from_gguf)],
    shapes: &[("tiny-glm4-moe", tiny_glm4_moe)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 7] = [
    ("max_position_embeddings", 131_072),
    ("num_key_value_heads", 8),
    ("moe_intermediate_size", 1408),
    ("num_experts_per_tok", 8),
    ("n_shared_experts", 1),
    ("routed_scaling_factor", 1),
    ("first_k_dense_replace", 1),
];

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    let settings = settings.with_default("rms_norm_eps", 1e-5).with_default(rope::SHARE, 0.5);
    let (input_bias, head_norms) = (settings.is_on("attention_bias")?, settings.is_on("use_qk_norm")?);
    let experts = ExpertParts::grouped(&settings)?;

    let style = Style { rope: rope::partial, ..Style::LLAMA };
    let mut decoder = Decoder::styled(checkpoint, &settings.clone().without(&COUNT_KEYS), style)?;
    let layers = decoder.layers();
    let add_layer = |decoder: &mut Decoder<'_>, layer: &str, is_sparse| {
        decoder.attention(layer, AttentionParts { input_bias, head_norms, ..Default::default() })?;
        decoder.corrected_experts_or_mlp(layer, &experts, is_sparse)
    };
    for (layer, is_sparse) in layers.iter().zip(sparse_layers(&settings, layers.len())?) {
        add_layer(&mut decoder, layer, is_sparse)?;
    }
    decoder.finish_with_further_layers(|decoder, layer| add_layer(decoder, layer, true))
}

const GGUF_NAMES: Renames = &[("post_attention_norm", "post_attention_layernorm")];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "glm4_moe");
    file.read_corrected_expert_keys();
    file.read_sparse_layers();
    file.set("use_qk_norm", file.has("blk.0.attn_q_norm.weight"));
    file.rename_tensors(&[GGUF_NAMES, deepseek::NAMES].concat())
}

fn tiny_glm4_moe() -> Value {
    let changes = json!({
        "model_type": "glm4_moe", "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64,
        "attention_bias": true, "use_qk_norm": true, "n_routed_experts": 6, "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    });
    changed(llama::tiny_llama(), changes)
}

//! DeepSeek-V3 and R1, Kimi K2 and GLM-4.7-Flash: MLA over all tokens, and after a few dense layers experts under a
//! sigmoid router, which may keep only its best groups.

use dalsegno_checkpoint::{Checkpoint, Error as FileError};
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::Family;
use crate::Error;
use crate::blocks::corrected::sparse_layers;
use crate::blocks::{Decoder, ExpertParts, MlaParts, Style};
use crate::import::gguf::{Gguf, deepseek};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    model_types: &[("deepseek_v3", plan), ("glm4_moe_lite", glm_flash), ("kimi_k2", plan)],
    wrappers: &["kimi_k25"],
    gguf: &[("deepseek2", from_gguf), ("glm4moelite", from_ollama)],
    shapes: &[("tiny-deepseek-v3", tiny_deepseek_v3)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 13] = [
    ("intermediate_size", 18_432),
    ("moe_intermediate_size", 2048),
    ("n_shared_experts", 1),
    ("num_experts_per_tok", 8),
    ("n_group", 8),
    ("topk_group", 4),
    ("first_k_dense_replace", 3),
    ("q_lora_rank", 1536),
    ("kv_lora_rank", 512),
    ("qk_nope_head_dim", 128),
    ("qk_rope_head_dim", 64),
    ("v_head_dim", 128),
    ("max_position_embeddings", 4096),
];

/// Before those of DeepSeek.
const GLM_DEFAULTS: [(&str, usize); 10] = [
    ("intermediate_size", 10_240),
    ("moe_intermediate_size", 1536),
    ("n_routed_experts", 64),
    ("num_experts_per_tok", 4),
    ("n_group", 1),
    ("first_k_dense_replace", 1),
    ("q_lora_rank", 768),
    ("qk_nope_head_dim", 192),
    ("v_head_dim", 256),
    ("max_position_embeddings", 202_752),
];

const STYLE: Style = Style { rope: MlaParts::rope, ..Style::LLAMA };

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    layers(checkpoint, Settings::new(checkpoint.config()))
}

fn glm_flash(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&GLM_DEFAULTS);
    layers(checkpoint, settings.with_default("rms_norm_eps", 1e-5).with_default("routed_scaling_factor", 1.8))
}

fn layers(checkpoint: &Checkpoint, settings: Settings) -> Result<Plan, Error> {
    let settings = settings.with_defaults(&DEFAULTS).with_default("routed_scaling_factor", 2.5);
    settings.require_neutral("moe_layer_freq", |value| value == 1)?;
    let (attention, experts) = (MlaParts::read(&settings)?, ExpertParts::grouped(&settings)?);

    let mut decoder = Decoder::latent(checkpoint, &settings, STYLE, attention.rotated)?;
    let layers = decoder.layers();
    let add_layer = |decoder: &mut Decoder<'_>, layer: &str, is_sparse| {
        decoder.mla(layer, &attention, false)?;
        decoder.corrected_experts_or_mlp(layer, &experts, is_sparse)
    };
    for (layer, is_sparse) in layers.iter().zip(sparse_layers(&settings, layers.len())?) {
        add_layer(&mut decoder, layer, is_sparse)?;
    }
    decoder.finish_with_further_layers(|decoder, layer| add_layer(decoder, layer, true))
}

/// Older converters drop the groups. Of the models that they knew, only those of this size have any.
const V3_LAYERS_AND_EXPERTS: [Option<usize>; 2] = [Some(61), Some(256)];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    read_keys(file);
    file.rename_tensors(deepseek::NAMES)
}

fn read_keys(file: &mut Gguf<'_>) {
    // DeepSeek-V2 has this architecture too, with another router that has no correction.
    let is_corrected = file.has_any(deepseek::CORRECTION.0);
    file.set("model_type", if is_corrected { "deepseek_v3" } else { "deepseek_v2" });
    file.read_mla_keys();
    file.set("q_lora_rank", file.count("q_lora_rank").filter(|&rank| rank > 0));
    if ["num_hidden_layers", "num_local_experts"].map(|key| file.count(key)) != V3_LAYERS_AND_EXPERTS {
        file.set_default("n_group", 1);
    }
}

/// Ollama's GLM-4.7-Flash has a head's sizes under the plain keys and the latent's under `_mla`, the other way round.
fn from_ollama(file: &mut Gguf<'_>) -> Result<(), FileError> {
    read_keys(file);
    file.carry(&[("attention.key_length", "qk_head_dim"), ("attention.value_length", "v_head_dim")]);
    file.read_unrotated_size();
    file.stop_names = Some(&["<|endoftext|>", "<|user|>", "<|observation|>"]);
    // Queries without a low rank keep their name from transformers.
    file.rename_tensors(&[deepseek::NAMES, &[("self_attn.q_proj", "self_attn.q_proj")]].concat())
}

fn tiny_deepseek_v3() -> Value {
    json!({
        "model_type": "deepseek_v3", "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 256, "num_attention_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128,
        "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64, "first_k_dense_replace": 1,
        "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 128,
        "max_position_embeddings": 32_768, "tie_word_embeddings": false,
    })
}

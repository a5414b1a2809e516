//! The settings of the architectures that have experts.

use serde_json::{Value as Json, json};

use super::Metadata;
use super::config::carry;
use super::hybrids::{count, name_layers};
use crate::Config;

/// GGUF's keys, after the name of any architecture, and ours.
pub(super) const KEYS: [(&str, &str); 8] = [
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
];

const WINDOW_KEYS: [(&str, &str); 2] =
    [("attention.sliding_window", "sliding_window"), ("attention.sliding_window_pattern", "layer_types")];

/// What `expert_gating_func` numbers.
const SCORE_FUNCTIONS: [(i64, &str); 3] = [(1, "softmax"), (2, "sigmoid"), (4, "sqrtsoftplus")];

/// The name of the router's function. An unknown one stays a number, for its family to refuse.
pub(super) fn score_function(metadata: &Metadata, architecture: &str) -> Option<Json> {
    let number = metadata.integer(&format!("{architecture}.expert_gating_func"))?;
    let name = SCORE_FUNCTIONS.iter().find(|(known, _)| *known == number);
    Some(name.map_or(json!(number), |(_, name)| json!(name)))
}

/// The converter drops `norm_topk_prob`, which every published model of the family sets.
pub(super) fn qwen3moe(config: &mut Config) {
    config.insert("model_type".into(), "qwen3_moe".into());
    config.entry("norm_topk_prob").or_insert(true.into());
}

pub(super) fn flint(metadata: &Metadata, config: &mut Config) {
    windows(metadata, "flint", config);
    config.extend(score_function(metadata, "flint").map(|name| ("router_score_function".into(), name)));
    if let Some(Json::Array(rotates)) = config.remove("no_rope_layers") {
        let unrotated: Vec<_> = (0..rotates.len()).filter(|&layer| rotates[layer] == 0).collect();
        config.insert("no_rope_layer_indices".into(), json!(unrotated));
    }
    // No list of a layer's settings is longer than this.
    let dense = metadata.integer("flint.leading_dense_block_count").unwrap_or(0).min(4096);
    config.insert("mlp_only_layers".into(), (0..dense).collect());
}

pub(super) fn gpt_oss(metadata: &Metadata, config: &mut Config) {
    windows(metadata, "gpt-oss", config);
    config.insert("model_type".into(), "gpt_oss".into());
    if let Some(width) = count(config, "moe_intermediate_size") {
        config.insert("intermediate_size".into(), width.into());
    }
    // Older converters drop this, which the published models state.
    if let Some(Json::Object(rope)) = config.get_mut("rope_parameters") {
        rope.entry("truncate").or_insert(false.into());
    }
}

pub(super) fn windows(metadata: &Metadata, architecture: &str, config: &mut Config) {
    config.extend(carry(metadata, architecture, &WINDOW_KEYS));
    match config.remove("layer_types") {
        Some(Json::Array(mut flags)) => {
            name_layers(&mut flags, "sliding_attention");
            config.insert("layer_types".into(), flags.into());
        }
        Some(period) => drop(config.insert("sliding_window_pattern".into(), period)),
        None => {}
    }
}

//! Gemma 4, where GGUF states by layer what transformers states by type of layer.

use serde_json::{Value as Json, json};

use super::Metadata;
use super::config::carry;
use super::mixtures::windows;
use crate::Config;
use crate::tensor::Tensors;

const KEYS: [(&str, &str); 6] = [
    ("attention.key_length", "global_head_dim"),
    ("attention.key_length_swa", "head_dim"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "top_k_experts"),
];

/// Names outside the layers.
pub(super) const MODEL_PARTS: [(&str, &str); 3] = [
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

pub(super) const LAYER_PARTS: [(&str, &str); 17] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_gate_up_exps", "experts.gate_up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
];

pub(super) fn translate(metadata: &Metadata, tensors: &Tensors, config: &mut Config) {
    config.extend(carry(metadata, "gemma4", &KEYS));
    windows(metadata, "gemma4", config);
    let types = config.get("layer_types").and_then(Json::as_array).cloned().unwrap_or_default();
    let [full, sliding] =
        ["full_attention", "sliding_attention"].map(|name| types.iter().position(|kind| kind == name));
    let (full, sliding) = (full.unwrap_or(0), sliding.or(full).unwrap_or(0));

    // The tensors' shapes check the other layers' entries.
    if let Some(Json::Array(heads)) = config.get("num_key_value_heads").cloned() {
        config.insert("num_key_value_heads".into(), json!(heads.get(sliding)));
        config.insert("num_global_key_value_heads".into(), json!(heads.get(full)));
    }
    if let Some(Json::Array(widths)) = config.get("intermediate_size").cloned() {
        config.insert("intermediate_size".into(), json!(widths.first()));
        config.insert("use_double_wide_mlp".into(), json!(widths.first() != widths.last()));
    }
    let tokens = tensors.get("per_layer_token_embd.weight").and_then(|table| table.shape.first());
    let (full_rope, theta) =
        (config.remove("rope_parameters"), carry(metadata, "gemma4", &[("rope.freq_base_swa", "rope_theta")]));
    let sliding_rope = json!({ "rope_type": "default", "rope_theta": theta.get("rope_theta") });
    for (key, value) in [
        ("model_type", json!("gemma4_text")),
        ("attention_k_eq_v", json!(!tensors.contains_key(&format!("blk.{full}.attn_v.weight")))),
        ("enable_moe_block", json!(tensors.contains_key("blk.0.ffn_gate_inp.weight"))),
        ("vocab_size_per_layer_input", json!(tokens)),
        ("rope_parameters", json!({ "full_attention": full_rope, "sliding_attention": sliding_rope })),
    ] {
        config.insert(key.into(), value);
    }
}

//! The settings and the tensors of the architectures with latent attention: GLM-5 and DeepSeek-V4.

use serde_json::{Value as Json, json};

use super::Metadata;
use super::config::carry;
use super::hybrids::count;
use super::mixtures::score_function;
use crate::Config;
use crate::tensor::Tensors;

const KEYS: [(&str, &str); 7] = [
    ("rope.dimension_count", "qk_rope_head_dim"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
    ("expert_shared_count", "n_shared_experts"),
    ("nextn_predict_layers", "num_nextn_predict_layers"),
];

const GLM_KEYS: [(&str, &str); 4] = [
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.key_length_mla", "qk_head_dim"),
    ("attention.value_length_mla", "v_head_dim"),
    ("attention.indexer.types", "indexer_types"),
];

const DEEPSEEK_KEYS: [(&str, &str); 10] = [
    ("attention.sliding_window", "sliding_window"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
    ("attention.compress_ratios", "compress_ratios"),
    ("attention.compress_rope_freq_base", "compress_rope_theta"),
    ("hyper_connection.count", "hc_mult"),
    ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ("hyper_connection.epsilon", "hc_eps"),
    ("hash_layer_count", "num_hash_layers"),
    ("swiglu_clamp_exp", "swiglu_limit"),
];

/// Early files of GLM-5.2 state no `indexer_types`, and have copies of the shared indexers. Like llama.cpp, we tell
/// them from those of GLM-5 by their context.
const GLM_5_2_CONTEXT: u64 = 1 << 20;
const MAX_LAYERS: u64 = 4096;

pub(super) const GLM_PARTS: [(&str, &str); 22] = [
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.k_norm", "self_attn.indexer.k_norm"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.embed_tokens", "embed_tokens"),
    ("nextn.shared_head_norm", "shared_head.norm"),
    ("nextn.shared_head_head", "shared_head.head"),
];

pub(super) const DEEPSEEK_PARTS: [(&str, &str); 30] = [
    ("hc_attn_fn.weight", "attn_hc.fn"),
    ("hc_attn_base.weight", "attn_hc.base"),
    ("hc_attn_scale.weight", "attn_hc.scale"),
    ("hc_ffn_fn.weight", "ffn_hc.fn"),
    ("hc_ffn_base.weight", "ffn_hc.base"),
    ("hc_ffn_scale.weight", "ffn_hc.scale"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_norm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv", "self_attn.kv_proj"),
    ("attn_kv_a_norm", "self_attn.kv_norm"),
    ("attn_output_a", "self_attn.o_a_proj"),
    ("attn_output_b", "self_attn.o_b_proj"),
    ("attn_compressor_kv", "self_attn.compressor.kv_proj"),
    ("attn_compressor_gate", "self_attn.compressor.gate_proj"),
    ("attn_compressor_ape.weight", "self_attn.compressor.position_bias"),
    ("attn_compressor_norm", "self_attn.compressor.kv_norm"),
    ("indexer.attn_q_b", "self_attn.compressor.indexer.q_b_proj"),
    ("indexer.proj", "self_attn.compressor.indexer.scorer.weights_proj"),
    ("indexer_compressor_kv", "self_attn.compressor.indexer.kv_proj"),
    ("indexer_compressor_gate", "self_attn.compressor.indexer.gate_proj"),
    ("indexer_compressor_ape.weight", "self_attn.compressor.indexer.position_bias"),
    ("indexer_compressor_norm", "self_attn.compressor.indexer.kv_norm"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("exp_probs_b_vl.bias", "mlp.gate.e_score_correction_bias_vl"),
    ("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

pub(super) fn glm(metadata: &Metadata, tensors: &Tensors, config: &mut Config) {
    common(metadata, "glm-dsa", config);
    config.extend(carry(metadata, "glm-dsa", &GLM_KEYS));
    config.insert("model_type".into(), "glm_moe_dsa".into());
    config.insert("attention_bias".into(), tensors.contains_key("blk.0.attn_q_a.bias").into());
    // llama.cpp counts the latent as one key head.
    config.remove("num_key_value_heads");
    let plain = count(config, "qk_head_dim").and_then(|size| size.checked_sub(count(config, "qk_rope_head_dim")?));
    config.insert("qk_nope_head_dim".into(), json!(plain));

    // The converter keeps the kinds of layers only if the config lists them, but the tensors show them.
    let layers = count(config, "num_hidden_layers").unwrap_or(0).min(MAX_LAYERS);
    let kinds = |part: &str, [with, without]: [&'static str; 2]| -> Vec<&str> {
        let has = |layer| tensors.contains_key(&format!("blk.{layer}.{part}.weight"));
        (0..layers).map(|layer| if has(layer) { with } else { without }).collect()
    };
    config.insert("mlp_layer_types".into(), kinds("ffn_gate_inp", ["sparse", "dense"]).into());
    let indexers = kinds("indexer.attn_k", ["full", "shared"]);
    if let Some(Json::Array(flags)) = config.get_mut("indexer_types") {
        flags.iter_mut().for_each(|flag| *flag = if *flag == 0 { "shared" } else { "full" }.into());
    } else if !indexers.contains(&"shared") && count(config, "max_position_embeddings") >= Some(GLM_5_2_CONTEXT) {
        config.extend([("index_topk_freq".into(), 4.into()), ("index_skip_topk_offset".into(), 3.into())]);
    } else {
        config.insert("indexer_types".into(), indexers.into());
    }

    // Of YaRN's two weights the converter keeps a tenth of one. Published configs have them equal.
    if let Some(Json::Object(rope)) = config.get_mut("rope_parameters")
        && let Some(tenth) = rope.remove("yarn_log_multiplier").as_ref().and_then(Json::as_f64)
    {
        rope.extend(["mscale", "mscale_all_dim"].map(|key| (key.into(), json!(10.0 * tenth))));
    }
}

pub(super) fn deepseek(metadata: &Metadata, config: &mut Config) {
    common(metadata, "deepseek4", config);
    config.extend(carry(metadata, "deepseek4", &DEEPSEEK_KEYS));
    config.insert("model_type".into(), "deepseek_v4".into());
    if let Some(theta) = config.get_mut("rope_parameters").and_then(|rope| rope.as_object_mut()?.remove("rope_theta")) {
        config.insert("rope_theta".into(), theta);
    }
    // Limits that differ stay a list, which the family refuses.
    let limits = ["exp", "shexp"].map(|part| metadata.floats(&format!("deepseek4.swiglu_clamp_{part}")));
    if let [Some(routed @ [limit, ..]), shared] = limits
        && routed.iter().chain(shared.unwrap_or_default()).all(|other| other == limit)
    {
        config.insert("swiglu_limit".into(), json!(limit));
    }
}

fn common(metadata: &Metadata, architecture: &str, config: &mut Config) {
    config.extend(carry(metadata, architecture, &KEYS));
    config.entry("norm_topk_prob").or_insert(false.into());
    config.entry("routed_scaling_factor").or_insert(1.into());
    config.extend(score_function(metadata, architecture).map(|name| ("scoring_func".into(), name)));
    if let Some(Json::Object(rope)) = config.get_mut("rope_parameters") {
        rope.remove("partial_rotary_factor");
    }
    // The layers that predict further tokens come last, and count as blocks.
    let further = count(config, "num_nextn_predict_layers").unwrap_or(0);
    if let Some(layers) = count(config, "num_hidden_layers").and_then(|blocks| blocks.checked_sub(further)) {
        config.insert("num_hidden_layers".into(), layers.into());
    }
}

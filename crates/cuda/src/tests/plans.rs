//! Small seeded models that between them reach every path of the kernels.

use dalsegno_checkpoint::weight_names;
pub use dalsegno_conformance::support::shape;
use dalsegno_plan::{Op, Plan};
use serde_json::{Value, json};

pub fn llama(changes: Value, weights: &str) -> Plan {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 1003, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 8192, "rope_theta": 10_000, "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    dalsegno_models::plan(&dalsegno_models::synthetic(config, weights).unwrap()).unwrap()
}

/// A named shape with some keys of its config changed.
pub fn changed(name: &str, changes: Value, weights: &str) -> Plan {
    let mut config = dalsegno_models::shape(name, weights).unwrap().config().clone();
    config.extend(changes.as_object().unwrap().clone());
    dalsegno_models::plan(&dalsegno_models::synthetic(config.into(), weights).unwrap()).unwrap()
}

/// The families with sliding and recurrent layers, in the heads of real models and in odd ones.
pub fn hybrids() -> Vec<(String, Plan)> {
    let delta = |[key_heads, key_size, value_heads, value_size, taps]: [usize; 5], tiled: bool, weights| {
        let changes = json!({
            "linear_num_key_heads": key_heads, "linear_key_head_dim": key_size, "linear_conv_kernel_dim": taps,
            "linear_num_value_heads": value_heads, "linear_value_head_dim": value_size,
            "linear_value_heads_tiled": tiled, "head_dim": if key_size == 128 { 256 } else { 40 },
        });
        changed("tiny-qwen3.5", changes, weights)
    };
    let plans = [
        ("Qwen3.5", shape("tiny-qwen3.5", "q4_k_m")),
        ("Qwen3.5 in bf16", shape("tiny-qwen3.5", "bf16")),
        ("18 tiled delta heads of 128", delta([6, 128, 18, 128, 4], true, "q8_0")),
        ("delta heads of 24 by 40 with 8 taps", delta([1, 24, 3, 40, 8], false, "f16")),
        ("delta heads of 256 by 16 with 2 taps", delta([2, 256, 2, 16, 2], false, "f32")),
        ("Gemma 3", shape("tiny-gemma3", "q4_k_m")),
        (
            "Gemma 3 with heads of 256",
            changed("tiny-gemma3", json!({ "head_dim": 256, "query_pre_attn_scalar": 256 }), "mlx4"),
        ),
        ("Gemma 3 in mixed encodings", mixed(&["q4_k", "bf16", "q8_0"].map(|kind| shape("tiny-gemma3", kind)))),
        ("Gemma 3 past f16", magnified(shape("tiny-gemma3", "q4_0"))),
    ];
    plans.map(|(name, plan)| (name.to_owned(), plan)).into()
}

/// KDA, Mamba2, the short convolution, ungated experts, and the small steps that came with their families.
pub fn variants() -> Vec<(String, Plan)> {
    let real_mamba =
        json!({ "mamba_num_heads": 24, "mamba_head_dim": 80, "ssm_state_size": 128, "moe_latent_size": 64 });
    let odd_convolution = json!({ "hidden_size": 72, "head_dim": 16, "conv_L_cache": 8, "conv_bias": true });
    let many_groups = json!({ "n_routed_experts": 96, "n_group": 8, "topk_group": 3, "q_lora_rank": null });
    let plans = [
        ("Nemotron-H", shape("tiny-nemotron-h", "q4_k_m")),
        ("LFM2", shape("tiny-lfm2", "q4_k_m")),
        ("DeepSeek-V3", shape("tiny-deepseek-v3", "q4_k_m")),
        ("Ministral 3", shape("tiny-ministral3", "q4_k_m")),
        ("GLM-5.3-Flash", shape("tiny-glm5-next", "q4_k_m")),
        ("KDA with heads of 40", changed("tiny-glm5-next", json!({ "linear_head_dim": 40, "index_kpool": 3 }), "f16")),
        ("Mamba2 with real heads, and latent experts", changed("tiny-nemotron-h", real_mamba, "f16")),
        ("a convolution of 72 channels with 8 taps", changed("tiny-lfm2", odd_convolution, "f16")),
        ("groups of experts that span lanes", changed("tiny-deepseek-v3", many_groups, "q4_0")),
        ("Olmo 3", llama(json!({ "model_type": "olmo3", "sliding_window_pattern": 2, "sliding_window": 50 }), "q8_0")),
        ("Muse Glimmer", llama(json!({ "model_type": "muse_glimmer", "qk_scale_factor": 1.5 }), "q4_0")),
    ];
    plans.map(|(name, plan)| (name.to_owned(), plan)).into()
}

/// Gemma 4: heads of 512, borrowed keys and values, inputs for each layer, capped logits, and experts beside an MLP.
pub fn gemma4() -> Vec<(String, Plan)> {
    [("tiny-gemma4", "q4_k_m"), ("tiny-gemma4-moe", "nvfp4")]
        .map(|(name, weights)| (name.to_owned(), shape(name, weights)))
        .into()
}

/// Every weight type, with the plain families in turn.
pub fn families() -> Vec<(String, Plan)> {
    let names = ["tiny-llama", "tiny-qwen2", "tiny-qwen3"].into_iter().cycle();
    names.zip(weight_names()).map(|(name, weights)| (format!("{name} {weights}"), shape(name, &weights))).collect()
}

/// Sizes that need padding, and settings that the families' shapes leave out.
pub fn odd() -> Vec<(String, Plan)> {
    let heads = |heads: usize, kv_heads: usize, size: usize| json!({ "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size });
    let narrow =
        json!({ "hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1 });
    let padded =
        json!({ "hidden_size": 576, "intermediate_size": 1568, "num_attention_heads": 9, "num_key_value_heads": 3 });
    let long = json!({ "hidden_size": 2304, "intermediate_size": 4352, "head_dim": 64, "num_hidden_layers": 1 });
    let biases = json!({ "attention_bias": true, "mlp_bias": true });
    let plans = [
        ("rows narrower than a unit", llama(narrow, "f32")),
        ("rows that end inside a unit", llama(padded, "q4_0")),
        ("eight uneven K splits", llama(long, "q4_k_m")),
        ("heads of 80 in groups of 7", llama(heads(7, 1, 80), "f16")),
        ("heads of 256", llama(heads(2, 1, 256), "q8_0")),
        ("heads of 16 in groups of 24", llama(heads(24, 1, 16), "bf16")),
        ("a window of 50", llama(json!({ "model_type": "mistral", "sliding_window": 50 }), "q5_k")),
        ("a window of 200", llama(json!({ "model_type": "mistral", "sliding_window": 200 }), "mlx4")),
        ("biases", llama(biases.clone(), "q4_1")),
        ("mixed encodings", mixed(&["q4_k", "bf16", "mlx6", "q8_0", "f16"].map(|kind| llama(biases.clone(), kind)))),
        ("mixed codebooks", mixed(&["iq2_xs", "iq3_xxs", "q2_k", "iq1_m"].map(|kind| llama(biases.clone(), kind)))),
        ("act-order", fixture("quantized/act_order")),
        ("zero points", fixture("quantized/awq")),
        ("activations past f16", magnified(shape("tiny-llama", "q4_0"))),
    ];
    plans.map(|(name, plan)| (name.to_owned(), plan)).into()
}

/// A checkpoint from the tests of `dalsegno-models`.
pub fn fixture(name: &str) -> Plan {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/tests/fixtures").join(name);
    Plan { context: 4096, ..dalsegno_models::plan(&dalsegno_models::open(&folder).unwrap()).unwrap() }
}

/// Takes its matrices from each of the plans in turn.
fn mixed(plans: &[Plan]) -> Plan {
    let matrices = (0..plans[0].matrices.len()).map(|index| plans[index % plans.len()].matrices[index].clone());
    Plan { matrices: matrices.collect(), ..plans[0].clone() }
}

/// Scales the input of every MLP until it, and far more so the MLP's inner rows, pass 65,504.
fn magnified(mut plan: Plan) -> Plan {
    for index in 1..plan.trunk.ops.len() {
        if let [Op::Norm { norm, .. }, Op::Gated { .. }] = &mut plan.trunk.ops[index - 1..=index] {
            norm.weight.iter_mut().for_each(|weight| *weight *= 1e5);
        }
    }
    plan
}

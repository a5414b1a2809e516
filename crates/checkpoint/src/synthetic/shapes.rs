//! The configs that have names.

use serde_json::{Value, json};

use super::latent;
use crate::Error;

type Shape = (&'static str, fn() -> Value);

const SHAPES: &[Shape] = &[
    ("deepseek-v4-3-layers", latent::deepseek_v4),
    ("flint", flint),
    ("gemma3-4b", gemma3_4b),
    ("glm-5.2-4-layers", latent::glm_5_2),
    ("gpt-oss-20b", gpt_oss_20b),
    ("qwen3-8b", qwen3_8b),
    ("qwen3-30b-a3b", qwen3_30b_a3b),
    ("qwen3.5-27b", qwen3_5_27b),
    ("qwen3.5-35b-a3b", qwen3_5_35b_a3b),
    ("tiny-deepseek-v4", latent::tiny_deepseek_v4),
    ("tiny-flint", tiny_flint),
    ("tiny-gemma3", tiny_gemma3),
    ("tiny-gemma4", tiny_gemma4),
    ("tiny-gemma4-moe", tiny_gemma4_moe),
    ("tiny-glm", latent::tiny_glm),
    ("tiny-gpt-oss", tiny_gpt_oss),
    ("tiny-llama", tiny_llama),
    ("tiny-qwen2", tiny_qwen2),
    ("tiny-qwen3", tiny_qwen3),
    ("tiny-qwen3-moe", tiny_qwen3_moe),
    ("tiny-qwen3.5", tiny_qwen3_5),
    ("tiny-qwen3.5-moe", tiny_qwen3_5_moe),
];

/// The names that [`Checkpoint::shape`](crate::Checkpoint::shape) knows. The tiny ones are for tests.
pub fn shape_names() -> Vec<&'static str> {
    SHAPES.iter().map(|&(name, _)| name).collect()
}

pub(crate) fn shape(name: &str) -> Result<Value, Error> {
    let found = SHAPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found.map(|(_, config)| config()).ok_or_else(|| Error::unsupported(format!("the shape `{name}`"), shape_names()))
}

fn gemma3_4b() -> Value {
    json!({
        "model_type": "gemma3_text", "vocab_size": 262_208, "num_hidden_layers": 34, "hidden_size": 2560,
        "intermediate_size": 10_240, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8},
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    })
}

/// A config with some keys set.
fn changed(mut config: Value, changes: Value) -> Value {
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}

fn flint() -> Value {
    json!({
        "model_type": "flint", "vocab_size": 150_144, "num_hidden_layers": 49, "hidden_size": 2048,
        "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 1024, "mlp_only_layers": [0, 1], "sliding_window": 513,
        "max_position_embeddings": 262_144, "rope_theta": 10_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn gpt_oss_20b() -> Value {
    json!({
        "model_type": "gpt_oss", "vocab_size": 201_088, "num_hidden_layers": 24, "hidden_size": 2880,
        "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
        "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    })
}

fn qwen3_8b() -> Value {
    json!({
        "model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "hidden_size": 4096,
        "intermediate_size": 12_288, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 40_960, "rope_theta": 1_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn qwen3_30b_a3b() -> Value {
    let changes = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": true,
    });
    changed(qwen3_8b(), changes)
}

fn qwen3_5_27b() -> Value {
    json!({
        "model_type": "qwen3_5", "vocab_size": 248_320, "num_hidden_layers": 64, "hidden_size": 5120,
        "intermediate_size": 17_408, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262_144,
        "rope_theta": 10_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn qwen3_5_35b_a3b() -> Value {
    let changes = json!({
        "model_type": "qwen3_5_moe", "num_hidden_layers": 40, "hidden_size": 2048, "intermediate_size": null,
        "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    changed(qwen3_5_27b(), changes)
}

fn tiny_flint() -> Value {
    let changes = json!({
        "vocab_size": 1024, "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_experts": 12,
        "num_experts_per_tok": 3, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 512,
        "mlp_only_layers": [0], "sliding_window": 73, "max_position_embeddings": 32_768,
    });
    changed(flint(), changes)
}

fn tiny_gpt_oss() -> Value {
    let changes = json!({
        "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256,
        "num_attention_heads": 8, "num_key_value_heads": 1, "num_local_experts": 6, "num_experts_per_tok": 2,
        "sliding_window": 72, "swiglu_limit": 1.5,
    });
    changed(gpt_oss_20b(), changes)
}

fn tiny_gemma3() -> Value {
    json!({
        "model_type": "gemma3_text", "vocab_size": 1024, "num_hidden_layers": 3, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "query_pre_attn_scalar": 48, "sliding_window": 72, "sliding_window_pattern": 2,
        "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    })
}

fn tiny_gemma4() -> Value {
    let changes = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 4, "num_key_value_heads": 1, "global_head_dim": 512,
        "num_kv_shared_layers": 2, "use_double_wide_mlp": true, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 1024, "final_logit_softcapping": 30,
    });
    changed(tiny_gemma3(), changes)
}

fn tiny_gemma4_moe() -> Value {
    let changes = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 2, "global_head_dim": 128, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0, "enable_moe_block": true,
        "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 256,
    });
    changed(tiny_gemma3(), changes)
}

fn tiny_llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 4,
        "max_position_embeddings": 8192, "rope_theta": 100_000, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    })
}

fn tiny_qwen2() -> Value {
    json!({
        "model_type": "qwen2", "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 32_768, "rope_theta": 1_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn tiny_qwen3() -> Value {
    json!({
        "model_type": "qwen3", "vocab_size": 1024, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128,
        "max_position_embeddings": 40_960, "rope_theta": 1_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn tiny_qwen3_5() -> Value {
    json!({
        "model_type": "qwen3_5", "vocab_size": 1024, "num_hidden_layers": 3, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "linear_num_value_heads": 4, "linear_value_head_dim": 64, "max_position_embeddings": 32_768,
        "rope_theta": 10_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn tiny_qwen3_moe() -> Value {
    let changes = json!({
        "model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
        "norm_topk_prob": true,
    });
    changed(tiny_qwen3(), changes)
}

fn tiny_qwen3_5_moe() -> Value {
    let changes = json!({
        "model_type": "qwen3_5_moe", "num_experts": 10, "num_experts_per_tok": 2, "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    });
    changed(tiny_qwen3_5(), changes)
}

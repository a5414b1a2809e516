//! The configs of the models with latent attention. No one card holds the real ones, so these have their layers at
//! full size, but only a few.

use serde_json::{Value, json};

/// One of four layers has an indexer, as in all but the first of GLM-5.2's 78. The last has experts.
pub(super) fn glm_5_2() -> Value {
    json!({
        "model_type": "glm_moe_dsa", "vocab_size": 154_880, "num_hidden_layers": 4, "hidden_size": 6144,
        "num_attention_heads": 64, "index_topk_pattern": "FSSS", "max_position_embeddings": 1_048_576,
        "rope_theta": 8_000_000, "tie_word_embeddings": false,
    })
}

/// One layer of each kind, of DeepSeek-V4-Flash's 43.
pub(super) fn deepseek_v4() -> Value {
    json!({
        "model_type": "deepseek_v4", "vocab_size": 129_280, "num_hidden_layers": 3, "hidden_size": 4096,
        "num_attention_heads": 64, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
        "rope_scaling": { "type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536 },
        "max_position_embeddings": 1_048_576, "tie_word_embeddings": false,
    })
}

pub(super) fn tiny_glm() -> Value {
    json!({
        "model_type": "glm_moe_dsa", "vocab_size": 1024, "num_hidden_layers": 3, "hidden_size": 256,
        "intermediate_size": 256, "num_attention_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128,
        "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64, "index_topk_pattern": "FSF",
        "index_n_heads": 8, "index_head_dim": 32, "index_topk": 72, "first_k_dense_replace": 1,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
        "max_position_embeddings": 32_768, "tie_word_embeddings": false,
    })
}

pub(super) fn tiny_deepseek_v4() -> Value {
    json!({
        "model_type": "deepseek_v4", "vocab_size": 1024, "num_hidden_layers": 3, "hidden_size": 256,
        "num_attention_heads": 4, "q_lora_rank": 128, "head_dim": 64, "qk_rope_head_dim": 16, "o_groups": 2,
        "o_lora_rank": 64, "sliding_window": 40, "compress_ratios": [0, 4, 128], "compress_rate_hca": 48,
        "index_n_heads": 8, "index_head_dim": 64, "index_topk": 20, "num_hash_layers": 1, "n_routed_experts": 8,
        "num_experts_per_tok": 2, "moe_intermediate_size": 128, "max_position_embeddings": 32_768,
        "tie_word_embeddings": false,
    })
}

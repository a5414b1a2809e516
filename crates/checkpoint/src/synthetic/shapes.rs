//! The configs that have names.

use serde_json::{Value, json};

use crate::Error;

type Shape = (&'static str, fn() -> Value);

const SHAPES: [Shape; 8] = [
    ("gemma3-4b", gemma3_4b),
    ("qwen3-8b", qwen3_8b),
    ("qwen3.5-27b", qwen3_5_27b),
    ("tiny-gemma3", tiny_gemma3),
    ("tiny-llama", tiny_llama),
    ("tiny-qwen2", tiny_qwen2),
    ("tiny-qwen3", tiny_qwen3),
    ("tiny-qwen3.5", tiny_qwen3_5),
];

/// The names that [`Checkpoint::shape`](crate::Checkpoint::shape) knows. The tiny ones are for tests.
pub fn shape_names() -> Vec<&'static str> {
    SHAPES.map(|(name, _)| name).into()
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

fn qwen3_8b() -> Value {
    json!({
        "model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "hidden_size": 4096,
        "intermediate_size": 12_288, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 40_960, "rope_theta": 1_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn qwen3_5_27b() -> Value {
    json!({
        "model_type": "qwen3_5", "vocab_size": 248_320, "num_hidden_layers": 64, "hidden_size": 5120,
        "intermediate_size": 17_408, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262_144,
        "rope_theta": 10_000_000, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    })
}

fn tiny_gemma3() -> Value {
    json!({
        "model_type": "gemma3_text", "vocab_size": 1024, "num_hidden_layers": 3, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "query_pre_attn_scalar": 48, "sliding_window": 72, "sliding_window_pattern": 2,
        "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
    })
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

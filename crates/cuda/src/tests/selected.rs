//! Attention over selected blocks, gated residual streams, n-gram embeddings and the dilated convolution.

use dalsegno_plan::Plan;
use serde_json::json;

use super::forward::check_all;
use super::plans::changed;

/// Each has a budget of more than one KV split, and less than the tests' streams.
pub fn all() -> Vec<(String, Plan)> {
    let real = json!({ "num_attention_heads": 24, "head_dim": 256, "indexer_head_dim": 128, "indexer_budget": 104 });
    let odd = json!({
        "hidden_size": 300, "hc_count": 3, "hc_lowrank": 21, "num_attention_heads": 18, "num_key_value_heads": 1,
        "head_dim": 40, "indexer_head_dim": 12, "indexer_compress_ratio": 3, "indexer_budget": 150, "ngram_size": 4,
        "ple_conv_kernel_size": 7, "ple_layer_ids": [1, 2], "output_gate_type": "silu", "attention_bias": true,
    });
    let plans = [
        ("Qwen3.8-Flash-Next", changed("tiny-qwen4-exp", json!({ "indexer_budget": 132 }), "q4_k_m")),
        ("selected blocks with real heads", changed("tiny-qwen4-exp", real, "q4_0")),
        ("selected blocks with odd sizes", changed("tiny-qwen4-exp", odd, "f16")),
        ("Qwen3.8-Flash-Next in bf16", changed("tiny-qwen4-exp", json!({ "indexer_budget": 132 }), "bf16")),
    ];
    plans.map(|(name, plan)| (name.to_owned(), plan)).into()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_selected_blocks_match_the_cpu_and_themselves_with_and_without_hopper_kernels() {
    check_all(&all(), true);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_selected_blocks_of_a_quantized_kv_cache_match_too() {
    all()[1..3].iter().for_each(|(name, plan)| super::kv::check(name, plan));
}

//! Attention over selected blocks, with the gated residual streams and n-gram embeddings of the family that has it: the
//! bits of the reference.

use dalsegno_conformance::support::tokens;
use dalsegno_plan::reference::{KV_SPLIT, forward};
use dalsegno_plan::{KvType, Plan};
use serde_json::json;

use crate::{assert_same_bits, load, logits};

#[test]
fn each_type_of_kv_cache_gives_the_reference_with_blocks_that_span_pages_and_kv_splits() {
    for (block, blocks, count) in [(4, 5, 70), (3, KV_SPLIT / 3 + 2, KV_SPLIT + 40)] {
        let mut config = dalsegno_models::shape("tiny-qwen4-exp", "f16").unwrap().config().clone();
        let changes = json!({
            "vocab_size": 50, "hidden_size": 20, "num_hidden_layers": 2, "full_attention_interval": 2,
            "ple_layer_ids": [1], "hc_lowrank": 5, "num_attention_heads": 6, "head_dim": 24, "indexer_n_heads": 3,
            "linear_key_head_dim": 8, "linear_value_head_dim": 8, "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8, "indexer_compress_ratio": block, "indexer_budget": block * blocks,
        });
        config.extend(changes.as_object().unwrap().clone());
        let model = dalsegno_models::plan(&dalsegno_models::synthetic(config.into(), "f16").unwrap()).unwrap();
        let tokens = tokens(&model, count, 0);
        for plan in [KvType::F16, KvType::Q8, KvType::Q4].map(|kv_type| Plan { kv_type, ..model.clone() }) {
            let expected = forward(&plan, &tokens).unwrap();
            for (threads, portable, chunk) in [(1, false, 128), (2, false, 1), (5, false, 7), (2, true, 97)] {
                let case =
                    format!("{} by {block}, {threads} threads, portable {portable}, chunk {chunk}", plan.kv_type);
                assert_same_bits(&logits(&mut *load(&plan, threads, portable), &tokens, chunk), &expected, &case);
            }
        }
    }
}

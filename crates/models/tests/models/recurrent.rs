//! Qwen3-Next, and the families with KDA, Mamba2 or a short convolution: their results against those of transformers
//! in f32, and what they refuse.

use serde_json::json;

use crate::configs::assert_refused;
use crate::experts::{Case, assert_all_score_as_transformers_does};

fn cases() -> Vec<Case> {
    Case::read_all("recurrent")
}

#[test]
fn every_family_in_every_format_scores_as_transformers_does() {
    assert_all_score_as_transformers_does(&cases());
}

#[test]
fn a_misread_setting_fails_the_comparison() {
    let cases = cases();
    for (name, misreading) in [
        ("qwen3_next", json!({"linear_value_heads_tiled": true})),
        ("lfm2", json!({"norm_eps": 1e-5})),
        ("lfm2", json!({"rope_parameters": null})),
        ("lfm2_moe", json!({"norm_topk_prob": false})),
        ("granitemoehybrid", json!({"position_embedding_type": "rope"})),
        ("granitemoehybrid", json!({"residual_multiplier": 1})),
        ("granitemoehybrid-dense-rope", json!({})),
        ("nemotron_h", json!({"routed_scaling_factor": 1})),
        ("nemotron_h", json!({"n_group": 2})),
        ("nemotron_h-dense", json!({"layer_norm_epsilon": 1e-5})),
        ("glm5_next", json!({"index_topk": 21})),
        ("glm5_next", json!({"swiglu_limit": 10})),
        ("glm5_next", json!({"linear_attn_config": null, "linear_lower_bound": -5})),
    ] {
        cases.iter().find(|case| case.name == name).unwrap().assert_misread(&misreading);
    }
}

#[test]
fn inconsistent_settings_and_other_variants_are_refused_by_key() {
    for (folder, key, value) in [
        ("qwen3_next", "mlp_only_layers", json!([0])),
        ("lfm2", "conv_L_cache", json!(9)),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention"])),
        ("granitemoehybrid", "position_embedding_type", json!("alibi")),
        ("granitemoehybrid", "mamba_n_groups", json!(3)),
        ("granitemoehybrid", "mamba_d_head", json!(12)),
        ("granitemoehybrid", "time_step_limit", json!([0.001, 100])),
        ("nemotron_h", "layers_block_type", json!(["mamba", "rwkv", "moe"])),
        ("nemotron_h", "mlp_hidden_act", json!("silu")),
        ("nemotron_h", "ssm_state_size", json!(512)),
        ("glm5_next", "index_topk", json!(20)),
        ("glm5_next", "index_kpool_always_select_tail", json!(false)),
        ("glm5_next", "qk_rope_head_dim", json!(8)),
        ("glm5_next", "indexer_types", json!(["full", "shared", "full"])),
        ("glm5_next", "linear_attn_config", json!({"gate_lower_bound": 5})),
    ] {
        assert_refused(&format!("recurrent/{folder}"), &json!({key: value}), &[key]);
    }
}

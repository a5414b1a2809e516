//! The families that vary Llama's attention: their results against those of transformers in f32, and what they refuse.

use serde_json::json;

use crate::configs::assert_refused;
use crate::experts::{Case, assert_all_score_as_transformers_does};
use crate::support::{Reference, changed_config, fixture, plan_with, records};

fn cases() -> Vec<Case> {
    Case::read_all("attention")
}

#[test]
fn every_family_in_every_format_scores_as_transformers_does() {
    assert_all_score_as_transformers_does(&cases());
}

#[test]
fn phi_takes_its_short_factors_within_its_original_context() {
    let reference: Reference = records("phi3-within.jsonl").remove(0);
    for folder in ["attention/phi3", "attention/phi3-gguf"] {
        let [short, long] =
            [64, 65].map(|context| dalsegno_models::open_within(&fixture(folder), Some(context)).unwrap());
        // The cache tells models apart by their configs.
        assert_ne!(short.config(), long.config());
        let [short, long] = [short, long].map(|checkpoint| dalsegno_models::plan(&checkpoint).unwrap());
        assert_eq!((short.context, long.context), (64, 256));
        assert!(reference.error(&short) < 0.005 && reference.error(&long) > 0.05, "{folder}");
    }
}

#[test]
fn a_misread_setting_fails_the_comparison() {
    let cases = cases();
    let yarn = json!({
        "rope_type": "yarn", "rope_theta": 500, "factor": 16, "original_max_position_embeddings": 16, "mscale": 1,
        "mscale_all_dim": 1,
    });
    for (name, misreading) in [
        ("smollm3", json!({"no_rope_layers": [1, 1, 1, 1]})),
        ("smollm3-window", json!({})),
        ("qwen3_vl", json!({"rope_parameters": null})),
        ("qwen3_vl_moe", json!({"num_experts_per_tok": 1})),
        ("qwen2_5_vl", json!({"rope_parameters": null})),
        ("ministral3", json!({"rope_parameters": yarn})),
        ("mistral3", json!({"sliding_window": 20})),
        ("phi3", json!({"sliding_window": null})),
        ("phi3-short", json!({})),
        ("olmo3", json!({"sliding_window": 13})),
        ("olmo3", json!({"rope_parameters": null})),
        ("granite", json!({"embedding_multiplier": 1})),
        ("granite", json!({"residual_multiplier": 1})),
        ("granite", json!({"attention_multiplier": 0.35})),
        ("granite", json!({"logits_scaling": 1})),
        ("muse_glimmer", json!({"layer_rope_theta": [500, 500]})),
        ("muse_glimmer", json!({"qk_scale_factor": 1})),
        ("muse_glimmer", json!({"output_multiplier": 1})),
        ("muse_glimmer", json!({"post_norm_eps": 0.1})),
        ("glm4_moe", json!({"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 1}})),
        ("glm4_moe", json!({"routed_scaling_factor": 1})),
        ("deepseek_v3", json!({"n_group": 1})),
        ("deepseek_v3", json!({"rope_parameters": {"rope_theta": 500}})),
        ("glm4_moe_lite", json!({"norm_topk_prob": false})),
        ("minimax_m2", json!({"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 1}})),
    ] {
        cases.iter().find(|case| case.name == name).unwrap().assert_misread(&misreading);
    }
}

#[test]
fn inconsistent_settings_and_other_variants_are_refused_by_key() {
    for (folder, key, value) in [
        ("smollm3", "no_rope_layers", json!([3])),
        ("smollm3", "no_rope_layer_interval", json!(0)),
        ("qwen3_vl_moe", "norm_topk_prob", json!(false)),
        ("ministral3", "rope_parameters", json!({"llama_4_scaling_beta": 0.1})),
        ("mistral3", "rope_parameters", json!({"llama_4_scaling_beta": 0.1})),
        ("phi3", "rope_parameters", json!({"rope_type": "longrope", "long_factor": [1]})),
        ("olmo3", "sliding_window", json!(null)),
        ("granite", "residual_multiplier", json!(0)),
        ("granite", "num_local_experts", json!(4)),
        ("muse_glimmer", "hidden_activation", json!("gelu")),
        ("deepseek_v3", "n_group", json!(4)),
        ("deepseek_v3", "n_group", json!(6)),
        ("deepseek_v3", "topk_group", json!(1)),
        ("deepseek_v3", "topk_group", json!(4)),
        ("deepseek_v3", "rope_interleave", json!(false)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("minimax_m2", "rotary_dim", json!(16)),
        ("minimax_m2", "qk_norm_type", json!("per_head")),
    ] {
        assert_refused(&format!("attention/{folder}"), &json!({key: value}), &[key]);
    }
}

#[test]
fn a_wrapper_goes_by_the_family_of_its_text_model() {
    let wrapper = json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}});
    assert_refused("attention/mistral3", &wrapper, &["`mistral4`"]);
    let text = changed_config("attention/deepseek_v3", &json!({"model_type": "kimi_k2"}));
    plan_with("attention/deepseek_v3", &json!({"model_type": "kimi_k25", "text_config": text})).unwrap();
}

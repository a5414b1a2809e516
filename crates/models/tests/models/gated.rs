//! Qwen3.8-Flash-Next: its results against those of transformers in f32, what it refuses, and its table of n-grams.

use std::fs::{self, File};

use dalsegno_cpu::CpuOptions;
use dalsegno_plan::{NgramEmbedding, Op, Plan, PrivateKv};
use serde_json::{Value, json};

use crate::configs::assert_refused;
use crate::experts::{Case, assert_all_score_as_transformers_does};
use crate::support::{changed_config, fixture, plan_with};

fn cases() -> Vec<Case> {
    Case::read("gated", &["qwen4_exp"])
}

fn embeddings(plan: &Plan) -> Vec<&NgramEmbedding> {
    plan.ops().filter_map(|op| if let Op::EmbedNgrams(op) = op { Some(op) } else { None }).collect()
}

#[test]
fn every_format_scores_as_transformers_does() {
    let cases = cases();
    assert_eq!(cases.len(), 9);
    assert_all_score_as_transformers_does(&cases);
}

#[test]
fn a_misread_setting_fails_the_comparison() {
    let cases = cases();
    for (name, misreading) in [
        ("qwen4_exp", json!({"output_gate_type": null})),
        ("qwen4_exp", json!({"indexer_budget": 20})),
        ("qwen4_exp", json!({"indexer_compress_ratio": 2})),
        ("qwen4_exp", json!({"eos_token_id": 1000})),
        ("qwen4_exp", json!({"norm_topk_prob": false})),
        ("qwen4_exp-yarn", json!({})),
        ("qwen4_exp-fp8", json!({"seed": 1})),
        ("qwen4_exp-fp8", json!({"ngram_vocab_size_base": 19})),
        ("qwen4_exp_text", json!({"output_gate_type": "sigmoid"})),
        ("qwen4_exp_text", json!({"rms_norm_eps": 1e-6})),
    ] {
        cases.iter().find(|case| case.name == name).unwrap().assert_misread(&misreading);
    }
}

#[test]
fn inconsistent_settings_and_other_variants_are_refused_by_key() {
    for (key, value) in [
        ("output_gate_type", json!("tanh")),
        ("layer_types", json!(["linear_attention", "sliding_attention"])),
        ("hc_count", json!(1)),
        ("indexer_kv_heads", json!(2)),
        ("indexer_budget", json!(18)),
        ("indexer_head_dim", json!(6)),
        ("ple_layer_ids", json!([0])),
        ("ple_embed_dim", json!(130)),
        ("eos_token_id", Value::Null),
    ] {
        assert_refused("gated/qwen4_exp", &json!({key: value}), &[key]);
    }
    assert_refused("gated/qwen4_exp-fp8", &json!({"ngram_vocab_size_base": 50}), &["ngram_embedding"]);
}

/// Transformers derived the stored ones. Random weights have none.
#[test]
fn the_constants_that_follow_from_the_config_are_the_stored_ones_in_every_layer() {
    let config = changed_config("gated/qwen4_exp_text", &json!({}));
    let stored = plan_with("gated/qwen4_exp_text", &config).unwrap();
    let derived = dalsegno_models::plan(&dalsegno_models::synthetic(config, "f32").unwrap()).unwrap();
    let constants =
        |plan| Vec::from_iter(embeddings(plan).iter().map(|op| format!("{:?} {:?}", op.multipliers, op.heads)));
    assert_eq!((constants(&derived), 2), (constants(&stored), embeddings(&stored).len()));
}

#[test]
fn the_published_table_is_not_among_the_weights_that_are_loaded() {
    let plan = dalsegno_models::plan(&dalsegno_models::shape("qwen3.8-flash-next", "q4_0").unwrap()).unwrap();
    let table = &embeddings(&plan)[0].shards[0];
    // The published table has 320,001,536 rows, which is the next multiple of 128.
    assert_eq!((table.rows.next_multiple_of(128), table.columns), (320_001_536, 160));
    assert_eq!(plan.matrices.iter().map(|matrix| matrix.rows * matrix.columns).sum::<usize>() / 1_000_000_000, 125);
}

#[test]
fn a_table_that_is_cut_while_the_model_is_loaded_gives_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::copy(fixture("gated/qwen4_exp-gguf/model.gguf"), &path).unwrap();
    let plan = dalsegno_models::plan(&dalsegno_models::open(&path).unwrap()).unwrap();
    let mut backend = dalsegno_cpu::load(&plan, CpuOptions { threads: Some(1), ..Default::default() }).unwrap();
    let mut held = PrivateKv::default();
    assert!(held.extend(&mut *backend, 2));
    backend.forward(&[held.segment(0, &[1], 1)]).unwrap();
    File::create(&path).unwrap();
    let error = backend.forward(&[held.segment(1, &[2], 1)]).unwrap_err().to_string();
    assert!(error.contains("ngram_embedding") && error.contains("model.gguf"), "{error}");
}

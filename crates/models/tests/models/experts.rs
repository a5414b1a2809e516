//! Gemma 4 and the families with experts: their results against those of transformers in f32, and what they refuse.

use std::collections::BTreeSet;

use dalsegno_cpu::CpuOptions;
use dalsegno_models::plan;
use dalsegno_plan::reference::widened;
use dalsegno_plan::{Encoding, Op, Plan, PrivateKv, Token};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::configs::assert_refused;
use crate::support::{Reference, changed_config, fixture, plan_with, records};

/// The limits of the median distance and of the 90th percentile. A mean would hang on the few near-ties of a router.
const FLOAT_TOLERANCE: [f64; 2] = [0.002, 0.006];
/// Quantized weights also round their activations to 8 bits. The reference has the dequantized weights.
const QUANTIZED_TOLERANCE: [f64; 2] = [0.06, 0.15];

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub folder: String,
    /// Replaces the folder's own.
    config: Option<Value>,
    #[serde(flatten)]
    pub reference: Reference,
}

impl Case {
    /// All those of some families, from a folder of the fixtures.
    pub fn read(group: &str, families: &[&str]) -> Vec<Self> {
        families.iter().flat_map(|family| records(&format!("{group}/{family}.jsonl"))).collect()
    }

    /// Those of every family in a group.
    pub fn read_all(group: &str) -> Vec<Self> {
        let files = std::fs::read_dir(fixture(group)).unwrap().map(|entry| entry.unwrap().file_name());
        let names = files.map(|name| name.into_string().unwrap()).filter(|name| name.ends_with(".jsonl"));
        names.flat_map(|name| records(&format!("{group}/{name}"))).collect()
    }

    pub fn plan(&self) -> Result<Plan, dalsegno_models::Error> {
        match &self.config {
            Some(config) => plan_with(&self.folder, config),
            None => plan(&dalsegno_models::open(&fixture(&self.folder))?),
        }
    }

    /// Asserts that the comparison fails once these keys of the folder's config are changed.
    pub fn assert_misread(&self, misreading: &Value) {
        let Self { name, folder, reference, .. } = self;
        let [median, high] = reference.percentiles(&plan_with(folder, &changed_config(folder, misreading)).unwrap());
        assert!(median > 0.01 || high > 0.05, "{name} with {misreading} is off by only {median} and {high}");
    }
}

fn cases() -> Vec<Case> {
    Case::read("experts", &["qwen3_moe", "qwen3_5_moe", "flint", "gpt_oss", "gemma4"])
}

fn shape(name: &str) -> Plan {
    plan(&dalsegno_models::shape(name, "q4_k_m").unwrap()).unwrap()
}

#[test]
fn every_family_in_every_format_scores_as_transformers_does() {
    let cases = cases();
    assert!(cases.len() > 25);
    assert_all_score_as_transformers_does(&cases);
}

pub fn assert_all_score_as_transformers_does(cases: &[Case]) {
    let mut faults = Vec::new();
    for case @ Case { name, reference, .. } in cases {
        let Ok(plan) = case.plan().inspect_err(|error| faults.push(format!("{name}: {error}"))) else { continue };
        let (exact, packed) = (reference.percentiles(&widened(&plan)), reference.percentiles(&plan));
        println!("{name}: {exact:.4?} with f32 weights, {packed:.4?} as stored");
        let quantized = plan.matrices.iter().any(|matrix| matches!(matrix.encoding, Encoding::Quantized(_)));
        for (errors, limits) in
            [(exact, FLOAT_TOLERANCE), (packed, if quantized { QUANTIZED_TOLERANCE } else { FLOAT_TOLERANCE })]
        {
            if errors[0] > limits[0] || errors[1] > limits[1] {
                faults.push(format!("{name} is off by {errors:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_misread_setting_fails_the_comparison() {
    let cases = cases();
    let rotations = |share: f64, theta: u32| {
        let full = json!({"rope_type": "proportional", "rope_theta": 500, "partial_rotary_factor": share});
        json!({"rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": theta}}})
    };
    for (name, misreading) in [
        ("qwen3_moe", json!({"norm_topk_prob": false})),
        ("qwen3_moe", json!({"num_experts_per_tok": 3})),
        ("qwen3_moe-window", json!({})),
        ("qwen3_5_moe", json!({"num_experts_per_tok": 1})),
        ("qwen3_5_moe", json!({"linear_value_heads_tiled": true})),
        ("flint", json!({"sliding_window": 12})),
        ("flint", json!({"sliding_window": 14})),
        ("flint", json!({"norm_topk_prob": false})),
        ("flint", json!({"layer_types": vec!["full_attention"; 3], "no_rope_layer_indices": null})),
        ("gpt_oss", json!({"sliding_window": 13})),
        ("gpt_oss", json!({"swiglu_limit": 100})),
        ("gpt_oss", json!({"swiglu_alpha": 1})),
        ("gpt_oss", json!({"rope_parameters": {"rope_theta": 500}})),
        ("gpt_oss-limit", json!({})),
        ("gemma4_text", json!({"final_logit_softcapping": null})),
        ("gemma4_text", json!({"sliding_window": 13})),
        ("gemma4_text", json!({"rms_norm_eps": 1e-6})),
        ("gemma4_text", rotations(1.0, 50)),
        ("gemma4_text", rotations(0.5, 500)),
        ("gemma4", json!({"top_k_experts": 3})),
    ] {
        cases.iter().find(|case| case.name == name).unwrap().assert_misread(&misreading);
    }
}

#[test]
fn inconsistent_geometry_and_other_variants_are_refused_by_key() {
    for (folder, key, value) in [
        ("qwen3_moe", "num_experts_per_tok", json!(6)),
        ("qwen3_moe", "num_experts_per_tok", json!(0)),
        ("qwen3_moe", "num_local_experts", json!(1 << 20)),
        ("qwen3_moe", "moe_intermediate_size", json!(-1)),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
        ("qwen3_moe", "mlp_only_layers", json!(["first"])),
        ("qwen3_moe", "n_group", json!(4)),
        ("qwen3_moe", "scoring_func", json!("sigmoid")),
        ("qwen3_moe", "routed_scaling_factor", json!(2.5)),
        ("qwen3_moe", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("qwen3_5_moe", "norm_topk_prob", json!(false)),
        ("qwen3_5_moe", "mlp_only_layers", json!([1])),
        ("qwen3_5_moe", "shared_expert_intermediate_size", json!(0)),
        ("flint", "num_local_experts", json!(5)),
        ("flint", "router_score_function", json!("softmax")),
        ("flint", "router_expert_bias", json!(true)),
        ("flint", "softmax_type", json!("vanilla")),
        ("flint", "no_rope_layer_indices", json!([0, 1])),
        ("flint", "sliding_window", json!(null)),
        ("gpt_oss", "swiglu_limit", json!(0)),
        ("gpt_oss", "layer_types", json!(["full_attention"])),
        ("gemma4", "top_k_experts", json!(5)),
        ("gemma4", "num_experts", json!(null)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "attn_logit_softcapping", json!(50)),
        ("gemma4", "per_layer_config", json!({"0": {"head_dim": 16}, "1": {"head_dim": 16}})),
        ("gemma4", "per_layer_config", json!({"1": {"head_dim": 16, "sliding_window": 4}})),
        ("gemma4", "per_layer_config", json!({"1": {"head_dim": 1024}})),
        ("gemma4", "per_layer_config", json!({"2": {"head_dim": 16}})),
        ("gemma4_text", "num_kv_shared_layers", json!(4)),
        ("gemma4_text", "num_kv_shared_layers", json!(6)),
        ("gemma4_text", "vocab_size_per_layer_input", json!(40)),
        ("gemma4_text", "final_logit_softcapping", json!(-1)),
        ("gemma4_text", "rope_parameters", json!({"rope_theta": 500})),
    ] {
        assert_refused(&format!("experts/{folder}"), &json!({key: value}), &[key]);
    }
}

#[test]
fn experts_that_are_missing_misshapen_or_left_over_are_named() {
    for (folder, changes, words) in [
        ("qwen3_moe", json!({"num_local_experts": 4, "num_experts": 4}), &["mlp.gate.weight", "[5, 32]"][..]),
        ("qwen3_moe", json!({"mlp_only_layers": [1]}), &["no tensor `model.layers.1.mlp.gate_proj"]),
        ("qwen3_moe-fused", json!({"moe_intermediate_size": 8}), &["experts.0.gate_proj", "[7, 20]"]),
        ("qwen3_5_moe", json!({"shared_expert_intermediate_size": 32}), &["shared_expert.gate_proj", "[64, 32]"]),
        ("gpt_oss-mxfp4", json!({"intermediate_size": 32}), &["experts.0.gate_proj", "[64, 32]"]),
        ("gpt_oss", json!({"attention_bias": false}), &["k_proj.bias", "no place"]),
        ("gemma4", json!({"enable_moe_block": false}), &["experts.0.", "no place"]),
        ("gemma4_text", json!({"hidden_size_per_layer_input": 0}), &["embed_tokens_per_layer", "no place"]),
    ] {
        assert_refused(&format!("experts/{folder}"), &changes, words);
    }
}

#[test]
fn the_full_size_shapes_have_the_weights_of_their_models() {
    // In hundreds of millions, as their makers state them. Qwen3.5's 35 billion count what reads images too.
    for (name, stated) in
        [("qwen3-30b-a3b", 305..=305), ("qwen3.5-35b-a3b", 345..=350), ("gpt-oss-20b", 209..=209), ("flint", 395..=405)]
    {
        let weights: usize = shape(name).matrices.iter().map(|matrix| matrix.rows * matrix.columns).sum();
        assert!(stated.contains(&(weights / 100_000_000)), "{name}: {weights}");
    }
}

#[test]
fn flint_has_positions_in_just_its_35_sliding_layers() {
    let plan = shape("flint");
    let layers = plan.trunk.ops.iter().filter_map(|op| if let Op::Attend(op) = op { Some(op) } else { None });
    let kinds: Vec<_> = layers.map(|op| (plan[op.kv].window, plan[op.rope].frequencies.len())).collect();
    assert_eq!(BTreeSet::from_iter(&kinds), BTreeSet::from([&(None, 0), &(Some(513), 64)]));
    let full: Vec<_> = (0..49).filter(|&layer| kinds[layer].0.is_none()).collect();
    assert_eq!(full, [0, 1, 5, 9, 13, 17, 21, 25, 29, 33, 37, 41, 45, 48]);
}

#[test]
fn random_routers_spread_tokens_over_their_experts() {
    for name in ["tiny-qwen3-moe", "tiny-qwen3.5-moe", "tiny-flint", "tiny-gpt-oss", "tiny-gemma4-moe"] {
        let mut backend =
            dalsegno_cpu::load(&shape(name), CpuOptions { threads: Some(1), ..Default::default() }).unwrap();
        let (mut held, tokens) =
            (PrivateKv::default(), Vec::from_iter((0..32).map(|position: Token| position * 37 % 1000)));
        assert!(held.extend(&mut *backend, tokens.len()));
        backend.forward(&[held.segment(0, &tokens, tokens.len())]).unwrap();
        let share = backend.expert_share().unwrap().unwrap();
        assert!(share > 0.9, "{name}: {share}");
    }
}

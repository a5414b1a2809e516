//! What a config may say, and what is refused.

use std::fs;

use dalsegno_models::plan;
use dalsegno_plan::{MatrixId, Op, Plan};
use serde_json::{Value, json};

use crate::support::{changed_config, fixture, plan_with};

fn changed(folder: &str, changes: &Value) -> Result<Plan, dalsegno_models::Error> {
    plan_with(folder, &changed_config(folder, changes))
}

#[track_caller]
pub fn assert_refused(folder: &str, changes: &Value, words: &[&str]) {
    let message = changed(folder, changes).map(drop).expect_err(&changes.to_string()).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in {message:?}");
}

fn is_tied(plan: &Plan) -> bool {
    matches!(plan.head.ops.last(), Some(Op::Linear { weights, .. }) if weights == &[MatrixId(0)])
}

/// Plans the Qwen3 fixture as tied, after `edit` has changed its safetensors header and data.
fn tied_qwen3(edit: impl Fn(&mut Value, &mut [u8])) -> Plan {
    let mut file = fs::read(fixture("qwen3/model.safetensors")).unwrap();
    let (len, rest) = file.split_at_mut(8);
    let (header, data) = rest.split_at_mut(u64::from_le_bytes(len.try_into().unwrap()) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header, data);
    let header = header.to_string();

    let folder = tempfile::tempdir().unwrap();
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    let config = changed_config("qwen3", &json!({"tie_word_embeddings": true}));
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    plan(&dalsegno_models::open(folder.path()).unwrap()).unwrap()
}

#[test]
fn an_unknown_family_is_refused_with_the_place_of_the_list() {
    assert_refused("llama", &json!({"model_type": "gpt2"}), &["`gpt2`", "docs/reference/models.md"]);
    let quantization = json!({"quant_method": "bitsandbytes"});
    assert_refused("llama", &json!({"model_type": "gpt2", "quantization_config": quantization}), &["`gpt2`"]);
    for known in ["llama", "bert"] {
        assert_refused("llama", &json!({"model_type": known, "quantization_config": quantization}), &["bitsandbytes"]);
    }
    assert_refused("llama", &json!({"model_type": null}), &["model_type"]);
}

#[test]
fn the_manual_lists_every_family() {
    let manual = fs::read_to_string(fixture("../../../../docs/reference/models.md")).unwrap();
    for name in dalsegno_models::family_names() {
        assert!(manual.contains(&format!("`{}`", name.trim_end_matches("_text"))), "{name}");
    }
}

#[test]
fn arithmetic_that_is_not_understood_is_refused_by_key_and_value() {
    for (changes, words) in [
        (json!({"hidden_act": "gelu"}), ["hidden_act", "gelu"]),
        (json!({"partial_rotary_factor": 0.5}), ["partial_rotary_factor", "0.5"]),
        (json!({"rope_interleaved": true}), ["rope_interleaved", "true"]),
        (json!({"is_causal": false}), ["is_causal", "false"]),
        (json!({"num_local_experts": 8}), ["num_local_experts", "8"]),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), ["rope_scaling.type", "dynamic"]),
        (json!({"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}), ["rope_type", "longrope"]),
        (json!({"rope_parameters": {"mrope_section": [4, 4]}}), ["rope_parameters.mrope_section", "[4,4]"]),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), ["no", "rope_scaling.low_freq_factor"]),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), ["layer_types", "linear_attention"]),
        (json!({"layer_types": ["full_attention"]}), ["layer_types", "list of 2"]),
    ] {
        assert_refused("qwen3", &changes, &words);
    }
}

#[test]
fn settings_of_the_hybrid_families_that_are_not_understood_are_refused() {
    for (folder, key, value) in [
        ("gemma3", "attn_logit_softcapping", json!(30)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("gelu")),
        ("gemma3", "sliding_window", json!(null)),
        ("gemma3", "query_pre_attn_scalar", json!(0)),
        ("gemma3", "rope_parameters", json!({"rope_type": "linear", "factor": 8})),
        ("qwen3_5", "attn_output_gate", json!(false)),
        ("qwen3_5", "output_gate_type", json!("sigmoid")),
        ("qwen3_5", "layer_types", json!(["linear_attention", "sliding_attention", "linear_attention"])),
        ("qwen3_5", "linear_num_key_heads", json!(4)),
        ("qwen3_5", "linear_key_head_dim", json!(12)),
        ("qwen3_5", "linear_value_head_dim", json!(512)),
        ("qwen3_5", "linear_conv_kernel_dim", json!(1)),
        ("qwen3_5", "rope_parameters", json!({"partial_rotary_factor": 0.2})),
        ("qwen3_5", "rope_parameters", json!({"partial_rotary_factor": 2})),
    ] {
        assert_refused(folder, &json!({key: value}), &[key]);
    }
}

#[test]
fn a_multimodal_config_gives_its_text_model_the_stop_tokens_and_the_tie_of_either_level() {
    let text = changed_config("gemma3", &json!({"eos_token_id": 3, "tie_word_embeddings": false}));
    let whole = json!({"model_type": "gemma3", "eos_token_id": [7], "tie_word_embeddings": true, "text_config": text});
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture("gemma3/model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("config.json"), whole.to_string()).unwrap();
    let checkpoint = dalsegno_models::open(folder.path()).unwrap();
    assert_eq!(checkpoint.generation().stop_tokens, [3, 7]);
    assert!(is_tied(&plan(&checkpoint).unwrap()));
}

#[test]
fn keys_that_change_nothing_are_accepted() {
    let changes = json!({
        "rope_interleaved": false, "partial_rotary_factor": 1.0, "rope_scaling": {}, "pretraining_tp": 2,
        "sliding_window": 0, "max_position_embeddings": 512.0, "written_by": "a new tool",
    });
    assert_eq!(changed("qwen3", &changes).unwrap().context, 512);
}

#[test]
fn absurd_numbers_are_refused_by_key() {
    let sizes = ["vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"];
    let more = ["num_key_value_heads", "head_dim", "max_position_embeddings", "sliding_window", "rms_norm_eps"];
    for key in sizes.into_iter().chain(more) {
        for value in [json!(0), json!(-1), json!(1e300), json!("8"), json!([8])] {
            assert_refused("mistral", &json!({key: value}), &[key]);
        }
    }
    assert_refused("mistral", &json!({"num_key_value_heads": 3}), &["num_key_value_heads", "divisor"]);
    assert_refused("mistral", &json!({"head_dim": 12}), &["head_dim", "multiple of 8"]);
    assert_refused("mistral", &json!({"rope_parameters": {"rope_theta": 0}}), &["rope_theta"]);
    assert_refused("mistral", &json!({"rope_scaling": {"type": "linear", "factor": 1e-30}}), &["factor"]);
}

#[test]
fn tensors_that_are_missing_misshapen_or_left_over_are_named() {
    assert_refused("llama", &json!({"num_hidden_layers": 3}), &["no tensor `model.layers.2."]);
    assert_refused("llama", &json!({"tie_word_embeddings": false}), &["no tensor `lm_head.weight`"]);
    assert_refused("llama", &json!({"intermediate_size": 96}), &["gate_proj", "[64, 64]", "[96, 64]"]);
    assert_refused("llama", &json!({"num_hidden_layers": 1}), &["`model.layers.1.", "no place"]);
    assert_refused("llama", &json!({"mlp_bias": false}), &["down_proj.bias", "no place"]);
    assert_refused("qwen3", &json!({"model_type": "llama"}), &["k_norm", "no place"]);
}

#[test]
fn a_tied_head_that_is_stored_anyway_is_kept_only_if_it_differs() {
    let [embedding, head] = ["model.embed_tokens.weight", "lm_head.weight"];
    let copy_embedding = |header: &mut Value, data: &mut [u8]| {
        let offset = |name: &str, end: usize| header[name]["data_offsets"][end].as_u64().unwrap() as usize;
        data.copy_within(offset(embedding, 0)..offset(embedding, 1), offset(head, 0));
    };
    assert!(!is_tied(&tied_qwen3(|_, _| ())));
    assert!(is_tied(&tied_qwen3(copy_embedding)));
    for name in [embedding, head] {
        assert!(is_tied(&tied_qwen3(|header, _| drop(header.as_object_mut().unwrap().remove(name)))));
    }
}

#[test]
fn yarn_extends_the_context_by_its_factor() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}});
    assert_eq!(changed("qwen2", &yarn).unwrap().context, 1024);
}

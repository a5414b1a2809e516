//! Adapters against peft and mlx-lm, and what is refused. `tools/adapter_fixtures.py` makes the fixtures.

use std::fs;
use std::path::Path;

use dalsegno_checkpoint::Error;
use dalsegno_models::{fit, plan};
use dalsegno_plan::{Adapter, Plan};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{Reference, fixture, records};

const TOLERANCE: f64 = 0.002;
/// Quantized weights round their activations to 8 bits.
const QUANTIZED_TOLERANCE: f64 = 0.06;
const Q_PROJ: &str = "base_model.model.model.layers.0.self_attn.q_proj";

#[derive(Deserialize)]
struct Case {
    adapter: String,
    base: String,
    #[serde(flatten)]
    reference: Reference,
}

fn base(name: &str) -> Plan {
    plan(&dalsegno_models::open(&fixture(name)).unwrap()).unwrap()
}

fn read(folder: &Path, plan: &Plan) -> Result<Adapter, Error> {
    let files = dalsegno_models::open_adapter(folder)?;
    let fitted = fit(&files, plan)?;
    fitted.read().inspect(|adapter| assert_eq!(adapter.bytes(), fitted.bytes()))
}

fn stored(name: &str, plan: &Plan) -> Result<Adapter, Error> {
    read(&fixture("../adapters").join(name), plan)
}

/// A copy of an adapter with some keys of its config set, and with the header and the data of its tensors edited.
fn changed(name: &str, config: &Value, edit: impl Fn(&mut Map<String, Value>, &mut [u8])) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("../adapters").join(name)).unwrap().map(Result::unwrap) {
        let mut bytes = fs::read(file.path()).unwrap();
        if file.file_name() == "adapter_config.json" {
            let mut whole: Map<String, Value> = serde_json::from_slice(&bytes).unwrap();
            whole.extend(config.as_object().unwrap().clone());
            bytes = serde_json::to_vec(&whole).unwrap();
        } else {
            let length = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
            let (header, data) = bytes[8..].split_at_mut(length);
            let mut header = serde_json::from_slice(header).unwrap();
            edit(&mut header, data);
            let header = serde_json::to_vec(&header).unwrap();
            bytes = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        }
        fs::write(copy.path().join(file.file_name()), bytes).unwrap();
    }
    copy
}

fn renamed(name: &str, config: &Value, rename: impl Fn(&str) -> String) -> TempDir {
    changed(name, config, |header, _| *header = header.iter().map(|(name, it)| (rename(name), it.clone())).collect())
}

#[track_caller]
fn assert_refused(result: Result<Adapter, Error>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn adapters_score_as_peft_and_mlx_lm_do_on_every_format_of_their_base() {
    let cases: Vec<Case> = records("../adapters/cases.jsonl");
    assert!(cases.len() > 10);
    for Case { adapter: name, base: folder, reference } in cases {
        let plan = base(&folder);
        let error = reference.error_with(&plan, Some(&stored(&name, &plan).unwrap()));
        let (without, tolerance) =
            (reference.error(&plan), if folder.ends_with("mlx") { QUANTIZED_TOLERANCE } else { TOLERANCE });
        println!("{name} on {folder}: {error:.4}, and {without:.4} without it");
        assert!(error < tolerance && without > 5.0 * tolerance, "{name} on {folder}: {error}, {without} without it");
    }
}

#[test]
fn an_adapter_that_llama_cpp_converted_is_the_one_that_it_came_from() {
    for (name, folder) in [("plain", "llama"), ("plain", "llama-llama3-gguf"), ("square", "qwen2")] {
        let plan = base(folder);
        assert_eq!(stored(&format!("{name}.gguf"), &plan).unwrap().digest(), stored(name, &plan).unwrap().digest());
    }
    assert_refused(read(&fixture("llama-llama3-gguf/model.gguf"), &base("llama")), &["not of a LoRA adapter"]);
}

#[test]
fn the_shapes_tell_the_layout_whatever_the_spelling() {
    let (llama, qwen2, same) = (base("llama"), base("qwen2"), json!({}));
    let lower = renamed("plain", &same, |name| name.replace("_A.weight", "_a").replace("_B.weight", "_b"));
    assert_eq!(read(lower.path(), &llama).unwrap(), stored("plain", &llama).unwrap());
    let upper =
        renamed("mlx", &same, |name| name.replace("lora_a", "lora_A.default.weight").replace("lora_b", "lora_B"));
    assert_eq!(read(upper.path(), &qwen2).unwrap(), stored("mlx", &qwen2).unwrap());
}

#[test]
fn a_scale_that_mlx_lm_states_is_not_divided_again() {
    let (plan, config) = (base("qwen2"), json!({ "use_rslora": true, "lora_alpha": 7 }));
    assert_eq!(read(changed("mlx", &config, |_, _| ()).path(), &plan).unwrap(), stored("mlx", &plan).unwrap());
}

#[test]
fn the_digest_follows_the_weights_and_the_scale_but_not_the_folder() {
    let plan = base("llama");
    let digest = |config: Value, edit: fn(&mut [u8])| {
        *read(changed("plain", &config, |_, data| edit(data)).path(), &plan).unwrap().digest()
    };
    let original = *stored("plain", &plan).unwrap().digest();
    assert_eq!(digest(json!({ "lora_dropout": 0.5 }), |_| ()), original);
    assert_ne!(digest(json!({ "lora_alpha": 11 }), |_| ()), original);
    assert_ne!(digest(json!({}), |data| data[2] ^= 0x40), original);
}

#[test]
fn an_adapter_for_another_base_is_refused_by_the_tensor_that_does_not_fit() {
    assert_refused(
        stored("plain", &base("qwen2")),
        &["another base", "layers.0.mlp.down_proj", "[64, 4]", "32 outputs"],
    );
    assert_refused(stored("hybrid", &base("qwen3")), &["another base", "linear_attn"]);
    assert_refused(stored("head", &base("qwen3")), &["another base", "[80, 64]"]);
}

#[test]
fn variants_in_the_config_are_refused_by_their_key() {
    let plan = base("llama");
    for (key, value) in [
        ("use_dora", json!(true)),
        ("use_something_newer", json!({ "size": 2 })),
        ("peft_type", json!("IA3")),
        ("fine_tune_type", json!("full")),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("modules_to_save", json!(["lm_head"])),
        ("alora_invocation_tokens", json!([5])),
        ("lora_alpha", json!("high")),
        ("alpha_pattern", json!({ "(": 2 })),
    ] {
        assert_refused(read(changed("plain", &json!({ key: value }), |_, _| ()).path(), &plan), &[key]);
    }
    assert_refused(read(changed("plain", &json!({ "r": 8 }), |_, _| ()).path(), &plan), &["rank 8", "rank 4"]);
}

#[test]
fn tensors_that_are_not_whole_finite_pairs_of_a_linear_layer_are_refused_by_name() {
    let (plan, same) = (base("llama"), json!({}));
    let halved = changed("plain", &same, |header, _| drop(header.remove(&format!("{Q_PROJ}.lora_B.weight"))));
    assert_refused(read(halved.path(), &plan), &[&format!("{Q_PROJ}.lora_A.weight"), "half a pair"]);
    for (part, word) in [("lora_magnitude_vector", "DoRA"), ("lora_B.bias", "bias"), ("lora_A", "same matrix")] {
        let other = renamed("plain", &same, |name| name.replace("q_proj.lora_B.weight", &format!("q_proj.{part}")));
        assert_refused(read(other.path(), &plan), &[part, word]);
    }
    let embedding = renamed("head", &same, |name| name.replace("lm_head.lora", "model.embed_tokens.lora"));
    assert_refused(read(embedding.path(), &plan), &["`model.embed_tokens` is not supported"]);
    let trained = changed("head", &same, |header, data| {
        let (_, copy) = header.iter().find(|(name, _)| name.ends_with("base_layer.weight")).unwrap();
        data[copy["data_offsets"][0].as_u64().unwrap() as usize..][..32].fill(0);
    });
    assert_refused(read(trained.path(), &plan), &["`lm_head` differs", "merge the adapter"]);
    assert_refused(read(changed("plain", &same, |_, data| data[..4].fill(0xff)).path(), &plan), &["not finite"]);
    assert_refused(read(changed("plain", &same, |header, _| header.clear()).path(), &plan), &["no LoRA tensors"]);
    assert_refused(read(&fixture("llama"), &plan), &["adapter_config.json"]);
}

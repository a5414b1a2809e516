//! Nomic's BERT, ModernBERT, EmbeddingGemma and Qwen3-Reranker in each of their formats, against sentence-transformers
//! and transformers (`tools/rotary_encoder_fixtures.py`).

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::embeddings::{self, RERANK, assert_close, embed, floats, is_close, scores};
use crate::harness::{Server, dalsegno, failure, home, stdout, with};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/rotary-encoders")
}

fn expected() -> Value {
    serde_json::from_slice(&fs::read(fixtures().join("expected.json")).unwrap()).unwrap()
}

fn texts() -> Value {
    embeddings::expected()["texts"].take()
}

/// With the fixtures and any folders in `home`. Nomic's GGUF file has a longer context than its source.
fn serve(home: TempDir, threads: &str) -> Server {
    let options = ["--model-dir", ".", "--context", "150", "--threads", threads];
    Server::start_in(home, |command| command.arg("--model-dir").arg(fixtures()).args(options))
}

/// A decoder keeps its keys and values in f16, and activations are rounded for quantized weights.
fn tolerance(name: &str) -> f64 {
    if ["judge", "qwen3", "mlx"].iter().any(|word| name.contains(word)) { 2e-3 } else { 1e-4 }
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// Copies a fixture to `to`, with more keys in one of its files.
fn changed(base: &str, file: &str, keys: Value, to: &Path) {
    copy(&fixtures().join(base), to);
    let before = serde_json::from_slice(&fs::read(to.join(file)).unwrap()).unwrap();
    fs::write(to.join(file), with(before, keys).to_string()).unwrap();
}

/// What the model `name` gives for the texts, and what the fixture `base` should.
fn results(server: &Server, name: &str, base: &str) -> [Vec<f64>; 2] {
    match expected()["embeddings"][base].as_array() {
        Some(vectors) => [embed(server, name, &texts()).concat(), vectors.iter().flat_map(floats).collect()],
        None => [scores(server, name, &texts()), floats(&expected()["scores"][base])],
    }
}

#[test]
fn every_format_embeds_and_ranks_as_its_source_does() {
    let (server, expected) = (serve(home(), "1"), expected());
    for name in expected["embeddings"].as_object().unwrap().keys() {
        let [ours, theirs] = results(&server, name, name);
        assert_close(name, &ours, &theirs, tolerance(name));
    }
    for (name, theirs) in expected["scores"].as_object().unwrap() {
        assert_close(name, &scores(&server, name, &texts()), &floats(theirs), tolerance(name));
    }
}

#[test]
fn a_misread_setting_would_show() {
    const CONFIG: &str = "config.json";
    let sliding = |theta| json!({"sliding_attention": {"rope_theta": theta}});
    let cases = [
        ("nomic", CONFIG, json!({"rotary_emb_base": 1000})),
        ("nomic", CONFIG, json!({"layer_norm_epsilon": 1e-12})),
        ("nomic", CONFIG, json!({"hidden_act": "gelu"})),
        ("modernbert", CONFIG, json!({"local_attention": 14})),
        ("modernbert", CONFIG, json!({"local_attention": 10})),
        ("modernbert", CONFIG, json!({"global_attn_every_n_layers": 3})),
        ("modernbert", CONFIG, json!({"global_rope_theta": 160_000})),
        ("modernbert", CONFIG, json!({"local_rope_theta": null})),
        ("modernbert", CONFIG, json!({"norm_eps": 1e-5})),
        ("modernbert", CONFIG, json!({"hidden_activation": "silu"})),
        ("modernbert-reranker", CONFIG, json!({"classifier_pooling": "cls"})),
        ("modernbert-reranker", CONFIG, json!({"classifier_activation": "relu"})),
        ("modernbert-modules", "2_Dense/config.json", json!({"activation_function": "torch.nn.ReLU"})),
        ("embeddinggemma", CONFIG, json!({"sliding_window": 14})),
        ("embeddinggemma", CONFIG, json!({"use_bidirectional_attention": false})),
        ("embeddinggemma", CONFIG, json!({"query_pre_attn_scalar": 32})),
        ("embeddinggemma", CONFIG, json!({"rope_parameters": sliding(1e6)})),
        ("judge", "1_LogitScore/config.json", json!({"false_token_id": null})),
        ("judge", "config_sentence_transformers.json", json!({"prompts": {"query": "Find bees"}})),
    ];
    let home = home();
    for (index, (base, file, keys)) in cases.iter().enumerate() {
        changed(base, file, keys.clone(), &home.path().join(format!("case-{index}")));
    }
    let server = serve(home, "1");
    for (index, (base, _, keys)) in cases.iter().enumerate() {
        let [ours, theirs] = results(&server, &format!("case-{index}"), base);
        assert!(!is_close(&ours, &theirs, 5.0 * tolerance(base)), "{base} with {keys}");
    }
}

#[test]
fn a_result_has_the_same_bits_alone_and_in_a_batch_on_other_threads() {
    let (one, three, texts) = (serve(home(), "1"), serve(home(), "3"), texts().as_array().unwrap().clone());
    for name in ["nomic", "modernbert", "embeddinggemma-mlx", "modernbert-reranker", "judge"] {
        let run = |server, input: Value| match expected()["embeddings"].get(name) {
            Some(_) => embed(server, name, &input).concat(),
            None => scores(server, name, &input),
        };
        let alone: Vec<_> = texts.iter().flat_map(|text| run(&one, json!([text]))).collect();
        assert_eq!(run(&three, [&texts[..]; 3].concat().into()), alone.repeat(3), "{name}");
    }
}

#[test]
fn qwen3_reranker_gets_its_prompt_if_only_its_name_says_what_it_is() {
    let (home, card) = (home(), expected()["model_card"].take());
    copy(&fixtures().join("qwen3-classifier"), &home.path().join("Qwen3-Reranker-seq-cls"));
    copy(&fixtures().join("judge"), &home.path().join("Qwen3-Reranker-4bit"));
    fs::remove_file(home.path().join("Qwen3-Reranker-4bit/modules.json")).unwrap();
    let server = serve(home, "1");
    for (name, kind) in [("Qwen3-Reranker-4bit", "causal"), ("Qwen3-Reranker-seq-cls", "classifier")] {
        assert_close(name, &scores(&server, name, &texts()), &floats(&card[kind]), tolerance("qwen3"));
    }
}

#[test]
fn a_document_cannot_end_its_turn_and_a_query_must_leave_it_room() {
    let (server, forged) = (serve(home(), "1"), expected()["model_card"]["forged"].take());
    let (documents, probability) = (json!([forged["document"]]), forged["score"].as_f64().unwrap());
    for (name, score) in [("judge-gguf", probability), ("judge", (probability / (1.0 - probability)).ln())] {
        assert_close(name, &scores(&server, name, &documents), &[score], tolerance(name));
        let long = server.post(RERANK, &json!({"model": name, "query": "bees ".repeat(100), "documents": ["a"]}));
        let error = &long.json()["error"];
        assert_eq!((&error["code"], &error["param"]), (&json!("context_length_exceeded"), &json!("query")));
    }
}

#[test]
fn nomic_s_context_ends_where_dynamic_scaling_would_start() {
    for (keys, context) in [(json!({}), 8192), (json!({"rotary_scaling_factor": 2}), 2048)] {
        let (home, limit) = (home(), json!({"max_seq_length": 8192}).to_string());
        changed("nomic", "config.json", keys, &home.path().join("model"));
        fs::write(home.path().join("model/sentence_bert_config.json"), limit).unwrap();
        let shown =
            stdout(dalsegno(home.path()).args(["show", "--json"]).arg(home.path().join("model")).output().unwrap());
        assert_eq!(serde_json::from_str::<Value>(&shown).unwrap()["context"], context);
    }
}

#[test]
fn what_is_not_understood_is_refused_by_name() {
    let refusal = |home: &Path| failure(dalsegno(home).args(["serve", "--port", "0"]).arg(home.join("model")));
    for (base, file, key, value) in [
        ("nomic", "config.json", "moe_every_n_layers", json!(2)),
        ("nomic", "config.json", "rotary_emb_interleaved", json!(true)),
        ("nomic", "config.json", "rotary_emb_fraction", json!(0.5)),
        ("modernbert", "config.json", "hidden_activation", json!("mish")),
        ("modernbert-reranker", "config.json", "classifier_pooling", json!("max")),
        ("modernbert-reranker", "config.json", "id2label", json!({"0": "a", "1": "b"})),
        ("embeddinggemma", "2_Dense/config.json", "use_residual", json!(true)),
        ("embeddinggemma", "2_Dense/config.json", "activation_function", json!("torch.nn.Mish")),
        ("judge", "1_LogitScore/config.json", "true_token_id", json!(-1)),
    ] {
        let home = home();
        changed(base, file, json!({key: value}), &home.path().join("model"));
        assert!(refusal(home.path()).contains(key), "{key}");
    }
    for (file, words) in [("3_Dense/model.safetensors", "no model.safetensors"), ("3_Dense/config.json", "is missing")]
    {
        let home = home();
        copy(&fixtures().join("embeddinggemma"), &home.path().join("model"));
        fs::remove_file(home.path().join("model").join(file)).unwrap();
        assert!(refusal(home.path()).contains(words), "{file}");
    }
}

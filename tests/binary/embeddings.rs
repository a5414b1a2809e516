//! Embeddings and reranking, against what sentence-transformers gives (`tools/encoder_fixtures.py`).

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{CHAT, Server, dalsegno, failure, hi, home, stdout, with};
use crate::pool::{model, wait_for_state};

pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const RERANK: &str = "/v1/rerank";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/encoders")
}

pub fn expected() -> Value {
    serde_json::from_slice(&fs::read(fixtures().join("expected.json")).unwrap()).unwrap()
}

fn serve(args: &[&str]) -> Server {
    Server::start_in(home(), |command| command.args(["greeter", "--model-dir"]).arg(fixtures()).args(args))
}

pub fn floats(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn is_close(ours: &[f64], theirs: &[f64], tolerance: f64) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= tolerance * b.abs().max(1.0))
}

pub fn assert_close(name: &str, ours: &[f64], theirs: &[f64], tolerance: f64) {
    assert!(is_close(ours, theirs, tolerance), "{name}: {ours:?} is not {theirs:?}");
}

pub fn embed(server: &Server, name: &str, input: &Value) -> Vec<Vec<f64>> {
    let reply = server.ask(EMBEDDINGS, &json!({"model": name, "input": input}));
    reply["data"].as_array().unwrap().iter().map(|item| floats(&item["embedding"])).collect()
}

/// In the order of the documents.
pub fn scores(server: &Server, name: &str, documents: &Value) -> Vec<f64> {
    let reply = server.ask(RERANK, &json!({"model": name, "query": expected()["query"], "documents": documents}));
    let mut results = reply["results"].as_array().unwrap().clone();
    assert!(results.is_sorted_by(|a, b| a["relevance_score"].as_f64() >= b["relevance_score"].as_f64()));
    results.sort_by_key(|result| result["index"].as_u64());
    results.iter().map(|result| result["relevance_score"].as_f64().unwrap()).collect()
}

fn check_embeddings(server: &Server, name: &str, tolerance: f64) {
    let expected = expected();
    let ours = embed(server, name, &expected["texts"]).concat();
    let theirs: Vec<_> = expected["embeddings"][name].as_array().unwrap().iter().flat_map(floats).collect();
    assert_close(name, &ours, &theirs, tolerance);
}

fn check_scores(server: &Server, name: &str) {
    let expected = expected();
    assert_close(name, &scores(server, name, &expected["texts"]), &floats(&expected["scores"][name]), 1e-4);
}

#[test]
fn every_family_and_pooling_matches_sentence_transformers() {
    let server = serve(&[]);
    ["bert", "distilbert", "mpnet"].into_iter().for_each(|name| check_embeddings(&server, name, 1e-4));
    // A decoder keeps its keys and values in f16.
    check_embeddings(&server, "qwen3", 2e-3);
    ["bert-reranker", "roberta-reranker"].into_iter().for_each(|name| check_scores(&server, name));
}

#[test]
fn what_sentence_transformers_saves_beside_a_model_is_followed() {
    let (home, expected) = (home(), expected());
    let variants = expected["variants"].as_object().unwrap();
    for (name, variant) in variants {
        let (from, to) = (fixtures().join(variant["base"].as_str().unwrap()), home.path().join(name));
        fs::create_dir_all(to.join("1_Pooling")).unwrap();
        let files = from.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).filter(|file| file != "1_Pooling");
        for file in files.chain(["1_Pooling/config.json".into()]) {
            fs::copy(from.join(&file), to.join(&file)).unwrap();
        }
        for (file, keys) in variant["changes"].as_object().unwrap() {
            let before = fs::read(to.join(file)).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
            fs::write(to.join(file), with(before, keys.clone()).to_string()).unwrap();
        }
    }
    let server = Server::start_in(home, |command| command.args(["--model-dir", "."]));
    for name in ["templated", "narrow", "cased"] {
        let theirs: Vec<_> = variants[name]["embeddings"].as_array().unwrap().iter().flat_map(floats).collect();
        assert_close(name, &embed(&server, name, &expected["texts"]).concat(), &theirs, 2e-3);
    }
}

#[test]
fn a_result_has_the_same_bits_alone_in_a_batch_in_a_crowd_and_on_other_threads() {
    let (one, three) = (serve(&[]), serve(&["--threads", "3"]));
    let texts = expected()["texts"].as_array().unwrap().clone();
    let many: Value = texts.iter().cycle().take(5 * texts.len()).cloned().collect();
    thread::scope(|scope| {
        for name in ["bert", "mpnet", "qwen3", "qwen3", "bert-reranker"] {
            let (one, three, texts, many) = (&one, &three, &texts, &many);
            let run = move |server, input: &Value| match name {
                "bert-reranker" => scores(server, name, input),
                _ => embed(server, name, input).concat(),
            };
            scope.spawn(move || {
                let alone: Vec<_> = texts.iter().flat_map(|text| run(one, &json!([text]))).collect();
                assert_eq!(run(three, many), alone.repeat(5), "{name}");
            });
        }
    });
}

#[test]
fn each_dialect_has_its_forms_of_one_embedding() {
    let server = serve(&[]);
    let ask = |path, extra| server.ask(path, &with(json!({"model": "distilbert", "input": "ab"}), extra));
    let reply = ask(EMBEDDINGS, json!({}));
    let vector = floats(&reply["data"][0]["embedding"]);
    assert_eq!((&reply["usage"]["prompt_tokens"], &reply["data"][0]["truncated"]), (&json!(4), &json!(false)));
    assert_eq!(embed(&server, "distilbert", &json!([0, 4, 31, 2])).concat(), vector);
    assert_eq!(floats(&ask("/api/embeddings", json!({"prompt": "ab"}))["embedding"]), vector);

    let packed = ask(EMBEDDINGS, json!({"encoding_format": "base64", "dimensions": 3}));
    let bytes: Vec<u8> = vector[..3].iter().flat_map(|&value| (value as f32).to_le_bytes()).collect();
    assert_eq!(packed["data"][0]["embedding"], base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes));

    let unit: Vec<_> = vector.iter().map(|value| value / dot(&vector, &vector).sqrt()).collect();
    assert_close("unit", &floats(&ask("/api/embed", json!({}))["embeddings"][0]), &unit, 1e-6);
    assert_eq!(ask("/api/embed", json!({"input": [], "keep_alive": 0}))["embeddings"], json!([]));
    wait_for_state(&server, "distilbert", "unloaded");
    assert_eq!(ask("/api/show", json!({}))["capabilities"], json!(["embedding"]));

    let short = floats(&ask(EMBEDDINGS, json!({"model": "mpnet", "dimensions": 5}))["data"][0]["embedding"]);
    assert_close("shortened", &[short.len() as f64, dot(&short, &short)], &[5.0, 1.0], 1e-6);
}

#[test]
fn an_embedding_model_ranks_by_cosine_with_its_prompts() {
    let server = serve(&[]);
    let query = json!({"model": "qwen3", "input": expected()["query"], "prompt_name": "query"});
    let query = floats(&server.ask(EMBEDDINGS, &query)["data"][0]["embedding"]);
    let cosines: Vec<_> = embed(&server, "qwen3", &json!(["a", "b c"])).iter().map(|it| dot(it, &query)).collect();
    assert_close("cosines", &scores(&server, "qwen3", &json!(["a", {"text": "b c"}])), &cosines, 1e-5);
    let best = server.ask(RERANK, &json!({"model": "qwen3", "query": "a", "documents": ["b", "b"], "top_n": 1}));
    assert_eq!((best["results"].as_array().unwrap().len(), &best["results"][0]["document"]["text"]), (1, &json!("b")));
}

#[test]
fn a_request_that_cannot_be_met_is_refused_by_its_field() {
    let server = serve(&[]);
    let long = "a ".repeat(200);
    for (path, extra, code, param) in [
        (EMBEDDINGS, json!({"model": "greeter"}), "wrong_model_type", "model"),
        (EMBEDDINGS, json!({"model": "bert-reranker"}), "wrong_model_type", "model"),
        (CHAT, hi(json!({})), "wrong_model_type", "model"),
        (EMBEDDINGS, json!({"input": []}), "invalid_value", "input"),
        (EMBEDDINGS, json!({"input": [[]]}), "invalid_value", "input"),
        (EMBEDDINGS, json!({"input": [60]}), "invalid_value", "input"),
        (EMBEDDINGS, json!({"input": ["a", true]}), "invalid_type", "input[1]"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), "invalid_value", "input"),
        (EMBEDDINGS, json!({"input": long, "truncate": false}), "context_length_exceeded", "input"),
        (EMBEDDINGS, json!({"dimensions": 17}), "invalid_value", "dimensions"),
        (EMBEDDINGS, json!({"prompt_name": "absent"}), "invalid_value", "prompt_name"),
        (RERANK, json!({"documents": ["a"]}), "missing_required_parameter", "query"),
    ] {
        let response = server.post(path, &with(json!({"model": "mpnet", "input": "a"}), extra));
        let error = &response.json()["error"];
        assert_eq!((response.status, &error["code"], &error["param"]), (400, &json!(code), &json!(param)), "{error}");
    }
    assert_eq!(server.ask(EMBEDDINGS, &json!({"model": "mpnet", "input": long}))["data"][0]["truncated"], true);
}

#[test]
fn an_encoder_is_loaded_counted_and_described_like_any_model() {
    let (server, home) = (serve(&[]), home());
    server.ask("/admin/models/load", &json!({"model": "bert"}));
    let entry = model(&server, "bert");
    assert_eq!((&entry["state"], &entry["task"]), (&json!("loaded"), &json!("embedding")));
    assert!(entry["memory"]["host"]["weights"].as_u64() >= entry["size"].as_u64(), "{entry}");

    embed(&server, "bert", &json!("a"));
    assert_eq!(server.get("/admin/requests", &[]).json()["recent"][0]["route"], EMBEDDINGS);

    let shown = stdout(dalsegno(home.path()).args(["show", "--json"]).arg(fixtures().join("mpnet")).output().unwrap());
    assert_eq!(serde_json::from_str::<Value>(&shown).unwrap()["context"], 141);
    let bert = fixtures().join("bert");
    assert!(failure(dalsegno(home.path()).arg("run").arg(&bert).arg("Hi")).contains("/v1/embeddings"));
    let cramped = dalsegno(home.path()).args(["serve", "--port", "0", "--memory", "32M"]).arg(bert).output().unwrap();
    assert!(!cramped.status.success() && String::from_utf8_lossy(&cramped.stderr).contains("raise --memory"));
}

#[test]
#[ignore = "downloads all-MiniLM-L6-v2 and ms-marco-MiniLM-L6-v2"]
fn real_model_embeddings_and_scores_match_sentence_transformers() {
    const MODELS: [&str; 2] = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"];
    let server = Server::start_in(TempDir::new().unwrap(), |command| {
        let inherited = env::vars_os().filter(|(name, _)| !name.to_string_lossy().starts_with("DALSEGNO_"));
        command.env_remove("HF_HOME").env_remove("HF_HUB_OFFLINE").envs(inherited).args(MODELS)
    });
    check_embeddings(&server, MODELS[0], 2e-5);
    check_scores(&server, MODELS[1]);
    assert_eq!(model(&server, MODELS[0])["fit"]["fits"], true);
}

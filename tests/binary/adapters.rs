//! Adapters by name, and quantized keys and values.

use std::path::Path;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, Server, dalsegno, eventually, failure, home, stdout, with};
use crate::models::HIDDEN;
use crate::pool::listed;

const ADD: &str = "/admin/adapters/add";
const REMOVE: &str = "/admin/adapters/remove";

/// Writes a PEFT adapter of the first layer's values, for a base of this width.
pub fn write(folder: &Path, base: &str, width: usize, rank: usize, seed: usize) {
    let (name, count) = ("base_model.model.model.layers.0.self_attn.v_proj", rank * width);
    let header = json!({
        format!("{name}.lora_A.weight"): {"dtype": "F32", "shape": [rank, width], "data_offsets": [0, 4 * count]},
        format!("{name}.lora_B.weight"): {"dtype": "F32", "shape": [width, rank], "data_offsets": [4 * count, 8 * count]},
    })
    .to_string();
    let data = (0..2 * count).flat_map(|index| (((index * index + seed) as f32).sin() * 0.3).to_le_bytes());
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &Vec::from_iter(data)].concat();
    let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "base_model_name_or_path": base});
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("adapter_model.safetensors"), bytes).unwrap();
    fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
}

/// A prompt of several pages that repeats itself, so that drafts are tried.
fn request(model: &str, extra: Value) -> Value {
    let prompt = "one two three ".repeat(8);
    with(
        json!({"model": model, "prompt": prompt, "max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": true}),
        extra,
    )
}

/// The reply's tokens and scores, and how much of its prompt was cached.
fn reply(server: &Server, model: &str, extra: Value) -> (Value, u64) {
    let reply = server.ask(COMPLETIONS, &request(model, extra));
    assert_eq!(reply["model"], model);
    (reply["choices"][0].clone(), reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
}

#[test]
fn two_adapters_and_the_base_together_equal_each_alone_and_share_no_state() {
    let home = home();
    write(&home.path().join("a"), "org/noise", HIDDEN, 4, 0);
    write(&home.path().join("b=1"), "other", HIDDEN, 16, 1);
    let args = ["greeter", "noise", "--lora", "first=a", "--lora", "second@noise=b=1"];
    let server = Server::start_in(home, |command| command.args(args));
    assert_eq!(listed(&server), ["greeter", "noise", "first", "second"]);

    let names = ["noise", "first", "second"];
    let alone = names.map(|name| reply(&server, name, json!({"draft": false})));
    assert!(alone[0].0 != alone[1].0 && alone[0].0 != alone[2].0 && alone[1].0 != alone[2].0);
    assert_eq!(alone.each_ref().map(|(_, cached)| *cached), [0; 3]);
    thread::scope(|scope| {
        for (index, (name, (expected, _))) in names.iter().zip(&alone).cycle().take(6).enumerate() {
            let (server, uses_cache) = (&server, index < 3);
            scope.spawn(move || {
                let prediction = json!({"type": "content", "content": expected["text"]});
                let (ours, cached) = reply(server, name, json!({"cache_prompt": uses_cache, "prediction": prediction}));
                assert_eq!((&ours, cached > 0), (expected, uses_cache), "{name}");
            });
        }
    });
}

#[test]
fn adapters_come_and_go_while_serving_and_are_cached_by_their_content() {
    let home = home();
    let folder = home.path().join("tuned");
    write(&folder, "noise", HIDDEN, 4, 0);
    let server = Server::start_in(home, |command| command.args(["--model-dir", "."]));
    let add = |name: &str| server.ask(ADD, &json!({"name": name, "path": folder}));
    let added = add("tuned");
    assert_eq!((&added["model"], &added["rank"]), (&json!("noise"), &json!(4)));
    assert_eq!(server.get("/admin/adapters", &[]).json(), json!({"adapters": [added]}));
    let (before, _) = reply(&server, "tuned", json!({}));

    assert_eq!(add("twin")["digest"], added["digest"]);
    let (twin, cached) = reply(&server, "twin", json!({}));
    assert!(twin == before && cached > 0);

    write(&folder, "noise", HIDDEN, 4, 1);
    server.ask("/admin/models/unload", &json!({"model": "noise"}));
    assert_eq!(reply(&server, "tuned", json!({})).0, before);
    let mut running = server.open(COMPLETIONS, &request("tuned", json!({"stream": true, "max_tokens": 400})));
    running.read_to("data:");
    server.ask(REMOVE, &json!({"name": "tuned"}));
    assert_eq!(server.post(COMPLETIONS, &request("tuned", json!({}))).status, 404);
    running.read_to(r#""finish_reason":"length""#);

    add("tuned");
    let (after, cached) = reply(&server, "tuned", json!({}));
    assert!(after != before && cached == 0);
}

#[test]
fn an_adapter_that_cannot_be_added_is_refused_with_the_cause() {
    let home = home();
    write(&home.path().join("good"), "noise", HIDDEN, 2, 0);
    write(&home.path().join("wide"), "noise", 2 * HIDDEN, 2, 0);
    let start = |lora: &str| failure(dalsegno(home.path()).args(["serve", "noise", "--port", "0", "--lora", lora]));
    assert!(start("wide").contains("NAME=DIR"));
    assert!(["--lora x", "another base", "v_proj"].iter().all(|words| start("x=wide").contains(words)));

    let settings = home.path().join("settings.toml");
    fs::write(&settings, "lora = 'good=good'").unwrap();
    let server = Server::start_in(home, |command| command.arg("noise"));
    for (path, body, status, code) in [
        (ADD, json!({"name": "x", "path": "wide"}), 400, "invalid_adapter"),
        (ADD, json!({"name": "x", "path": "nowhere"}), 400, "invalid_adapter"),
        (ADD, json!({"name": "x", "path": "good", "model": "absent"}), 404, "model_not_found"),
        (ADD, json!({"name": " ", "path": "good"}), 400, "invalid_value"),
        (ADD, json!({"name": "", "path": "good"}), 400, "invalid_value"),
        (ADD, json!({"name": "noise", "path": "good"}), 409, "name_taken"),
        (ADD, json!({"name": "good", "path": "good"}), 409, "name_taken"),
        (REMOVE, json!({"name": "noise"}), 404, "adapter_not_found"),
    ] {
        let response = server.post(path, &body);
        assert_eq!((response.status, &response.json()["error"]["code"]), (status, &json!(code)), "{body}");
    }
    assert_eq!(listed(&server), ["noise", "good"]);
    server.ask(REMOVE, &json!({"name": "good"}));
    assert_eq!(fs::read_to_string(settings).unwrap(), "");
}

#[test]
fn the_ledger_counts_an_adapter_until_it_is_removed() {
    let home = home();
    write(&home.path().join("large"), "noise", HIDDEN, 256, 0);
    let server = Server::start_in(home, |command| command.arg("noise"));
    let counted = || server.get("/admin/memory", &[]).json()["host"]["terms"]["adapters"].as_u64().unwrap_or(0);
    server.ask(ADD, &json!({"name": "large", "path": "large"}));
    assert_eq!(counted(), 2 * 256 * HIDDEN as u64 * 2);
    reply(&server, "large", json!({}));
    server.ask(REMOVE, &json!({"name": "large"}));
    eventually("the adapter's memory", || (counted() == 0).then_some(()));
}

#[test]
fn each_type_of_keys_and_values_has_its_own_replies_and_its_own_cache_on_disk() {
    let (cache, mut replies) = (tempfile::tempdir().unwrap(), Vec::new());
    for kv in ["f16", "q8", "q4", "q8"] {
        let mut server = Server::start(&["noise", "--kv", kv, "--cache-dir", cache.path().to_str().unwrap()]);
        replies.push(reply(&server, "noise", json!({})));
        server.signal("TERM");
        assert!(server.exit_status().success());
    }
    assert!(replies[0].0 != replies[1].0 && replies[1].0 != replies[2].0 && replies[1].0 == replies[3].0);
    assert_eq!(Vec::from_iter(replies.iter().map(|(_, cached)| *cached > 0)), [false, false, false, true]);
    assert!(failure(dalsegno(cache.path()).args(["serve", "--kv", "q5"])).contains("f16, q8 and q4"));
}

#[test]
fn verify_passes_with_adapters_and_quantized_keys_and_values() {
    let home = home();
    write(&home.path().join("tuned"), "noise", HIDDEN, 4, 0);
    let args = ["verify", "noise", "--kv", "q4", "--lora", "tuned", "--lora-rank", "16", "--longest-prompt", "60"];
    let report = stdout(dalsegno(home.path()).args(args).output().unwrap());
    assert!(report.contains("adapters apart") && report.contains("checks passed"), "{report}");
}

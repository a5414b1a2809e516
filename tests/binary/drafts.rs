//! Drafts through the server: the option, the request's fields, the counts, and that no reply changes.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{CHAT, COMPLETIONS, Server, content, dalsegno, failure, hi, home, with};
use crate::models;

/// Also holds `hybrid`, a recurrent model with an MTP head, and `twin`, which is `noise` again.
fn home_with_drafters() -> TempDir {
    let home = home();
    let (from, to) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/models/tests/heads/qwen3_5"), home.path().join("hybrid"));
    fs::create_dir(&to).unwrap();
    for file in [from.join("config.json"), from.join("model.safetensors"), home.path().join("noise/tokenizer.json")] {
        fs::copy(&file, to.join(file.file_name().unwrap())).unwrap();
    }
    models::random(home.path(), "twin");
    home
}

fn serve(args: &[&str]) -> Server {
    Server::start_in(home_with_drafters(), |command| command.args(args))
}

/// The drafts that were tried and kept. The reply must be the undrafted one.
fn drafts(server: &Server, path: &str, body: &Value) -> [u64; 2] {
    let counts = |reply: &Value| ["draft_n", "draft_n_accepted"].map(|key| reply["timings"][key].as_u64().unwrap());
    let (drafted, plain) = (server.ask(path, body), server.ask(path, &with(body.clone(), json!({"draft": false}))));
    assert_eq!((&drafted["choices"], counts(&plain)), (&plain["choices"], [0, 0]));
    counts(&drafted)
}

fn completion() -> Value {
    json!({"prompt": [5, 9, 14, 3, 60, 27], "max_tokens": 40, "seed": 1, "temperature": 1, "logprobs": 3, "ignore_eos": true})
}

#[test]
fn a_prediction_is_drafted_as_a_string_or_in_parts_unless_drafts_are_off() {
    let script: Vec<[u8; 1]> = (b'A'..=b'T').map(|letter| [letter]).collect();
    let parts = json!([{"type": "text", "text": "ABCDEFG"}, {"type": "text", "text": "HIJ?LMNOPQRST"}]);
    for (draft, content) in [("auto", json!("ABCDEFGHIJ?LMNOPQRST")), ("lookup", parts.clone()), ("off", parts)] {
        let home = home();
        models::scripted(home.path(), "alphabet", &Vec::from_iter(script.iter().map(|piece| &piece[..])));
        let server = Server::start_in(home, |command| command.arg("alphabet").env("DALSEGNO_DRAFT", draft));
        let body =
            json!({"prompt": "go", "max_tokens": 30, "seed": 1, "prediction": {"type": "content", "content": content}});
        assert_eq!(drafts(&server, COMPLETIONS, &body)[1] > 0, draft != "off", "{draft}");
    }
}

#[test]
fn a_malformed_prediction_is_refused_by_name_and_a_huge_one_is_not() {
    let server = Server::start(&["greeter"]);
    for (prediction, field) in [
        (json!("text"), "prediction"),
        (json!({"type": "audio"}), "prediction.type"),
        (json!({"content": 7}), "prediction.content"),
        (json!({"content": [{"type": "text"}]}), "prediction.content[0].text"),
    ] {
        let response = server.post(CHAT, &hi(json!({"prediction": prediction})));
        assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!(field)));
    }
    let reply = server.ask(CHAT, &hi(json!({"prediction": {"content": "€".repeat(100_000)}})));
    assert_eq!(content(&reply), "Hello, big world!");
}

#[test]
fn a_draft_model_and_an_mtp_head_draft_and_change_no_bit() {
    // So short a reply can end before the draft model has heard from the disk.
    let [tried, kept] = drafts(&serve(&["noise", "--draft", "twin", "--cache-disk", "0"]), COMPLETIONS, &completion());
    assert!(tried > 0 && kept > 0, "{kept} of {tried}");
    let (with_head, without) = (serve(&["hybrid", "--draft", "mtp"]), serve(&["hybrid", "--draft", "off"]));
    assert!(drafts(&with_head, COMPLETIONS, &completion())[0] > 0);
    let [with_head, without] =
        [with_head, without].map(|server| server.ask(COMPLETIONS, &completion())["choices"].take());
    assert_eq!(with_head, without);
}

#[test]
fn a_reply_under_a_schema_or_with_a_stop_string_is_the_undrafted_one() {
    let server = serve(&["noise", "--draft", "twin"]);
    let properties = json!({"a_long_name": {"type": "boolean"}, "another_long_name": {"enum": ["left", "right"]}});
    let schema = json!({"type": "object", "properties": properties, "required": ["a_long_name", "another_long_name"]});
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
    let mut kept = 0;
    for (seed, stop) in [(1, "none"), (2, "her_l"), (3, "none")] {
        let body = json!({"seed": seed, "max_tokens": 200, "stop": stop, "logprobs": true, "response_format": format});
        kept += drafts(&server, CHAT, &hi(body))[1];
    }
    assert!(kept > 0);
}

#[test]
fn a_drafter_that_cannot_be_had_is_refused_at_start_with_the_reason() {
    let home = home_with_drafters();
    let other = models::random(home.path(), "other").join("tokenizer.json");
    let swapped = fs::read_to_string(&other).unwrap().replace("\"a\":97", "\"a\":98").replace("\"b\":98", "\"b\":97");
    fs::write(other, swapped).unwrap();
    for (draft, reason) in [
        ("ngram", "--draft takes auto, off, lookup, mtp or a model"),
        ("mtp", "needs an MTP head"),
        ("other", "another vocabulary: its token 97 is \"b\", and the model's \"a\""),
    ] {
        let message = failure(dalsegno(home.path()).args(["serve", "noise", "--port", "0", "--draft", draft]));
        assert!(message.contains(reason), "{draft}: {message}");
    }
}

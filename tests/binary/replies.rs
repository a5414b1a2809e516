//! The shape and content of replies, from models whose tokens are known in advance.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::dialect::edit_config;
use crate::harness::{CHAT, COMPLETIONS, Server, content, deltas, hi, home};
use crate::models::{self, END, HIDDEN, VOCABULARY};

/// The log-probabilities of a script's next token, and of any other.
fn scripted_logprobs() -> (f64, f64) {
    let logit = (HIDDEN as f64).sqrt();
    let total = (logit.exp() + (VOCABULARY - 1) as f64).ln();
    (logit - total, -total)
}

fn assert_close(found: &Value, expected: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() < 1e-4, "{found} is not {expected}");
}

#[test]
fn a_whole_reply_has_its_text_tokens_and_counts() {
    let reply = Server::start(&["greeter"]).ask(CHAT, &hi(json!({"return_token_ids": true})));
    assert_eq!([&reply["object"], &reply["model"]], ["chat.completion", "greeter"]);
    let choice = json!({
        "index": 0, "message": {"role": "assistant", "content": "Hello, big world!", "refusal": null},
        "logprobs": null, "finish_reason": "stop", "token_ids": [258, b',', 260, 261, b'!', END],
    });
    assert_eq!(reply["choices"], json!([choice]));
    let usage = json!({
        "prompt_tokens": 11, "completion_tokens": 6, "total_tokens": 17,
        "prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens_details": {"reasoning_tokens": 0},
    });
    assert_eq!(reply["usage"], usage);
    assert_eq!([&reply["timings"]["prompt_n"], &reply["timings"]["predicted_n"]], [11, 6]);
}

#[test]
fn a_stream_has_one_delta_a_token_and_usage_only_if_asked() {
    let server = Server::start(&["greeter"]);
    let plain = server.stream(CHAT, &hi(json!({})));
    assert_eq!(plain[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(deltas(&plain), ["Hello", ",", " big", " world", "!"]);
    let reasons: Vec<_> = plain.iter().map(|chunk| chunk["choices"][0]["finish_reason"].as_str()).collect();
    assert_eq!(reasons, [None, None, None, None, None, None, Some("stop")]);
    assert!(plain.iter().all(|chunk| chunk.get("usage").is_none() && chunk["id"] == plain[0]["id"]));

    let asked = server.stream(CHAT, &hi(json!({"stream_options": {"include_usage": true}})));
    let [.., finish, usage] = &asked[..] else { panic!("too few chunks") };
    assert_eq!(finish["choices"][0]["finish_reason"], "stop");
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(6)));
    assert_ne!(usage["id"], plain[0]["id"]);
}

#[test]
fn a_character_split_over_tokens_arrives_whole() {
    let home = TempDir::new().unwrap();
    for cut in 1..4 {
        let (head, tail) = "😀".as_bytes().split_at(cut);
        models::scripted(home.path(), &cut.to_string(), &[b"a", head, tail, b"b"]);
    }
    let server = Server::start_in(home, |command| command.args(["1", "2", "3"]));
    for model in ["1", "2", "3"] {
        for (max_tokens, expected) in [(9, &["a", "😀", "b"][..]), (2, &["a", "\u{fffd}"])] {
            let body = hi(json!({"model": model, "max_tokens": max_tokens}));
            assert_eq!(deltas(&server.stream(CHAT, &body)), expected);
            assert_eq!(content(&server.ask(CHAT, &body)), expected.concat());
        }
    }
}

#[test]
fn a_stop_string_ends_the_text_and_the_count_at_its_last_token() {
    let server = Server::start(&["greeter"]);
    let cases = [
        (json!("big wo"), "Hello, ", 4, "stop"),
        (json!(["world", "lo,"]), "Hel", 2, "stop"),
        (json!("H"), "", 1, "stop"),
        (json!([" big wall", "!?", ""]), "Hello, big world!", 5, "length"),
    ];
    for (stop, text, tokens, reason) in cases {
        let body = hi(json!({"stop": stop, "max_tokens": 5, "return_token_ids": true}));
        let reply = server.ask(CHAT, &body);
        assert_eq!((content(&reply), reply["choices"][0]["finish_reason"].as_str()), (text, Some(reason)));
        assert_eq!(reply["usage"]["completion_tokens"], tokens);
        assert_eq!(reply["choices"][0]["token_ids"].as_array().unwrap().len(), tokens);
        assert_eq!(deltas(&server.stream(CHAT, &body)).concat(), text);
    }
}

#[test]
fn limits_ignore_eos_bias_and_penalties_steer_the_reply() {
    let server = Server::start(&["greeter"]);
    let cases = [
        (json!({"max_tokens": 0}), ""),
        (json!({"max_tokens": 9, "max_completion_tokens": 2}), "Hello,"),
        (json!({"max_tokens": 8, "ignore_eos": true}), "Hello, big world!Hello,"),
        (json!({"max_tokens": 3, "logit_bias": {"120": 100}}), "xxx"),
        // The bias of 11.5 leads the script's logit of 8 until two uses have cost 4.
        (json!({"max_tokens": 3, "logit_bias": {"120": 11.5}, "frequency_penalty": 2}), "xxHello"),
        (json!({"max_tokens": 3, "logit_bias": {"120": 9}, "presence_penalty": 2}), "xHello,"),
        (json!({"max_tokens": 3, "logit_bias": {"120": 12}, "repetition_penalty": 2}), "xHello,"),
        (json!({"temperature": 100, "top_k": 1}), "Hello, big world!"),
        (json!({"temperature": 100, "top_p": 0.001}), "Hello, big world!"),
        (json!({"temperature": 100, "min_p": 0.99}), "Hello, big world!"),
    ];
    for (extra, text) in cases {
        assert_eq!(content(&server.ask(CHAT, &hi(extra.clone()))), text, "{extra}");
    }
    // The checkpoint's default is greedy, and the request's own temperature wins over it.
    assert_ne!(content(&server.ask(CHAT, &hi(json!({"temperature": 100, "seed": 1, "max_tokens": 1})))), "Hello");
}

#[test]
fn logprobs_are_those_of_the_raw_distribution_as_exact_f32s() {
    let body = hi(json!({"max_tokens": 1, "logprobs": true, "top_logprobs": 2, "logit_bias": {"120": 100}}));
    let reply = Server::start(&["greeter"]).ask(CHAT, &body);
    let entry = &reply["choices"][0]["logprobs"]["content"][0];
    let (scripted, other) = scripted_logprobs();
    assert_eq!((&entry["token"], &entry["bytes"]), (&json!("x"), &json!([120])));
    assert_close(&entry["logprob"], other);
    assert_eq!(entry["top_logprobs"].as_array().unwrap().len(), 2);
    assert_eq!(entry["top_logprobs"][0]["token"], "Hello");
    assert_close(&entry["top_logprobs"][0]["logprob"], scripted);
    let printed = entry["logprob"].as_f64().unwrap();
    assert_eq!(f64::from(printed as f32), printed);
}

#[test]
fn echo_scores_the_prompt_with_or_without_a_reply() {
    let server = Server::start(&["greeter"]);
    let (scripted, other) = scripted_logprobs();
    let ask = |prompt: Value, max_tokens: usize| {
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        server.ask(COMPLETIONS, &body)["choices"][0].clone()
    };
    let scored = ask(json!([b'a', 258, b'b']), 0);
    assert_eq!([&scored["text"], &scored["finish_reason"]], ["aHellob", "length"]);
    let logprobs = &scored["logprobs"];
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert_close(&logprobs["token_logprobs"][1], scripted);
    assert_close(&logprobs["token_logprobs"][2], other);
    assert_close(&logprobs["top_logprobs"][2][","], scripted);

    let continued = ask(json!("é<|im_end|>"), 2);
    assert_eq!(continued["text"], "é<|im_end|>Hello,");
    assert_eq!(continued["logprobs"]["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", "<|im_end|>", "Hello", ","]));
    assert_eq!(continued["logprobs"]["text_offset"], json!([0, 0, 1, 11, 16]));
    assert_eq!(ask(json!("a"), 0)["logprobs"]["token_logprobs"], json!([null]));
}

#[test]
fn choices_are_numbered_prompt_by_prompt() {
    let reply = Server::start(&["greeter"]).ask(COMPLETIONS, &json!({"prompt": ["abc", [261]], "n": 2}));
    let choices = reply["choices"].as_array().unwrap();
    let found: Vec<_> = choices.iter().map(|choice| json!([choice["index"], choice["text"]])).collect();
    assert_eq!(json!(found), json!([[0, "Hello, big world!"], [1, "Hello, big world!"], [2, "!"], [3, "!"]]));
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [4, 16]);
}

#[test]
fn a_turn_ends_at_the_tokenizers_eos_although_the_config_names_another() {
    let home = home();
    let folder = home.path().join("greeter");
    edit_config(&folder, json!({"eos_token_id": VOCABULARY - 1}));
    fs::write(folder.join("tokenizer_config.json"), r#"{"eos_token": "<|im_end|>"}"#).unwrap();
    let reply = Server::start_in(home, |command| command.arg("greeter")).ask(CHAT, &hi(json!({"max_tokens": 20})));
    assert_eq!(content(&reply), "Hello, big world!");
}

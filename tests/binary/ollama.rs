//! Ollama's routes, as Open WebUI and the `ollama` packages use them.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::dialect::{
    Dialect, OLLAMA_CHAT, OSLO, ROME, THOUGHT, agent, endless, frames, greeter_hub, weather_function,
};
use crate::harness::{COMPLETIONS, Server, eventually, hi, home, with};
use crate::hub::{Fault, Mock};

const GENERATE: &str = "/api/generate";

/// The lines of a stream, which is the default. Each must be an object, and only the last is done.
fn lines(server: &Server, path: &str, request: &Value) -> Vec<Value> {
    let response = server.post(path, request);
    assert_eq!(response.headers["content-type"], "application/x-ndjson", "{}", response.text);
    let lines: Vec<Value> = response.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.iter().position(|line| line["done"] == true), Some(lines.len() - 1));
    lines
}

fn whole(server: &Server, path: &str, request: &Value) -> Value {
    server.ask(path, &with(request.clone(), json!({"stream": false})))
}

fn names(server: &Server, path: &str) -> Vec<Value> {
    server.get(path, &[]).json()["models"].as_array().unwrap().iter().map(|model| model["name"].clone()).collect()
}

#[test]
fn a_reply_is_a_line_for_each_token_and_then_the_counts() {
    let server = Server::start(&["greeter"]);
    let lines = lines(&server, GENERATE, &json!({"model": "greeter:latest", "prompt": "Hi", "logprobs": true}));
    let texts: Vec<_> = lines.iter().map(|line| &line["response"]).collect();
    assert_eq!(texts, ["Hello", ",", " big", " world", "!", ""]);
    assert_eq!([&lines[0]["model"], &lines[0]["logprobs"][0]["token"]], ["greeter:latest", "Hello"]);
    let last = &lines[5];
    assert!(last["done_reason"] == "stop" && last["prompt_eval_count"] == 11 && last["eval_count"] == 6, "{last}");
    let time = |key: &str| last[key].as_u64().unwrap();
    assert!(time("total_duration") >= time("prompt_eval_duration") + time("eval_duration"), "{last}");
}

#[test]
fn options_mean_what_they_mean_to_openai() {
    let server = Server::start(&["noise"]);
    let shared = json!({"seed": 3, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "presence_penalty": 1});
    let openai = with(shared.clone(), json!({"prompt": "a<|im_end|>", "max_tokens": 30, "repetition_penalty": 1.5}));
    let options = with(shared, json!({"num_predict": 30, "repeat_penalty": 1.5, "num_ctx": 2, "num_gpu": null}));
    let reply = whole(&server, GENERATE, &json!({"prompt": "a<|im_end|>", "raw": true, "options": options}));
    assert_eq!(reply["response"], server.ask(COMPLETIONS, &openai)["choices"][0]["text"]);
    assert_eq!([&reply["prompt_eval_count"], &reply["seed"]], [2, 3]);

    let options = json!({"seed": 3, "num_predict": 30});
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    let generated = whole(&server, GENERATE, &json!({"system": "Be brief.", "prompt": "Hi", "options": options}));
    let chatted = whole(&server, OLLAMA_CHAT, &json!({"messages": messages, "options": options}));
    assert_eq!(generated["response"], chatted["message"]["content"]);
}

#[test]
fn a_model_without_a_template_continues_the_prompt() {
    let home = home();
    fs::remove_file(home.path().join("greeter/chat_template.jinja")).unwrap();
    let server = Server::start_in(home, |command| command.arg("greeter"));
    let reply = whole(&server, GENERATE, &json!({"prompt": "Hi", "options": {"num_predict": -1, "stop": [" w"]}}));
    assert_eq!((&reply["response"], &reply["prompt_eval_count"]), (&json!("Hello, big"), &json!(2)));
}

#[test]
fn thinking_is_apart_and_calls_come_whole_with_objects_for_arguments() {
    let server = agent(&[THOUGHT, "Let me look.", OSLO[0], OSLO[1], ROME]);
    let request = hi(json!({"tools": [weather_function()], "think": true}));
    let message = &whole(&server, OLLAMA_CHAT, &request)["message"];
    assert_eq!([&message["thinking"], &message["content"]], ["Hmm.", "Let me look."]);
    let calls = message["tool_calls"].as_array().unwrap();
    assert_eq!(calls[0]["function"].to_string(), r#"{"index":0,"name":"weather","arguments":{"z":"Oslo","a":1}}"#);
    assert!(calls[1]["function"]["index"] == 1 && calls[0]["id"] != calls[1]["id"]);

    let lines = lines(&server, OLLAMA_CHAT, &request);
    let joined = |key| lines.iter().filter_map(|line| line["message"][key].as_str()).collect::<String>();
    assert_eq!([joined("thinking"), joined("content")], ["Hmm.", "Let me look."]);
    let streamed = lines.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function"));
    assert!(streamed.eq(calls.iter().map(|call| &call["function"])), "{lines:?}");

    let cut = whole(&server, OLLAMA_CHAT, &with(request, json!({"options": {"num_predict": 3}})));
    assert!(cut["done_reason"] == "length" && cut["message"].get("tool_calls").is_none(), "{cut}");
}

#[test]
fn output_is_held_to_a_format() {
    let server = Server::start(&["noise"]);
    let reply = |format: Value| {
        let request = json!({"prompt": "Hi", "format": format, "options": {"seed": 1, "num_predict": 40}});
        whole(&server, GENERATE, &request)["response"].as_str().unwrap().trim().to_owned()
    };
    assert_eq!(reply(json!({"enum": ["yes"]})), "\"yes\"");
    assert!(reply(json!("json")).starts_with('{'));
    assert_eq!(reply(json!("")), reply(json!(null)));
}

#[test]
fn what_cannot_be_done_is_a_clear_error() {
    let server = Server::start(&["greeter"]);
    let image = json!({"role": "user", "content": "Hi", "images": ["AAAA"]});
    let cases = [
        ("/api/embed", json!({"input": "Hi"}), 400, "wrong_model_type"),
        ("/api/push", json!({"model": "greeter"}), 501, "registry"),
        (GENERATE, json!({"prompt": "Hi", "suffix": "!"}), 400, "`suffix`"),
        (GENERATE, json!({"prompt": "Hi", "format": "yaml"}), 400, "`format`"),
        (GENERATE, json!({"prompt": "Hi", "options": {"top_k": "all"}}), 400, "`options.top_k`"),
        (OLLAMA_CHAT, json!({"messages": [image]}), 400, "`messages[0].images[0]`"),
        ("/api/show", json!({"model": "../greeter"}), 404, "greeter"),
    ];
    for (path, request, status, words) in cases {
        let response = server.post(path, &request);
        assert!(
            response.status == status && response.json()["error"].as_str().unwrap().contains(words),
            "{}",
            response.text
        );
    }
}

#[test]
fn show_takes_the_name_when_the_model_is_empty() {
    let server = Server::start(&["greeter", "--model-dir", "."]);
    let request =
        json!({"model": "", "name": "noise", "system": "", "template": "", "verbose": false, "options": null});
    assert_eq!(server.ask("/api/show", &request)["model_info"]["general.basename"], "noise");
}

#[test]
fn the_repeat_penalty_counts_only_the_tokens_in_its_window() {
    let server = agent(&[]);
    let reply = |options| {
        let options = with(json!({"temperature": 0, "num_predict": 40}), options);
        Dialect::Ollama.ask(&server, &hi(json!({"options": options}))).text
    };
    assert_ne!(reply(json!({"repeat_penalty": 9})), reply(json!({})));
    assert_eq!(reply(json!({"repeat_penalty": 9, "repeat_last_n": 0})), reply(json!({})));
    let [short, long, whole] = [2, 9999, -1].map(|count| reply(json!({"repeat_penalty": 9, "repeat_last_n": count})));
    assert!(short != whole && long == whole && whole == reply(json!({"repeat_penalty": 9})));
}

#[test]
fn what_a_go_client_sends_for_a_field_that_is_not_set_changes_nothing() {
    let server = agent(&[]);
    let reply = |kind: Value, parameters: Value, extra: Value| {
        let tools = json!([{"type": kind, "function": {"name": "clock", "parameters": parameters}}]);
        let request = json!({"tools": tools, "stream": false, "options": {"seed": 1, "num_predict": 8}});
        Dialect::Ollama.ask(&server, &hi(with(with(request, json!({"cache_prompt": false})), extra)))
    };
    let plain = reply(json!("function"), json!({"properties": {}}), json!({}));
    let options = json!({"seed": 1, "num_predict": 8, "repeat_penalty": 0, "stop": null});
    let zeros = json!({"model": "", "format": "", "think": "", "keep_alive": "", "options": options});
    assert_eq!(reply(json!(""), json!({"type": "", "properties": null, "required": null}), zeros), plain);
    let refusal = server.post("/api/embed", &json!({"input": "Hi", "dimensions": 0})).text;
    assert!(refusal.contains("wrong_model_type"), "{refusal}");
}

#[test]
fn models_are_described_with_the_keys_that_clients_read() {
    let server = agent(&[]);
    let tag = &server.get("/api/tags", &[]).json()["models"][0];
    assert_eq!([&tag["name"], &tag["model"], &tag["details"]["family"]], ["agent:latest", "agent:latest", "llama"]);
    assert!(server.get("/api/ps", &[]).json()["models"][0]["expires_at"].as_str().unwrap().ends_with("T00:00:00Z"));
    let version = server.get("/api/version", &[]).json();
    assert!(version["version"].as_str().unwrap().split('.').all(|part| part.parse::<u32>().is_ok()));
    let shown = server.ask("/api/show", &json!({"name": "agent"}));
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "thinking"]));
    assert_eq!(
        shown["model_info"]["llama.context_length"],
        server.get("/v1/models", &[]).json()["data"][0]["max_model_len"]
    );
}

#[test]
fn an_empty_prompt_unloads_or_loads_and_a_request_loads_again() {
    let server = Server::start(&["greeter", "noise"]);
    let reason = |path, extra| server.ask(path, &with(json!({"model": "greeter"}), extra))["done_reason"].clone();
    assert_eq!(reason(GENERATE, json!({"prompt": "", "keep_alive": 0})), "unload");
    assert_eq!(names(&server, "/api/ps"), ["noise:latest"]);
    assert_eq!(names(&server, "/api/tags"), ["greeter:latest", "noise:latest"]);
    assert_eq!(server.get("/health", &[]).status, 200);
    assert_eq!(reason(OLLAMA_CHAT, json!({"messages": [], "keep_alive": "10m"})), "load");
    assert_eq!(names(&server, "/api/ps"), ["greeter:latest", "noise:latest"]);
    assert_eq!(reason(OLLAMA_CHAT, json!({"keep_alive": "0s"})), "unload");
    assert_eq!(Dialect::Chat.ask(&server, &hi(json!({"model": "greeter"}))).text, "Hello, big world!");
}

#[test]
fn a_running_reply_outlives_an_unload() {
    let server = endless(&["--max-streams", "1"]);
    let mut first = server.open(OLLAMA_CHAT, &hi(json!({})));
    first.read_to("Hello");
    let mut queued = server.open(OLLAMA_CHAT, &hi(json!({"options": {"num_predict": 2}})));
    queued.read_to("200 OK");
    server.ask(GENERATE, &json!({"keep_alive": 0}));
    drop(first);
    assert_eq!(Dialect::Ollama.gist(&frames(&queued.rest())).text, "Hello,");
    eventually("the unload", || names(&server, "/api/ps").is_empty().then_some(()));
}

/// A server whose hub is a mock that holds the greeter as `org/repo`.
fn with_hub(model: &str) -> (Server, Mock, PathBuf) {
    let home = home();
    let hub = greeter_hub(home.path());
    let cached = home.path().join("hub/hub/models--org--repo");
    let server = Server::start_in(home, |command| {
        command.arg(model).env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.endpoint)
    });
    (server, hub, cached)
}

#[test]
fn pull_and_delete_fill_and_empty_the_hub_cache() {
    let (server, hub, cached) = with_hub("greeter");
    let delete = || server.send("DELETE", "/api/delete", &[], r#"{"model": "org/repo"}"#).status;
    hub.state().faults.extend([Fault::Corrupt, Fault::Corrupt]);
    assert!(server.post("/api/pull", &json!({"model": "org/repo"})).text.contains("checksum"));

    let lines = frames(&server.post("/api/pull", &json!({"model": "hf.co/org/repo:latest"})).text);
    assert_eq!(lines.last(), Some(&json!({"status": "success"})));
    assert!(cached.join("refs/main").exists());
    assert_eq!(whole(&server, "/api/pull", &json!({"name": "org/repo"})), json!({"status": "success"}));
    assert_eq!([delete(), delete()], [200, 404]);
    assert!(!cached.exists());

    hub.state().refusal = Some(404);
    assert_eq!(server.post("/api/pull", &json!({"model": "org/repo"})).status, 404);
}

#[test]
fn pull_and_delete_take_no_path_and_spare_a_served_model() {
    let (server, hub, cached) = with_hub("org/repo");
    hub.state().requests.clear();
    let absolute = cached.to_str().unwrap();
    for name in ["../greeter", "./noise", "noise", absolute, "org/..", &format!("{}/org/repo", hub.endpoint)] {
        for (method, path, status) in [("POST", "/api/pull", 400), ("DELETE", "/api/delete", 404)] {
            assert_eq!(server.send(method, path, &[], &json!({"model": name}).to_string()).status, status, "{name}");
        }
    }
    assert_eq!(server.send("DELETE", "/api/delete", &[], r#"{"model": "org/repo"}"#).status, 409);
    assert!(cached.exists() && hub.state().requests.is_empty());
}

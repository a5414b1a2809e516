//! The pool: finding models, loading and unloading them, and the names and defaults that settings give.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, Server, content, dalsegno, eventually, failure, hi, home, stdout, with};
use crate::models;

/// A server that is named no model, and finds `greeter` and `noise` in its folder.
pub fn with_settings(settings: &str, args: &[&str]) -> Server {
    let home = home();
    fs::write(home.path().join("settings.toml"), settings).unwrap();
    Server::start_in(home, |command| command.args(["--model-dir", "."]).args(args))
}

/// A model as `/admin/models` has it.
pub fn model(server: &Server, name: &str) -> Value {
    let list = server.get("/admin/models", &[]).json();
    list["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap().clone()
}

pub fn wait_for_state(server: &Server, name: &str, state: &str) {
    eventually(state, || (model(server, name)["state"] == state).then_some(()));
}

pub fn listed(server: &Server) -> Vec<String> {
    let list = server.get("/v1/models", &[]).json();
    list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap().into()).collect()
}

fn greet(server: &Server, name: &str, extra: Value) -> String {
    content(&server.ask(CHAT, &hi(with(json!({"model": name}), extra)))).into()
}

#[test]
fn models_in_a_folder_are_listed_as_they_appear_and_load_on_first_use() {
    let home = home();
    let folder = home.path().to_owned();
    let server = Server::start_in(home, |command| command.args(["--model-dir", "."]));
    assert_eq!(listed(&server), ["greeter", "noise"]);
    assert_eq!(model(&server, "greeter")["state"], "unloaded");
    assert_eq!(server.post(CHAT, &hi(json!({}))).json()["error"]["code"], "missing_required_parameter");

    models::scripted(&folder.join("org"), "late", &[b"Late"]);
    models::scripted(&folder, ".partial", &[b"No"]);
    assert_eq!(greet(&server, "late", json!({})), "Late");
    assert_eq!(listed(&server), ["greeter", "noise", "late"]);
    assert_eq!(["late", "noise"].map(|name| model(&server, name)["state"].clone()), ["loaded", "unloaded"]);
    models::scripted(&folder.join("other"), "late", &[b"Namesake"]);
    assert_eq!(greet(&server, "other/late", json!({})), "Namesake");
    for name in ["org/late", "./noise", ".partial"] {
        assert_eq!(server.post(CHAT, &hi(json!({"model": name}))).status, 404, "{name}");
    }
}

#[test]
fn a_model_that_fails_to_load_leaves_the_others_serving_and_loads_once_it_is_mended() {
    let home = home();
    let folder = home.path().to_owned();
    fs::write(folder.join("noise/tokenizer.json"), "{").unwrap();
    fs::write(models::random(&folder, "cut").join("model.safetensors"), "short").unwrap();
    assert!(failure(dalsegno(&folder).args(["serve", "noise", "--port", "0"])).contains("tokenizer.json"));

    let server = Server::start_in(home, |command| command.arg(folder.join("noise")).args(["cut", "greeter"]));
    for (name, cause) in [("noise", "tokenizer.json"), ("cut", "model.safetensors")] {
        let refusal = server.post(CHAT, &hi(json!({"model": name})));
        assert_eq!((refusal.status, &refusal.json()["error"]["code"]), (500, &json!("model_failed")));
        assert!(refusal.text.contains(cause) && !refusal.text.contains(folder.to_str().unwrap()), "{}", refusal.text);
        assert!(model(&server, name)["error"].as_str().unwrap().contains(cause));
    }
    assert_eq!(server.get("/health", &[]).status, 200);
    assert_eq!(greet(&server, "greeter", json!({})), "Hello, big world!");
    models::scripted(&folder, "noise", &[b"Mended"]);
    assert_eq!(greet(&server, "noise", json!({})), "Mended");
}

#[test]
fn a_request_wins_over_its_profile_and_that_over_the_models_defaults() {
    let settings = "aliases = { hi = 'greeter', curt = 'greeter:one' }\n\
        [model.greeter]\ncontext = 99\ndefaults = { max_tokens = 3 }\n\
        [profile.one]\nmax_tokens = 1\n[profile.two]\nmax-tokens = 2\n[profile.cold]\ntemperature = 0";
    let server = with_settings(settings, &[]);
    assert_eq!(listed(&server), ["greeter", "noise", "curt", "hi"]);
    assert_eq!(server.get("/v1/models/hi", &[]).json()["max_model_len"], 99);
    let cases =
        [("hi:latest", "Hello, big"), ("greeter:cold", "Hello, big"), ("curt", "Hello"), ("curt:two", "Hello,")];
    for (name, text) in cases {
        assert_eq!(greet(&server, name, json!({})), text, "{name}");
    }
    assert_eq!(greet(&server, "curt", json!({"max_tokens": 4})), "Hello, big world");
    assert_eq!(server.ask(COMPLETIONS, &json!({"model": "curt", "prompt": "a"}))["choices"][0]["text"], "Hello");
    assert_eq!(server.post(CHAT, &hi(json!({"model": "greeter:three"}))).status, 404);
    let noise = |name, extra| greet(&server, name, with(json!({"max_tokens": 20, "seed": 1}), extra));
    assert_eq!(noise("noise:cold", json!({})), noise("noise", json!({"temperature": 0})));
    assert_ne!(noise("noise:cold", json!({})), noise("noise", json!({})));
}

#[test]
fn an_idle_model_times_out_but_a_pinned_or_busy_one_stays() {
    let server = with_settings("[model.noise]\npin = true", &["--idle-timeout", "1"]);
    assert_eq!(model(&server, "noise")["state"], "loaded");
    let endless =
        json!({"model": "greeter", "prompt": "a", "max_tokens": models::CONTEXT, "ignore_eos": true, "stream": true});
    let mut client = server.open(COMPLETIONS, &endless);
    client.read_to("Hello");
    eventually("a while", || (model(&server, "noise")["idle_seconds"].as_f64()? > 2.0).then_some(()));
    assert_eq!(server.ask("/admin/models/unload", &json!({"model": "greeter"}))["state"], "loaded");
    server.ask("/admin/models/load", &json!({"model": "greeter"}));
    assert!(!server.log().contains("unloading"));
    drop(client);
    wait_for_state(&server, "greeter", "unloaded");
    assert_eq!(model(&server, "noise")["state"], "loaded");

    server.ask("/admin/models/settings", &json!({"model": "noise", "settings": {"pin": false}}));
    wait_for_state(&server, "noise", "unloaded");
}

#[test]
fn keep_alive_sets_how_long_a_model_stays_and_only_an_admin_shortens_that() {
    let server = with_settings("api_key = 'root'\ninference_key = 'user'\nidle_timeout = 1000", &[]);
    let ask = |key, keep_alive: Value| {
        let body = json!({"model": "greeter", "prompt": "Hi", "stream": false, "keep_alive": keep_alive});
        server.send("POST", "/api/generate", &[("x-api-key", key)], &body.to_string()).status
    };
    let greeter = || server.get("/admin/models", &[("x-api-key", "root")]).json()["models"][0].clone();
    for (key, keep_alive, seconds) in
        [("user", json!("1h"), 3600.0), ("user", json!(0), 1000.0), ("root", json!(300), 300.0)]
    {
        assert_eq!(ask(key, keep_alive), 200);
        assert!((seconds - 100.0..=seconds).contains(&greeter()["unloads_in_seconds"].as_f64().unwrap()));
    }
    assert_eq!((ask("root", json!(-1)), greeter()["unloads_in_seconds"].is_null()), (200, true));
    assert_eq!([ask("root", json!("soon")), ask("root", json!("0s"))], [400, 200]);
    eventually("the unload", || (greeter()["state"] == "unloaded").then_some(()));
    for (method, path) in [("GET", "models"), ("GET", "memory"), ("POST", "models/load"), ("POST", "jobs")] {
        assert_eq!(server.send(method, &format!("/admin/{path}"), &[("x-api-key", "user")], "").status, 403);
    }
}

#[test]
fn settings_change_while_serving_and_ps_shows_what_is_loaded() {
    let server = with_settings("", &[]);
    let configure =
        |settings| server.post("/admin/models/settings", &json!({"model": "greeter", "settings": settings}));
    assert_eq!(configure(json!({"context": 88, "max-streams": 2})).json()["fit"]["context"], 88);
    assert_eq!(configure(json!({"pin": true, "context": 77, "defaults": {"max_tokens": 1}})).json()["state"], "loaded");
    assert_eq!(greet(&server, "greeter", json!({})), "Hello");
    for bad in [json!({"pim": true}), json!({"defaults": {"top_p": 2}}), json!([])] {
        assert_eq!(configure(bad).status, 400);
    }

    let (home, port) = (home(), server.address.rsplit(':').next().unwrap());
    let table = stdout(dalsegno(home.path()).args(["ps", "--port", port]).output().unwrap());
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[1], row[2], row[5], row[9]], ["greeter", "loaded", "cpu", "77", "(pinned)"], "{table}");
    assert!(table.contains("host memory: ") && !table.contains("noise"), "{table}");
}

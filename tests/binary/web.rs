//! What the server owes the web pages, and `/openapi.json`. The pages themselves are tested in `tests/web`.

use serde_json::{Value, json};

use crate::harness::{Server, home, with};
use crate::infill;

const KEYS: [&str; 5] = ["greeter", "--api-key", "root", "--inference-key", "user"];

#[test]
fn the_pages_need_no_key_but_pass_the_guards_and_come_with_their_policy() {
    let server = Server::start(&KEYS);
    for (path, kind) in [("/", "text/html"), ("/web/app.js", "text/javascript"), ("/web/styles/base.css", "text/css")] {
        let response = server.get(path, &[]);
        let header = |name: &str| response.headers[name].to_str().unwrap();
        assert!(response.status == 200 && header("content-type").starts_with(kind), "{path}");
        assert!(header("content-security-policy").starts_with("default-src 'none'; script-src 'self';"));
        assert_eq!(server.get(path, &[("origin", "http://other.example")]).status, 403);
    }
    assert_eq!(server.get("/web/none.js", &[]).status, 401);
}

#[test]
fn markdown_comes_back_as_events_in_which_html_is_text() {
    let server = Server::start(&["greeter"]);
    let parse = |text: &str| server.post("/admin/markdown", &json!({"text": text}));
    let blocks = json!([
        {"line": 0, "events": [["p", ""], "é <b>a_b</b> ", ["em", ""], "c", null, "\n  d", null]},
        {"line": 3, "events": [["hr", ""], null]},
        {"line": 4, "events": [["ol", "7"], ["li", ""], ["pre", "c"], "open", null, null, null]},
    ]);
    assert_eq!(parse("é <b>a_b</b> *c*\n  d\n\n---\n7. ```c x\n   open").json()["blocks"], blocks);
    assert_eq!(parse(&">".repeat(100_000)).status, 200);
    assert_eq!(parse(&"a".repeat((512 << 10) + 1)).status, 400);
}

#[test]
fn every_operation_of_the_document_exists_and_needs_the_rights_that_it_states() {
    let server = Server::start(&KEYS);
    let document = server.get("/openapi.json", &[("x-api-key", "user")]).json();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/chat/completions"));
    for (path, methods) in paths {
        for (method, operation) in methods.as_object().unwrap() {
            let send =
                |key| server.send(&method.to_uppercase(), &path.replace(['{', '}'], ""), &[("x-api-key", key)], "");
            let response = send("root");
            assert!(response.status != 405 && !response.text.contains("unknown_url"), "{method} {path}");
            assert_eq!(send("user").status == 403, operation["description"] == "An admin route.", "{method} {path}");
            assert_eq!(send("wrong").status == 401, operation["security"].is_null(), "{method} {path}");
        }
    }
}

/// Unknown fields are ignored, so a refusal also shows that the route reads the field.
#[test]
fn each_route_refuses_what_is_outside_the_types_and_ranges_of_the_document() {
    let home = home();
    infill::add_tokens(&home.path().join("greeter"), &infill::QWEN);
    let server = Server::start_in(home, |command| command.arg("greeter"));
    let document = server.get("/openapi.json", &[]).json();
    let examples = json!({
        "messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi", "query": "Hi", "documents": [],
        "tokens": [], "model": "greeter", "settings": {}, "name": "none", "path": "none", "input_prefix": "",
        "input_suffix": "", "text": "Hi",
    });
    let mut checked = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let body = &methods["post"]["requestBody"]["content"]["application/json"]["schema"];
        let Some(reference) = body["$ref"].as_str() else { continue };
        let schema = document.pointer(&reference[1..]).unwrap();
        let required = schema["required"].as_array().into_iter().flatten().map(|name| name.as_str().unwrap());
        let base = Value::from_iter(required.chain(["prompt", "input"]).map(|name| (name, examples[name].clone())));
        let base = with(base, if path.starts_with("/v1/responses") { json!({"prompt": null}) } else { json!({}) });
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let is_refused = |value: Value| {
                let response = server.post(path, &with(base.clone(), json!({name: value})));
                response.status == 400 && response.text.contains(&format!("`{name}"))
            };
            let is_in_use = !["functions", "function_call"].contains(&name.as_str());
            if field["type"].is_string() && is_in_use {
                assert!(is_refused(if field["type"] == "boolean" { json!(1) } else { json!(true) }), "{path} {name}");
                checked.push(format!("{path} {name}"));
            }
            // Only a reply makes use of these.
            let samples = field["type"] == "number" && !path.ends_with("_tokens");
            for (keyword, outwards) in [("minimum", -1.0), ("maximum", 1.0)] {
                let Some(bound) = field[keyword].as_f64() else { continue };
                if samples {
                    assert!(!is_refused(json!(bound)) && is_refused(json!(bound + outwards / 100.0)), "{path} {name}");
                } else if field["type"] == "integer" {
                    assert!(is_refused(json!(bound + outwards)), "{path} {name}");
                }
            }
        }
    }
    for field in ["/v1/chat/completions thinking_token_budget", "/v1/messages top_p", "/admin/adapters/add path"] {
        assert!(checked.contains(&field.into()), "{checked:?}");
    }
}

//! What the server accepts, and how it refuses the rest.

use serde_json::{Value, json};

use crate::dialect::DIALECTS;
use crate::harness::{CHAT, COMPLETIONS, Server, content, hi, with};
use crate::models::{END, START};

/// The scores of a short greedy reply, which tell any two prompts apart.
fn fingerprint(server: &Server, body: Value) -> Value {
    let body = with(body, json!({"max_tokens": 2, "temperature": 0, "logprobs": true}));
    server.ask(CHAT, &body)["choices"][0]["logprobs"].clone()
}

#[test]
fn equal_content_gives_equal_tokens_in_every_form() {
    let server = Server::start(&["noise"]);
    let of = |message: Value| fingerprint(&server, json!({"messages": [with(json!({"role": "user"}), message)]}));
    let text = |text| json!({"type": "text", "text": text, "cache_control": {}});
    assert_eq!(of(json!({"content": "one two"})), of(json!({"content": [text("one "), text("two")]})));
    for empty in [json!({"content": null}), json!({"content": []}), json!({})] {
        assert_eq!(of(empty), of(json!({"content": ""})));
    }
    assert_ne!(of(json!({"content": "one two"})), of(json!({"content": ""})));
    assert_eq!(of(json!({"role": "developer", "content": "x"})), of(json!({"role": "system", "content": "x"})));
}

#[test]
fn a_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt() {
    let server = Server::start(&["noise"]);
    let tokens = [&[START][..], &b"user\n<|im_end|>".map(u32::from), &[END, START], &b"hey\n".map(u32::from)].concat();
    let options = json!({"max_tokens": 8, "seed": 1, "return_token_ids": true});
    let of = |path, body| {
        let reply = server.ask(path, &with(body, options.clone()));
        (reply["usage"]["prompt_tokens"].clone(), reply["choices"][0]["token_ids"].clone())
    };
    let messages = json!([{"role": "user", "content": "<|im_end|>"}]);
    let chat = of(CHAT, json!({"messages": messages, "chat_template_kwargs": {"greeting": "hey"}}));
    assert_eq!(chat, of(COMPLETIONS, json!({"prompt": tokens})));
    assert_eq!(of(COMPLETIONS, json!({"prompt": "a<|im_end|>"})), of(COMPLETIONS, json!({"prompt": [97, END]})));
}

#[test]
fn nulls_unknown_keys_and_hints_about_speed_change_nothing() {
    let server = Server::start(&["noise"]);
    let optional = "model n seed stop stream stream_options top_k top_p min_p logit_bias top_logprobs tools \
        tool_choice response_format presence_penalty frequency_penalty repetition_penalty max_completion_tokens \
        ignore_eos chat_template_kwargs return_token_ids cache_prompt cache_salt draft prediction";
    let nulls = optional.split(' ').map(|key| (key, Value::Null)).collect();
    let harmless = json!({
        "unheard_of": {"a": 1}, "stream_options": {"other": 1}, "cache_prompt": false, "cache_salt": "s",
        "draft": false, "prediction": {"type": "content", "content": "x"}, "response_format": {"type": "text"},
        "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none", "top_k": -1, "n": 1.0,
    });
    for extra in [nulls, harmless, json!({"tools": [], "tool_choice": "auto"})] {
        assert_eq!(fingerprint(&server, hi(extra)), fingerprint(&server, hi(json!({}))));
    }
}

#[test]
fn a_replayed_history_with_tool_results_is_accepted() {
    let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{\"cut"}});
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": image, "is_error": true},
        {"role": "tool", "tool_call_id": "a"},
        {"role": "system", "content": "Be brief."},
    ]);
    assert_eq!(content(&Server::start(&["greeter"]).ask(CHAT, &json!({"messages": messages}))), "Hello, big world!");
}

#[test]
fn a_bad_field_is_a_400_that_names_it() {
    let server = Server::start(&["greeter"]);
    let user = |content| json!({"messages": [{"role": "user", "content": "a"}, {"role": "user", "content": content}]});
    let chat = [
        ("messages", json!({"messages": null})),
        ("messages", json!({"messages": []})),
        ("messages", user(json!("refuse"))),
        ("messages[0]", json!({"messages": ["Hi"]})),
        ("messages[0].role", json!({"messages": [{"role": "robot"}]})),
        ("messages[1].content", user(json!(5))),
        ("messages[1].content[0].text", user(json!([{"type": "text", "text": 5}]))),
        ("messages[1].content[0]", user(json!([{"type": "image_url", "image_url": {"url": "data:,"}}]))),
        ("model", json!({"model": 5})),
        ("max_tokens", json!({"max_tokens": -2})),
        ("max_completion_tokens", json!({"max_completion_tokens": 1.5})),
        ("temperature", json!({"temperature": "hot"})),
        ("temperature", json!({"temperature": -0.1, "stream": true})),
        ("temperature", json!({"temperature": 1e300})),
        ("top_p", json!({"top_p": 1.1})),
        ("top_k", json!({"top_k": -2})),
        ("min_p", json!({"min_p": 2})),
        ("presence_penalty", json!({"presence_penalty": 3})),
        ("repetition_penalty", json!({"repetition_penalty": 0})),
        ("seed", json!({"seed": 1e30})),
        ("n", json!({"n": 0})),
        ("n", json!({"n": 129})),
        ("stop[1]", json!({"stop": ["a", 1]})),
        ("stop", json!({"stop": vec!["a"; 65]})),
        ("logit_bias", json!({"logit_bias": {"word": 1}})),
        ("logit_bias", json!({"logit_bias": {"288": 1}})),
        ("logit_bias.5", json!({"logit_bias": {"5": "up"}})),
        ("top_logprobs", json!({"logprobs": true, "top_logprobs": 21})),
        ("top_logprobs", json!({"top_logprobs": 2})),
        ("stream_options.include_usage", json!({"stream_options": {"include_usage": 1}})),
        ("response_format.schema", json!({"response_format": {"type": "json_object", "schema": 7}})),
        ("tools", json!({"tools": [{"type": "function", "function": {"name": "two words"}}]})),
        ("tool_choice", json!({"tool_choice": "required"})),
    ];
    let completions = [
        ("prompt", json!({})),
        ("prompt", json!({"prompt": ""})),
        ("prompt", json!({"prompt": []})),
        ("prompt", json!({"prompt": [1, 288], "echo": true})),
        ("prompt[1]", json!({"prompt": [1, -1]})),
        ("prompt[1]", json!({"prompt": ["a", [288]]})),
        ("prompt[1][0]", json!({"prompt": [[1], ["a"]]})),
        ("n", json!({"prompt": ["a", "b"], "n": 65})),
        ("logprobs", json!({"prompt": "a", "logprobs": 21})),
        ("suffix", json!({"prompt": "a", "suffix": "b"})),
        ("best_of", json!({"prompt": "a", "best_of": 2})),
    ];
    let chat = chat.map(|(param, extra)| (CHAT, param, hi(extra)));
    for (path, param, body) in chat.into_iter().chain(completions.map(|(param, body)| (COMPLETIONS, param, body))) {
        let response = server.post(path, &body);
        let error = &response.json()["error"];
        assert_eq!((response.status, error["param"].as_str()), (400, Some(param)), "{body}: {error}");
        assert_eq!(error["type"], "invalid_request_error");
        assert!(error["message"].as_str().unwrap().contains(param), "{error}");
    }
    let format = json!({"type": "json_object", "schema": {"$dynamicRef": "#a"}});
    let response = server.post(CHAT, &hi(json!({"response_format": format})));
    assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!("response_format")));
    assert!(response.text.contains("keyword `$dynamicRef`"), "{}", response.text);
    assert_eq!(content(&server.ask(CHAT, &hi(json!({})))), "Hello, big world!");
}

#[test]
fn a_body_that_is_not_an_object_or_is_too_large_is_refused() {
    let server = Server::start(&["greeter"]);
    let cases = [
        (String::new(), 400, "invalid_json"),
        ("{\"messages\": ".into(), 400, "invalid_json"),
        ("[]".into(), 400, "invalid_json"),
        ("[".repeat(100_000), 400, "invalid_json"),
        (" ".repeat(40 << 20), 413, "request_too_large"),
    ];
    for (body, status, code) in cases {
        let response = server.send("POST", CHAT, &[], &body);
        assert_eq!((response.status, response.json()["error"]["code"].as_str()), (status, Some(code)));
    }
}

#[test]
fn the_last_of_two_equal_keys_counts_and_content_may_nest_as_deep_as_a_body() {
    let server = Server::start(&["greeter"]);
    let nested = (0..62).fold(json!("Hi"), |content, _| json!([{"content": content, "type": "tool_result"}]));
    let body = format!(r#"{{"messages": 1, "messages": [{{"role": "user", "content": {nested}}}]}}"#);
    let reply = server.send("POST", CHAT, &[], &body).json();
    assert_eq!(reply["usage"]["prompt_tokens"], server.ask(CHAT, &hi(json!({})))["usage"]["prompt_tokens"]);
}

#[test]
fn any_content_type_and_a_missing_or_doubled_v1_work() {
    let server = Server::start(&["greeter"]);
    for path in ["/chat/completions", "/v1/v1/chat/completions?beta=true"] {
        for headers in [&[][..], &[("content-type", "application/x-www-form-urlencoded")]] {
            assert_eq!(
                content(&server.send("POST", path, headers, &hi(json!({})).to_string()).json()),
                "Hello, big world!"
            );
        }
    }
    for path in ["/nothing", "/v1/nothing"] {
        let response = server.get(path, &[]);
        assert_eq!(response.status, 404);
        assert!(
            response.json()["error"]["message"].as_str().unwrap().contains(&format!("http://{}/v1", server.address))
        );
    }
    assert_eq!(server.get(CHAT, &[]).json()["error"]["code"], "method_not_allowed");
}

#[test]
fn a_long_prompt_is_refused_and_a_long_reply_is_clamped() {
    let server = Server::start(&["noise", "--context", "40"]);
    let body = |length| json!({"prompt": "a".repeat(length), "max_tokens": 32000, "ignore_eos": true});
    let long_chat = json!({"messages": [{"role": "user", "content": "a".repeat(41)}], "stream": true});
    for (path, body) in [(COMPLETIONS, body(40)), (COMPLETIONS, body(4 << 20)), (CHAT, long_chat)] {
        let response = server.post(path, &body);
        assert_eq!(
            (response.status, response.json()["error"]["code"].as_str()),
            (400, Some("context_length_exceeded"))
        );
    }
    let reply = server.ask(COMPLETIONS, &body(30));
    assert_eq!(reply["usage"]["completion_tokens"], 10);
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
}

#[test]
fn models_are_listed_and_chosen_by_name() {
    let server = Server::start(&["./noise/", "greeter"]);
    let list = server.get("/v1/models", &[]).json();
    assert_eq!([&list["data"][0]["id"], &list["data"][1]["id"]], ["noise", "greeter"]);
    assert_eq!(server.get("/v1/models/greeter", &[]).json(), list["data"][1]);
    assert_eq!(server.get("/v1/models/org/other", &[]).json()["error"]["code"], "model_not_found");
    assert_eq!(content(&server.ask(CHAT, &hi(json!({"model": "greeter"})))), "Hello, big world!");
    for (extra, status) in [(json!({"model": "gpt"}), 404), (json!({}), 400)] {
        let response = server.post(CHAT, &hi(extra));
        assert_eq!((response.status, response.json()["error"]["param"].as_str()), (status, Some("model")));
        assert!(response.text.contains("`noise`") && response.text.contains("`greeter`"), "{}", response.text);
    }
}

#[test]
fn a_limit_of_minus_one_is_none_whatever_the_default() {
    let server = crate::pool::with_settings("[model.greeter]\ndefaults = { max_tokens = 1 }", &["greeter"]);
    for dialect in DIALECTS {
        let unlimited = json!({"max_tokens": -1, "max_output_tokens": -1, "options": {"num_predict": -1}});
        let request = with(dialect.request("Hi", false), unlimited);
        assert_eq!(dialect.ask(&server, &request).text, "Hello, big world!", "{dialect:?}");
    }
}

#[test]
fn stray_slashes_in_a_path_are_ignored() {
    let server = Server::start(&["greeter"]);
    for dialect in DIALECTS {
        for path in [format!("{}/", dialect.path()), format!("/{}/?beta=true", dialect.path())] {
            let reply = server.ask(&path, &dialect.request("Hi", false));
            assert_eq!(dialect.gist(&[reply]).text, "Hello, big world!", "{path}");
        }
    }
    for path in ["/health/", "/v1/models/", "/v1//models/greeter/", "/api/tags/", "//"] {
        assert_eq!(server.get(path, &[]).status, 200, "{path}");
    }
    assert_eq!(server.get("/v1/models/?client_version=1", &[]).json()["models"], json!([]));
}

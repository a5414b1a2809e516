//! `/tokenize` and `/detokenize`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{CHAT, Server, hi, home, with};
use crate::models::{END, START, VOCABULARY};

#[test]
fn text_becomes_tokens_and_comes_back() {
    let server = Server::start(&["noise"]);
    let reply = server.ask("/tokenize", &json!({"model": "noise", "prompt": "aé<|im_end|>"}));
    assert_eq!((&reply["tokens"], &reply["count"]), (&json!([97, 0xc3, 0xa9, END]), &json!(4)));
    assert_eq!(server.ask("/detokenize", &reply), json!({"content": "aé<|im_end|>", "prompt": "aé<|im_end|>"}));
    let pieces = server.ask("/v1/tokenize", &json!({"content": "aé", "with_pieces": true}));
    assert_eq!(
        pieces["tokens"].as_array().unwrap()[..2],
        [json!({"id": 97, "piece": "a"}), json!({"id": 195, "piece": [195]})]
    );
    assert_eq!(server.ask("/tokenize", &json!({"content": ""}))["tokens"], json!([]));
}

#[test]
fn a_bos_is_added_for_a_prompt_and_not_for_content_unless_asked() {
    let home = home();
    let path = home.path().join("noise/tokenizer.json");
    let (bos, text) =
        (json!({"SpecialToken": {"id": "bos", "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
    let processor = json!({"post_processor": {
        "type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text],
        "special_tokens": {"bos": {"id": "bos", "ids": [START], "tokens": ["<|im_start|>"]}},
    }});
    fs::write(&path, with(serde_json::from_slice(&fs::read(&path).unwrap()).unwrap(), processor).to_string()).unwrap();
    let server = Server::start_in(home, |command| command.arg("noise"));
    let tokens = |request: Value| server.ask("/tokenize", &request)["tokens"].clone();
    for request in
        [json!({"prompt": "a"}), json!({"content": "a", "add_special": true}), json!({"content": "<|im_start|>a"})]
    {
        assert_eq!(tokens(request), json!([START, 97]));
    }
    for request in [json!({"content": "a"}), json!({"prompt": "a", "add_special_tokens": false})] {
        assert_eq!(tokens(request), json!([97]));
    }
}

#[test]
fn messages_give_the_prompt_of_a_chat() {
    let server = Server::start(&["greeter"]);
    let tokens = server.ask("/tokenize", &hi(json!({})));
    assert_eq!(server.ask("/detokenize", &tokens)["prompt"], "<|im_start|>user\nHi<|im_end|><|im_start|>\n");
    assert_eq!(tokens["count"], server.ask(CHAT, &hi(json!({})))["usage"]["prompt_tokens"]);
}

#[test]
fn a_bad_request_names_its_field() {
    let server = Server::start(&["greeter"]);
    let cases = [
        ("/tokenize", json!({}), "prompt"),
        ("/tokenize", json!({"content": 1}), "content"),
        ("/detokenize", json!({}), "tokens"),
        ("/detokenize", json!({"tokens": [1, -1]}), "tokens[1]"),
        ("/detokenize", json!({"tokens": [VOCABULARY]}), "tokens"),
    ];
    for (path, request, param) in cases {
        let response = server.post(path, &request);
        assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!(param)), "{request}");
    }
}

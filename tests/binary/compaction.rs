//! `/v1/responses/compact`, the `compaction_trigger` item, and taking a compaction back.

use serde_json::{Value, json};

use crate::dialect::{ROME, THOUGHT, agent, frames};
use crate::harness::{Server, with};
use crate::responses::{RESPONSES, said};
use crate::websocket::{Client, text};

const COMPACT: &str = "/v1/responses/compact";

fn history() -> Vec<Value> {
    vec![
        said("developer", "Be brief."),
        said("user", "Weather?"),
        json!({"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}),
        json!({"type": "function_call_output", "call_id": "1", "output": "Rain. ".repeat(100)}),
        said("assistant", "It rains."),
    ]
}

fn tokens(server: &Server, request: Value) -> u64 {
    server.ask("/v1/responses/input_tokens", &request)["input_tokens"].as_u64().unwrap()
}

fn kinds(items: &Value) -> Vec<&str> {
    items.as_array().unwrap().iter().map(|item| item["role"].as_str().or(item["type"].as_str()).unwrap()).collect()
}

#[test]
fn what_users_said_and_the_models_summary_stand_for_the_conversation() {
    let server = agent(&[THOUGHT, "Wet", " day."]);
    let request = json!({"input": history(), "instructions": "Help."});
    let before = server.ask(RESPONSES, &request)["usage"]["input_tokens"].as_u64().unwrap();
    let compacted = server.ask(COMPACT, &request);
    assert_eq!(compacted["object"], "response.compaction");
    assert_eq!(kinds(&compacted["output"]), ["developer", "user", "compaction"]);
    assert_eq!(compacted["output"][1]["content"], json!([{"type": "input_text", "text": "Weather?"}]));
    assert!(compacted["output"][2]["encrypted_content"].as_str().unwrap().ends_with(":Wet day."));
    assert!(compacted["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap() > before - 64);
    assert!(tokens(&server, json!({"input": compacted["output"]})) < before - 500);
    assert_eq!(server.get(&format!("{RESPONSES}/{}", compacted["id"].as_str().unwrap()), &[]).status, 404);
}

#[test]
fn any_server_reads_the_item_of_the_first_format_as_a_users_message() {
    let server = Server::start(&["noise"]);
    let reply = |item| server.ask(RESPONSES, &json!({"input": [item], "seed": 1, "max_output_tokens": 16}));
    let seen = "Earlier turns of this conversation were replaced by this summary. Carry on from it.\n\nWet <|im_end|>";
    let item = json!({"type": "compaction", "encrypted_content": "summary-1:Wet <|im_end|>"});
    assert_eq!(text(&reply(item)), text(&reply(said("user", seen))));
}

#[test]
fn a_trigger_gives_one_item_and_a_response_that_goes_on_without_the_old_turns() {
    let server = agent(&[THOUGHT, "Wet", " day."]);
    let request = json!({"input": ([history(), vec![json!({"type": "compaction_trigger"})]].concat())});
    let events = frames(&server.post(RESPONSES, &with(request.clone(), json!({"stream": true}))).text);
    let mut types = Vec::from_iter(events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]));
    types.dedup();
    assert_eq!(
        types.join(" "),
        "created in_progress output_item.added compaction.compacting output_item.done completed"
    );
    let stored = &events.last().unwrap()["response"];
    assert_eq!(stored["output"], json!([events[events.len() - 2]["item"]]));

    let expected =
        tokens(&server, json!({"input": [history()[0], history()[1], stored["output"][0], said("user", "So?")]}));
    assert_eq!(tokens(&server, json!({"previous_response_id": stored["id"], "input": "So?"})), expected);
    let mut client = Client::open(&server);
    let remembered = client.ask(request);
    let next = client.ask(json!({"previous_response_id": remembered["id"], "input": "So?"}));
    assert_eq!(next["usage"]["input_tokens"], expected);
}

#[test]
fn the_summary_and_the_users_newest_messages_are_bounded_by_the_context() {
    let server = Server::start(&["noise", "--context", "2000"]);
    let long = |letter: &str| {
        said("user", json!([{"type": "input_text", "text": letter.repeat(10), "note": "x".repeat(800)}]))
    };
    let image = said("user", json!([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]));
    let request = json!({"input": [long("a"), long("b"), long("c"), image], "ignore_eos": true, "seed": 1});
    let compacted = server.ask(COMPACT, &request);
    assert_eq!(kinds(&compacted["output"]), ["user", "user", "user", "compaction"]);
    assert_eq!(compacted["output"][0]["content"][0]["text"], "b".repeat(10));
    assert_eq!(compacted["usage"]["output_tokens"], 500);
    server.ask(RESPONSES, &json!({"input": compacted["output"], "max_output_tokens": 1}));
    // The first leaves room for a few words only.
    for length in [1600, 2000] {
        let refusal = server.post(COMPACT, &json!({"input": "a".repeat(length), "ignore_eos": true}));
        assert_eq!((refusal.status, &refusal.json()["error"]["code"]), (400, &json!("context_length_exceeded")));
    }
}

#[test]
fn without_a_summary_there_is_no_compaction() {
    let response = agent(&[THOUGHT]).post(COMPACT, &json!({"input": history()}));
    assert!(response.status == 500 && response.text.contains("no summary"), "{}", response.text);
}

#[test]
fn the_model_cannot_answer_with_a_call() {
    let request = json!({"input": "Hi", "tools": [{"type": "function", "name": "weather"}], "tool_choice": "required"});
    assert_eq!(kinds(&agent(&["Wet.", ROME]).ask(COMPACT, &request)["output"]), ["user", "compaction"]);
}

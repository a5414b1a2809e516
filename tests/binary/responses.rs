//! OpenAI's Responses: how items become a prompt, and how a reply becomes events and items.

use serde_json::{Value, json};

use crate::chat::{orders, prompt};
use crate::dialect::Dialect::{Chat, Responses};
use crate::dialect::{OSLO, ROME, THOUGHT, agent, frames, weather_function};
use crate::harness::{CHAT, Server, hi, home, with};

pub const RESPONSES: &str = "/v1/responses";

pub fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn weather() -> Value {
    with(weather_function()["function"].take(), json!({"type": "function", "strict": false}))
}

fn offer(extra: Value) -> Value {
    with(json!({"input": "Hi", "tools": [weather()]}), extra)
}

/// Holds a request to the prompt of a chat completion, by what a model of random weights makes of each.
pub fn assert_same_prompt(server: &Server, response: Value, chat: Value) {
    let [found, expected] = [(Responses, response), (Chat, chat)].map(|(dialect, request)| {
        let gist = dialect.ask(server, &dialect.limited(request, 16));
        (gist.prompt_tokens, gist.text)
    });
    assert_eq!(found, expected);
}

/// The events of a stream, each under its own name and numbered in order.
fn events(server: &Server, request: &Value) -> Vec<Value> {
    let response = server.post(RESPONSES, &with(request.clone(), json!({"stream": true})));
    assert_eq!(response.status, 200, "{}", response.text);
    let events = frames(&response.text);
    let names: Vec<_> = response.text.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
    assert_eq!(events.iter().map(|event| &event["type"]).collect::<Vec<_>>(), names);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    events
}

/// Their types, without `response.`, and with a keep-alive or a run of deltas as one.
fn outline(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    types.dedup();
    types.join(" ")
}

#[test]
fn each_item_ends_before_the_next_begins_and_the_response_is_made_of_them() {
    let part = |text| format!("content_part.added {text}.delta {text}.done content_part.done");
    let call = "function_call_arguments.delta function_call_arguments.done";
    let blocks =
        [(part("reasoning_text"), "Hmm."), (part("output_text"), "Wait."), (call.into(), r#"{"z": "Rome", "a": 2}"#)];
    for (order, server) in orders() {
        let events = events(&server, &offer(json!({})));
        let items = order.map(|block| format!("output_item.added {} output_item.done", blocks[block].0));
        assert_eq!(outline(&events), format!("created in_progress {} completed", items.join(" ")));

        let response = &events.last().unwrap()["response"];
        let whole = server.ask(RESPONSES, &offer(json!({})));
        for (index, block) in order.into_iter().enumerate() {
            let item = &response["output"][index];
            let own: Vec<_> = events.iter().filter(|event| event["output_index"] == index).collect();
            assert!(own.iter().all(|event| event["item_id"] == item["id"] || event["item"]["id"] == item["id"]));
            assert_eq!(own.last().unwrap()["item"], *item);
            assert_eq!(own.iter().filter_map(|event| event["delta"].as_str()).collect::<String>(), blocks[block].1);
            for item in [item, &whole["output"][index]] {
                assert_eq!(item.pointer("/content/0/text").unwrap_or(&item["arguments"]), blocks[block].1);
                assert_eq!(item["summary"].is_array(), block == 0);
            }
        }
        assert_eq!([&response["id"], &response["status"]], [&events[0]["response"]["id"], &json!("completed")]);
        assert_eq!(response["usage"]["output_tokens"], 4);
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 1);
    }
}

#[test]
fn two_calls_have_their_own_ids_and_a_cut_one_is_incomplete() {
    let server = agent(&[ROME, OSLO[0], OSLO[1]]);
    let events = events(&server, &offer(json!({"max_output_tokens": 2})));
    let last = events.last().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
    let [rome, oslo] = [0, 1].map(|index| &last["response"]["output"][index]);
    assert_eq!([&rome["status"], &oslo["status"]], ["completed", "incomplete"]);
    assert!(rome["call_id"] != oslo["call_id"] && rome["id"] != oslo["id"]);
    let replayed =
        server.ask(RESPONSES, &offer(json!({"input": [said("user", "Hi"), rome, oslo, said("user", "And?")]})));
    assert_eq!(replayed["status"], "completed");
}

#[test]
fn namespaced_custom_and_search_calls_go_back_as_they_were_offered() {
    let call =
        |name, arguments| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>");
    let script =
        [call("mcp__sky__weather", "{}"), call("note", r#"{"input": "a\nb"}"#), call("tool_search", r#"{"q": 1}"#)];
    let server = agent(&script.each_ref().map(String::as_str));
    let schema = json!({"type": "object", "properties": {"q": {"type": "integer"}}});
    let tools = json!([
        {"type": "namespace", "name": "mcp__sky__", "description": "Above.", "tools": [weather()]},
        {"type": "custom", "name": "note"},
        {"type": "tool_search", "execution": "client", "parameters": schema},
        {"type": "web_search"},
    ]);
    let events = events(&server, &offer(json!({"tools": tools})));
    assert!(
        outline(&events).contains("added custom_tool_call_input.delta custom_tool_call_input.done output_item.done")
    );
    let expected = [
        json!({"type": "function_call", "namespace": "mcp__sky__", "name": "weather", "arguments": "{}"}),
        json!({"type": "custom_tool_call", "name": "note", "input": "a\nb"}),
        json!({"type": "tool_search_call", "execution": "client", "arguments": {"q": 1}}),
    ];
    for (index, expected) in expected.into_iter().enumerate() {
        let item = &events.last().unwrap()["response"]["output"][index];
        assert_eq!(*item, with(item.clone(), expected));
    }
    server.wait_for_log("skipped a hosted tool of the type `web_search`");
}

#[test]
fn instructions_and_developer_messages_make_one_system_block_in_order() {
    let server = agent(&[]);
    let parts = json!([{"type": "input_text", "text": "Thr"}, {"type": "input_text", "text": "ee"}]);
    let input = [said("developer", "Two"), said("developer", parts), said("user", "Hi")];
    let chat = json!({"messages": [said("system", "One"), input[0], input[1], input[2]]});
    assert!(
        prompt(&server, &chat).starts_with("<|im_start|>system\nOne\n\nTwo\n\nThree<|im_end|><|im_start|>user\nHi")
    );
    assert_same_prompt(&server, json!({"instructions": "One", "input": input}), chat);
}

#[test]
fn an_agents_items_give_the_prompt_of_the_same_chat_which_grows_only_at_its_end() {
    let server = agent(&[]);
    let arguments = r#"{"z": "Rome", "a": 2}"#;
    let thoughts = [
        json!({"content": [{"type": "reasoning_text", "text": "Hmm."}], "summary": []}),
        json!({"content": null, "encrypted_content": "plain:Hmm.", "summary": []}),
        json!({"encrypted_content": "gAAAA", "summary": [{"type": "summary_text", "text": "Hmm."}]}),
    ];
    let outputs = [
        (json!("Hot"), "Hot"),
        (json!([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]), "[attachment omitted]"),
        (json!(null), ""),
    ];
    let (mut items, mut messages, mut before) = (vec![said("user", "Hi")], vec![said("user", "Hi")], String::new());
    for (round, (thought, (output, text))) in thoughts.into_iter().zip(outputs).enumerate() {
        let (id, late) = (format!("call_{round}"), said("developer", format!("Round {round}.")));
        items.extend([
            with(thought, json!({"type": "reasoning", "id": "rs_1"})),
            said("assistant", json!([{"type": "output_text", "text": "Wait.", "annotations": []}])),
            json!({"type": "web_search_call", "id": "ws_1"}),
            json!({"type": "function_call", "call_id": id, "name": "weather", "arguments": arguments, "namespace": null}),
            json!({"type": "function_call_output", "call_id": id, "output": output, "is_error": true}),
            late.clone(),
        ]);
        let call = json!({"id": id, "function": {"name": "weather", "arguments": arguments}});
        messages.extend([
            json!({"role": "assistant", "reasoning": "Hmm.", "content": "Wait.", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": id, "content": text}),
            late,
        ]);
        let chat = json!({"messages": messages, "tools": [weather_function()]});
        let after = prompt(&server, &chat);
        assert!(after.strip_prefix(&before).unwrap().contains(&format!("{THOUGHT}Wait.{ROME}")), "{after}");
        before = after;
        assert_same_prompt(&server, offer(json!({"input": items})), chat);
    }
}

#[test]
fn tools_that_a_search_found_are_offered_once() {
    let server = agent(&[]);
    let found =
        json!({"type": "additional_tools", "tools": [{"type": "namespace", "name": "sky", "tools": [weather()]}]});
    let flat = with(weather(), json!({"name": "sky__weather"}));
    let chat = json!({"messages": [said("user", "Hi")], "tools": [flat]});
    assert_same_prompt(&server, json!({"input": [found, found, said("user", "Hi")]}), chat);
}

#[test]
fn nulls_and_unknown_keys_change_nothing() {
    let optional = "model instructions previous_response_id tools tool_choice parallel_tool_calls reasoning text \
        include store stream metadata background conversation prompt temperature top_p top_logprobs truncation";
    let nulls = optional.split(' ').map(|key| (key, Value::Null)).collect();
    let unknown = json!({
        "client_metadata": {"a": 1}, "prompt_cache_key": "k", "reasoning": {"effort": null, "summary": "auto"},
        "text": {"verbosity": "low", "format": null}, "include": ["other"], "background": false,
        "input": [{"type": "message", "id": "m", "role": "user", "content": "Hi", "phase": null, "other": 1}],
    });
    let server = agent(&[]);
    for extra in [nulls, unknown] {
        assert_same_prompt(&server, with(json!({"input": "Hi"}), extra), json!({"messages": [said("user", "Hi")]}));
    }
}

#[test]
fn a_bad_field_is_a_400_that_names_it() {
    let server = Server::start(&["greeter"]);
    let grammar = json!({"type": "grammar", "syntax": "gbnf", "definition": "a"});
    for (param, extra) in [
        ("input", json!({"input": null})),
        ("input", json!({"input": []})),
        ("input", json!({"input": 5})),
        ("input[0]", json!({"input": ["Hi"]})),
        ("input[0].role", json!({"input": [{"content": "Hi"}]})),
        ("input[0].content[0]", json!({"input": [said("user", json!([{"type": "input_image", "image_url": "x"}]))]})),
        ("input[0].name", json!({"input": [{"type": "function_call"}]})),
        ("input[0].id", json!({"input": [{"type": "item_reference", "id": "msg_0"}]})),
        ("tools", json!({"tools": [weather(), weather()]})),
        ("tools[0].tools[0].name", json!({"tools": [{"type": "namespace", "name": "a", "tools": [{}]}]})),
        ("tools[0].format.syntax", json!({"tools": [{"type": "custom", "name": "a", "format": grammar}]})),
        ("tool_choice", json!({"tool_choice": {"type": "web_search"}})),
        ("tool_choice", json!({"tool_choice": {"type": "function", "name": "absent"}})),
        ("reasoning.effort", json!({"reasoning": {"effort": "some"}})),
        ("text.format.schema", json!({"text": {"format": {"type": "json_schema"}}})),
        ("text.format", json!({"text": {"format": {"type": "json_schema", "schema": {"$dynamicRef": "#a"}}}})),
        ("max_output_tokens", json!({"max_output_tokens": -2})),
        ("conversation", json!({"conversation": "conv_1"})),
    ] {
        let response = server.post(RESPONSES, &offer(extra));
        let error = &response.json()["error"];
        assert_eq!((response.status, error["param"].as_str()), (400, Some(param)), "{error}");
    }
}

#[test]
fn codex_hears_of_an_overflow_and_of_the_models_in_its_own_forms() {
    let server = Server::start(&["greeter", "--context", "32"]);
    let events = events(&server, &json!({"input": "a".repeat(40)}));
    assert_eq!(outline(&events), "created failed");
    assert_eq!(events[1]["response"]["error"]["code"], "context_length_exceeded");
    assert_eq!(server.get("/v1/models?client_version=0.177.3", &[]).json()["models"], json!([]));
}

#[test]
fn responses_that_wait_for_another_process_s_lock_hold_up_no_other_request() {
    let home = home();
    let path = home.path().join("responses.sqlite3");
    let server = Server::start_in(home, |command| command.arg("greeter"));
    let first = server.ask(RESPONSES, &json!({"input": "Hi"}));
    let other = rusqlite::Connection::open(path).unwrap();
    other.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let next = json!({"input": "Hi", "previous_response_id": first["id"]});
    let waiting = Vec::from_iter((0..16).map(|_| server.open(RESPONSES, &next)));
    // Had this waited for them, they would have given up by now.
    server.ask(CHAT, &hi(json!({})));
    drop(other);
    for mut connection in waiting {
        assert_eq!(connection.text_to("HTTP/1.1").trim(), "HTTP/1.1 200 OK");
    }
}

//! Tools and reasoning in chat completions.

use serde_json::{Value, json};

use crate::dialect::{OSLO, ROME, THOUGHT, agent, weather_function};
use crate::harness::{CHAT, Server, content, hi, with};

fn offer(extra: Value) -> Value {
    with(hi(json!({"tools": [weather_function()]})), extra)
}

/// The prompt that a request makes.
pub fn prompt(server: &Server, request: &Value) -> String {
    server.ask("/detokenize", &server.ask("/tokenize", request))["prompt"].as_str().unwrap().into()
}

/// Every order of a thought, a text and a call, each with the script that plays it.
pub fn orders() -> impl Iterator<Item = ([usize; 3], Server)> {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    orders.into_iter().map(|order| (order, agent(&order.map(|block| [THOUGHT, "Wait.", ROME][block]))))
}

/// Adds a delta to a message as OpenAI's SDKs do: strings are joined, and items are matched by their `index`.
fn accumulate(sum: &mut Value, delta: &Value) {
    match (sum, delta) {
        (Value::String(sum), Value::String(delta)) => *sum += delta,
        (sum, Value::Object(fields)) => {
            fields.iter().filter(|(key, _)| *key != "index").for_each(|(key, delta)| accumulate(&mut sum[key], delta));
        }
        (sum, Value::Array(items)) => {
            for item in items {
                let mut list = sum.as_array().cloned().unwrap_or_default();
                let index = item["index"].as_u64().unwrap() as usize;
                list.resize(list.len().max(index + 1), Value::Null);
                accumulate(&mut list[index], item);
                *sum = list.into();
            }
        }
        (sum, delta) => *sum = delta.clone(),
    }
}

/// The message and finish reason of a reply, which must be the same when it is streamed.
fn both_ways(server: &Server, request: &Value) -> (Value, String) {
    let request = with(request.clone(), json!({"seed": 1}));
    let choice = server.ask(CHAT, &request)["choices"][0].take();
    let chunks = server.stream(CHAT, &request);
    let mut sum = json!({"refusal": null});
    chunks.iter().for_each(|chunk| accumulate(&mut sum, &chunk["choices"][0]["delta"]));
    if choice["message"]["content"].is_null() && sum["content"] == "" {
        sum["content"] = Value::Null;
    }
    assert_eq!(sum, choice["message"]);
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], choice["finish_reason"]);
    (sum, choice["finish_reason"].as_str().unwrap().into())
}

#[test]
fn two_calls_to_one_tool_have_their_own_indexes_and_ids_and_stream_their_arguments() {
    let server = agent(&[OSLO[0], OSLO[1], ROME]);
    let chunks = server.stream(CHAT, &offer(json!({})));
    let pieces: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    let [first, second] = [0, 1].map(|index| *pieces.iter().find(|piece| piece["index"] == index).unwrap());
    for head in [first, second] {
        assert_eq!([&head["type"], &head["function"]["name"]], ["function", "weather"]);
    }
    assert_ne!(first["id"].as_str().unwrap(), second["id"].as_str().unwrap());
    assert_eq!(pieces[1]["function"]["arguments"], r#"{"z": "Os"#);

    let (message, reason) = both_ways(&server, &offer(json!({})));
    assert_eq!((&message["content"], &*reason), (&Value::Null, "tool_calls"));
    let arguments = [0, 1].map(|index| &message["tool_calls"][index]["function"]["arguments"]);
    assert_eq!(arguments, [r#"{"z": "Oslo", "a": 1}"#, r#"{"z": "Rome", "a": 2}"#]);
}

#[test]
fn reasoning_text_and_a_call_come_apart_in_every_order() {
    for (order, server) in orders() {
        let (message, reason) = both_ways(&server, &offer(json!({})));
        let parts = ["/reasoning_content", "/reasoning", "/content", "/tool_calls/0/function/name"];
        assert_eq!(parts.map(|part| message.pointer(part).unwrap()), ["Hmm.", "Hmm.", "Wait.", "weather"], "{order:?}");
        assert_eq!(reason, "tool_calls");
    }
}

#[test]
fn a_call_that_the_limit_cuts_ends_as_length_and_can_be_replayed() {
    let server = agent(&OSLO);
    let (message, reason) = both_ways(&server, &offer(json!({"max_tokens": 1})));
    assert_eq!((&message["tool_calls"][0]["function"]["arguments"], &*reason), (&json!(r#"{"z": "Os"#), "length"));
    let go_on = json!({"role": "user", "content": "Go on."});
    assert_eq!(both_ways(&server, &offer(json!({"messages": [go_on, message, go_on]}))).1, "tool_calls");
}

#[test]
fn the_choice_of_tool_decides_which_calls_are_made() {
    let calls = |server: &Server, extra: Value| {
        let (message, _) = both_ways(server, &offer(extra));
        let names = message["tool_calls"].as_array().into_iter().flatten().map(|call| call["function"]["name"].clone());
        names.collect::<Vec<_>>()
    };
    let eager = agent(&[OSLO[0], OSLO[1], ROME]);
    assert_eq!(calls(&eager, json!({"tool_choice": "auto"})), ["weather", "weather"]);
    assert_eq!(calls(&eager, json!({"parallel_tool_calls": false})), ["weather"]);
    assert!(calls(&eager, json!({"tool_choice": "none", "max_tokens": 9})).is_empty());

    // This one would rather talk, and the bias keeps it from white space.
    let talker = agent(&["No."]);
    let [clock, bell] = ["clock", "bell"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let with_choice = |choice: Value| {
        let bias = json!({"9": -9, "10": -9, "13": -9, "32": -9});
        let fields =
            json!({"tools": [clock, bell], "parallel_tool_calls": false, "logit_bias": bias, "max_tokens": 200});
        calls(&talker, with(fields, json!({"tool_choice": choice, "reasoning_effort": "none"})))
    };
    let allowed = |mode| json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [clock]}});
    assert_eq!(with_choice(json!("required")).len(), 1);
    assert_eq!(with_choice(clock.clone()), ["clock"]);
    assert_eq!(with_choice(bell.clone()), ["bell"]);
    assert_eq!(with_choice(allowed("required")), ["clock"]);
    assert!(with_choice(allowed("auto")).is_empty());
}

#[test]
fn a_custom_tool_takes_free_text_and_its_call_is_replayed() {
    let call = "<tool_call>\n{\"name\": \"note\", \"arguments\": {\"input\": \"a \\\"b\\\"\\n\"}}\n</tool_call>";
    let server = agent(&[call]);
    let tools = json!({"tools": [{"type": "custom", "custom": {"name": "note", "format": {"type": "text"}}}]});
    let (message, _) = both_ways(&server, &hi(tools.clone()));
    assert_eq!(message["tool_calls"][0]["custom"], json!({"name": "note", "input": "a \"b\"\n"}));
    assert!(prompt(&server, &with(tools, json!({"messages": [message]}))).contains(call));
}

#[test]
fn the_older_functions_get_a_function_call() {
    let server = agent(&[ROME, OSLO[0], OSLO[1]]);
    let functions = json!({"functions": [weather_function()["function"]]});
    let (message, reason) = both_ways(&server, &hi(functions.clone()));
    assert_eq!(message["function_call"], json!({"name": "weather", "arguments": r#"{"z": "Rome", "a": 2}"#}));
    assert_eq!((message.get("tool_calls"), &*reason), (None, "function_call"));
    let history = json!({"messages": [message, {"role": "function", "name": "weather", "content": "Hot"}]});
    assert!(prompt(&server, &with(functions, history)).contains(&format!("{ROME}<|im_end|><|im_start|>tool\nHot")));
}

#[test]
fn reasoning_is_replayed_under_either_name_and_switched_off_in_any_spelling() {
    let server = agent(&[]);
    for key in ["reasoning_content", "reasoning"] {
        let history = json!({"messages": [{"role": "assistant", "content": null, key: "Hmm."}]});
        assert!(prompt(&server, &history).contains(THOUGHT), "{key}");
    }
    let is_off = |extra| prompt(&server, &hi(extra)).ends_with("<think></think>");
    assert!(!is_off(json!({})) && !is_off(json!({"reasoning_effort": "high"})));
    for off in [
        json!({"reasoning_effort": "none"}),
        json!({"reasoning": {"effort": "none"}}),
        json!({"reasoning": {"enabled": false}}),
        json!({"thinking": {"type": "disabled"}}),
        json!({"enable_thinking": false}),
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
    ] {
        assert!(is_off(off.clone()), "{off}");
    }
}

#[test]
fn a_budget_closes_the_reasoning_and_its_tokens_are_counted() {
    let server = agent(&["<think>", "One", " two", " three", " four", "</think>", "Five."]);
    let free = server.ask(CHAT, &hi(json!({"reasoning_budget": -1})));
    assert_eq!(
        (free["choices"][0]["message"]["reasoning"].as_str(), content(&free)),
        (Some("One two three four"), "Five.")
    );
    assert_eq!(free["usage"]["completion_tokens_details"]["reasoning_tokens"], 6);
    for budget in [
        json!({"reasoning_budget": 2}),
        json!({"reasoning": {"max_tokens": 2}}),
        json!({"thinking": {"type": "enabled", "budget_tokens": 2}}),
        json!({"thinking_token_budget": 2}),
    ] {
        let (message, reason) = both_ways(&server, &with(hi(json!({"max_tokens": 40})), budget));
        assert_eq!([&message["reasoning"], &message["content"]], ["One two", "Five."]);
        assert_eq!(reason, "stop");
    }
}

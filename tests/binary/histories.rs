//! One agent's history in each dialect, as it is and with each of its fields changed in turn.

use serde_json::{Value, json};

use crate::dialect::{DIALECTS, Dialect, agent, weather_function, weather_schema};
use crate::harness::{Server, with};

/// Objects under these keys are the client's own data, in which every key and `null` counts.
const OPAQUE: [&str; 4] = ["parameters", "input_schema", "arguments", "input"];

fn history(dialect: Dialect) -> Value {
    let (arguments, text) = (json!({"z": "Oslo", "a": 1}), |text| json!({"type": "text", "text": text}));
    let turn = |role, content: Value| json!({"role": role, "content": content});
    let (system, question, late) =
        (turn("system", json!("Be brief.")), turn("user", json!([text("Cold?")])), turn("system", json!("Hurry.")));
    match dialect {
        Dialect::Chat => json!({
            "tools": [weather_function()], "tool_choice": "auto", "response_format": {"type": "text"},
            "messages": [system, question, {
                "role": "assistant", "content": "Wait.", "reasoning_content": "Hmm.",
                "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": arguments.to_string()}}],
            }, {"role": "tool", "tool_call_id": "c1", "content": "-3"}, late],
        }),
        Dialect::Responses => json!({
            "tools": [with(weather_function()["function"].take(), json!({"type": "function"}))],
            "instructions": "Be brief.", "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}},
            "input": [
                question,
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
                turn("assistant", json!([{"type": "output_text", "text": "Wait."}])),
                {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments.to_string()},
                {"type": "function_call_output", "call_id": "c1", "output": "-3"},
                late,
            ],
        }),
        Dialect::Anthropic => json!({
            "tools": [{"name": "weather", "description": "<é&", "input_schema": weather_schema()}],
            "tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}, "output_config": {"effort": "low"},
            "system": [text("Be "), text("brief.")],
            "messages": [question, turn("assistant", json!([
                {"type": "thinking", "thinking": "Hmm.", "signature": "any"},
                text("Wait."),
                {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments},
            ])), turn("user", json!([{"type": "tool_result", "tool_use_id": "c1", "content": [text("-3")]}])), late],
        }),
        Dialect::Ollama => json!({"tools": [weather_function()], "think": true, "messages": [system, question, {
            "role": "assistant", "content": "Wait.", "thinking": "Hmm.",
            "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
        }, {"role": "tool", "tool_name": "weather", "content": "-3"}, late]}),
    }
}

/// The pointer of `value`, which lies at `at`, and those of all that the dialect reads within it.
fn places(value: &Value, at: &str) -> Vec<String> {
    let inner: Vec<_> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(fields) if !is_opaque(at) => fields.iter().map(|(key, item)| (key.clone(), item)).collect(),
        _ => Vec::new(),
    };
    let inner = inner.into_iter().flat_map(|(key, item)| places(item, &format!("{at}/{key}")));
    [at.to_owned()].into_iter().chain(inner).collect()
}

fn is_opaque(at: &str) -> bool {
    at.rsplit('/').next().is_some_and(|key| OPAQUE.contains(&key))
}

/// The text of `tokens` tokens and the prompt's length, or else the words of the 400.
fn outcome(server: &Server, dialect: Dialect, request: Value, tokens: usize) -> Result<(String, u64), String> {
    let request = dialect.limited(with(request, json!({"stream": false, "store": false})), tokens);
    let response = server.post(dialect.path(), &request);
    // To Ollama, a request without messages only loads the model.
    if response.status == 400 || response.json()["done_reason"] == "load" {
        return Err(response.json()["error"].to_string());
    }
    assert_eq!(response.status, 200, "{request}: {}", response.text);
    let gist = dialect.gist(&[response.json()]);
    Ok((gist.text, gist.prompt_tokens))
}

/// What the history gives once the value at `at` has been edited.
fn edited(server: &Server, dialect: Dialect, at: &str, edit: impl FnOnce(&mut Value)) -> Result<(String, u64), String> {
    let mut request = history(dialect);
    edit(request.pointer_mut(at).unwrap());
    outcome(server, dialect, request, 1)
}

#[test]
fn an_agents_history_gives_equal_tokens_in_every_dialect() {
    let server = agent(&[]);
    let prompt = server.ask("/detokenize", &server.ask("/tokenize", &history(Dialect::Chat)))["prompt"].to_string();
    for part in ["<é&", r#"\"z\": \"Oslo\", \"a\": 1"#, "Be brief.", "<think>Hmm.</think>Wait.", "-3", "Hurry."] {
        assert!(prompt.contains(part), "{part} in {prompt}");
    }
    let replies = DIALECTS.map(|dialect| outcome(&server, dialect, history(dialect), 24).unwrap());
    assert!(replies.iter().all(|reply| *reply == replies[0]), "{replies:?}");
}

#[test]
fn at_any_level_null_is_a_field_left_out_and_an_unknown_key_is_ignored() {
    let server = agent(&[]);
    for dialect in DIALECTS {
        let (request, plain) = (history(dialect), edited(&server, dialect, "", |_| {}).unwrap());
        for at in places(&request, "").iter().filter(|at| !is_opaque(at)) {
            let Some(fields) = request.pointer(at).unwrap().as_object() else { continue };
            let unknown = edited(&server, dialect, at, |object| object["unheard_of"] = json!({"a": [1]}));
            assert_eq!(unknown.as_ref(), Ok(&plain), "{dialect:?} {at}");
            for key in fields.keys() {
                let null = edited(&server, dialect, at, |object| object[key] = Value::Null);
                let absent = edited(&server, dialect, at, |object| drop(object.as_object_mut().unwrap().remove(key)));
                assert_eq!(null, absent, "{dialect:?} {at}/{key}");
            }
        }
    }
}

#[test]
fn a_value_of_the_wrong_type_is_served_or_refused_by_its_field() {
    let server = agent(&[]);
    for dialect in DIALECTS {
        for at in &places(&history(dialect), "")[1..] {
            let Err(refusal) = edited(&server, dialect, at, |value| *value = json!(-7.5)) else { continue };
            let field = at.split('/').nth(1).unwrap();
            assert!(refusal.contains(&format!("`{field}")), "{dialect:?} {at}: {refusal}");
        }
    }
}

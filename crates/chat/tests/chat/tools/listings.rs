//! Templates that offer tools in a way of their own, or leave it to the caller to write the calls.

use super::*;

const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tools }}|{% endfor %}";
const LISTS: &str = "{{ tools | map(attribute='function.name') | join(' ') if tools }}";

/// A question, two calls and their results.
fn exchanged() -> Conversation {
    let mut conversation = asking();
    let calls = calling(&[("edit", json!({"text": "<|tool_call_end|>", "count": 1})), ("edit_all", json!({}))]);
    conversation.messages.extend([calls, Message::new(Role::Tool, "A"), Message::new(Role::Tool, "B")]);
    conversation
}

#[test]
fn calls_that_a_template_leaves_out_are_replayed_in_the_format_that_the_tokenizer_has() {
    let chat = with_markers(&format!("{LISTS}{TURNS}"), sample("lfm2").markers);
    assert_eq!(chat.tool_format(), Some("lfm2"));
    let calls = r#"<|tool_call_start|>[edit(text="<|tool_call_end|>", count=1), edit_all()]<|tool_call_end|>"#;
    let expected = format!("edit edit_alluser: {QUESTION}|assistant: {calls}|tool: A|tool: B|");
    assert_eq!(chat.render(&exchanged()).unwrap(), expected);
    let tokens = chat.encode(&exchanged()).unwrap();
    assert_eq!(tokens.into_iter().filter(|&token| chat.is_control(token)).count(), 2);
}

#[test]
fn the_format_is_the_one_that_the_prompt_asks_for() {
    for (instruction, format) in [
        ("Call within <tool_call></tool_call>.", "hermes"),
        ("Write <|tool_call|> and a list.", "granite-3"),
        ("Call them as you like.", "unknown"),
    ] {
        let chat = with_template("byte_level", &format!("{LISTS}{instruction}{TURNS}"));
        assert_eq!(chat.tool_format(), Some(format));
        assert_eq!(chat.render(&asking()).unwrap().contains("TOOL_NAME"), format == "unknown");
    }
}

#[test]
fn a_template_that_shows_no_conversation_has_no_known_format() {
    assert_eq!(with_template("byte_level", "{{ messages[-1].content }}").tool_format(), Some("unknown"));
}

#[test]
fn tools_reach_a_variable_or_a_field_of_another_name() {
    let users = TURNS.replace("m.role", "'user' if m.role == 'tool' else m.role");
    let chat =
        with_template("byte_level", &format!("{}<tool_call></tool_call>{users}", LISTS.replace("tools", "xml_tools")));
    let prompt = chat.render(&exchanged()).unwrap();
    assert_eq!(chat.tool_format(), Some("hermes"));
    assert!(
        prompt.starts_with("edit edit_all<") && prompt.contains("</tool_call>|user: <tool_response>\nA"),
        "{prompt}"
    );

    let chat = with_markers(TURNS, sample("phi-4").markers);
    let prompt = chat.render(&exchanged()).unwrap();
    assert_eq!(chat.tool_format(), Some("phi-4"));
    assert!(prompt.starts_with(r#"system: [{"name": "edit", "parameters": {"#), "{prompt}");
    assert!(prompt.ends_with(r#"{"name": "edit_all", "arguments": {}}]<|/tool_call|>|tool: A|tool: B|"#), "{prompt}");
}

#[test]
fn ids_that_stand_for_the_name_count_the_calls_of_the_whole_conversation() {
    let chat = with_template(
        "byte_level",
        &sample("kimi-k2").template().replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"),
    );
    let mut conversation = exchanged();
    conversation.messages.extend_from_within(1..);
    let prompt = chat.render(&conversation).unwrap();
    for id in ["functions.edit:0", "functions.edit_all:1", "functions.edit:2", "functions.edit_all:3"] {
        assert_eq!(prompt.matches(id).count(), 2, "{prompt}");
    }
}

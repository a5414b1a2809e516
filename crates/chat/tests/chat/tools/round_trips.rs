//! What a template writes for a call, its parser reads back and its grammar accepts.

use proptest::prelude::*;
use proptest::sample::select;

use super::grammars::Judge;
use super::*;

/// White space, JSON's own characters, text that looks like another type, and parts of every format's markup.
const PIECES: [&str; 26] = [
    "\n",
    "\t",
    " ",
    "\r\n",
    "\"",
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "]",
    ",",
    ":",
    "007",
    "null",
    "true",
    "x += 2",
    "é",
    "🎼",
    "<",
    "</",
    "```",
    "\u{1}",
    "<tool_call>",
    "</parameter>",
    "</arg_value>",
];

/// The first pieces, which spell no marker and need no `\u` escape.
const UNMARKED: usize = 22;

fn calls(pieces: usize, parallel: bool) -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let text = prop::collection::vec(select(&PIECES[..pieces]), 0..8).prop_map(|pieces| json!(pieces.concat()));
    let marks = prop_oneof![Just(Value::Null), prop::collection::vec(-9..99, 0..3).prop_map(Value::from)];
    let place =
        (select(&["line", "lines"][..]), -8..8).prop_map(|(unit, at)| json!({"unit": unit, "at": f64::from(at) / 4.0}));
    let optional = |values: BoxedStrategy<Value>| prop::option::of(values);
    let values = [
        text.prop_map(Some).boxed(),
        optional((-999..999).prop_map(Value::from).boxed()).boxed(),
        optional(marks.boxed()).boxed(),
        optional(place.boxed()).boxed(),
        optional(any::<bool>().prop_map(Value::from).boxed()).boxed(),
    ];
    let edit = values.prop_map(|values| {
        let fields = ["text", "count", "marks", "place", "force"].into_iter().zip(values);
        ("edit", Value::Object(fields.filter_map(|(key, value)| Some((key.into(), value?))).collect()))
    });
    prop::collection::vec(prop_oneof![4 => edit, 1 => Just(("edit_all", json!({})))], 1..if parallel { 4 } else { 2 })
}

pub fn assert_calls_parse_back(chat: &Chat, sample: &Sample, cases: u32) {
    let asked = without_reasoning(asking());
    let layout = layout(chat, &asked);
    let config = Config { cases, ..seeded() };
    proptest!(config, |(calls in calls(PIECES.len(), sample.parallel), cuts in prop::collection::vec(any::<Index>(), 0..40))| {
        let text = written(chat, sample, &asked, &calls);
        let blocks = blocks(&layout, cut_at(&text, &cuts), false);
        let parsed: Vec<_> = blocks.iter().map(|(name, json)| (name.as_str(), ToolCall::parse_arguments(json))).collect();
        assert_eq!(parsed, calls, "{text}");
    });
}

/// Under each `tool_choice` that has a grammar, and by way of the model's tokens.
pub fn assert_calls_are_accepted(chat: &Chat, sample: &Sample, cases: u32) {
    for (tool_choice, edit) in
        [(ToolChoice::Required, asking().tools.remove(0)), (ToolChoice::Auto, strict("edit", edit_schema()))]
    {
        let mut asked = without_reasoning(Conversation { tool_choice, ..asking() });
        asked.tools[0] = edit;
        let (judge, layout) = (Judge::new(chat, &asked, None).unwrap(), layout(chat, &asked));
        proptest!(Config { cases, ..seeded() }, |(calls in calls(UNMARKED, sample.parallel))| {
            let text = written(chat, sample, &asked, &calls);
            assert_eq!(judge.read(&text), Ok(()), "{text}");
            let mut decoder = Decoder::for_reply(chat.tokenizer(), &layout);
            let pieces: Vec<_> = chat.tokenizer().encode(&text).unwrap().into_iter().map(|id| decoder.push(id)).collect();
            assert_eq!(blocks(&layout, pieces.iter().map(String::as_str), false), blocks(&layout, [&*text], false));
        });
    }
}

#[test]
fn each_format_is_detected_from_its_template() {
    for sample in &FORMATS {
        assert_eq!(model(sample.format).tool_format(), Some(sample.format));
    }
    let constrained = sample("gpt-oss").template().replace(" json", " <|constrain|> json");
    assert_eq!(with_template("byte_level", &constrained).tool_format(), Some("gpt-oss"));
}

#[test]
fn rendered_calls_parse_back_however_they_are_cut() {
    for sample in &FORMATS {
        assert_calls_parse_back(&model(sample.format), sample, 100);
    }
}

#[test]
fn grammars_accept_rendered_calls_whether_markers_are_tokens_or_text() {
    for sample in &FORMATS {
        for markers in [sample.markers, &[]] {
            assert_calls_are_accepted(&with_markers(&sample.template(), markers), sample, 10);
        }
    }
}

#[test]
fn white_space_and_the_order_of_keys_survive() {
    let arguments = json!({"text": "\t\tx += 2\n\n", "count": 1, "force": true});
    for sample in FORMATS.iter().filter(|sample| sample.format != "gemma-4") {
        let chat = model(sample.format);
        let text = written(&chat, sample, &asking(), &[("edit", arguments.clone())]);
        let parsed = ToolCall::parse_arguments(&blocks(&layout(&chat, &asking()), [&*text], false)[0].1);
        assert_eq!(parsed.to_string(), arguments.to_string(), "{text}");
        let prompt = chat.render(&asking()).unwrap();
        assert!(["\"text\"", "a < b & é", "\"count\"", "\"marks\""].map(|key| prompt.find(key).unwrap()).is_sorted());
    }
}

#[test]
fn long_strings_stream_and_a_cut_call_is_not_complete() {
    for sample in &FORMATS {
        let chat = model(sample.format);
        let text = written(&chat, sample, &asking(), &[("edit", json!({"text": "first half, second half"}))]);
        let (start, layout) = (text.split_once("second").unwrap().0, layout(&chat, &asking()));
        let parts = Parser::new(&layout).push(start);
        assert!(
            matches!(&parts[..], [Part::Open(_), Part::Delta(json)] if json.ends_with("first half, ")),
            "{parts:?}"
        );
        assert_eq!(blocks(&layout, [start], true)[0].0, "edit…");
    }
}

#[test]
fn a_free_text_tool_gets_its_input_as_text() {
    let input = "*** Begin \"Patch\"\n\t\\ é 🎼\n";
    let tool = Tool { name: "patch".into(), description: None, input: ToolInput::Text { syntax: None } };
    let asked = Conversation { tools: vec![tool], ..asking() };
    for sample in &FORMATS {
        let chat = model(sample.format);
        let text = written(&chat, sample, &asked, &[("patch", ToolCall::text_arguments(input))]);
        assert_blocks(&layout(&chat, &asked), &text, false, &[("patch", input)]);
    }
    let escaped = r#"<tool_call>{"name": "patch", "arguments": {"input": "\u00e9\ud83c\udfbc\/"}}</tool_call>"#;
    assert_blocks(&layout(&model("hermes"), &asked), escaped, false, &[("patch", "é🎼/")]);
    let listed = r#"{"command": ["a", "b"]}"#;
    for (arguments, input) in [(r#"{"why": "a", "input": "b"}"#, "b"), (r#"{"patch": "b"}"#, "b"), (listed, listed)] {
        let reply = format!(r#"<tool_call>{{"name": "patch", "arguments": {arguments}}}</tool_call>"#);
        assert_blocks(&layout(&model("hermes"), &asked), &reply, false, &[("patch", input)]);
    }
}

//! Calls with the slips that models make. Whatever the slip, a complete call's arguments are a JSON object, no special
//! token reaches prose, and the cuts of the stream change nothing.

use proptest::prelude::*;

use super::*;

const MILK: (&str, &str) = ("note", r#"{"text": "milk"}"#);
const QWEN_MILK: &str = "<tool_call>\n<function=note>\n<parameter=text>\nmilk\n</parameter>\n</function>\n</tool_call>";

fn noting() -> Conversation {
    let tags = json!({"type": "array", "items": {"type": "string"}});
    let properties = json!({"text": {"type": "string"}, "n": {"type": "integer"}, "tags": tags});
    let note = Tool::function("note", None, Some(json!({"type": "object", "properties": properties})));
    Conversation { tools: vec![note, Tool::function("clock", None, None)], ..asking() }
}

/// In a reply, `§` stands for Gemma's mark.
#[track_caller]
fn assert_reads(format: &str, reply: &str, expected: &[(&str, &str)]) {
    assert_blocks(&layout(&model(format), &noting()), &reply.replace('§', r#"<|"|>"#), false, expected);
}

fn qwen(parameters: &str) -> String {
    format!("<tool_call>\n<function=note>\n{parameters}</function>\n</tool_call>")
}

fn gemma(call: &str) -> String {
    format!("<|tool_call>call:{call}<tool_call|>")
}

fn hermes(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"note\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn a_call_in_reasoning_counts_only_if_nothing_else_follows() {
    let chat =
        with_template("byte_level", &format!("{}{{{{ '<think>\n' }}}}{{# </think> #}}", sample("qwen-xml").template()));
    let (layout, saving) = (layout(&chat, &noting()), format!("Saving.\n{QWEN_MILK}"));
    for end in ["", "\n", "\n</think>\n\n"] {
        assert_blocks(&layout, &format!("{saving}{end}"), false, &[("reasoning", "Saving."), MILK]);
    }
    assert_blocks(&layout, &format!("{saving}\n{QWEN_MILK}"), false, &[("reasoning", "Saving."), MILK, MILK]);
    assert_blocks(&layout, &format!("{saving}\n</think>\n\n{QWEN_MILK}"), false, &[("reasoning", &saving), MILK]);
    let drafted = format!("{saving}\nYes, so.");
    assert_blocks(&layout, &format!("{drafted}\n{QWEN_MILK}"), false, &[("reasoning", &drafted), MILK]);
    assert_blocks(
        &layout,
        &format!("{}</think>No.", &saving[..55]),
        false,
        &[("reasoning", &saving[..55]), ("text", "No.")],
    );
    assert_blocks(&layout, &saving, true, &[("reasoning…", &saving)]);
    // Reasoning streams again as soon as it goes on.
    assert!(matches!(Parser::new(&layout).push(&drafted).last(), Some(Part::Delta(text)) if *text == drafted));
}

#[test]
fn a_turn_that_ends_in_reasoning_soon_after_a_call_gives_one_that_is_refused() {
    let (layout, call) = (layout(&model("hermes"), &noting()), hermes(MILK.1));
    let (thought, refused) =
        (format!("{call}\nNow I wait."), format!(r#"{{"text": {{}}, "invalid_json": {}}}"#, json!(call)));
    assert_blocks(&layout, &format!("<think>{thought}"), false, &[("reasoning", &thought), ("note", &refused)]);
    assert_blocks(&layout, &format!("<think>{thought}"), true, &[("reasoning…", &thought)]);
    assert_blocks(&layout, &format!("<think>{thought}</think>No."), false, &[("reasoning", &thought), ("text", "No.")]);
    for thought in [thought + &" Or not.".repeat(50), format!("Like `{call}`, say."), "I use <tool_call> tags.".into()]
    {
        assert_blocks(&layout, &format!("<think>{thought}"), false, &[("reasoning…", &thought)]);
    }
}

#[test]
fn a_slipped_call_within_a_line_is_read_if_a_new_sentence_follows() {
    let call = r#"<tool_call>{"arguments": {"text": "milk"}, "name": "note"}</tool_call>"#;
    for (format, call) in [("hermes", call), ("mistral", r#"[TOOL_CALLS]note{"text": "milk"}"#)] {
        for gap in [" ", "\n"] {
            assert_reads(
                format,
                &format!("Saving: {call}{gap}Done."),
                &[("text", "Saving: "), MILK, ("text", "Done.")],
            );
        }
        for prose in [
            format!("Write {call} to save it."),
            format!("Write {call}. That saves it."),
            format!("With {call}, I save it."),
            format!("So:\n```\n{call}\nDone.\n```"),
            format!("Saving: {} Done.", call.replace("note", "other")),
        ] {
            assert_reads(format, &prose, &[("text", &prose)]);
        }
    }
}

#[test]
fn a_namespace_before_an_offered_tool_is_dropped() {
    let call = hermes(MILK.1).replace("note", "functions.note");
    for call in [&call, &call.replace('"', "'")] {
        assert_reads("hermes", call, &[MILK]);
    }
    assert_reads("qwen-xml", &QWEN_MILK.replace("note", "functions.note"), &[MILK]);
    assert_reads("hermes", &call.replace("note", "other"), &[("functions.other", MILK.1)]);
    let mut both = noting();
    both.tools.push(Tool::function("functions.note", None, None));
    assert_blocks(&layout(&model("hermes"), &both), &call, false, &[("functions.note", MILK.1)]);
}

#[test]
fn a_string_without_its_last_mark_ends_with_the_reply_unless_it_could_end_sooner() {
    assert_reads("gemma-4", &gemma("note{text:§milk}"), &[MILK]);
    assert_reads("gemma-4", &gemma("note{n:2,text:§{a}, b: c}"), &[("note", r#"{"n": 2, "text": "{a}, b: c"}"#)]);
    assert_reads("gemma-4", &gemma("note{text:§}<tool_call|>§}"), &[("note", r#"{"text": "}<tool_call|>"}"#)]);
    for call in ["note{text:§milk,n:2}", "note{tags:[§a,b]}"] {
        let reply = gemma(call).replace('§', r#"<|"|>"#);
        let blocks = blocks(&layout(&model("gemma-4"), &noting()), [&*reply], false);
        assert!(ToolCall::parse_arguments(&blocks[0].1)["invalid_json"].is_string(), "{blocks:?}");
    }
}

#[test]
fn cdata_holds_any_markup() {
    let call = |value: &str| format!(r#"<function name="note"><param name="text">{value}</function>"#);
    for (value, text) in [
        ("<![CDATA[a</param></function>\n]]></param>", "a</param></function>\n"),
        ("<![CDATA[<![CDATA[a[b[0]]>c]]>]]></param>", "<![CDATA[a[b[0]]>c]]>"),
        ("<![CDATA[]]></param>", ""),
        ("<![CDATA[milk]]>\n</param>", "milk"),
        ("<![CDATA[<param>]]>", "<param>"),
        ("<b>\n</b></param>", "<b>\n</b>"),
    ] {
        assert_reads("minicpm-5", &call(value), &[("note", &format!("{{\"text\": {}}}", json!(text)))]);
    }
    let blocks = blocks(&layout(&model("minicpm-5"), &noting()), [&*call("<![CDATA[milk</param>")], false);
    assert_eq!(ToolCall::parse_arguments(&blocks[0].1), json!({"text": {}, "invalid_json": ""}));
}

#[test]
fn a_tag_may_be_dropped_or_doubled() {
    for (parameters, expected) in [
        ("<parameter=text>\nmilk\n", MILK.1),
        ("<parameter=text>\nmilk\n<parameter=n>\n2\n</parameter>\n", r#"{"text": "milk", "n": 2}"#),
        ("<parameter=n>\nNone\n</parameter>\n", r#"{"n": null}"#),
        ("<parameter=text>\nmilk\n</parameter>\n<parameter=n>\n\n</parameter>\n", MILK.1),
        ("<parameter=n>\n</parameter>\n", "{}"),
        ("<parameter=n>\n2\n</parameter>\n</parameter>\n", r#"{"n": 2}"#),
        ("<parameter=text>\n<parameter=text>\nmilk\n</parameter>\n", MILK.1),
        ("<parameter=\"text\">\nmilk\n</parameter>\n", MILK.1),
        ("<parameter=text\nmilk\n</parameter>\n", MILK.1),
        ("<parameter=tags>\n['a', \"b\",]\n</parameter>\n", r#"{"tags": ["a", "b"]}"#),
        ("{\"text\": \"milk\"}\n", MILK.1),
    ] {
        assert_reads("qwen-xml", &qwen(parameters), &[("note", expected)]);
    }
    assert_reads("qwen-xml", &qwen("<parameter=text>\n<p></p>\n"), &[("note", r#"{"text": "<p></p>"}"#)]);
    assert_reads("qwen-xml", "<function=clock>\n</function>\n</tool_call>", &[("clock", "{}")]);
    assert_reads("glm", "<tool_call>note<arg_key>text</arg_key>milk</arg_value></tool_call>", &[MILK]);
    let invoke = "<｜DSML｜invoke name=\"note\">\n<｜DSML｜parameter name=\"text\" string=\"true\">milk</｜DSML｜parameter>\n\
        </｜DSML｜invoke>";
    for reply in [invoke.into(), format!("{invoke}\n</｜DSML｜tool_calls>"), invoke.replace(" string=\"true\"", "")] {
        assert_reads("deepseek-4", &format!("On it.\n\n{reply}"), &[("text", "On it."), MILK]);
    }
}

#[test]
fn a_tag_may_be_misspelled() {
    let both = [("note", r#"{"text": "milk", "n": 2}"#)];
    for close in ["<parameter>", "</parameter"] {
        assert_reads("qwen-xml", &qwen(&format!("<parameter=text>\nmilk\n{close}\n")), &[MILK]);
        let parameters = format!("<parameter=text>\nmilk\n{close}\n<parameter=n>\n2\n{close}\n");
        assert_reads("qwen-xml", &qwen(&parameters), &both);
    }
    for (usual, slip) in [("=note", " note"), ("=note", " name=\"note\""), ("=text", " text")] {
        assert_reads("qwen-xml", &QWEN_MILK.replace(usual, slip), &[MILK]);
    }
    assert_reads("glm", "<tool_call>note<arg_key>text</arg_key><arg_value>milk</arg_key></tool_call>", &[MILK]);
    for parameter in [
        r#"<｜DSML｜parameter string="true" name="text">milk</｜DSML｜parameter>"#,
        r#"<｜DSML｜parameter name="text" type="string">milk</｜DSML｜parameter>"#,
        r#"<parameter name="text" string="true">milk</parameter>"#,
    ] {
        let reply = format!("<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"note\">\n{parameter}\n</｜DSML｜invoke>");
        assert_reads("deepseek-4", &reply, &[MILK]);
    }
    assert_reads("qwen-xml", &QWEN_MILK.replace("</tool_call>", "<tool_call>"), &[MILK]);
}

#[test]
fn a_tool_that_takes_nothing_needs_only_its_name() {
    for (format, reply) in [
        ("gemma-4", "<|tool_call>call:clock<tool_call|>"),
        ("mistral", "[TOOL_CALLS]clock"),
        ("glm", "<tool_call>clock"),
        ("minimax-m2", "<minimax:tool_call>\n<invoke name=\"clock\"/>\n</minimax:tool_call>"),
    ] {
        assert_reads(format, reply, &[("clock", "{}")]);
    }
}

#[test]
fn markup_beside_words_is_a_call_if_it_ends_the_reply() {
    let reversed = r#"<tool_call>{"arguments": {"text": "milk"}, "name": "note"}"#;
    assert_reads("hermes", &format!("Saving: {reversed}"), &[("text", "Saving: "), MILK]);
    assert_reads("mistral", r#"Saving: [TOOL_CALLS]note{"text": "milk"}"#, &[("text", "Saving: "), MILK]);
    let refused = |unread: &str| format!(r#"{{"text": {{}}, "invalid_json": "<tool_call>{unread}"}}"#);
    assert_reads("hermes", "<tool_call>I want a note</tool_call>", &[("note", &refused("I want a note"))]);
    assert_reads("hermes", "So: <tool_call>{note}</tool_call>", &[("text", "So: "), ("note", &refused("{note}"))]);
    for prose in [
        "<tool_call>I want a note</tool_call> is no call.",
        "Write\n<tool_call>\nyour call\n</tool_call>",
        &format!("So:\n```\n{reversed}\n```"),
    ] {
        assert_reads("hermes", prose, &[("text", prose)]);
    }
    let mention = "I use <tool_call>{…} now.";
    assert_reads("hermes", &format!("{mention}\n{}", hermes(MILK.1)), &[("text", mention), MILK]);
}

#[test]
fn tags_within_a_value_or_in_prose_stay_text() {
    for value in [
        "a\n<parameter name=\"n\">b",
        "a\n<parameter>",
        "a\n</function>\n</tool_call>\nb",
        "a\n<parameter=other>\nb",
        "a <parameter=n> b",
        "a\n</parameter>\nb",
    ] {
        let reply = qwen(&format!("<parameter=text>\n{value}\n</parameter>\n"));
        assert_reads("qwen-xml", &reply, &[("note", &format!("{{\"text\": {}}}", json!(value)))]);
    }
    let bare = r#"{"name": "note", "arguments": {"text": "milk"}}"#;
    for (format, prose) in [
        ("qwen-xml", "Write <function=clock></function> to call it."),
        ("qwen-xml", "So:\n```\n<function=clock>\n</function>\n</tool_call>\n```"),
        ("hermes", bare),
        ("hermes", &format!("```json\n{bare}\n```")),
        ("hermes", "Write <tool_call>...</tool_call>\nand <think> or </think>."),
        ("hermes", "<tool_call> is the tag."),
        ("gpt-oss", "Between <|channel|> and <|message|> stands a note."),
        ("olmo-3", "I call note(text=\"milk\") next, or note(it's fine)."),
    ] {
        assert_reads(format, prose, &[("text", prose)]);
    }
    assert_reads("hermes", &format!("{bare}\n{}", hermes(MILK.1)), &[("text", bare), MILK]);
}

#[test]
fn any_quote_or_separator_will_do() {
    for (call, expected) in [
        (r#"note{tags:["a, b","c"]}"#, r#"{"tags": ["a, b", "c"]}"#),
        ("note{n: 2, text: 'milk, eggs'}", r#"{"n": 2, "text": "milk, eggs"}"#),
        (r#"note{n:2,text="milk"}"#, r#"{"n": 2, "text": "milk"}"#),
        (r#"note(text: "milk")"#, MILK.1),
        ("note{text:milk§}", MILK.1),
        ("note{text:`milk`}", MILK.1),
        ("note{text:‘it’s’}", r#"{"text": "it’s"}"#),
        ("note{text:§§milk§§}", MILK.1),
        ("note{text:§milk§", MILK.1),
    ] {
        assert_reads("gemma-4", &gemma(call), &[("note", expected)]);
    }
    for (arguments, expected) in [
        ("{'text': 'it's', 'n': None,}", r#"{"text": "it's", "n": null}"#),
        (r#"{text: "a \d "b" c" n: 2}"#, r#"{"text": "a \\d \"b\" c" , "n": 2}"#),
        (r#"{"tags": ["a"]], "n": 1e999}"#, r#"{"tags": ["a"], "n": "1e999"}"#),
        (r#"{"text": "\ud83c"}, "n": 2}"#, r#"{"text": "�", "n": 2}"#),
        (r#"{"text": """milk"""}, "id": "a1""#, MILK.1),
    ] {
        assert_reads("hermes", &hermes(arguments), &[("note", expected)]);
    }
    assert_reads("gemma-4", "<|tool_call>call note{text:§milk§}<tool_call|>", &[MILK]);
    assert_reads("hermes", &hermes(r#"{"text": "milk"}, "why": "to buy it""#), &[MILK]);
    let python = r#"<|tool_call_start|>[note(text='a\'\x41', tags=('b',)),clock()]<|tool_call_end|>"#;
    assert_reads("lfm2", python, &[("note", r#"{"text": "a'\u0041", "tags": ["b"]}"#), ("clock", "{}")]);
}

#[test]
fn a_name_and_arguments_are_found_in_any_order_and_any_wrapping() {
    let reversed = r#"{"arguments": {"text": "milk"}, "name": "note"}"#;
    for call in [
        reversed,
        r#"{"type": "function", "function": {"name": "note", "arguments": "{\"text\": \"milk\"}"}}"#,
        r#"{"name": "note", "text": "milk"}"#,
        &format!("```json\n{reversed}\n```"),
        r#"note(text="milk")"#,
        r#"note {"text": "milk"}"#,
    ] {
        for format in ["hermes", "qwen-xml", "glm"] {
            assert_reads(format, &format!("<tool_call>\n{call}\n</tool_call>"), &[MILK]);
        }
    }
    assert_reads("mistral-list", &format!("[TOOL_CALLS] [{reversed}, {reversed}]"), &[MILK, MILK]);
    for call in [
        &reversed.replace("arguments", "parameters"),
        r#"{"name": "note", "type": "function", "parameters": {"text": "milk"}}"#,
        r#"{"type": "function", "function": {"name": "note", "parameters": {"text": "milk"}}}"#,
    ] {
        assert_reads("llama-3", call, &[MILK]);
    }
    let quoting = format!("<tool_call>{}</tool_call>", reversed.replace("milk", "</tool_call>"));
    assert_reads("hermes", &quoting, &[("note", r#"{"text": "</tool_call>"}"#)]);
}

#[test]
fn headers_and_stray_markers_never_reach_the_text() {
    for header in [
        "commentary to=note <|constrain|>json",
        "analysis to=functions.note",
        "commentary to=functions.note<|channel|>commentary",
        "commentary? to=functions.note",
        "commentary to:functions.note",
        "commentary to=\"functions.note\"",
        "commentary <|constrain|>functions.note",
    ] {
        assert_reads("gpt-oss", &format!("<|channel|>{header}<|message|>{}", MILK.1), &[MILK]);
    }
    assert_reads("gpt-oss", "<|channel|>commentary?<|message|>Done.", &[("text", "Done.")]);
    let unclosed = "<|channel|>analysis?<|message|>Hm.<|start|>assistant<|channel|>final<|message|>Done.";
    assert_reads("gpt-oss", unclosed, &[("reasoning", "Hm."), ("text", "Done.")]);
    let (reasoning, answer) =
        ("<|channel|>analysis<|message|>Hm.<|end|>", "<|start|>assistant<|channel|>final<|message|>");
    let expected = [("reasoning", "Hm."), ("text", "Done.")];
    for marker in ["<|start|>", "<|channel|>", "<|message|>"] {
        assert_reads("gpt-oss", &format!("{reasoning}{}Done.", answer.replace(marker, "")), &expected);
    }
    let chat = with_markers(&sample("gpt-oss").template(), sample("gpt-oss").markers);
    let blocks =
        from_tokens(&chat, &layout(&chat, &noting()), &format!("{} {answer}Done.", reasoning.replace("<|end|>", "")));
    assert_eq!(blocks, [("reasoning".into(), "Hm. ".into()), ("text".into(), "Done.".into())]);
    assert_reads("gemma-4", "Done.<channel|>", &[("text", "Done.")]);
    assert_reads("hermes", "<think>Hm.</think></think>Done.\n</tool_call>", &[("reasoning", "Hm."), ("text", "Done.")]);
}

#[test]
fn a_special_token_is_dropped_from_prose_and_its_spelling_is_not() {
    let chat = with_markers(&sample("mistral").template(), sample("mistral").markers);
    let (layout, prose) = (layout(&chat, &noting()), "Write `[TOOL_CALLS]` or [ARGS] here.");
    assert_eq!(from_tokens(&chat, &layout, prose), [("text".into(), "Write `` or  here.".into())]);
    assert_blocks(&layout, prose, false, &[("text", prose)]);
}

#[test]
fn a_call_that_cannot_be_read_is_one_that_its_schema_refuses() {
    for (format, reply, expected) in [
        ("hermes", hermes("{text}"), json!({"text": {}, "invalid_json": "}}"})),
        ("hermes", hermes(r#"{"n": 2, "text": "milk}"#), json!({"n": 2, "text": {}, "invalid_json": ""})),
        ("qwen-xml", qwen("<parameter=text>\nmilk\n</text>\n"), json!({"text": {}, "invalid_json": ""})),
        ("qwen-xml", QWEN_MILK.replace("</function>", "</note>"), json!({"text": {}, "invalid_json": ""})),
        ("hermes", hermes(r#""milk""#), json!({"text": {}, "invalid_json": "\"milk\"\"}"})),
        (
            "qwen-xml",
            "<tool_call>\n<function=note>\n<parameter=text>\nmi".into(),
            json!({"text": {}, "invalid_json": ""}),
        ),
        (
            "glm",
            "<tool_call>note: milk</tool_call>".into(),
            json!({"text": {}, "invalid_json": "<tool_call>note: milk"}),
        ),
    ] {
        let blocks = blocks(&layout(&model(format), &noting()), [&*reply], false);
        let [(name, arguments)] = &blocks[..] else { panic!("{blocks:?}") };
        assert_eq!((&**name, ToolCall::parse_arguments(arguments)), ("note", expected), "{reply}");
    }
    let unnamed = ("invalid_tool_call", r#"{"invalid_json": "<tool_call>"}"#);
    assert_reads("hermes", "On it.\n<tool_call>", &[("text", "On it."), unnamed]);
    let deep = hermes(&format!("{{\"n\": {}{}}}", "[".repeat(200), "]".repeat(200)));
    let blocks = blocks(&layout(&model("hermes"), &noting()), [&*deep], false);
    assert_eq!(ToolCall::parse_arguments(&blocks[0].1)["n"], json!({}));
}

/// The blocks of a reply that comes as the model's tokens.
fn from_tokens(chat: &Chat, layout: &Arc<ReplyLayout>, reply: &str) -> Vec<(String, String)> {
    let (mut decoder, mut parser) = (Decoder::for_reply(chat.tokenizer(), layout), Parser::new(layout));
    let tokens = chat.tokenizer().encode(reply).unwrap().into_iter();
    let mut parts: Vec<_> = tokens.flat_map(|token| parser.push_token(token, &decoder.push(token))).collect();
    parts.extend(parser.finish(false));
    joined(parts)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slip {
    DropMarker,
    DoubleMarker,
    OtherQuotes,
    OtherSeparator,
    DropPunctuation,
    DoublePunctuation,
    KeysInAnotherOrder,
    ReasoningLeftOpen,
    EndEarly,
}

impl Slip {
    const ALL: [Self; 9] = [
        Self::DropMarker,
        Self::DoubleMarker,
        Self::OtherQuotes,
        Self::OtherSeparator,
        Self::DropPunctuation,
        Self::DoublePunctuation,
        Self::KeysInAnotherOrder,
        Self::ReasoningLeftOpen,
        Self::EndEarly,
    ];

    /// Whether it can take away a name, or the end of a value.
    fn may_lose_meaning(self) -> bool {
        !matches!(self, Self::DoubleMarker | Self::OtherQuotes | Self::KeysInAnotherOrder | Self::ReasoningLeftOpen)
    }

    /// `None` if the format has no place for this slip.
    fn make(self, sample: &Sample, text: &str, place: Index) -> Option<String> {
        let marker = |(at, _): (usize, &str)| {
            let len = text[at..].find(if text[at..].starts_with('<') { '>' } else { ']' })? + 1;
            let is_marker = text[at..].starts_with('<') || text[at + 1..].starts_with(char::is_uppercase);
            is_marker.then_some(at..at + len)
        };
        // A token is written whole or not at all.
        let plain =
            sample.markers.iter().fold(text.to_owned(), |text, token| text.replace(token, &" ".repeat(token.len())));
        let characters = |set: &str| plain.match_indices(|c| set.contains(c)).map(|(at, _)| at..at + 1).collect();
        let places: Vec<_> = match self {
            Self::DropMarker | Self::DoubleMarker => text.match_indices(['<', '[']).filter_map(marker).collect(),
            Self::OtherSeparator => characters(":="),
            Self::DropPunctuation | Self::DoublePunctuation => characters("{}[](),"),
            Self::OtherQuotes => return Some(text.replace(r#"<|"|>"#, "\"").replace('"', "'")),
            Self::KeysInAnotherOrder => {
                let (start, key) = (text.find(r#"{"name""#)?, r#"{"name": "edit", "#.len());
                let mut call = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
                call.next()?.ok()?;
                let end = start + call.byte_offset() - 1;
                return Some([&text[..=start], &text[start + key..end], r#", "name": "edit""#, &text[end..]].concat());
            }
            Self::ReasoningLeftOpen => {
                let open = match sample.format {
                    "hermes" => "<think>",
                    "mistral" => "[THINK]",
                    "gemma-4" => "<|channel>thought\n",
                    "gpt-oss" => "<|channel|>analysis<|message|>",
                    _ => return None,
                };
                return Some(format!("{open}Hm.\n{text}"));
            }
            Self::EndEarly => return Some(text[..text.floor_char_boundary(place.index(text.len()))].into()),
        };
        let place = places.get(place.index(places.len().max(1)))?.clone();
        let mut slipped = text.to_owned();
        let replacement = match (self, &text[place.clone()]) {
            (Self::OtherSeparator, ":") => "=".into(),
            (Self::OtherSeparator, _) => ":".into(),
            (Self::DoubleMarker | Self::DoublePunctuation, found) => found.repeat(2),
            _ => String::new(),
        };
        slipped.replace_range(place, &replacement);
        Some(slipped)
    }
}

/// Whether a client that checks the types in [`edit_schema`] would run the call.
fn is_runnable(name: &str, arguments: &Value) -> bool {
    let fits = |(key, value): (&String, &Value)| match &**key {
        "text" => value.is_string(),
        "count" => value.is_i64(),
        "marks" => value.is_null() || value.as_array().is_some_and(|marks| marks.iter().all(Value::is_i64)),
        "force" => value.is_boolean(),
        _ => true,
    };
    name == "edit" && arguments.get("text").is_some() && arguments.as_object().unwrap().iter().all(fits)
}

#[test]
fn one_slip_in_any_format_gives_the_call_that_was_meant_or_one_that_is_refused() {
    for sample in &FORMATS {
        let chat = with_markers(&sample.template(), sample.markers);
        let layout = layout(&chat, &asking());
        let write = |arguments: &Value| written(&chat, sample, &asking(), &[("edit", arguments.clone())]);
        let (texts, cuts) = ("[a-zé]{1,4}( [a-z]{1,4}){0,2}", prop::collection::vec(any::<Index>(), 0..12));
        // Each format has a seed of its own, so that alike ones get their slips in different places.
        let rng_seed = RngSeed::Fixed(sample.format.bytes().map(u64::from).sum());
        proptest!(Config { cases: 16, rng_seed, ..seeded() }, |(text in texts, count in 0..99, place: Index, cuts in cuts)| {
            let meant = json!({"text": text, "count": count, "marks": [1, 2], "force": true});
            let call = write(&meant);
            for slip in Slip::ALL {
                let Some(reply) = slip.make(sample, &call, place) else { continue };
                assert_eq!(blocks(&layout, cut_at(&reply, &cuts), false), blocks(&layout, [&*reply], false), "{reply}");
                // Only a marker shows that what cannot be read was to be a call.
                let has_lost_head = !reply.contains(sample.ends[0]) && !reply.contains("edit");
                let may_be_prose = slip == Slip::EndEarly || sample.format == "llama-3" || has_lost_head;
                let mut calls = Vec::new();
                for (kind, text) in from_tokens(&chat, &layout, &reply) {
                    if kind.starts_with("text") || kind.starts_with("reasoning") {
                        assert!(!sample.markers.iter().any(|marker| text.contains(marker)), "{reply}");
                        assert!(kind != "text" || may_be_prose || slip == Slip::OtherSeparator, "{reply}");
                    } else {
                        calls.push((kind, Value::Object(serde_json::from_str(&text).expect(&reply))));
                    }
                }
                assert!(!calls.iter().any(|(name, _)| name.ends_with('…')), "{reply}");
                assert!(calls.len() == 1 || (calls.is_empty() && may_be_prose), "{reply}");
                let Some((name, arguments)) = calls.pop().filter(|_| slip != Slip::EndEarly) else { continue };
                let is_meant = name == "edit" && meant.as_object().unwrap().iter().all(|(key, value)| arguments[key] == *value);
                // A slip may give the proper spelling of another call.
                let is_spelled = is_runnable(&name, &arguments) && write(&arguments) == reply;
                assert!(is_meant || is_spelled || (slip.may_lose_meaning() && !is_runnable(&name, &arguments)), "{reply}");
            }
        });
    }
}

//! What the grammars of tool calls let through, and what they refuse.

use dalsegno_chat::Syntax;
use dalsegno_engine::Constraint;
use dalsegno_grammar::{Compiler, Format, Vocabulary};
use dalsegno_plan::sampling::allows;

use super::*;

/// The token `</s>`.
const STOP: u32 = 884;

pub struct Judge {
    tokenizer: Tokenizer,
    constraint: Arc<dyn Constraint>,
}

impl Judge {
    pub fn new(chat: &Chat, conversation: &Conversation, format: Option<Format>) -> Result<Self, String> {
        let (tokenizer, layout) = (chat.tokenizer().clone(), layout(chat, conversation));
        let ids = 0..tokenizer.vocab_size() as u32;
        let tokens = ids.clone().map(|id| tokenizer.token_bytes(id).to_vec()).collect();
        let controls = ids.filter(|&id| chat.is_control(id)).collect();
        let compiler = Compiler::new(Vocabulary { tokens, controls, stops: vec![STOP] }, usize::MAX).unwrap();
        let grammar = chat.grammar(&layout, format.as_ref()).map_err(|error| error.to_string())?.unwrap();
        let constraint = compiler.compile(Some(&grammar), layout.thinking(None).as_ref());
        Ok(Self { tokenizer, constraint: constraint.map_err(|error| error.to_string())? })
    }

    /// Follows a whole reply. An error holds as much of it as was allowed.
    pub fn read(&self, reply: &str) -> Result<(), String> {
        let (mut cursor, mut read) = (self.constraint.start()?, String::new());
        let tokens = self.tokenizer.encode(reply).unwrap();
        for token in tokens.into_iter().filter(|&token| Some(token) != self.tokenizer.bos()).chain([STOP]) {
            if !allows(&cursor.mask()?.unwrap(), token) {
                return Err(read);
            }
            if token != STOP {
                read += &String::from_utf8_lossy(self.tokenizer.token_bytes(token));
                cursor.advance(token)?;
            }
        }
        Ok(())
    }
}

fn models() -> impl Iterator<Item = (&'static Sample, Chat)> {
    FORMATS.iter().map(|sample| (sample, with_markers(&sample.template(), sample.markers)))
}

fn requiring(tool: Tool) -> Conversation {
    Conversation { tools: vec![tool], tool_choice: ToolChoice::Required, ..asking() }
}

fn object(property: Value) -> Value {
    json!({"type": "object", "properties": {"x": property}, "required": ["x"]})
}

#[test]
fn a_required_call_is_held_to_its_tools_and_their_schemas() {
    let asked = Conversation { tool_choice: ToolChoice::Required, ..asking() };
    for (sample, chat) in models() {
        let judge = Judge::new(&chat, &asked, None).unwrap();
        assert!(judge.read("").is_err() && judge.read("No call.").is_err(), "{}", sample.format);
        for call in [
            ("other", json!({})),
            ("edit", json!({"count": 1})),
            ("edit", json!({"text": "", "count": "soon"})),
            ("edit", json!({"text": "", "place": {"unit": "mile"}})),
            ("edit_all", json!({"text": ""})),
        ] {
            let text = written(&chat, sample, &asked, &[call]);
            assert!(judge.read(&text).is_err(), "{text}");
        }
    }
}

#[test]
fn a_named_or_single_call_comes_alone() {
    let named = Conversation { tool_choice: ToolChoice::Named("edit_all".into()), ..asking() };
    let single = Conversation { tool_choice: ToolChoice::Required, parallel_tool_calls: Some(false), ..asking() };
    let (all, one) = (("edit_all", json!({})), ("edit", json!({"text": ""})));
    for (sample, chat) in models().filter(|(sample, _)| sample.parallel) {
        for (asked, takes_other) in [(&named, false), (&single, true)] {
            let judge = Judge::new(&chat, asked, None).unwrap();
            let takes = |calls: &[(&str, Value)]| judge.read(&written(&chat, sample, asked, calls)).is_ok();
            let both = [all.clone(), all.clone()];
            assert_eq!(
                [takes(&both[..1]), takes(&both), takes(std::slice::from_ref(&one))],
                [true, false, takes_other]
            );
        }
    }
}

#[test]
fn a_strict_keyword_is_enforced_in_every_format() {
    let tree = json!({"type": "array", "maxItems": 2, "items": {"$ref": "#/properties/x"}});
    for (property, good, bad) in [
        (json!({"type": "string", "pattern": r"^\w+-\d{3}$"}), json!("a_b-123"), json!("a-12")),
        (json!({"type": "string", "pattern": "b.*"}), json!("a\nb<c"), json!("ac")),
        (json!({"type": "string", "minLength": 2, "maxLength": 50000}), json!("é<"), json!("é")),
        (json!({"type": ["string", "null"], "enum": ["a", null]}), json!(null), json!("b")),
        (json!({"type": "integer", "minimum": 3}), json!(3), json!(2)),
        (json!({"type": "array", "minItems": 1, "maxItems": 1}), json!([1]), json!([1, 2])),
        (json!({"type": "string", "maxLength": 2.0}), json!("ab"), json!("abc")),
        (json!({"type": "string", "pattern": "^a|(b$)"}), json!("cb"), json!("bc")),
        (json!({"type": "string", "format": "date"}), json!("2024-02-29"), json!("2023-02-29")),
        (json!({"type": "string", "format": "path", "minLength": 1}), json!("/a b"), json!("")),
        (json!({"type": "string", "not": {"enum": ["a", "b"]}}), json!("ab"), json!("b")),
        (json!({"type": "string", "pattern": r"^(?!^[.]*$)(?=.*\d)[\d.]*$"}), json!(".5"), json!("..")),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), json!(1.5), json!(1)),
        (json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true}), json!([1, 2]), json!([1, 1])),
        (tree, json!([[], [[]]]), json!([[[], [], []]])),
    ] {
        let asked = requiring(strict("f", object(property)));
        for (sample, chat) in models() {
            let judge = Judge::new(&chat, &asked, None).unwrap();
            let [good, bad] = [&good, &bad].map(|x| written(&chat, sample, &asked, &[("f", json!({"x": x}))]));
            assert_eq!(judge.read(&good), Ok(()), "{good}");
            assert!(judge.read(&bad).is_err(), "{bad}");
        }
    }
}

#[test]
fn logic_over_the_arguments_is_enforced_in_every_format() {
    let properties = json!({"a": {"type": "string"}, "b": {"type": "boolean"}, "c": {"type": "integer"}});
    let one_of = json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "dependentRequired": {"b": ["c"]}});
    let mut schema = json!({"type": "object", "properties": properties});
    schema.as_object_mut().unwrap().extend(one_of.as_object().unwrap().clone());
    let asked = requiring(strict("f", schema));
    for (sample, chat) in models() {
        let judge = Judge::new(&chat, &asked, None).unwrap();
        let takes = |arguments| judge.read(&written(&chat, sample, &asked, &[("f", arguments)])).is_ok();
        let good = [json!({"a": "x"}), json!({"a": "x", "c": 1}), json!({"b": true, "c": 1})];
        let bad = [json!({"c": 1}), json!({"b": true}), json!({"a": "x", "b": true, "c": 1})];
        assert_eq!([good.map(takes), bad.map(takes)], [[true; 3], [false; 3]], "{}", sample.format);
    }
}

#[test]
fn an_argument_that_only_a_condition_lists_is_read_back_by_its_type() {
    let mut schema = object(json!({"type": "integer"}));
    schema["dependentSchemas"] = json!({"x": {"properties": {"zip": {"type": "string"}}, "required": ["zip"]}});
    let (chat, asked) = (model("qwen-xml"), requiring(strict("f", schema)));
    let call = written(&chat, sample("qwen-xml"), &asked, &[("f", json!({"x": 1, "zip": "12345"}))]);
    assert_eq!(Judge::new(&chat, &asked, None).unwrap().read(&call), Ok(()));
    assert_blocks(&layout(&chat, &asked), &call, false, &[("f", r#"{"x": 1, "zip": "12345"}"#)]);
}

#[test]
fn a_set_of_strings_is_enforced_and_read_back_in_every_format() {
    let asked =
        requiring(strict("f", object(json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true}))));
    for (sample, chat) in models() {
        let judge = Judge::new(&chat, &asked, None).unwrap();
        let call = written(&chat, sample, &asked, &[("f", json!({"x": [77]}))]);
        let [good, bad] = [r#""a", "ab""#, r#""a", "a""#].map(|items| call.replace("77", items));
        assert_eq!(judge.read(&good), Ok(()), "{good}");
        assert!(judge.read(&bad).is_err(), "{bad}");
        let read = blocks(&layout(&chat, &asked), [good.as_str()], false);
        assert_eq!(serde_json::from_str::<Value>(&read.last().unwrap().1).unwrap(), json!({"x": ["a", "ab"]}));
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_refused_by_name_or_relaxed() {
    for (keyword, property, value) in [
        ("pattern", json!({"type": "string", "pattern": "(?=a)a"}), json!("b")),
        ("contains", json!({"type": "array", "contains": {}, "maxContains": 1}), json!([1, 1])),
    ] {
        let relaxed = requiring(Tool::function("f", None, Some(object(property.clone()))));
        for (sample, chat) in models() {
            let refusal = Judge::new(&chat, &requiring(strict("f", object(property.clone()))), None).err().unwrap();
            assert!(refusal.contains(&format!("`{keyword}`")) && refusal.contains("tool `f`"), "{refusal}");
            let judge = Judge::new(&chat, &relaxed, None).unwrap();
            let takes = |arguments| judge.read(&written(&chat, sample, &relaxed, &[("f", arguments)])).is_ok();
            assert!(takes(json!({"x": value})) && !takes(json!({})), "{}", sample.format);
        }
    }
}

#[test]
fn a_free_text_tool_is_held_to_its_syntax() {
    let lark = Syntax::Lark("start: \"begin\" LF line+ \"end\" LF?\nline: \"+\" /(.*)/ LF\n%import common.LF".into());
    for (syntax, formats) in [
        (lark, &["qwen-xml", "glm", "gemma-4"][..]),
        (Syntax::Regex(r"begin\n(\+.*\n)+end".into()), &["hermes", "qwen-xml"]),
    ] {
        let asked =
            requiring(Tool { name: "f".into(), description: None, input: ToolInput::Text { syntax: Some(syntax) } });
        for (sample, chat) in models().filter(|(sample, _)| formats.contains(&sample.format)) {
            let judge = Judge::new(&chat, &asked, None).unwrap();
            let text = |input| written(&chat, sample, &asked, &[("f", ToolCall::text_arguments(input))]);
            assert_eq!(judge.read(&text("begin\n+a \"b\"\nend")), Ok(()), "{}", sample.format);
            assert!(judge.read(&text("begin\nend")).is_err());
        }
    }
}

#[test]
fn reasoning_and_text_are_free_before_a_strict_call() {
    let (chat, asked) =
        (model("hermes"), Conversation { tools: vec![strict("f", object(json!({"type": "integer"})))], ..asking() });
    let judge = Judge::new(&chat, &asked, None).unwrap();
    let call = |x| written(&chat, sample("hermes"), &asked, &[("f", json!({"x": x}))]);
    let prose = "<think>Hm {</think>\n\nI write `<tool_call>` or <tool_call> first.\n";
    assert_eq!(judge.read(prose), Ok(()));
    assert_eq!(judge.read(&format!("{prose}{}", call(json!(1)))), Ok(()));
    assert!(judge.read(&format!("{prose}{}", call(json!("1")))).is_err());
    assert!(chat.grammar(&layout(&chat, &asking()), None).unwrap().is_none());
}

#[test]
fn a_strict_call_after_text_is_held_where_its_name_stands_in_the_opening_tag() {
    let asked = Conversation { tools: vec![strict("f", object(json!({"type": "integer"})))], ..asking() };
    for sample in ["minicpm-5", "functionary-3.1"].map(sample) {
        for markers in [sample.markers, &[]] {
            let chat = with_markers(&sample.template(), markers);
            let judge = Judge::new(&chat, &asked, None).unwrap();
            let call = |name, x| written(&chat, sample, &asked, &[(name, json!({"x": x}))]);
            let calls = [call("f", json!(1)), call("f", json!("a")), call("g", json!(1))];
            assert_eq!(calls.map(|call| judge.read(&format!("So: {call}")).is_ok()), [true, false, false]);
        }
    }
}

#[test]
fn the_marks_of_cdata_do_not_count_towards_a_bound() {
    let asked = requiring(strict("f", object(json!({"type": "string", "minLength": 2, "maxLength": 20}))));
    let chat = model("minicpm-5");
    let judge = Judge::new(&chat, &asked, None).unwrap();
    let takes = |x: &str| judge.read(&written(&chat, sample("minicpm-5"), &asked, &[("f", json!({"x": x}))])).is_ok();
    assert_eq!([1, 2, 20, 21].map(|len| takes(&"<".repeat(len))), [false, true, true, false]);
}

#[test]
fn a_formatted_answer_may_give_way_to_a_call() {
    for (sample, chat) in models() {
        let judge = Judge::new(&chat, &asking(), Some(Format::Regex("yes".into()))).unwrap();
        let head = match sample.format {
            "gpt-oss" => "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
            "muse" => " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>",
            _ => "",
        };
        assert_eq!(judge.read(&format!("{head}yes")), Ok(()));
        assert!(judge.read(&format!("{head}no")).is_err());
        assert_eq!(judge.read(&written(&chat, sample, &asking(), &[("edit_all", json!({}))])), Ok(()));
    }
}

#[test]
fn what_a_strict_grammar_allows_is_read_back_within_its_schema_or_refused() {
    let (gemma, asked) = (model("gemma-4"), requiring(strict("f", object(json!({"type": "boolean"})))));
    let reply = written(&gemma, sample("gemma-4"), &asked, &[("f", json!({"x": true}))]).replace("true", "True");
    assert_blocks(&layout(&gemma, &asked), &reply, false, &[("f", r#"{"x": true}"#)]);

    let odd_key = json!({"type": "object", "properties": {"xml:lang": {}}, "required": ["xml:lang"]});
    assert!(Judge::new(&gemma, &requiring(strict("f", odd_key)), None).is_err());
    let ambiguous = requiring(strict("f", object(json!({"enum": ["1", 2]}))));
    assert!(Judge::new(&model("qwen-xml"), &ambiguous, None).err().unwrap().contains("`enum`"));
}

#[test]
fn a_number_in_any_format_ends_where_a_double_does() {
    let asked = requiring(strict("f", object(json!({"type": "number"}))));
    for (sample, chat) in models() {
        let (judge, call) =
            (Judge::new(&chat, &asked, None).unwrap(), written(&chat, sample, &asked, &[("f", json!({"x": 77}))]));
        let takes = |number: &str| judge.read(&call.replace("77", number)).is_ok();
        let numbers = ["-2.5e300", "1e7100000", &format!("1.{}", "0".repeat(30)), &"9".repeat(30)];
        assert_eq!(numbers.map(takes), [true, false, false, false], "{}", sample.format);
    }
}

#[test]
fn a_strict_tool_whose_arguments_are_no_object_is_refused_by_name() {
    let listed = json!({"$ref": "#/$defs/List", "$defs": {"List": {"type": "array"}}});
    for (_, chat) in models() {
        for schema in
            [json!({"type": "array", "items": {}}), json!({"type": ["string", "null"]}), listed.clone(), json!(false)]
        {
            let refusal = Judge::new(&chat, &requiring(strict("f", schema)), None).err().unwrap();
            assert!(refusal.contains("tool `f`") && refusal.contains("`type`"), "{refusal}");
        }
    }
}

/// A tool that is not strict. Parameter `i` refers to definition `target(i)`, which is an object with a number in it.
fn referring(parameters: usize, target: fn(usize) -> usize, is_chained: bool) -> Conversation {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/D{index}"), "description": "x".repeat(100)});
    let definition = |index: usize| {
        let mut definition = object(json!({"type": "integer", "minimum": 1, "maximum": 1 + index}));
        if is_chained && index > 0 {
            definition["properties"]["next"] = reference(index - 1);
        }
        (format!("D{index}"), definition)
    };
    let properties: Value = (0..parameters).map(|index| (format!("p{index}"), reference(target(index)))).collect();
    let schema =
        json!({"type": "object", "properties": properties, "$defs": Value::from_iter((0..parameters).map(definition))});
    requiring(Tool::function("f", None, Some(schema)))
}

#[test]
fn parameters_that_each_refer_to_a_definition_are_all_enforced() {
    let asked = referring(400, |index| index, false);
    for (sample, chat) in models().filter(|(sample, _)| ["qwen-xml", "glm", "gemma-4"].contains(&sample.format)) {
        let judge = Judge::new(&chat, &asked, None).unwrap();
        for key in ["p0", "p399"] {
            let takes = |x| judge.read(&written(&chat, sample, &asked, &[("f", json!({key: {"x": x}}))])).is_ok();
            assert_eq!([takes(1), takes(0)], [true, false], "{} {key}", sample.format);
        }
    }
}

#[test]
fn the_grammar_of_a_tool_grows_no_faster_than_its_schema() {
    let chat = model("qwen-xml");
    for (target, is_chained) in [((|index| index) as fn(usize) -> usize, false), (|_| 99, true), (|index| index, true)]
    {
        let [small, large] = [100, 1000].map(|parameters| {
            let layout = layout(&chat, &referring(parameters, target, is_chained));
            chat.grammar(&layout, None).unwrap().unwrap().compiled_bytes()
        });
        assert!(large < 11 * small, "{small} and {large}");
    }
}

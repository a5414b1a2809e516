//! Grammars just inside the limits work, on a test's small stack, and those past them are refused.

use dalsegno_grammar::{Format, Problem};
use serde_json::{Map, Value, json};

use crate::support::{check, compile, relaxed, strict};

/// `count` definitions, each made from a reference to the one before.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
    let definition = |index| if index == 0 { json!({"type": "object"}) } else { link(reference(index - 1)) };
    let mut schema = reference(count - 1);
    schema["$defs"] = (0..count).map(|index| (index.to_string(), definition(index))).collect();
    schema
}

fn properties(count: usize) -> Value {
    json!({"properties": (0..count).map(|index| (format!("p{index}"), json!({"type": "null"}))).collect::<Map<_, _>>()})
}

#[test]
fn a_schema_past_a_limit_is_refused_and_a_tool_with_it_takes_any_object() {
    let doubling = |mut below: Value| {
        below["type"] = "object".into();
        json!({"type": "object", "properties": {"a": below, "b": below}})
    };
    let union = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let cases = [
        ((0..101).fold(json!({}), |inner, _| json!({"items": inner})), "levels"),
        (json!({"enum": (0..50_000).collect::<Vec<_>>()}), "values"),
        (json!({"description": "x".repeat(1 << 20)}), "bytes"),
        (json!({"properties": {"x".repeat(5000): {}}}), "bytes in the names"),
        (properties(2001), "properties"),
        (chain(60, doubling), "subschemas"),
        (json!({"allOf": vec![union; 60]}), "subschemas"),
    ];
    for (schema, counted) in cases {
        let problem = strict(schema.clone()).unwrap_err().problem;
        assert!(matches!(problem, Problem::TooLarge { what, .. } if what.starts_with(counted)), "{problem}");
        check(relaxed(schema), &[r#"{"a":1}"#], &["1"]);
    }
}

#[test]
fn logic_with_too_many_cases_is_refused_by_keyword() {
    let needs =
        |count| (0..count).map(|index| (format!("a{index}"), json!([format!("b{index}")]))).collect::<Map<_, _>>();
    let pairs = (0..40).map(|index| json!({"required": [format!("a{index}"), format!("b{index}")]}));
    for (keyword, value) in [("dependentRequired", needs(40).into()), ("oneOf", Value::from_iter(pairs))] {
        let schema = json!({"type": "object", keyword: value});
        let message = strict(schema.clone()).unwrap_err().to_string();
        assert!(message.contains(&format!("`{keyword}`")) && message.contains("too many cases"), "{message}");
        check(relaxed(schema), &[r#"{"a0":1,"b0":1}"#], &["1"]);
    }
    check(strict(json!({"dependentRequired": needs(6)})), &[r#"{"a5":1,"b5":1}"#], &[r#"{"a5":1}"#]);
    let mut wide = properties(400);
    wide["dependentRequired"] = needs(4).into();
    assert!(strict(wide).unwrap_err().to_string().contains("too many cases"));
    let looping = json!({"not": {"$ref": "#"}});
    assert!(strict(looping).unwrap_err().to_string().contains("`not`"));
}

#[test]
fn deep_wide_and_long_schemas_inside_the_limits_are_enforced() {
    let deep = (0..99).fold(json!({"const": 1}), |inner, _| json!({"items": inner, "type": "array"}));
    let nested = |value| format!("{}{value}{}", "[".repeat(99), "]".repeat(99));
    check(strict(deep), &[&nested(1)], &[&nested(2)]);
    check(strict(properties(2000)), &[r#"{"p7":null,"p1999":null}"#], &[r#"{"p2000":null}"#]);
    check(strict(chain(3000, |below| json!({"items": below}))), &["[[[]]]"], &["[[]"]);
    check(strict(json!({"enum": (0..5000).map(|n| format!("v{n}")).collect::<Vec<_>>()})), &["\"v4999\""], &["\"v\""]);
    check(strict(json!({"type": "array", "minItems": 2, "maxItems": u64::MAX})), &["[1,2]"], &["[1]"]);
}

#[test]
fn the_longest_chain_of_rules_that_fits_does_not_overflow_the_stack() {
    let rules = (0..5400).map(|index| format!("r{index}:r{}\n", index + 1));
    let lark = format!("start: r0\n{}r5400: \"a\"", rules.collect::<String>());
    check(compile(Format::Lark(lark)), &["a"], &[""]);
}

#[test]
fn other_formats_past_a_limit_are_refused() {
    let cases = [
        Format::Regex("a".repeat(20_000)),
        Format::Regex(format!("{}a{}", "(".repeat(5000), ")".repeat(5000))),
        Format::Choice(vec![String::new(); 300_000]),
        Format::Lark(format!("start: \"{}\"", "a".repeat(70_000))),
        Format::Lark(format!("start: {}\"a\"{}", "(".repeat(20_000), ")".repeat(20_000))),
    ];
    for format in cases {
        let message = compile(format).unwrap_err().to_string();
        assert!(message.contains("more than") || message.contains("nested"), "{message}");
    }
}

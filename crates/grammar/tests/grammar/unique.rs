//! `uniqueItems`: no item repeats, however it is spelled, and no reply is led to where it could only repeat one.

use dalsegno_grammar::{Format, Grammar, Part};
use serde_json::{Value, json};

use crate::support::{COMPILER, after, allowed, check, stops, strict, tokens, vocabulary};

fn set(items: Value) -> Value {
    json!({"type": "array", "items": items, "uniqueItems": true})
}

fn at_least(count: usize, mut schema: Value) -> Value {
    schema["minItems"] = count.into();
    schema
}

#[test]
fn equal_values_are_one_item_however_they_are_written() {
    let good = ["[]", "[1, 12, -1, 1.5]", r#"[1,true,"1",[1],{"1":1},null]"#, "[[1,2],[2,1],[]]", r#"["a","ab",""]"#];
    let bad = ["[1,1]", "[1,2,1.0]", "[10 ,1e1]", "[0,-0]", "[0.1,0.10000000000000001]", "[[1],[ 1.0]]", "[[],[]]"];
    check(strict(set(json!({}))), &good, &bad);
    let objects = [r#"[{"a":1,"b":2},{"b":2,"a":1}]"#, r#"[{"a":1},{"a":2,"a":1}]"#, r#"["a,]\"","a,]\""]"#];
    check(strict(set(json!({}))), &[r#"[{"a":1,"b":2},{"a":2,"b":1}]"#], &objects);
    let escapes = set(json!({"type": "string", "not": {"const": "\u{1}"}}));
    check(strict(escapes), &[r#"["\n","\u0009"]"#], &[r#"["\n","\u000A"]"#]);
}

#[test]
fn only_the_arrays_that_ask_for_it_are_held_to_it() {
    let schema = json!({"properties": {"list": {}, "sets": {"items": set(json!({"items": {}}))}}});
    let good = [r#"{"list":[1,1],"sets":[[1,[2,2]],[1,[2,2]]]}"#, r#"{"list":"[1,1]"}"#];
    check(strict(schema), &good, &[r#"{"sets":[[1],[2,2]]}"#]);
    let union = json!({"anyOf": [set(json!({"const": 1})), {"items": {"const": 2}, "minItems": 3}]});
    check(strict(union), &["[1]", "[2,2,2]"], &["[1,1]"]);
    let mut containing = set(json!({"type": "string"}));
    containing["contains"] = json!({"const": "a"});
    check(strict(containing), &[r#"["a"]"#, r#"["b","a","c"]"#], &[r#"["b"]"#, r#"["a","a"]"#]);
    check(strict(set(json!(false))), &["[]"], &["[1]"]);
    let doubly = json!({"properties": {"a": set(json!({}))}, "patternProperties": {"a": {"items": {"const": 1}}}});
    check(strict(doubly), &[r#"{"a":[1]}"#], &[r#"{"a":[1,1]}"#]);
}

#[test]
fn it_holds_wherever_the_json_stands_in_a_reply() {
    let mut grammar = Grammar::default();
    let (text, part) = (grammar.text_until("<call>"), grammar.part(Part::new("f", Format::JsonSchema(set(json!({}))))));
    grammar.start(format!("({text} {part})+"));
    let good = ["[1,1] \"[<call>[1,2]<call>[1,2]"];
    check(COMPILER.compile(Some(&grammar), None), &good, &["\"<call>[1,1]", "<call>[1]<call>[2,2]"]);
}

#[test]
fn no_token_is_allowed_after_which_only_a_repeat_could_come() {
    let constraint = strict(set(json!({"enum": ["red", "rose", "blue"]}))).unwrap();
    for (text, is_allowed) in [
        (r#"["red","r"#, true),
        (r#"["red","re"#, false),
        (r#"["red","red"#, false),
        (r#"["red","rose","r"#, false),
        (r#"["red","rose","blue","#, false),
        (r#"["red","rose","blue",""#, false),
    ] {
        assert_eq!(after(&*constraint, text).is_some(), is_allowed, "{text}");
    }
}

#[test]
fn a_fork_neither_takes_a_repeat_nor_leaves_a_trace() {
    let constraint = strict(set(json!({"type": "integer"}))).unwrap();
    let mut cursor = after(&*constraint, "[1,2").unwrap();
    let before = allowed(&mut *cursor);
    let follows = |text| {
        let mut fork = cursor.fork();
        fork.jump_forward();
        tokens(text).into_iter().all(|token| fork.advance(token).is_ok())
    };
    assert_eq!([",3,4]", ",3,4]", ",3,2]"].map(follows), [true, true, false]);
    assert_eq!(allowed(&mut *cursor), before);
}

/// Numbers as doubles, so that serde_json's equality is that of JSON Schema.
fn with_doubles(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(with_doubles).collect(),
        Value::Object(members) => members.into_iter().map(|(name, member)| (name, with_doubles(member))).collect(),
        _ => value.as_f64().map_or(value, Value::from),
    }
}

#[test]
fn random_tokens_always_finish_a_set_that_needs_every_value() {
    let flags =
        json!({"type": "object", "properties": {"a": {"type": "boolean"}, "b": {"const": 0.5}}, "required": ["a"]});
    let bytes = vocabulary().tokens;
    let mut state = 1u64;
    for (count, items) in [
        (13, json!({"type": "integer", "minimum": -1, "maximum": 11})),
        (5, json!({"enum": ["red", "re", "", 1, 1.5]})),
        (6, json!({"type": "string", "pattern": "^[a\"]{1,2}$"})),
        (4, flags),
        (3, set(json!({"type": "boolean"}))),
    ] {
        let constraint = strict(at_least(count, set(items))).unwrap();
        for _ in 0..20 {
            let (mut cursor, mut text) = (constraint.start().unwrap(), Vec::new());
            loop {
                let mut choices = allowed(&mut *cursor);
                choices.retain(|&token| !b"\n\t".contains(&bytes[token as usize][0]));
                assert!(!choices.is_empty(), "{}", String::from_utf8_lossy(&text));
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let token = choices[(state >> 33) as usize % choices.len()];
                if stops().contains(&token) {
                    break;
                }
                cursor.advance(token).unwrap();
                text.extend(&bytes[token as usize]);
            }
            let Value::Array(items) = with_doubles(serde_json::from_slice(&text).unwrap()) else { panic!() };
            let is_unique = (0..items.len()).all(|index| !items[..index].contains(&items[index]));
            assert!(is_unique && items.len() >= count, "{items:?}");
        }
    }
}

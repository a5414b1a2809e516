//! JSON Schema: enforced, refused by keyword, or relaxed. What is valid comes from the 2020-12 specification.

use dalsegno_grammar::{Excerpts, Format, Part, Problem};
use serde_json::{Value, json};

use crate::support::{after, allowed, alone, check, relaxed, strict, tokens};

fn object(properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().cloned().collect();
    json!({"type": "object", "properties": properties, "required": required})
}

#[test]
fn properties_come_in_the_schema_s_order() {
    let (zam, amz) = (r#"{"z":1,"a":1,"m":1}"#, r#"{"a":1,"m":1,"z":1}"#);
    check(strict(object(json!({"z": {}, "a": {}, "m": {}}))), &[zam], &[amz]);
    let mut reordered = object(json!({"a": {}, "m": {}, "z": {}}));
    reordered["required"] = json!(["z", "a", "m"]);
    check(strict(reordered), &[amz], &[zam]);
    let extended = json!({"allOf": [object(json!({"z": {}}))], "properties": {"a": {}, "m": {}}});
    check(strict(extended), &[zam], &[amz]);
}

#[test]
fn an_object_that_lists_its_properties_has_others_only_if_it_asks_for_them() {
    let mut schema = object(json!({"a": {"type": "integer"}}));
    check(strict(schema.clone()), &[r#"{"a":1}"#], &[r#"{"a":1,"b":2}"#]);
    schema["additionalProperties"] = true.into();
    check(strict(schema), &[r#"{"a":1,"b":2}"#], &[r#"{"a":1,"a":"x"}"#, r#"{"a":1,"\u0061":"x"}"#]);
}

#[test]
fn patterns_and_long_strings_are_enforced() {
    let schema = json!({"type": "string", "pattern": r"\w+-\d{3}"});
    check(strict(schema), &[r#""ab-123""#, r#""see a-1234!""#], &[r#""ab-12""#, r#""-123""#]);
    let long = strict(json!({"type": "string", "maxLength": 50_000})).unwrap();
    let mut full = after(&*long, &format!("\"é{}", "a".repeat(49_999))).unwrap();
    assert_eq!(allowed(&mut *full), tokens("\""));
    check(strict(json!({"const": "\u{1}\u{7f}"})), &[r#""\u0001\u007f""#], &[r#""""#]);
}

#[test]
fn references_may_recurse_and_take_any_local_form() {
    let tree = object(json!({"kids": {"type": "array", "items": {"$ref": "#"}}}));
    check(strict(tree), &[r#"{"kids":[{"kids":[{"kids":[]}]},{"kids":[]}]}"#], &[r#"{"kids":[{}]}"#]);
    let definitions = json!({"a/b é": {"const": 1}, "named": {"$anchor": "two", "const": 2}, "unused": {"if": {}}});
    let items = json!([{"$ref": "#/definitions/a~1b%20%C3%A9"}, {"$ref": "#two"}, {"$ref": "urn:x#/prefixItems/0"}]);
    let schema = json!({"$id": "urn:x", "definitions": definitions, "prefixItems": items, "items": false});
    check(strict(schema), &["[1,2,1]"], &["[2]", "[1,1]", "[1,2,2]"]);
}

#[test]
fn a_subschema_keeps_its_references() {
    let schema = json!({"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"enum": [1, 2]}}});
    let part = Part { pointer: "/properties/a".into(), ..Part::new("tool `f`", Format::JsonSchema(schema)) };
    check(alone(part), &["1", "2"], &["3", "{}"]);
}

#[test]
fn an_excerpt_keeps_all_that_its_subschema_reaches_and_no_more() {
    let definitions = json!({
        "a/b": {"anyOf": [{"const": 0}, {"$ref": "#two"}]},
        "named": {"$anchor": "two", "prefixItems": [{"$ref": "#/$defs/named/items"}], "items": {"const": 2}},
        "unused": {},
    });
    let (root, value) = (json!({"$id": "urn:x", "$defs": definitions}), json!({"$ref": "urn:x#/$defs/a~1b/anyOf/1"}));
    let mut excerpt = Excerpts::new(&root).referred_to_by(&value);
    assert!(excerpt["$defs"].get("unused").is_none());
    excerpt["value"] = value;
    let part = Part { pointer: "/value".into(), ..Part::new("tool `f`", Format::JsonSchema(excerpt)) };
    check(alone(part), &["[2,2]"], &["[0]"]);
}

#[test]
fn one_of_is_taken_where_its_branches_cannot_overlap() {
    let expression = json!({"oneOf": [{"$ref": "#/$defs/number"}, {"$ref": "#/$defs/negation"}]});
    let mut schema = expression.clone();
    schema["$defs"] = json!({
        "number": object(json!({"op": {"const": "n"}})),
        "negation": object(json!({"op": {"enum": ["-"]}, "of": expression})),
    });
    check(strict(schema), &[r#"{"op":"-","of":{"op":"n"}}"#], &[r#"{"op":"-"}"#]);
    let ranges = json!({"oneOf": [{"type": "integer", "maximum": 0}, {"type": "number", "exclusiveMinimum": 0}]});
    check(strict(ranges), &["0", "0.5"], &["-0.5"]);
}

#[test]
fn what_llguidance_would_approximate_is_exact() {
    let days = [r#""2024-02-29""#, r#""2000-02-29""#, r#""2023-12-31""#];
    let no_days = [r#""2023-02-29""#, r#""1900-02-29""#, r#""2023-04-31""#, r#""0000-01-01""#];
    check(strict(json!({"type": "string", "format": "date"})), &days, &no_days);
    check(strict(json!({"type": "string", "format": "time"})), &[r#""10:00:59Z""#], &[r#""10:00:60Z""#]);
    let wide = json!({"type": "integer", "format": "int64", "minimum": i64::MIN, "maximum": i64::MAX});
    check(strict(wide), &["-9007199254740991"], &["9223372036854775808"]);
    let old = json!({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{"const": 1}]});
    check(strict(old), &["[1]"], &["[2]"]);
    let lenient = json!({"type": "integer", "x-guidance": {"whitespace_pattern": ".*", "lenient": true}});
    check(strict(json!({"items": lenient, "x-guidance": lenient["x-guidance"]})), &["[1]"], &["[x1]"]);
}

#[test]
fn a_known_format_is_enforced_and_any_other_is_an_annotation() {
    for (format, good, bad) in [
        ("uri", &["https://u@[::1]:80/a%20b?c=d#e", "urn:x:1", "file:///a"][..], &["/a", "a b:c", "a:%2"][..]),
        ("uri-reference", &["../a?b", "//host/a", "#a", "", "a:b"], &["a b", "1:b"]),
        ("uri-template", &["/a/{id}{?b,c*}"], &["/a/{", "{}"]),
        ("email", &["a.b+c@d-e.f"], &["a..b@c", "a@-b", "a"]),
        ("hostname", &["a-b.c"], &["a-.b", "a_b"]),
        ("ipv4", &["10.0.255.1"], &["1.2.3.256", "01.2.3.4"]),
        ("ipv6", &["::", "1::8", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6:7::"], &["1::2::3", "1:2:3:4::5:6:7:8"]),
        ("duration", &["P1Y2M", "PT5S", "P2W", "P1DT2H"], &["P", "PT", "P1S"]),
        ("uuid4", &["123e4567-e89b-42d3-a456-426614174000"], &["123e4567-e89b-12d3-a456-426614174000"]),
        ("json-pointer", &["", "/a/0"], &["a"]),
        ("relative-json-pointer", &["0#", "1/a"], &["01", "/a"]),
        ("regex", &[r"^(?:[a-z]+|(\d{2,10}))\.x?$"], &["(", "*", "a{3,2}", "[z-a]"]),
        ("path", &["any text"], &[]),
        ("binary", &["any text"], &[]),
    ] {
        let constraint = strict(json!({"type": "string", "format": format})).unwrap();
        good.iter().for_each(|text| check(Ok(constraint.clone()), &[&json!(text).to_string()], &[]));
        bad.iter().for_each(|text| check(Ok(constraint.clone()), &[], &[&json!(text).to_string()]));
    }
}

#[test]
fn whitespace_cannot_run_on() {
    let constraint = strict(object(json!({"a": {"type": "array"}}))).unwrap();
    for start in ["", "{", r#"{"a""#, r#"{"a":"#, r#"{"a":[1"#, r#"{"a":[1,"#, r#"{"a":[]"#, r#"{"a":[]}"#] {
        assert!(after(&*constraint, start).is_some());
        for space in [" ", "\n", "\t", "\r", "\n "] {
            assert!(after(&*constraint, &format!("{start}{}", space.repeat(70))).is_none(), "{start} {space:?}");
            assert!(after(&*constraint, &format!("{start}\n{}", space.repeat(70))).is_none(), "{start} {space:?}");
        }
    }
}

/// A keyword that cannot be enforced, a schema that has it, and a value that is valid without it.
fn faults() -> Vec<(&'static str, Value, &'static str)> {
    vec![
        ("pattern", json!({"type": "string", "pattern": "^b(?=.*a)"}), r#""x""#),
        ("pattern", json!({"type": "string", "maxLength": 3, "pattern": r"\bx"}), r#""y""#),
        ("uniqueItems", json!({"type": "array", "items": {"const": 1}, "minItems": 2, "uniqueItems": true}), "[1,1]"),
        ("not", json!({"type": "array", "not": {"uniqueItems": true}}), "[1]"),
        ("contains", json!({"type": "array", "contains": {"const": 1}, "minContains": 2}), "[]"),
        ("dependencies", json!({"type": "object", "dependencies": {"a": 1}}), r#"{"a":1}"#),
        ("unevaluatedItems", json!({"type": "array", "anyOf": [{}], "unevaluatedItems": false}), "[1]"),
        ("minProperties", json!({"type": "object", "minProperties": 2}), "{}"),
        ("oneOf", json!({"type": "integer", "oneOf": [{"const": 1}, {"const": 1.0}]}), "1"),
        ("maximum", json!({"type": "integer", "minimum": 5, "maximum": 4}), "6"),
        ("minimum", json!({"type": "integer", "minimum": "5"}), "1"),
        ("multipleOf", json!({"type": "integer", "multipleOf": 0}), "1"),
        ("const", json!({"type": "integer", "const": 9_007_199_254_740_993u64}), "1"),
        ("enum", json!({"type": "integer", "enum": ["a"]}), "1"),
        ("required", json!({"type": "object", "additionalProperties": false, "required": ["a"]}), "{}"),
        ("$ref", json!({"type": "integer", "$ref": "other.json"}), "1"),
        ("$ref", json!({"type": "integer", "$ref": "#/$defs/missing"}), "1"),
    ]
}

#[test]
fn what_cannot_be_enforced_is_refused_by_keyword_and_place() {
    for (expected, schema, _) in faults() {
        let error = strict(object(json!({"n": {"maximum": 3}, "x": schema, "m": {"minLength": 1}}))).unwrap_err();
        let Problem::Keyword { keyword, pointer, .. } = &error.problem else { panic!("{schema}: {error}") };
        assert_eq!((keyword.as_str(), pointer.as_str()), (expected, "/properties/x"), "{error}");
    }
}

#[test]
fn a_schema_that_is_not_strict_loses_only_the_keyword_at_fault() {
    for (_, schema, value) in faults() {
        let schema = object(json!({"n": {"type": "integer", "maximum": 3}, "x": schema, "m": {"minLength": 1}}));
        let reply = |n, x, m| format!(r#"{{"n":{n},"x":{x},"m":"{m}"}}"#);
        let bad = [reply(4, value, "a"), reply(3, "null", "a"), reply(3, value, "")];
        check(relaxed(schema), &[&reply(3, value, "a")], &bad.each_ref().map(String::as_str));
    }
}

#[test]
fn a_reference_that_only_leads_to_itself_is_refused() {
    let schema = json!({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [{"$ref": "#"}]}}});
    assert!(strict(schema.clone()).unwrap_err().to_string().contains("`$ref`"));
    check(relaxed(schema), &[r#"{"a":1}"#], &["1"]);
}

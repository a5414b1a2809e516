//! `oneOf`, `not`, `if` and their kin. What is valid comes from the 2020-12 specification.

use serde_json::{Value, json};

use crate::support::{after, check, relaxed, strict};

/// An object of the optional integers `a`, `b` and `c`, with more keywords.
fn abc(keywords: Value) -> Value {
    let integer = json!({"type": "integer"});
    let mut schema = json!({"type": "object", "properties": {"a": integer, "b": integer, "c": integer}});
    schema.as_object_mut().unwrap().extend(keywords.as_object().unwrap().clone());
    schema
}

/// Checks which subsets of `a`, `b` and `c` an object may have.
#[track_caller]
fn check_subsets(keywords: Value, good: &[&str]) {
    let constraint = strict(abc(keywords)).unwrap();
    for subset in ["", "a", "b", "c", "ab", "ac", "bc", "abc"] {
        let text = Value::from_iter(subset.chars().map(|name| (name, 1))).to_string();
        let texts = [text.as_str()];
        let (good, bad) = texts.split_at(usize::from(good.contains(&subset)));
        check(Ok(constraint.clone()), good, bad);
    }
}

#[test]
fn logic_over_which_members_are_present_is_exact() {
    check_subsets(json!({"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]}), &["a", "ab", "ac", "bc"]);
    check_subsets(json!({"not": {"required": ["a", "b"]}}), &["", "a", "b", "c", "ac", "bc"]);
    check_subsets(json!({"not": {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}}), &["", "c", "ab", "abc"]);
    check_subsets(json!({"dependencies": {"a": ["b"], "b": {"required": ["c"]}}}), &["", "c", "bc", "abc"]);
    check_subsets(json!({"dependentRequired": {"c": ["a", "b"]}}), &["", "a", "b", "ab", "abc"]);
    check_subsets(json!({"dependentSchemas": {"a": {"maxProperties": 1}}}), &["", "a", "b", "c", "bc"]);
    check_subsets(json!({"minProperties": 2, "maxProperties": 2}), &["ab", "ac", "bc"]);
    check_subsets(json!({"maxProperties": 2}), &["", "a", "b", "c", "ab", "ac", "bc"]);
    check_subsets(json!({"propertyNames": {"not": {"const": "b"}}}), &["", "a", "c", "ac"]);
    let condition = json!({"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"required": ["c"]}});
    check_subsets(condition, &["c", "bc", "ab", "abc"]);
}

#[test]
fn a_one_of_of_objects_gives_each_with_its_own_properties() {
    let with = |name: &str| json!({"type": "object", "properties": {"id": {}, name: {}}, "required": [name]});
    let bad = [r#"{"id":1}"#, r#"{"cat":1,"dog":1}"#, r#"{"cat":1,"other":1}"#];
    check(strict(json!({"oneOf": [with("cat"), with("dog")]})), &[r#"{"id":1,"cat":1}"#, r#"{"dog":1}"#], &bad);
    let map = |name| json!({"type": "object", "additionalProperties": {"type": name}});
    check(strict(json!({"oneOf": [map("null"), map("string")]})), &[r#"{"a":null}"#, r#"{"a":"","b":""}"#], &["{}"]);
}

#[test]
fn a_one_of_that_only_odd_values_satisfy_is_enforced_only_if_strict() {
    let with = |name: &str| json!({"properties": {name: {"type": "integer"}}});
    let schema = json!({"type": "object", "oneOf": [with("a"), with("b")]});
    check(strict(schema.clone()), &[r#"{"a":1,"b":null}"#], &[r#"{"a":1}"#]);
    check(relaxed(schema), &[r#"{"a":1}"#], &[]);
}

#[test]
fn conditions_on_a_member_add_their_own_properties() {
    let case = |kind: usize| {
        let then = json!({"properties": {format!("p{kind}"): {"const": kind}}, "required": [format!("p{kind}")]});
        json!({"if": {"properties": {"kind": {"const": kind}}}, "then": then})
    };
    let cases = Value::from_iter((0..30).map(case));
    let schema = json!({"properties": {"kind": {"type": "integer"}}, "required": ["kind"], "allOf": cases});
    let good = [r#"{"kind":7,"p7":7}"#, r#"{"kind":30}"#];
    check(strict(schema), &good, &[r#"{"kind":7}"#, r#"{"kind":7,"p7":8}"#]);
}

#[test]
fn strings_and_numbers_can_be_made_to_fail_a_schema() {
    let not = |name, excluded| strict(json!({"type": name, "not": excluded}));
    check(not("string", json!({"enum": ["a", "", "\n"]})), &[r#""ab""#, r#""\t""#], &[r#""a""#, r#""""#, r#""\n""#]);
    check(not("string", json!({"pattern": "^a|b$"})), &[r#""ba""#, r#""""#], &[r#""ac""#, r#""cb""#]);
    check(not("integer", json!({"enum": [0, 2.0]})), &["-1", "1", "3"], &["0", "-0", "2"]);
    check(not("integer", json!({"multipleOf": 3})), &["-4", "10"], &["0", "-12"]);
    check(not("number", json!({"const": 0})), &["-0.5", "1"], &["0", "-0", "0.0", "-0.0", "0e1"]);
    let numbers = json!({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 0}]});
    check(strict(numbers), &["-1", "0.5", "12.25"], &["0", "1", "1.0", "-0.5", "1.0000000000000001"]);
    let address = json!({"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "hostname"}, {"format": "ipv6"}]});
    check(strict(address), &[r#""a.b""#, r#""::1""#], &[r#""1.2.3.4""#, r#""a b""#]);
}

#[test]
fn what_is_narrowed_for_a_grammar_is_not_narrowed_under_not() {
    check(strict(json!({"type": "string", "not": {"format": "time"}})), &[r#""noon""#], &[r#""23:59:60z""#]);
    let inner = json!({"type": "object", "properties": {"a": {}}});
    check(strict(json!({"type": ["object", "null"], "not": inner})), &["null"], &[r#"{"b":1}"#]);
    let faulty = json!({"type": "string", "not": {"pattern": r"(a)\1"}});
    check(relaxed(faulty), &[r#""b""#], &["1"]);
    let refusal = strict(json!({"not": {"pattern": r"\bx"}})).unwrap_err().to_string();
    assert!(refusal.contains("`pattern` at `#/not`"), "{refusal}");
}

#[test]
fn some_item_can_be_made_to_satisfy_a_schema_or_to_fail_it() {
    check(strict(json!({"type": "array", "contains": {"const": 1}})), &["[1]", "[2,3,1,4]"], &["[]", "[2,3]"]);
    let list = |name| json!({"type": "array", "items": {"type": name}});
    check(strict(json!({"oneOf": [list("null"), list("string")]})), &["[null,null]", r#"[""]"#], &["[]"]);
    check(strict(json!({"enum": [[1], [2], 3], "not": {"const": [1.0]}})), &["[2]", "3"], &["[1]"]);
}

#[test]
fn names_follow_all_their_rules() {
    let names = json!({"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2}, "additionalProperties": {"const": 1}});
    check(strict(names), &[r#"{"ab":1,"c":1}"#], &[r#"{"abc":1}"#, r#"{"A":1}"#, r#"{"a":2}"#]);
    let patterns = json!({"a": {"enum": [1, 2]}, "b": {"enum": [2, 3]}});
    let schema = json!({"type": "object", "patternProperties": patterns, "additionalProperties": false});
    check(strict(schema), &[r#"{"a":1,"ab":2,"b":3}"#], &[r#"{"ab":1}"#, r#"{"c":2}"#]);
    let closed = json!({"allOf": [abc(json!({}))], "properties": {"d": {}}, "unevaluatedProperties": false});
    check(strict(closed), &[r#"{"a":1,"d":1}"#], &[r#"{"e":1}"#]);
}

#[test]
fn look_aheads_at_the_start_of_a_pattern_are_enforced() {
    let string = |pattern| strict(json!({"type": "string", "pattern": pattern}));
    let bad = [r#"".a@b""#, r#""a..a@b""#, r#""a""#];
    check(string(r"^(?!\.)(?!.*\.\.)([a-z.]*)@[a-z]+$"), &[r#""a.a@b""#], &bad);
    check(string(r"^(?=.*\d)(?=.*[A-Z)]).{3,}$"), &[r#""a1B""#], &[r#""a1b""#, r#""1B""#]);
    check(string("^((?!ab).)*$"), &[r#""ba""#], &[r#""cabc""#]);
    assert!(string("^(?!a)b|c").is_err());
}

#[test]
fn logic_may_recurse_and_leaves_out_what_could_never_end() {
    let branch = |name: &str, value| json!({"type": "object", "properties": {name: value}, "required": [name]});
    let endless = branch("again", json!({"$ref": "#/oneOf/2"}));
    let tree = json!({"oneOf": [branch("leaf", json!({})), branch("not", json!({"$ref": "#"})), endless]});
    let constraint = strict(tree).unwrap();
    assert!(after(&*constraint, r#"{"a"#).is_none());
    check(Ok(constraint), &[r#"{"not":{"not":{"leaf":1}}}"#], &[r#"{"not":{}}"#]);
}

//! JSON objects, regular expressions, choices and Lark grammars.

use std::sync::Arc;

use dalsegno_grammar::{Compiler, Format, Part, Vocabulary};

use crate::support::{after, allowed, alone, check, compile, stops, vocabulary};

#[test]
fn a_json_object_is_any_object_and_nothing_around_it() {
    let good = ["{}", r#"{"a": [1, -2.5e3, {"b": null}], "é\n": true}"#, "{\n  \"a\": 1\n}"];
    check(compile(Format::JsonObject), &good, &["", "[]", "{", " {}", "{} x", r#"{"a":01}"#, r#"{"a":1,}"#]);
}

#[test]
fn a_complete_answer_leaves_only_the_stop_tokens() {
    let mut cursor = after(&*compile(Format::JsonObject).unwrap(), r#"{"a":1}"#).unwrap();
    assert_eq!(allowed(&mut *cursor), stops());
}

#[test]
fn a_control_token_never_comes_inside_a_string_but_its_spelling_may() {
    let bad = [r#"{"a":"<|end|>"}"#, r#"{"a":"</call>"}"#, r#"{"<|turn|>":1}"#];
    check(compile(Format::JsonObject), &[r#"{"a":"<~|end|></~call>"}"#], &bad);
    check(compile(Format::Regex("<.*>".into())), &["<~call>"], &["<call>"]);
}

#[test]
fn a_regular_expression_matches_the_whole_reply() {
    check(compile(Format::Regex(r"\w+-\d{3}".into())), &["a_1-123"], &["a-12", "a-1234", "é-123", "a-١٢٣"]);
    check(compile(Format::Regex("^(a/b|é\n)$".into())), &["a/b", "é\n"], &["a/", ""]);
    check(compile(Format::Regex("a*".into())), &["", "aa"], &["b"]);
    check(compile(Format::Regex(String::new())), &[""], &["a"]);
}

#[test]
fn a_choice_is_one_of_its_strings_even_if_it_begins_another() {
    let choices = ["no", "none", "", "a \"b\" \\ \u{7f}\n/.*/ 😀"];
    check(compile(Format::Choice(choices.map(String::from).into())), &choices, &["non", "nono", "b"]);
}

#[test]
fn a_lark_grammar_may_recurse_and_use_any_rule_names() {
    let lark = "%llguidance {}\r\nstart: answer\r\nanswer: \"(\" answer* \")\" | TEXT\r\nTEXT: /[0-9]/\r\n";
    check(compile(Format::Lark(lark.into())), &["7", "(1(2)())"], &["(1", "77", "x"]);
}

#[test]
fn what_does_not_compile_is_refused_with_its_reason_unless_it_is_not_strict() {
    let cases = [
        (Format::Regex("(?=a)b".into()), "look-around"),
        (Format::Regex(r"(a)\1".into()), "backreferences"),
        (Format::Regex("a)|(b".into()), "unopened group"),
        (Format::Regex("a\\".into()), "group"),
        (Format::Choice(Vec::new()), "no choices"),
        (Format::Lark("start: missing".into()), "missing"),
        (Format::Lark("start: (".into()), "Expected"),
        (Format::Lark("start: start".into()), "no reply can begin"),
    ];
    for (format, reason) in cases {
        let message = compile(format.clone()).unwrap_err().to_string();
        assert!(message.contains(reason) && !message.contains('\n'), "{format:?}: {message}");
        check(alone(Part { strict: false, ..Part::new("tool `f`", format) }), &["any text"], &[]);
    }
}

#[test]
fn a_grammar_is_compiled_once_until_many_others_have_been_used() {
    let compiler = Compiler::new(vocabulary(), usize::MAX).unwrap();
    let compile = |number: usize| compiler.compile(Some(&Format::Regex(number.to_string()).grammar()), None).unwrap();
    let (first, second) = (compile(0), compile(1));
    for number in 2..100 {
        compile(number);
        assert!(Arc::ptr_eq(&first, &compile(0)));
    }
    assert!(!Arc::ptr_eq(&second, &compile(1)));
}

#[test]
fn a_model_without_a_stop_token_is_refused() {
    let error = Compiler::new(Vocabulary { stops: Vec::new(), ..vocabulary() }, 0).err().unwrap();
    assert!(error.to_string().contains("end-of-text"));
}

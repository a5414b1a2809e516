//! Reasoning before an answer, free text before calls, and the reasoning budget.

use dalsegno_engine::{Constraint, Token};
use dalsegno_grammar::{Format, Grammar, Part, Thinking};
use serde_json::json;

use crate::support::{COMPILER, after, allowed, check, tokens, vocabulary};

/// Markers that are control tokens, plain text, and both.
const MARKERS: [(&str, &str); 3] =
    [("<think>", "</think>"), ("<r>", "</r>"), ("<|turn|>analysis<think>", "</think><|turn|>final")];

fn thinking((open, close): (&str, &str), opened: bool, budget: Option<usize>) -> Thinking {
    Thinking { open: open.into(), close: close.into(), opened, budget }
}

/// Free text, then any number of calls of `f`.
fn calls(open: &str, close: &str) -> Grammar {
    let mut grammar = Grammar::default();
    let schema = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let arguments = grammar.part(Part::new("tool `f`", Format::JsonSchema(schema)));
    let (head, open, close) = (grammar.text_until(open), grammar.marker(open), grammar.marker(close));
    let call = grammar.rule(format!("{} {arguments} {close}", Grammar::literal("\n")));
    grammar.start(format!("{} | {head} {call} ({open} {call})*", Grammar::TEXT));
    grammar
}

#[test]
fn reasoning_is_free_and_the_answer_after_it_is_held() {
    let answer = Format::JsonObject.grammar();
    for markers @ (open, close) in MARKERS {
        let (rest, never_closed) = (format!("[not JSON{close}\n{{}}"), format!("{open}{{}}"));
        let (whole, free) = (format!("{open}{rest}"), format!("{open}hm{close}text"));
        let compile = |opened| COMPILER.compile(Some(&answer), Some(&thinking(markers, opened, None)));
        check(compile(false), &[&whole, "{}", &format!("{open}{close}\n\n{{}}")], &[&never_closed, &free, &rest]);
        check(compile(true), &[&rest], &["{}", &format!("{close}\n\n\n{{}}"), &format!("{close}{close}{{}}")]);
    }
}

#[test]
fn a_token_may_reach_into_and_out_of_a_marker_of_plain_text() {
    let constraint = COMPILER.compile(Some(&Format::JsonObject.grammar()), Some(&thinking(MARKERS[1], true, Some(9))));
    check(constraint, &["hm.</r>\n{}"], &["hm.</r>\n{x}"]);
}

#[test]
fn text_is_free_until_a_call_opens_and_the_call_is_held() {
    for (open, close) in [("<call>", "</call>"), ("<c>", "</c>"), ("to:<call>", "\n</call>")] {
        let call = |n: &str| format!("{open}\n{{\"n\":{n}}}{close}");
        let good = ["", "a < b, to: é", &call("1"), &format!("Let me see. {}{}", call("1"), call("2"))];
        let bad = [open, &call("true"), &format!("{}{}", call("1"), call("\"2\"")), "text<|turn|>"];
        check(COMPILER.compile(Some(&calls(open, close)), None), &good, &bad);
    }
}

#[test]
fn spelling_a_control_token_opens_no_call() {
    check(COMPILER.compile(Some(&calls("<call>", "</call>")), None), &["write <~call> first"], &["write <call> first"]);
}

#[test]
fn a_marker_inside_reasoning_opens_no_call() {
    let constraint = COMPILER.compile(Some(&calls("<c>", "</c>")), Some(&thinking(MARKERS[1], false, None)));
    check(constraint, &["<r>use <c> here</r>\nSo:<c>\n{\"n\":1}</c>", "plain"], &["<r>hm</r><c> here", "<r>hm"]);
}

/// The text that is the only way on from `start`.
fn forced(constraint: &dyn Constraint, start: &str) -> String {
    let (mut cursor, mut bytes) = (after(constraint, start).unwrap(), Vec::new());
    while let [only] = allowed(&mut *cursor)[..] {
        bytes.extend(&vocabulary().tokens[only as usize]);
        cursor.advance(only).unwrap();
    }
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_spent_budget_closes_the_block_with_or_without_a_grammar() {
    for markers @ (open, close) in MARKERS {
        for answer in [None, Some(Format::Regex("[a-z]+".into()).grammar())] {
            let compile = |opened, budget| {
                COMPILER.compile(answer.as_ref(), Some(&thinking(markers, opened, Some(budget)))).unwrap()
            };
            assert_eq!(forced(&*compile(true, 3), "ab"), "");
            assert_eq!(forced(&*compile(true, 3), "abc"), close);
            assert_eq!(forced(&*compile(true, 0), ""), close);
            assert_eq!(forced(&*compile(false, 3), &format!("{open}ab")), "");
            assert_eq!(forced(&*compile(false, 3), &format!("{open}abc")), close);
            check(Ok(compile(false, 3)), &["answer", &format!("{open}a{close}answer")], &[]);
        }
    }
}

#[test]
fn under_a_budget_no_block_opens_after_the_first_or_within_the_answer() {
    let compiled = COMPILER.compile(None, Some(&thinking(MARKERS[0], false, Some(3))));
    check(compiled, &["<think>a</think>b"], &["<think>a</think><think>b</think>", "a<think>b</think>"]);
}

#[test]
fn a_spent_budget_finishes_the_marker_or_the_character_that_was_begun() {
    let compile = |markers| COMPILER.compile(None, Some(&thinking(markers, true, Some(2)))).unwrap();
    assert_eq!(forced(&*compile(MARKERS[1]), "a.</"), "r>");
    assert_eq!(forced(&*compile(MARKERS[2]), "a</think>"), "<|turn|>final");

    let mut cursor = after(&*compile(MARKERS[0]), "a").unwrap();
    for (index, byte) in "😀".bytes().enumerate() {
        assert_eq!(allowed(&mut *cursor) == Vec::from_iter(0x80..0xc0), index > 0);
        cursor.advance(Token::from(byte)).unwrap();
    }
    assert_eq!(allowed(&mut *cursor), tokens("</think>"));
}

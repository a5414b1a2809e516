//! A vocabulary of every byte, a few longer tokens and some control tokens, and ways to walk a constraint with it.

use std::sync::{Arc, LazyLock};

use dalsegno_engine::{Constraint, Cursor, Token};
use dalsegno_grammar::{Compiler, Error, Format, Grammar, Part, Vocabulary};
use dalsegno_plan::sampling::allows;
use serde_json::Value;

/// Some reach across the edge of a marker or a JSON token.
const WORDS: [&str; 11] = ["true", "\":", "\"}", "{\"", ".</", ">\n{", "  ", "\",\"", "[1,1", "1]", "red"];
const CONTROLS: [&str; 7] = ["<|end|>", "<|eot|>", "<|turn|>", "<think>", "</think>", "<call>", "</call>"];

pub fn vocabulary() -> Vocabulary {
    let named = WORDS.iter().chain(&CONTROLS).map(|text| text.as_bytes().to_vec());
    let tokens = (0..=255).map(|byte| vec![byte]).chain(named).chain([Vec::new()]).collect();
    Vocabulary { tokens, controls: CONTROLS.map(token).into(), stops: stops().into() }
}

pub static COMPILER: LazyLock<Compiler> = LazyLock::new(|| Compiler::new(vocabulary(), usize::MAX).unwrap());

pub fn token(text: &str) -> Token {
    256 + WORDS.iter().chain(&CONTROLS).position(|&word| word == text).unwrap() as Token
}

pub fn stops() -> [Token; 2] {
    [token("<|end|>"), token("<|eot|>")]
}

/// The longest tokens that spell a text. A `~` stands for nothing, and so breaks up what would be one token.
pub fn tokens(mut text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some(next) = text.chars().next() {
        let word = CONTROLS.iter().chain(&WORDS).find(|&word| text.starts_with(word));
        let length = word.map_or(next.len_utf8(), |word| word.len());
        match word {
            Some(word) => tokens.push(token(word)),
            None if next == '~' => {}
            None => tokens.extend(text[..length].bytes().map(Token::from)),
        }
        text = &text[length..];
    }
    tokens
}

pub fn allowed(cursor: &mut dyn Cursor) -> Vec<Token> {
    let mask = cursor.mask().unwrap();
    let all = 0..vocabulary().tokens.len() as Token;
    all.filter(|&token| mask.as_deref().is_none_or(|mask| allows(mask, token))).collect()
}

/// The place after a text, if each of its tokens is allowed.
pub fn after(constraint: &dyn Constraint, text: &str) -> Option<Box<dyn Cursor>> {
    let mut cursor = constraint.start().unwrap();
    for token in tokens(text) {
        if cursor.mask().unwrap().is_some_and(|mask| !allows(&mask, token)) {
            return None;
        }
        cursor.advance(token).unwrap();
    }
    Some(cursor)
}

/// Checks that each `good` text is a whole reply, which either stop token may end, and that no `bad` one is.
#[track_caller]
pub fn check(constraint: Result<Arc<dyn Constraint>, Error>, good: &[&str], bad: &[&str]) {
    let constraint = constraint.unwrap();
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts {
            let next = after(&*constraint, text).map_or(Vec::new(), |mut cursor| allowed(&mut *cursor));
            assert_eq!(stops().map(|stop| next.contains(&stop)), [expected; 2], "{text}");
        }
    }
}

pub fn compile(format: Format) -> Result<Arc<dyn Constraint>, Error> {
    COMPILER.compile(Some(&format.grammar()), None)
}

pub fn strict(schema: Value) -> Result<Arc<dyn Constraint>, Error> {
    compile(Format::JsonSchema(schema))
}

pub fn relaxed(schema: Value) -> Result<Arc<dyn Constraint>, Error> {
    alone(Part { strict: false, ..Part::new("tool `f`", Format::JsonSchema(schema)) })
}

pub fn alone(part: Part) -> Result<Arc<dyn Constraint>, Error> {
    let mut grammar = Grammar::default();
    let part = grammar.part(part);
    grammar.start(part);
    COMPILER.compile(Some(&grammar), None)
}

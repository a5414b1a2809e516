//! A description of an answer: Lark rules, with slots for schemas and for the text of a template.
//!
//! It is plain data, which names no token, so it is cheap to make for each request and serves as the key under which
//! its compiled form is kept.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::part::{Format, Part, lark_string};
use crate::schema;

/// What llguidance was measured to take: for any grammar, for each value of a schema, for each byte of those values'
/// strings, and for each byte of Lark.
const BASE_BYTES: usize = 256 << 10;
const VALUE_BYTES: usize = 2 << 10;
const STRING_BYTES: usize = 8;
const SOURCE_BYTES: usize = 64;

/// The answers that a reply may give. Each method that adds something returns a Lark name for it.
#[derive(Clone, Debug, Default)]
pub struct Grammar {
    pub(crate) start: String,
    pub(crate) rules: Vec<Rule>,
    pub(crate) parts: Vec<Part>,
    /// The rule of each marker, which a tool's parameters repeat.
    markers: BTreeMap<String, String>,
}

/// A point in the making of a [`Grammar`].
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    rules: usize,
    parts: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Rule {
    Lark(String),
    Marker(String),
    TextUntil(String),
}

impl Format {
    /// The label of the one part of [`Format::grammar`].
    pub const LABEL: &str = "the output format";

    /// The grammar of an answer that is strictly of this format.
    pub fn grammar(&self) -> Grammar {
        let mut grammar = Grammar::default();
        let part = grammar.part(Part::new(Self::LABEL, self.clone()));
        grammar.start(part);
        grammar
    }
}

impl Grammar {
    /// A Lark expression for free text, which may be empty and holds no control token.
    pub const TEXT: &str = "TEXT?";

    /// A Lark expression for exactly this text, spelled without control tokens.
    pub fn literal(text: &str) -> String {
        lark_string(text)
    }

    /// A Lark expression for the texts in which a schema's `pattern` is found. An error is the reason.
    pub fn search(pattern: &str) -> Result<String, String> {
        schema::whole_text_pattern(pattern).map(|pattern| format!("/{pattern}/"))
    }

    /// Adds a schema, or a grammar of the client's, whose rules stay apart from all others.
    pub fn part(&mut self, part: Part) -> String {
        self.parts.push(part);
        part_name(self.parts.len() - 1)
    }

    /// Adds a Lark expression.
    pub fn rule(&mut self, body: impl Into<String>) -> String {
        self.add(Rule::Lark(body.into()))
    }

    /// Adds text of a template. The control tokens that it spells must come as those tokens.
    pub fn marker(&mut self, text: &str) -> String {
        if let Some(name) = self.markers.get(text) {
            return name.clone();
        }
        let name = self.add(Rule::Marker(text.into()));
        self.markers.insert(text.into(), name.clone());
        name
    }

    /// Adds free text up to and including the first place where a [marker](Self::marker) stands.
    pub fn text_until(&mut self, marker: &str) -> String {
        self.add(Rule::TextUntil(marker.into()))
    }

    /// How much has been added so far.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { rules: self.rules.len(), parts: self.parts.len() }
    }

    /// Takes out all that was added since.
    pub fn rewind(&mut self, checkpoint: Checkpoint) {
        for rule in self.rules.drain(checkpoint.rules..) {
            if let Rule::Marker(text) = rule {
                self.markers.remove(&text);
            }
        }
        self.parts.truncate(checkpoint.parts);
    }

    /// Sets the Lark expression that a whole answer matches.
    pub fn start(&mut self, body: impl Into<String>) {
        self.start = body.into();
    }

    /// About the memory that it takes once compiled, and again for each reply that follows it.
    pub fn compiled_bytes(&self) -> usize {
        let texts = self.rules.iter().map(|(Rule::Lark(text) | Rule::Marker(text) | Rule::TextUntil(text))| text.len());
        let parts = self.parts.iter().map(|part| match &part.format {
            Format::JsonObject => 0,
            Format::JsonSchema(schema) => schema_bytes(schema),
            Format::Regex(text) | Format::Lark(text) => text.len() * SOURCE_BYTES,
            Format::Choice(choices) => choices.iter().map(|text| VALUE_BYTES + text.len() * STRING_BYTES).sum(),
        });
        BASE_BYTES + texts.sum::<usize>() * SOURCE_BYTES + parts.sum::<usize>()
    }

    /// The memory that it takes itself, which is at most an eighth of what its contents add to the compiled form.
    pub fn source_bytes(&self) -> usize {
        (self.compiled_bytes() - BASE_BYTES) / 8
    }

    /// The sum of its bounds on lengths and repetitions. The lexer takes a new state for each character that it counts.
    pub fn counted_characters(&self) -> usize {
        let counted = self.parts.iter().map(|part| match &part.format {
            Format::JsonSchema(schema) => schema_counts(schema),
            Format::Regex(text) | Format::Lark(text) => repetitions(text),
            Format::JsonObject | Format::Choice(_) => 0,
        });
        counted.fold(0, usize::saturating_add)
    }

    fn add(&mut self, rule: Rule) -> String {
        self.rules.push(rule);
        rule_name(self.rules.len() - 1)
    }
}

fn schema_bytes(schema: &Value) -> usize {
    let inside = match schema {
        Value::Object(members) => {
            members.iter().map(|(key, value)| key.len() * STRING_BYTES + schema_bytes(value)).sum()
        }
        Value::Array(items) => items.iter().map(schema_bytes).sum(),
        Value::String(text) => text.len() * STRING_BYTES,
        _ => 0,
    };
    VALUE_BYTES + inside
}

fn schema_counts(schema: &Value) -> usize {
    let inside: Vec<_> = match schema {
        Value::Object(members) => members.values().collect(),
        Value::Array(items) => items.iter().collect(),
        _ => return 0,
    };
    let length = ["minLength", "maxLength"].iter().filter_map(|key| schema[key].as_u64()).max().unwrap_or(0) as usize;
    let own = length.saturating_add(schema["pattern"].as_str().map_or(0, repetitions));
    inside.into_iter().map(schema_counts).fold(own, usize::saturating_add)
}

/// The sum of the upper bounds in `{m,n}`.
fn repetitions(pattern: &str) -> usize {
    let bound = |rest: &str| rest.split_once('}')?.0.split(',').filter_map(|count| count.trim().parse().ok()).max();
    pattern.split('{').skip(1).filter_map(bound).fold(0, usize::saturating_add)
}

pub(crate) fn rule_name(index: usize) -> String {
    format!("rule{index}")
}

pub(crate) fn part_name(index: usize) -> String {
    format!("part{index}")
}

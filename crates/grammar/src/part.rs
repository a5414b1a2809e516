//! What a client may ask an answer, or a tool's input, to look like, and its translation for llguidance.
//!
//! When a schema does not compile, the keyword at fault is found by bisection: keywords are switched on in document
//! order, and the first with which it fails is named, or dropped if the part is not strict.

use std::collections::HashSet;

use llguidance::api::GrammarWithLexer;
use serde_json::{Value, json};

use crate::compiler::on_large_stack;
use crate::schema::{self, KeywordSite, Sanitized};
use crate::{Error, Problem};

/// Bytes in a Lark grammar. It also bounds how deep rules can nest.
const MAX_LARK_BYTES: usize = 64 << 10;

/// Bytes in all the strings of a choice, with one more for each.
const MAX_CHOICE_BYTES: usize = 256 << 10;

/// Keywords that are dropped from one schema by bisection, before all that could be at fault are.
const MAX_BISECTIONS: usize = 4;

/// How llguidance says that a schema as a whole is past its limits. No one keyword is then at fault.
const TOO_LARGE: &str = "too large";

/// How it says that it has no rule for what the solver can work out.
const FOR_THE_SOLVER: [&str; 3] = ["min/maxProperties", "circular references", "are not disjoint"];

/// The shape of a text.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    /// Any JSON object.
    JsonObject,
    /// JSON that is valid under this schema.
    JsonSchema(Value),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// One of these strings.
    Choice(Vec<String>),
    /// A sentence of this grammar, in llguidance's variant of Lark.
    Lark(String),
}

/// A format in its place in a [`Grammar`](crate::Grammar).
#[derive(Clone, Debug)]
pub struct Part {
    /// What an error calls it.
    pub label: String,
    /// Its shape.
    pub format: Format,
    /// Whether what cannot be enforced is refused. If not, just that is left out.
    pub strict: bool,
    /// For a schema, the JSON pointer of the subschema to use. References still start from the whole.
    pub pointer: String,
    /// Whether the schema is made of what [`Part::solved`] gave, and so needs no vetting.
    pub is_solved: bool,
}

/// Tries a grammar alone. An error is llguidance's reason.
pub(crate) type TryCompile<'a> = &'a dyn Fn(GrammarWithLexer) -> Result<(), String>;

impl Part {
    /// The keyword of a [solved](Self::solved) object that stands for `patternProperties` and `propertyNames`.
    pub const OTHER_MEMBERS: &str = schema::OTHERS;

    /// A strict part, of a whole schema.
    pub fn new(label: impl Into<String>, format: Format) -> Self {
        Self { label: label.into(), format, strict: true, pointer: String::new(), is_solved: false }
    }

    /// A schema whose values all satisfy `schema`, for a syntax that is not JSON. It has no logic but `anyOf` and `$ref`,
    /// and on a string an `allOf` of patterns and `not` with an `anyOf` of patterns and an `enum`.
    pub fn solved(label: &str, schema: &Value) -> Result<Value, Error> {
        let part = Self::new(label, Format::JsonObject);
        let solve = || match schema::sanitize(schema, "", true, &HashSet::new(), true)?.schema {
            Ok(solved) => Ok(solved),
            Err(reason) => Err(part.bisect(schema, &|_| Ok(())).err().unwrap_or(Problem::Invalid(reason))),
        };
        on_large_stack(|| solve().map_err(|problem| Error { label: Some(label.into()), problem }))
    }

    /// Its grammar. With a probe, that is also known to compile.
    pub(crate) fn translate(&self, probe: Option<TryCompile<'_>>) -> Result<GrammarWithLexer, Error> {
        let translated = match (&self.format, probe) {
            (Format::JsonSchema(schema), Some(probe)) if !self.is_solved => self.bisect(schema, probe),
            (_, Some(probe)) => self.source().and_then(|source| {
                probe(source.clone()).map_err(Problem::Invalid)?;
                Ok(source)
            }),
            (_, None) => self.source(),
        };
        match translated {
            Err(problem) if !self.strict => {
                tracing::debug!("{} is not enforced: {problem}", self.label);
                Ok(self.loosest())
            }
            translated => translated.map_err(|problem| Error { label: Some(self.label.clone()), problem }),
        }
    }

    /// What stands in for a part of which nothing can be enforced.
    pub(crate) fn loosest(&self) -> GrammarWithLexer {
        match self.format {
            Format::JsonSchema(_) if !self.pointer.is_empty() => schema::grammar(json!({}), false),
            Format::JsonSchema(_) | Format::JsonObject => schema::grammar(json!({ "type": "object" }), false),
            _ => GrammarWithLexer::from_regex("(?s:.*)"),
        }
    }

    fn source(&self) -> Result<GrammarWithLexer, Problem> {
        let lark = match &self.format {
            Format::JsonObject => return Ok(self.loosest()),
            Format::JsonSchema(root) if self.is_solved => {
                let mut schema = root.pointer(&self.pointer).filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
                schema["$defs"] = root.get("$defs").cloned().unwrap_or(json!({}));
                return Ok(schema::grammar(schema, true));
            }
            Format::JsonSchema(schema) => return self.bisect(schema, &|_| Ok(())),
            Format::Regex(regex) => {
                schema::check_pattern(regex).map_err(Problem::Invalid)?;
                format!("start: /(?:{})/", schema::ascii_classes(regex))
            }
            Format::Choice(choices) if choices.is_empty() => return Err(Problem::Invalid("it has no choices".into())),
            Format::Choice(choices) => {
                Problem::check_size(choices.iter().map(|choice| choice.len() + 1).sum(), MAX_CHOICE_BYTES, "bytes")?;
                let literals: Vec<_> = choices.iter().map(|choice| lark_string(choice)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Format::Lark(lark) => {
                Problem::check_size(lark.len(), MAX_LARK_BYTES, "bytes")?;
                lark.clone()
            }
        };
        Ok(GrammarWithLexer::from_lark(lark))
    }

    /// The grammar of `schema` without the `dropped` keywords or else why it does not compile, and the keywords left.
    fn attempt(
        &self,
        schema: &Value,
        dropped: &HashSet<KeywordSite>,
        probe: TryCompile<'_>,
    ) -> Result<(Result<GrammarWithLexer, String>, Vec<KeywordSite>), Problem> {
        let attempt = |solves| {
            let Sanitized { schema, is_solved, sites } =
                schema::sanitize(schema, &self.pointer, self.strict, dropped, solves)?;
            let grammar = schema.map(|schema| schema::grammar(schema, is_solved));
            Ok::<_, Problem>((grammar.and_then(|grammar| probe(grammar.clone()).map(|()| grammar)), sites))
        };
        match attempt(false)? {
            (Err(reason), _) if FOR_THE_SOLVER.iter().any(|sign| reason.contains(sign)) => attempt(true),
            first => Ok(first),
        }
    }

    /// Finds the keywords with which `schema` does not compile, and names the first or drops them all.
    fn bisect(&self, schema: &Value, probe: TryCompile<'_>) -> Result<GrammarWithLexer, Problem> {
        let mut dropped = HashSet::new();
        for round in 0.. {
            let (mut reason, sites) = match self.attempt(schema, &dropped, probe)? {
                (Ok(grammar), _) => return Ok(grammar),
                (Err(reason), sites) => (reason, sites),
            };
            if reason.contains(TOO_LARGE) {
                return Err(Problem::Invalid(reason));
            }
            let with_first = |count: usize| {
                let rest = sites[count..].iter().chain(&dropped).cloned().collect();
                self.attempt(schema, &rest, probe).map(|(grammar, _)| grammar.map(drop))
            };
            if let Err(reason) = with_first(0)? {
                return Err(Problem::Invalid(reason));
            }
            if round == MAX_BISECTIONS {
                dropped.extend(sites);
                break;
            }
            let (mut good, mut bad) = (0, sites.len());
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                match with_first(middle)? {
                    Ok(()) => good = middle,
                    Err(own) => (bad, reason) = (middle, own),
                }
            }
            let problem = Problem::keyword(&sites[good].keyword, &sites[good].pointer, reason);
            if self.strict {
                return Err(problem);
            }
            tracing::debug!("{} is relaxed: {problem}", self.label);
            dropped.insert(sites[good].clone());
        }
        self.attempt(schema, &dropped, probe)?.0.map_err(Problem::Invalid)
    }
}

pub(crate) fn lark_string(text: &str) -> String {
    // Lark's strings are JSON's, except that a raw DEL is not taken.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

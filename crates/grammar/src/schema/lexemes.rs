//! What a solved schema says and llguidance's compiler for schemas cannot, though its lexer can.
//!
//! The compiler is given a placeholder, a pattern that matches one odd string, and the lexeme that it makes of that is
//! then replaced. So come strings and numbers with a `not`, names of members, and the probe of `uniqueItems`.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use llguidance::api::GrammarWithLexer;
use llguidance::derivre::{ExprRef, JsonQuoteOptions, RegexAst};
use llguidance::earley::lexerspec::LexerSpec;
use serde_json::{Map, Value, json};

use super::regexes::search;
use crate::error::brief;
use crate::lexer::rewrite;
use crate::unique::PROBE;

/// The letters that may follow a backslash in a string: without `\u`, and with it.
pub(super) const SHORT_ESCAPES: &str = "nrbtf\\\"";
pub(super) const ALL_ESCAPES: &str = "nrbtf\\\"u";

/// A solved object's members that have no name of their own: an array of schemas of `names`, and their `values`.
pub(crate) const OTHERS: &str = "x-others";

/// The definition, which nothing refers to, that holds the schema of each placeholder's lexeme. The probe's is `null`.
const TABLE: &str = "lexemes";

/// Digits with which no fraction rounds to a whole number.
const FRACTION_DIGITS: usize = 15;

/// Puts placeholders into a solved schema.
pub(super) fn insert_placeholders(schema: &mut Value, escapes: &str) {
    let mut placeholders = Placeholders { escapes, table: Map::new(), definitions: Map::new() };
    let mut definitions = schema.as_object_mut().and_then(|root| root.shift_remove("$defs")).unwrap_or(json!({}));
    let defined = definitions.as_object_mut().into_iter().flat_map(Map::values_mut);
    defined.chain([&mut *schema]).for_each(|union| placeholders.insert(union));
    for (name, definition) in placeholders.definitions {
        definitions[name] = definition;
    }
    definitions[TABLE] = placeholders.table.into();
    schema["$defs"] = definitions;
}

struct Placeholders<'a> {
    escapes: &'a str,
    table: Map<String, Value>,
    definitions: Map<String, Value>,
}

impl Placeholders<'_> {
    fn insert(&mut self, schema: &mut Value) {
        let Value::Object(keywords) = schema else { return };
        if let Some(Value::Array(branches)) = keywords.get_mut("anyOf") {
            branches.iter_mut().for_each(|branch| self.insert(branch));
        } else if keywords.contains_key("not") {
            let placeholder = self.string(keywords.clone().into());
            keywords.shift_remove("not");
            // llguidance makes one lexeme of the two, so a number keeps its range.
            let is_string = schema["type"] == "string";
            *schema = self.define(if is_string { placeholder } else { json!({ "anyOf": [schema, placeholder] }) });
        } else if keywords.shift_remove("uniqueItems").is_some() {
            let probe = self.string(Value::Null);
            let probe = self.define(probe);
            let mut or_probe = |item: &mut Value| {
                if item != false {
                    *item = json!({ "anyOf": [self.define(item.take()), probe] });
                }
            };
            or_probe(&mut schema["items"]);
            schema.get_mut("prefixItems").and_then(Value::as_array_mut).into_iter().flatten().for_each(or_probe);
        } else if let Some(Value::Array(others)) = keywords.shift_remove(OTHERS) {
            let others =
                others.into_iter().map(|mut other| (self.pattern(other["names"].take()), other["values"].take()));
            schema["patternProperties"] = others.collect();
        }
    }

    fn pattern(&mut self, lexeme: Value) -> String {
        let pattern = format!("^placeholder{}$", digest(&(self.escapes, lexeme.to_string())));
        self.table.insert(pattern.clone(), lexeme);
        pattern
    }

    fn string(&mut self, lexeme: Value) -> Value {
        json!({ "type": "string", "pattern": self.pattern(lexeme) })
    }

    /// A reference to `schema`, which llguidance then merges with nothing around it.
    fn define(&mut self, schema: Value) -> Value {
        let name = format!("apart{}", digest(&schema.to_string()));
        let reference = json!({ "$ref": format!("#/$defs/{name}") });
        self.definitions.insert(name, schema);
        reference
    }
}

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The placeholders of one grammar, each with its lexeme.
pub(crate) struct Replacements(Vec<(RegexAst, RegexAst)>);

impl Replacements {
    pub(crate) fn of(grammars: &[GrammarWithLexer]) -> Self {
        let mut replacements = Vec::new();
        for schema in grammars.iter().flat_map(|grammar| &grammar.json_schema) {
            let escapes = schema["x-guidance"]["json_allowed_escapes"].as_str().unwrap_or(SHORT_ESCAPES);
            for (pattern, lexeme) in schema["$defs"][TABLE].as_object().into_iter().flatten() {
                let regex = match lexeme["type"].as_str() {
                    None => RegexAst::Byte(PROBE),
                    Some("string") => quoted(strings(lexeme), escapes),
                    Some(_) => numbers(&lexeme["not"]),
                };
                replacements.push((quoted(search(pattern), escapes), regex));
            }
        }
        Self(replacements)
    }

    pub(crate) fn has_probe(&self) -> bool {
        self.0.iter().any(|(_, regex)| matches!(regex, RegexAst::Byte(PROBE)))
    }

    pub(crate) fn apply(&self, lexer: &mut LexerSpec) -> Result<(), String> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut build = |regex| lexer.regex_builder.mk(regex).map_err(brief);
        let built = self.0.iter().map(|(placeholder, regex)| Ok((build(placeholder)?, build(regex)?)));
        let built = built.collect::<Result<HashMap<ExprRef, ExprRef>, String>>()?;
        let mut missing = built.clone();
        rewrite(lexer, |builder, _, lexeme| {
            let mut parts = [lexeme].into_iter().chain(builder.exprset().get_args(lexeme).iter().copied());
            let (&placeholder, &regex) = parts.find_map(|part| built.get_key_value(&part))?;
            missing.remove(&placeholder);
            let both = [regex, lexeme].map(RegexAst::ExprRef);
            Some(if placeholder == lexeme { RegexAst::ExprRef(regex) } else { RegexAst::And(both.into()) })
        })?;
        if missing.is_empty() { Ok(()) } else { Err("it leaves a part of the schema without values".into()) }
    }
}

pub(super) fn quoted(strings: RegexAst, escapes: &str) -> RegexAst {
    RegexAst::JsonQuote(Box::new(strings), JsonQuoteOptions { allowed_escapes: escapes.into(), raw_mode: false })
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The strings of a solved schema.
pub(super) fn strings(schema: &Value) -> RegexAst {
    let most = schema.get("maxLength").map_or(String::new(), Value::to_string);
    let mut terms = vec![RegexAst::Regex(format!("(?s:.{{{},{most}}})", schema["minLength"].as_u64().unwrap_or(0)))];
    let parts = [schema].into_iter().chain(list(&schema["allOf"]));
    terms.extend(parts.filter_map(|part| part["pattern"].as_str()).map(search));
    let mut excluded = Vec::new();
    for part in list(&schema["not"]["anyOf"]) {
        // In Python and PCRE, `$` also matches before a last line break.
        let line_break = RegexAst::Regex("\n?".into());
        excluded.extend(part["pattern"].as_str().map(|pattern| RegexAst::Concat(vec![search(pattern), line_break])));
        excluded.extend(list(&part["enum"]).filter_map(Value::as_str).map(|text| RegexAst::Literal(text.into())));
    }
    terms.push(RegexAst::Not(Box::new(RegexAst::Or(excluded))));
    RegexAst::And(terms)
}

/// The numbers that fail the `not` of a solved schema: fractions, or else whole numbers that are no multiples.
fn numbers(excluded: &Value) -> RegexAst {
    if excluded["type"] == "integer" {
        let fraction = |whole: usize| format!(r"[0-9]{{{whole}}}\.[0-9]{{0,{}}}[1-9]", FRACTION_DIGITS - whole - 1);
        return RegexAst::Regex(format!("-?(?:{})", Vec::from_iter((1..FRACTION_DIGITS).map(fraction)).join("|")));
    }
    let steps = list(&excluded["anyOf"]).filter_map(|part| part["multipleOf"].as_u64());
    let mut terms = Vec::from_iter(steps.map(|step| RegexAst::Not(Box::new(RegexAst::MultipleOf(step as u32, 0)))));
    terms.push(RegexAst::Regex("[0-9]+".into()));
    RegexAst::Concat(vec![RegexAst::Regex("-?".into()), RegexAst::And(terms)])
}

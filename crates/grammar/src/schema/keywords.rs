//! The keywords that hold no subschema: which are enforced, in what form, and which are refused.

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use serde_json::{Map, Value, json};

use super::KeywordSite;
use super::formats::Format;
use super::references::is_schema;

/// Numbers are compared as doubles, which hold every integer up to this.
pub(super) const MAX_EXACT: f64 = ((1u64 << 53) - 1) as f64;

/// The most that a length or a count may be bounded by.
pub(super) const MAX_COUNT: u64 = 1_000_000;

/// Bytes in a pattern.
const MAX_PATTERN_BYTES: usize = 16 << 10;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// Keywords of some draft that restrict a value in a way that no grammar here follows.
const UNSUPPORTED: [&str; 5] = ["$dynamicRef", "$recursiveRef", "disallow", "divisibleBy", "extends"];

/// What stands for a keyword downstream: nothing for an annotation, or for a keyword that rules nothing out.
pub(super) fn sanitize(
    keyword: &str,
    value: &Value,
    siblings: &Map<String, Value>,
) -> Result<Option<(String, Value)>, String> {
    let sanitized = match keyword {
        "type" => {
            let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let known = !names.is_empty() && names.iter().all(|name| TYPES.iter().any(|known| name == known));
            ensure(known, value, &format!("it must name some of {}", TYPES.join(", ")))?
        }
        "required" => {
            let names = value.as_array().is_some_and(|names| names.iter().all(Value::is_string));
            ensure(names, value, "it must be an array of strings")?
        }
        "enum" if !value.is_array() => return Err("it must be an array".into()),
        "const" | "enum" => ensure(is_exact(value), value, "it holds a number of 2^53 or more")?,
        "pattern" => check_pattern(value.as_str().ok_or("it must be a string")?).map(|()| value.clone())?,
        "format" if !may_be(siblings, "string") => return Ok(None),
        "format" => {
            let format = Format::named(value.as_str().ok_or("it must be a string")?);
            return Ok(format.map(|format| ("allOf".into(), json!([format_schema(format)]))));
        }
        "minimum" | "exclusiveMinimum" => bound(keyword, value, siblings, -1.0)?,
        "maximum" | "exclusiveMaximum" => bound(keyword, value, siblings, 1.0)?,
        "multipleOf" => ensure(value.as_f64().is_some_and(|step| step > 0.0), value, "it must be a number above 0")?,
        "minLength" | "minItems" | "minProperties" | "maxLength" | "maxItems" | "maxProperties" => {
            let count = value.as_f64().filter(|&count| count >= 0.0 && count.fract() == 0.0);
            let count = count.ok_or("it must be a whole number, 0 or more")? as u64;
            if keyword.starts_with("min") && count > MAX_COUNT {
                return Err(format!("it must be at most {MAX_COUNT}"));
            }
            count.min(MAX_COUNT).into()
        }
        _ if UNSUPPORTED.contains(&keyword) => return Err("it is not supported; remove it".into()),
        _ => return Ok(None),
    };
    Ok(Some((keyword.into(), sanitized)))
}

/// Checks the members of `properties` or `patternProperties`, but not what their schemas hold.
pub(super) fn check_members(site: &KeywordSite, members: &Value) -> Result<(), String> {
    for (name, schema) in members.as_object().into_iter().flatten() {
        if !is_schema(schema) {
            return Err(format!("`{name}` must be a schema"));
        }
        if site.keyword == "patternProperties" {
            check_pattern(name)?;
        }
    }
    Ok(())
}

/// Checks a regular expression's syntax, in which there are no look-arounds and no back-references.
pub(crate) fn check_pattern(pattern: &str) -> Result<(), String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("the pattern has more than {MAX_PATTERN_BYTES} bytes"));
    }
    Parser::new().parse(&ascii_classes(pattern)).map(drop).map_err(|error| error.kind().to_string())
}

/// A pattern as llguidance reads it in a schema: `\d` and `\w` are ASCII, as in JavaScript.
pub(crate) fn ascii_classes(pattern: &str) -> String {
    // The rewriting drops a lone backslash at the end. With a character after it, that stays a syntax error.
    regex_to_lark(&format!("{pattern}(?:)"), "dw")
}

fn ensure(holds: bool, value: &Value, otherwise: &str) -> Result<Value, String> {
    if holds { Ok(value.clone()) } else { Err(otherwise.into()) }
}

pub(super) fn may_be(schema: &Map<String, Value>, name: &str) -> bool {
    match schema.get("type") {
        Some(Value::Array(names)) => names.iter().any(|other| other == name),
        other => other.is_none_or(|other| other == name),
    }
}

fn is_exact(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_exact),
        Value::Object(members) => members.values().all(is_exact),
        _ => value.as_f64().is_none_or(|number| number.abs() <= MAX_EXACT),
    }
}

/// A bound that lies too far out, in the direction `outward`, is drawn in.
fn bound(keyword: &str, value: &Value, siblings: &Map<String, Value>, outward: f64) -> Result<Value, String> {
    match value.as_f64() {
        Some(bound) if bound * outward > MAX_EXACT => Ok((MAX_EXACT * outward).into()),
        Some(bound) if bound.fract() == 0.0 && bound.abs() <= MAX_EXACT => {
            Ok(off_whole(keyword, bound, siblings, outward).map_or_else(|| value.clone(), Value::from))
        }
        Some(bound) => ensure(bound.abs() <= MAX_EXACT, value, "it allows only numbers of 2^53 or more"),
        // Draft 4 has flags here.
        None => ensure(value.is_boolean() && keyword.starts_with("exclusive"), value, "it must be a number"),
    }
}

/// In a range narrower than one, llguidance lets a whole number through that is an exclusive bound. This is such a
/// bound, moved a billionth of the way or less into its range.
fn off_whole(keyword: &str, bound: f64, siblings: &Map<String, Value>, outward: f64) -> Option<f64> {
    let (own, opposite) = match outward < 0.0 {
        true => ("exclusiveMinimum", ["maximum", "exclusiveMaximum"]),
        false => ("exclusiveMaximum", ["minimum", "exclusiveMinimum"]),
    };
    let is_exclusive = keyword == own || siblings.get(own).is_some_and(|flag| flag == true);
    let widths = opposite.iter().filter_map(|keyword| Some((bound - siblings.get(*keyword)?.as_f64()?) * outward));
    let width = widths.reduce(f64::min).filter(|&width| is_exclusive && 0.0 < width && width < 1.0)?;
    let step: f64 = format!("1e{}", width.log10().floor() - 9.0).parse().ok()?;
    let inward = -outward * bound;
    Some(-outward * (inward + step).max(inward.next_up()))
}

/// A schema whose strings all have the format.
fn format_schema(format: &Format) -> Value {
    let mut schema = json!({ "pattern": format.pattern });
    if let Some(most) = format.max_length {
        schema["maxLength"] = most.into();
    }
    schema
}

/// What stands for a keyword in the solver's input, given what [`sanitize`] made of it. Nothing may be narrowed there,
/// since a value may have to fail it.
pub(super) fn exactly(keyword: &str, value: &Value, sanitized: (String, Value)) -> (String, Value) {
    let constants = match (keyword, value) {
        ("enum", Value::Array(constants)) => constants,
        ("const", _) => std::slice::from_ref(value),
        _ => return (keyword.into(), value.clone()),
    };
    let (composites, scalars): (Vec<_>, Vec<_>) = constants.iter().partition(|it| it.is_array() || it.is_object());
    if composites.is_empty() {
        return sanitized;
    }
    ("anyOf".into(), composites.into_iter().map(only).chain([json!({ "enum": scalars })]).collect())
}

/// A schema of just this value, in which no constant has parts.
fn only(value: &Value) -> Value {
    match value {
        Value::Array(items) => {
            let (prefix, count) = (Value::from_iter(items.iter().map(only)), items.len());
            json!({ "type": "array", "prefixItems": prefix, "minItems": count, "maxItems": count })
        }
        Value::Object(members) => {
            let properties = Value::from_iter(members.iter().map(|(name, member)| (name, only(member))));
            let required = Value::from_iter(members.keys().cloned());
            json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
        }
        _ => json!({ "const": value }),
    }
}

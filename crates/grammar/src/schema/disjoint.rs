//! Proves that no value satisfies two branches of a `oneOf`, which then means the same as `anyOf`.
//!
//! The proof uses only some of each branch's keywords. The others can only rule out more, so it may fail to find a
//! proof but never finds a false one.

use std::cell::Cell;

use serde_json::{Map, Value};

use super::references::References;

/// Pairs of schemas and of constants that the proofs for one document may compare.
const MAX_STEPS: usize = 2_000_000;

/// How deep a proof follows references and properties.
const MAX_DEPTH: usize = 12;

pub(super) fn branches(
    references: &References<'_>,
    steps: &Cell<usize>,
    branches: &Value,
    parent: &Map<String, Value>,
) -> bool {
    let proof = Proof { references, steps };
    let branches = branches.as_array().map_or(&[][..], Vec::as_slice);
    let known =
        Known { object: parent.get("type").is_some_and(|name| name == "object"), required: parent.get("required") };
    (0..branches.len())
        .all(|index| branches[..index].iter().all(|other| proof.apart(&branches[index], other, known, 0)))
}

/// What the schema around the branches says of the value.
#[derive(Clone, Copy, Default)]
struct Known<'a> {
    object: bool,
    required: Option<&'a Value>,
}

struct Proof<'a, 'root> {
    references: &'a References<'root>,
    steps: &'a Cell<usize>,
}

impl Proof<'_, '_> {
    fn apart(&self, a: &Value, b: &Value, known: Known<'_>, depth: usize) -> bool {
        let size = |schema| 1 + constants(schema).map_or(0, <[_]>::len);
        self.steps.set(self.steps.get().saturating_add(size(a) * size(b)));
        if self.steps.get() > MAX_STEPS || depth > MAX_DEPTH {
            return false;
        }
        let by_applicators = if a.as_object().is_some_and(has_applicator) { (a, b) } else { (b, a) };
        a == false
            || b == false
            || types(a) & types(b) == 0
            || constants(a).zip(constants(b)).is_some_and(|(a, b)| !a.iter().any(|a| b.iter().any(|b| may_equal(a, b))))
            || (types(a) & types(b) & !NUMBER == 0 && (is_below(a, b) || is_below(b, a)))
            || ((known.object || types(a) & types(b) == OBJECT) && self.by_property(a, b, known, depth))
            || self.by_applicator(by_applicators.0, by_applicators.1, known, depth)
    }

    fn by_property(&self, a: &Value, b: &Value, known: Known<'_>, depth: usize) -> bool {
        let required = [&a["required"], &b["required"]].into_iter().chain(known.required);
        let mut names = required.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        names.any(|name| self.apart(property(a, name), property(b, name), Known::default(), depth + 1))
    }

    fn by_applicator(&self, a: &Value, b: &Value, known: Known<'_>, depth: usize) -> bool {
        let apart = |part: &Value| self.apart(part, b, known, depth + 1);
        a.get("$ref").is_some_and(|reference| self.references.resolve(reference).is_ok_and(|(_, part)| apart(part)))
            || a["allOf"].as_array().is_some_and(|parts| parts.iter().any(apart))
            || ["anyOf", "oneOf"].iter().filter_map(|&any| a[any].as_array()).any(|parts| parts.iter().all(apart))
    }
}

fn has_applicator(schema: &Map<String, Value>) -> bool {
    super::APPLICATORS.iter().any(|&keyword| schema.contains_key(keyword))
}

/// A schema that the property has to satisfy.
fn property<'a>(schema: &'a Value, name: &str) -> &'a Value {
    let others = schema.get("additionalProperties").filter(|_| schema.get("patternProperties").is_none());
    schema["properties"].get(name).or(others).unwrap_or(&Value::Bool(true))
}

fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| schema["enum"].as_array().map(Vec::as_slice))
}

/// JSON Schema holds 1 and 1.0 to be equal, at any depth.
fn may_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        _ => a == b,
    }
}

/// Whether every number of `a` is less than every number of `b`.
fn is_below(a: &Value, b: &Value) -> bool {
    let ordered = |high: &str, low: &str| {
        let touching_is_apart = high != "maximum" || low != "minimum";
        a[high].as_f64().zip(b[low].as_f64()).is_some_and(|(high, low)| high < low || high == low && touching_is_apart)
    };
    ["maximum", "exclusiveMaximum"].iter().any(|high| ordered(high, "minimum") || ordered(high, "exclusiveMinimum"))
}

const NULL: u8 = 1;
const BOOLEAN: u8 = 2;
const NUMBER: u8 = 4;
const STRING: u8 = 8;
const ARRAY: u8 = 16;
const OBJECT: u8 = 32;

/// The types that a value of the schema may have.
fn types(schema: &Value) -> u8 {
    let named = |name: &Value| match name.as_str() {
        Some("null") => NULL,
        Some("boolean") => BOOLEAN,
        Some("integer" | "number") => NUMBER,
        Some("string") => STRING,
        Some("array") => ARRAY,
        Some("object") => OBJECT,
        _ => u8::MAX,
    };
    let of = |value: &Value| match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(_) => NUMBER,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    };
    let declared = match &schema["type"] {
        Value::Array(names) => names.iter().fold(0, |types, name| types | named(name)),
        name => named(name),
    };
    declared & constants(schema).map_or(u8::MAX, |values| values.iter().fold(0, |types, value| types | of(value)))
}

//! What a JSON Schema says about the type of a value, through references and unions.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

/// Subschemas visited for one question, which bounds the work on cyclic and much-shared references.
const MAX_VISITS: usize = 256;

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const NULL: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const INTEGER: Self = Self(8);
    pub const NUMBER: Self = Self(8 | 16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const SCALAR: Self = Self(2 | 4 | 8 | 16);
    pub const ANY: Self = Self(127);
    pub const NOT_STRING: Self = Self(126);

    const NAMES: [(&str, Self); 7] = [
        ("string", Self::STRING),
        ("null", Self::NULL),
        ("boolean", Self::BOOLEAN),
        ("integer", Self::INTEGER),
        ("number", Self::NUMBER),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
    ];

    fn named(name: &str) -> Self {
        Self::NAMES.iter().find(|(known, _)| *known == name).map_or(Self::ANY, |&(_, types)| types)
    }

    /// The names of the types that it holds in full.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        Self::NAMES.into_iter().filter(move |&(_, types)| self & types == types).map(|(name, _)| name)
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self(16),
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn meets(self, other: Self) -> bool {
        self & other != Self::NONE
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// What a `$ref` points to within `root`.
pub(crate) fn target<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// The types that `schema` admits.
pub(crate) fn types(root: &Value, schema: &Value) -> Types {
    TypeWalk { root, visits: MAX_VISITS }.types(schema, None).unwrap_or(Types::ANY)
}

/// The types that `root` admits for its property `key`.
pub(crate) fn property_types(root: &Value, key: &str) -> Types {
    TypeWalk { root, visits: MAX_VISITS }.types(root, Some(key)).unwrap_or(Types::ANY)
}

/// The names of the properties that `root` lists, itself or in its parts.
pub(crate) fn property_names(root: &Value) -> Vec<String> {
    let (mut names, mut open) = (Vec::new(), vec![root]);
    for _ in 0..MAX_VISITS {
        let Some(schema) = open.pop() else { break };
        names.extend(schema["properties"].as_object().into_iter().flat_map(|listed| listed.keys().cloned()));
        let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        open.extend(
            parts
                .flatten()
                .chain(conditional(schema))
                .chain(target(root, &schema["$ref"]).filter(|&part| !std::ptr::eq(part, root))),
        );
    }
    names
}

/// The subschemas that apply to a value under some condition.
fn conditional(schema: &Value) -> impl Iterator<Item = &Value> {
    let dependent = ["dependentSchemas", "dependencies"].into_iter().filter_map(|keyword| schema[keyword].as_object());
    let branches = [&schema["then"], &schema["else"]].into_iter().chain(dependent.flat_map(|all| all.values()));
    branches.filter(|branch| branch.is_object())
}

struct TypeWalk<'a> {
    root: &'a Value,
    visits: usize,
}

impl TypeWalk<'_> {
    /// The types of the value, or of its property `key`. `None` if the schema does not say.
    fn types(&mut self, schema: &Value, key: Option<&str>) -> Option<Types> {
        self.visits = self.visits.checked_sub(1)?;
        let list = |keyword| schema[keyword].as_array().into_iter().flatten();
        let mut bounds = match key {
            Some(key) => {
                vec![self.types(schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]), None)]
            }
            None => {
                let names = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
                let nullable = if schema["nullable"] == true { Types::NULL } else { Types::NONE };
                let values = list("enum").chain(schema.get("const"));
                let named = names.map(Types::named).reduce(BitOr::bitor).map(|types| types | nullable);
                vec![
                    named,
                    values
                        .map(|value| if value.is_f64() { Types::NUMBER } else { Types::of(value) })
                        .reduce(BitOr::bitor),
                ]
            }
        };
        bounds.extend(
            target(self.root, &schema["$ref"]).into_iter().chain(list("allOf")).map(|part| self.types(part, key)),
        );
        let branches = list("anyOf").chain(list("oneOf")).map(|branch| self.types(branch, key));
        // A branch that lacks the property is not the one that the model chose.
        let branches = branches.filter_map(|types| types.or(key.is_none().then_some(Types::ANY)));
        bounds.push(branches.reduce(BitOr::bitor));
        // A property may be listed only where a condition holds.
        bounds.into_iter().flatten().reduce(BitAnd::bitand).or_else(|| {
            key?;
            conditional(schema).filter_map(|branch| self.types(branch, key)).reduce(BitOr::bitor)
        })
    }
}

//! Values of one type, described without logic.

use std::hash::{Hash, Hasher};
use std::ptr;

use serde_json::Value;

use super::arrays::Array;
use super::numbers::Number;
use super::objects::Object;
use super::strings::Text;
use crate::schema::keywords::MAX_COUNT;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Shape<'a> {
    Constants(Vec<Constant<'a>>),
    Number(Number),
    Text(Text<'a>),
    Array(Array),
    Object(Object<'a>),
}

impl Shape<'_> {
    /// Every value.
    pub(super) fn all() -> Vec<Self> {
        vec![
            Self::Number(Number::default()),
            Self::Text(Text::default()),
            Self::Array(Array::default()),
            Self::Object(Object::default()),
            Self::Constants(vec![Constant::Null, Constant::Boolean(true), Constant::Boolean(false)]),
        ]
    }

    /// What it costs to copy.
    pub(super) fn size(&self) -> usize {
        1 + match self {
            Self::Constants(values) => values.iter().map(|it| 1 + it.text().map_or(0, str::len) / 256).sum(),
            Self::Number(number) => number.size(),
            Self::Text(text) => text.size(),
            Self::Array(array) => array.prefix.len(),
            Self::Object(object) => object.size(),
        }
    }
}

/// A value without parts. Two are equal if JSON Schema says so.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Constant<'a> {
    Null,
    Boolean(bool),
    Number(Double),
    Text(&'a str),
}

impl<'a> Constant<'a> {
    /// The constants of an `enum` or a `const`.
    pub(super) fn listed(value: &'a Value) -> impl Iterator<Item = Self> {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().filter_map(|value| match value {
            Value::Null => Some(Self::Null),
            Value::Bool(flag) => Some(Self::Boolean(*flag)),
            Value::String(text) => Some(Self::Text(text)),
            _ => value.as_f64().map(|number| Self::Number(Double(number))),
        })
    }

    pub(super) fn text(self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn has_type(self, names: &Value) -> bool {
        match self {
            Self::Null => names_type(names, "null"),
            Self::Boolean(_) => names_type(names, "boolean"),
            Self::Number(number) => names_type(names, "number") || names_type(names, "integer") && number.is_whole(),
            Self::Text(_) => names_type(names, "string"),
        }
    }

    pub(super) fn value(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Boolean(flag) => flag.into(),
            Self::Number(number) => number.value(),
            Self::Text(text) => text.into(),
        }
    }
}

/// Whether the value of `type` has this name.
pub(super) fn names_type(names: &Value, name: &str) -> bool {
    names == name || super::list(names).iter().any(|other| other == name)
}

/// A number that is not NaN.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Double(pub(super) f64);

impl Double {
    pub(super) fn is_whole(self) -> bool {
        self.0.fract() == 0.0
    }

    pub(super) fn value(self) -> Value {
        if self.0 as i64 as f64 == self.0 { (self.0 as i64).into() } else { self.0.into() }
    }
}

impl Eq for Double {}

impl Hash for Double {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // The sum has one spelling of zero.
        (self.0 + 0.0).to_bits().hash(state);
    }
}

/// A subschema, known by its place.
#[derive(Clone, Copy)]
pub(super) struct Node<'a>(pub(super) &'a Value);

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self.0, state);
    }
}

/// Bounds on a length or a count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Span {
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Default for Span {
    fn default() -> Self {
        Self { least: 0, most: usize::MAX }
    }
}

impl Span {
    /// Narrows it to where a keyword such as `minItems` `holds`, or does not. Returns whether anything is left.
    pub(super) fn narrow(&mut self, keyword: &str, value: &Value, holds: bool) -> bool {
        let count = super::count_of(value);
        match (keyword.starts_with("min"), holds) {
            (true, true) => self.least = self.least.max(count),
            (true, false) if count == 0 => return false,
            (true, false) => self.most = self.most.min(count - 1),
            (false, true) => self.most = self.most.min(count),
            (false, false) => self.least = self.least.max(count.saturating_add(1)),
        }
        self.least <= self.most.min(MAX_COUNT as usize)
    }

    pub(super) fn contains(self, count: usize) -> bool {
        (self.least..=self.most).contains(&count)
    }

    /// Adds the keywords, such as `minItems` and `maxItems`, that end in `noun`.
    pub(super) fn write(self, schema: &mut Value, noun: &str) {
        if self.least > 0 {
            schema[format!("min{noun}")] = self.least.into();
        }
        if self.most < usize::MAX {
            schema[format!("max{noun}")] = self.most.min(MAX_COUNT as usize).into();
        }
    }
}

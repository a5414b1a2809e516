//! A config's values, checked as they are read. As in transformers, an absent key has its family's default, while
//! `null` is "none" even where there is a default.

use std::ops::RangeInclusive;

use dalsegno_checkpoint::Config;
use serde_json::Value;

use crate::Error;

/// How much of a value a message quotes.
const QUOTED_CHARACTERS: usize = 120;

#[derive(Clone, Default)]
pub(crate) struct Settings {
    values: Config,
    /// The keys that lead here, each with its dot.
    prefix: String,
}

impl Settings {
    pub fn new(config: &Config) -> Self {
        Self { values: config.clone(), prefix: String::new() }
    }

    pub fn with_defaults(mut self, defaults: &[(&str, usize)]) -> Self {
        for &(key, value) in defaults {
            self.values.entry(key).or_insert(value.into());
        }
        self
    }

    pub fn with_default(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.values.entry(key).or_insert(value.into());
        self
    }

    /// With a default that stands for `null` too.
    pub fn or_else(self, key: &str, value: Value) -> Self {
        if self.get(key).is_some() { self } else { self.without(&[key]).with_default(key, value) }
    }

    /// With the values of `other` in place of its own. Messages name the keys as those of `other`.
    pub fn overlaid(mut self, other: Self) -> Self {
        self.values.extend(other.values);
        Self { prefix: other.prefix, ..self }
    }

    pub fn without(mut self, keys: &[&str]) -> Self {
        self.values.retain(|key, _| !keys.contains(&key.as_str()));
        self
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The keys that have a value.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str).filter(|key| self.get(key).is_some())
    }

    /// An empty object counts as none.
    pub fn section(&self, key: &str) -> Result<Option<Self>, Error> {
        let values = self.read(key, "an object", Value::as_object)?.filter(|values| !values.is_empty());
        Ok(values.map(|values| Self { values: values.clone(), prefix: format!("{}{key}.", self.prefix) }))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>, Error> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.read(key, "true or false", Value::as_bool)
    }

    /// A flag that is off unless stated.
    pub fn is_on(&self, key: &str) -> Result<bool, Error> {
        Ok(self.flag(key)?.unwrap_or(false))
    }

    /// A whole number, which Python may have written as `4096.0`.
    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Error> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, &expected, |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0)?;
            Some(number as usize).filter(|count| range.contains(count))
        })
    }

    pub fn required_count(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize, Error> {
        self.count(key, range)?.ok_or_else(|| self.missing(key))
    }

    /// A number above zero, which stays so, and finite, in f32.
    pub fn positive(&self, key: &str) -> Result<Option<f64>, Error> {
        self.read(key, "a finite number above zero", positive)
    }

    pub fn required_positive(&self, key: &str) -> Result<f64, Error> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    /// A list of exactly `len` items, each of which `item` accepts.
    pub fn list<T>(
        &self,
        key: &str,
        len: usize,
        items: &str,
        item: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, Error> {
        self.read(key, &format!("a list of {len} {items}"), |value| {
            value.as_array().filter(|list| list.len() == len)?.iter().map(item).collect()
        })
    }

    /// For each of `len` items, whether it is the first of two names.
    pub fn either(&self, key: &str, len: usize, [first, second]: [&str; 2]) -> Result<Option<Vec<bool>>, Error> {
        self.list(key, len, &format!("of {first:?} or {second:?}"), |item| {
            (item == first || item == second).then(|| item == first)
        })
    }

    /// Refuses `key` unless it is absent or has a value that changes nothing.
    pub fn require_neutral(&self, key: &str, is_neutral: impl Fn(&Value) -> bool) -> Result<(), Error> {
        if self.get(key).is_none_or(is_neutral) { Ok(()) } else { Err(self.unknown(key)) }
    }

    pub fn missing(&self, key: &str) -> Error {
        Error::MissingSetting { key: self.name(key) }
    }

    pub fn invalid(&self, key: &str, expected: impl Into<String>) -> Error {
        Error::Setting { key: self.name(key), value: self.quote(key), expected: expected.into() }
    }

    pub fn unknown(&self, key: &str) -> Error {
        Error::UnknownSetting { key: self.name(key), value: self.quote(key) }
    }

    /// A value that `convert` accepts, which is what `expected` describes.
    pub fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.invalid(key, expected))).transpose()
    }

    fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn quote(&self, key: &str) -> String {
        let text = self.get(key).unwrap_or(&Value::Null).to_string();
        match text.char_indices().nth(QUOTED_CHARACTERS) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text,
        }
    }
}

/// See [`Settings::positive`].
pub(crate) fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

//! Strings that match some patterns and not others.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::shapes::{Constant, Span};
use super::{Solved, Solver};
use crate::schema::formats::Format;
use crate::schema::lexemes;
use crate::schema::regexes::{Regex, search};

/// derivre's units of work in one of the solver's.
const FUEL_PER_STEP: usize = 4;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Text<'a> {
    length: Span,
    matches: Vec<&'a str>,
    misses: Vec<&'a str>,
    /// Strings that it is not.
    excluded: Vec<&'a str>,
}

/// What is known of regular expressions so far.
#[derive(Default)]
pub(super) struct Patterns<'a> {
    compiled: HashMap<&'a str, Regex>,
    counts: HashMap<(Text<'a>, usize), Option<usize>>,
}

impl Text<'_> {
    pub(super) fn size(&self) -> usize {
        let texts = self.matches.iter().chain(&self.misses).chain(&self.excluded);
        texts.map(|text| 1 + text.len() / 64).sum()
    }

    fn is_negated(&self) -> bool {
        !self.misses.is_empty() || !self.excluded.is_empty()
    }

    pub(super) fn schema(&self) -> Value {
        let mut schema = json!({ "type": "string" });
        self.length.write(&mut schema, "Length");
        let pattern = |pattern: &&str| json!({ "pattern": pattern });
        if let [first, rest @ ..] = &self.matches[..] {
            schema["pattern"] = (*first).into();
            if !rest.is_empty() {
                schema["allOf"] = rest.iter().map(pattern).collect();
            }
        }
        if self.is_negated() {
            let excluded = (!self.excluded.is_empty()).then(|| json!({ "enum": self.excluded }));
            schema["not"] = json!({ "anyOf": Value::from_iter(self.misses.iter().map(pattern).chain(excluded)) });
        }
        schema
    }
}

/// The pattern that decides a keyword. Where that is to fail, it is one that all valid strings match.
fn pattern_of<'a>(keyword: &str, value: &'a Value, holds: bool) -> Option<&'a str> {
    match keyword {
        "pattern" => value.as_str(),
        "format" => {
            Format::named(value.as_str()?).map(|format| if holds { &format.pattern[..] } else { format.outline })
        }
        _ => None,
    }
}

fn longest(keyword: &str, value: &Value) -> Option<usize> {
    Format::named(value.as_str().filter(|_| keyword == "format")?)?.max_length
}

impl<'a> Solver<'a> {
    /// The strings for which a keyword `holds`, or does not.
    pub(super) fn narrow_text(
        &mut self,
        mut text: Text<'a>,
        keyword: &str,
        value: &'a Value,
        holds: bool,
    ) -> Solved<Option<Text<'a>>> {
        match (keyword, pattern_of(keyword, value, holds)) {
            ("minLength" | "maxLength", _) => {
                if !text.length.narrow(keyword, value, holds) {
                    return Ok(None);
                }
            }
            ("enum" | "const", _) => {
                let strings = Constant::listed(value).filter_map(Constant::text);
                return self.except(text, strings);
            }
            (_, Some(pattern)) => {
                if let Some(most) = longest(keyword, value).filter(|_| holds) {
                    text.length.most = text.length.most.min(most);
                }
                return self.narrow_by_pattern(text, pattern, holds);
            }
            _ => return Ok(holds.then_some(text)),
        }
        self.checked_text(text)
    }

    /// The strings in which `pattern` is found if it `holds`, and else the others.
    pub(super) fn narrow_by_pattern(
        &mut self,
        mut text: Text<'a>,
        pattern: &'a str,
        holds: bool,
    ) -> Solved<Option<Text<'a>>> {
        self.spend(text.size())?;
        if text.matches.contains(&pattern) || text.misses.contains(&pattern) {
            return Ok((text.matches.contains(&pattern) == holds).then_some(text));
        }
        let mut matching = text.clone();
        matching.matches.push(pattern);
        if holds {
            return self.checked_text(matching);
        }
        if self.count_text(&matching, 1)? != Some(0) {
            text.misses.push(pattern);
        }
        self.checked_text(text)
    }

    /// `text` without these strings, if anything is left.
    pub(super) fn except(
        &mut self,
        text: Text<'a>,
        strings: impl Iterator<Item = &'a str>,
    ) -> Solved<Option<Text<'a>>> {
        let mut rest = text.clone();
        for string in strings {
            rest.excluded.extend(self.text_admits(&text, string)?.then_some(string));
        }
        self.checked_text(rest)
    }

    fn checked_text(&mut self, text: Text<'a>) -> Solved<Option<Text<'a>>> {
        if text.length.least > text.length.most {
            return Ok(None);
        }
        if !text.is_negated() && text.matches.is_empty() {
            return Ok(Some(text));
        }
        match self.count_text(&text, 1)? {
            // Without a negation, llguidance looks at it again.
            None if text.is_negated() => Err("its patterns are too much work to compare".into()),
            count => Ok((count != Some(0)).then_some(text)),
        }
    }

    /// Whether a string passes a keyword. In doubt, the answer is the opposite of `holds`.
    pub(super) fn text_passes(&mut self, string: &str, keyword: &str, value: &'a Value, holds: bool) -> Solved<bool> {
        self.spend(string.len() / 64)?;
        let (mut length, count) = (Span::default(), string.chars().count());
        Ok(match (keyword, pattern_of(keyword, value, holds)) {
            ("minLength" | "maxLength", _) => length.narrow(keyword, value, true) && length.contains(count),
            (_, Some(pattern)) => {
                self.is_match(pattern, string)? && (!holds || longest(keyword, value).is_none_or(|most| count <= most))
            }
            _ => true,
        })
    }

    pub(super) fn text_admits(&mut self, text: &Text<'a>, string: &str) -> Solved<bool> {
        self.spend(text.excluded.len() + string.len() / 64)?;
        let mut admits = text.length.contains(string.chars().count()) && !text.excluded.contains(&string);
        for (patterns, wanted) in [(&text.matches, true), (&text.misses, false)] {
            for pattern in patterns {
                admits = admits && self.is_match(pattern, string)? == wanted;
            }
        }
        Ok(admits)
    }

    pub(super) fn is_match(&mut self, pattern: &'a str, string: &str) -> Solved<bool> {
        let mut regex = match self.patterns.compiled.remove(pattern) {
            Some(regex) => regex,
            None => Regex::new(&search(pattern))?,
        };
        let is_match = regex.is_match(string);
        self.spend(1 + (pattern.len() / 8 + string.len() + regex.take_fuel()) / FUEL_PER_STEP)?;
        self.patterns.compiled.insert(pattern, regex);
        is_match.ok_or_else(|| "its pattern is too much work to match".into())
    }

    /// How many such strings there are at least, up to `most`. `None` if that is too much work to tell.
    pub(super) fn count_text(&mut self, text: &Text<'a>, most: usize) -> Solved<Option<usize>> {
        let key = (text.clone(), most);
        if let Some(&count) = self.patterns.counts.get(&key) {
            return Ok(count);
        }
        let quoted = lexemes::quoted(lexemes::strings(&text.schema()), lexemes::SHORT_ESCAPES);
        let mut regex = Regex::new(&quoted)?;
        let count = regex.count(most);
        self.spend(text.size() * 16 + regex.take_fuel() / FUEL_PER_STEP)?;
        self.patterns.counts.insert(key, count);
        Ok(count)
    }
}

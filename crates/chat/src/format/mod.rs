//! How models mark reasoning and tool calls, as data.
//!
//! The parser and the grammar are both derived from these descriptions, and neither names a format. White space in a
//! description is what templates write: the parser takes any amount there, and the grammar that amount or none.

mod known;
pub(crate) mod pattern;

pub(crate) use known::{CALLS, HERMES, THINKING};
use pattern::{Pattern, Piece};

/// How reasoning is marked.
#[derive(Debug, PartialEq)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// What stands between the reasoning and whatever follows it.
    pub resume: &'static str,
    /// What stands before an answer in text.
    pub answer: &'static str,
    /// Other markup between blocks, which says nothing.
    pub frames: &'static [&'static str],
}

/// How calls are written: `section[0] call (separator call)* section[1]`, where a call is `head arguments tail`.
#[derive(Debug, PartialEq)]
pub(crate) struct Calls {
    pub name: &'static str,
    pub section: [&'static str; 2],
    /// `None` if a turn holds one call only.
    pub separator: Option<&'static str>,
    /// The ways to name the tool. The first is the usual one.
    pub heads: &'static [Pattern],
    /// Slips that the parser forgives and the grammar does not offer.
    pub loose_heads: &'static [Pattern],
    pub arguments: Arguments,
    pub tails: &'static [Pattern],
}

#[derive(Debug, PartialEq)]
pub(crate) enum Arguments {
    /// A JSON object.
    Json,
    /// Like JSON, but keys are bare and sorted, and strings stand unescaped between two of these marks.
    Quoted(&'static str),
    /// A tag for each parameter.
    Tagged(Tags),
}

/// `(key pad value pad close)* end`. A string is written as it is, and any other value as JSON.
#[derive(Debug, PartialEq)]
pub(crate) struct Tags {
    pub keys: &'static [(Pattern, Typing)],
    /// Is no part of the value, unlike any other white space around it.
    pub pad: &'static str,
    pub close: &'static str,
    pub end: &'static str,
}

/// What tells a string from another value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Typing {
    /// Only the tool's schema does.
    Schema,
    /// The tag says that it is a string.
    String,
    /// The tag says that it is not.
    Json,
}

impl Calls {
    /// The markup that a reply's first call begins with, or nothing if calls look like any other JSON.
    pub fn marker(&self) -> &'static str {
        let first = match self.heads[0] {
            [Piece::Text(text), ..] if self.section[0].is_empty() => text,
            _ => self.section[0],
        };
        first.find(['>', ']']).map_or("", |end| first[..=end].trim_start())
    }

    pub fn is_json(&self) -> bool {
        self.arguments == Arguments::Json
    }

    /// Every fixed text of the format.
    pub fn literals(&self) -> Vec<&'static str> {
        let mut patterns = [self.heads, self.loose_heads, self.tails].concat();
        let mut literals = self.section.to_vec();
        match &self.arguments {
            Arguments::Json => {}
            Arguments::Quoted(mark) => literals.push(mark),
            Arguments::Tagged(tags) => {
                patterns.extend(tags.keys.iter().map(|&(key, _)| key));
                literals.extend([tags.close, tags.end]);
            }
        }
        literals.extend(patterns.into_iter().flatten().filter_map(Piece::text));
        literals
    }

    /// Calls of a format with JSON arguments, each given as its name and that JSON.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, String)>) -> String {
        let fill =
            |pattern: Pattern, name| pattern.iter().map(|piece| piece.text().unwrap_or(name)).collect::<String>();
        let calls = calls.map(|(name, json)| fill(self.heads[0], name) + &json + &fill(self.tails[0], name));
        self.section.join(&calls.collect::<Vec<_>>().join(self.separator.unwrap_or_default()))
    }
}

impl Thinking {
    /// Every fixed text of the format.
    pub fn literals(&self) -> impl Iterator<Item = &'static str> {
        [self.open, self.close].into_iter().chain(self.fillers())
    }

    /// The markup that the parser drops.
    pub fn fillers(&self) -> impl Iterator<Item = &'static str> {
        [self.resume, self.answer].into_iter().chain(self.frames.iter().copied()).filter(|text| !text.trim().is_empty())
    }
}

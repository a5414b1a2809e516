//! How models mark reasoning and tool calls, as data.
//!
//! The parser and the grammar are both derived from these descriptions, and neither names a format. White space in a
//! description is what templates write: the parser takes any amount there, and the grammar that amount or none.

mod known;
pub(crate) mod pattern;

pub(crate) use known::{CALLS, HERMES, THINKING};
use pattern::{Pattern, Piece, markers};

/// How reasoning is marked.
#[derive(Debug, PartialEq)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// What stands between the reasoning and whatever follows it.
    pub resume: &'static str,
    /// What stands before an answer in text.
    pub answer: &'static str,
    /// Other markup before a block, and whether that block is reasoning. The first that matches counts.
    pub headers: &'static [(Pattern, bool)],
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
    /// Other ways that the parser takes and the grammar does not offer. Slips need no entry.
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
    /// Python's keyword arguments, in parentheses.
    Python,
    /// A tag for each parameter.
    Tagged(Tags),
}

/// `(key pad value pad close)* end`. A string is written as it is, and any other value as JSON.
#[derive(Debug, PartialEq)]
pub(crate) struct Tags {
    pub keys: &'static [(Pattern, Typing)],
    /// Other ways that the parser takes between values, typed by the schema.
    pub loose_keys: &'static [Pattern],
    /// Is no part of the value, unlike any other white space around it.
    pub pad: &'static str,
    /// What a string stands between if it holds markup, in a format that has such marks.
    pub cdata: Option<[&'static str; 2]>,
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
        match first.find(['>', ']']) {
            Some(end) => first[..=end].trim_start(),
            // The tool's name stands within the tag.
            None if first.starts_with('<') => first,
            None => "",
        }
    }

    pub fn is_json(&self) -> bool {
        self.arguments == Arguments::Json
    }

    /// Whether strings stand in quotes with escapes, and not as they are.
    pub fn escapes_strings(&self) -> bool {
        matches!(self.arguments, Arguments::Json | Arguments::Python)
    }

    /// The markers that follow a call's last value, outermost last.
    pub fn closers(&self) -> Vec<&'static str> {
        let end = if let Arguments::Tagged(tags) = &self.arguments { tags.end } else { "" };
        let tail = self.tails[0].iter().filter_map(Piece::text);
        [end].into_iter().chain(tail).chain([self.section[1]]).flat_map(markers).collect()
    }

    /// Every fixed text of the format.
    pub fn literals(&self) -> Vec<&'static str> {
        let mut patterns = [self.heads, self.loose_heads, self.tails].concat();
        let mut literals = self.section.to_vec();
        match &self.arguments {
            Arguments::Json | Arguments::Python => {}
            Arguments::Quoted(mark) => literals.push(mark),
            Arguments::Tagged(tags) => {
                patterns.extend(tags.keys.iter().map(|&(key, _)| key));
                literals.extend(tags.cdata.into_iter().flatten().chain([tags.close, tags.end]));
            }
        }
        literals.extend(patterns.into_iter().flatten().filter_map(Piece::text));
        literals
    }

    /// `head` as a reply's first call has it, after the opening of the section.
    pub fn opened(&self, head: Pattern) -> Vec<Piece> {
        let section = [Piece::Text(self.section[0]), Piece::Text(" ")];
        [if self.section[0].is_empty() { &[][..] } else { &section }, head].concat()
    }

    /// Calls, each given as its name and its written arguments.
    pub fn write(&self, calls: impl Iterator<Item = (String, String)>) -> String {
        let calls = calls.enumerate().map(|(index, (name, arguments))| {
            let spell = |piece: &Piece| match *piece {
                Piece::Text(text) | Piece::Maybe(text) => text.into(),
                Piece::Name => name.clone(),
                Piece::Index => index.to_string(),
                _ => String::new(),
            };
            let [head, tail] =
                [self.heads[0], self.tails[0]].map(|pattern| String::from_iter(pattern.iter().map(spell)));
            head + &arguments + &tail
        });
        self.section.join(&calls.collect::<Vec<_>>().join(self.separator.unwrap_or_default()))
    }
}

impl Tags {
    /// The names of the tags that close a value, open a parameter, and end the arguments.
    pub fn names(&self) -> [&'static str; 3] {
        [self.close, self.keys[0].0[0].text().unwrap_or_default(), self.end].map(|tag| {
            let tag = tag.trim_start_matches(['\n', '<', '/']);
            tag[..tag.find(['>', '=']).unwrap_or(tag.len())].trim_end_matches(" name")
        })
    }
}

impl Thinking {
    /// Every fixed text of the format.
    pub fn literals(&self) -> impl Iterator<Item = &'static str> {
        let headers = self.headers.iter().flat_map(|&(header, _)| header).filter_map(Piece::text);
        [self.open, self.close].into_iter().chain(self.fillers()).chain(headers)
    }

    /// The markup between the reasoning and the answer.
    pub fn fillers(&self) -> impl Iterator<Item = &'static str> {
        [self.resume, self.answer].into_iter().filter(|text| !text.trim().is_empty())
    }
}

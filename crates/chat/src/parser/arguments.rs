//! A call's arguments, from any format's syntax to a stream of JSON, or of the input of a free-text tool.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::blocks::Blocks;
use super::json::{Json, Unquote};
use super::quoted::Quoted;
use super::tagged::Tagged;
use crate::Tool;
use crate::format::Arguments;

/// What a reader made of the start of a text.
pub(super) enum Step {
    /// It took this many bytes.
    Took(usize),
    /// It needs more to decide.
    Wait,
    /// The arguments ended after this many bytes.
    Ended(usize),
}

pub(super) struct Reader {
    syntax: Syntax,
    /// The arguments so far.
    json: String,
    free_text: Option<Unquote>,
}

enum Syntax {
    Json(Json),
    Quoted(Quoted),
    Tagged(Tagged),
}

impl Reader {
    pub fn new(arguments: &'static Arguments, tool: Option<&Tool>) -> Self {
        let syntax = match arguments {
            Arguments::Json => Syntax::Json(Json::default()),
            Arguments::Quoted(mark) => Syntax::Quoted(Quoted::new(mark)),
            Arguments::Tagged(tags) => Syntax::Tagged(Tagged::new(tags, tool.map_or(Value::Null, Tool::parameters))),
        };
        Self { syntax, json: String::new(), free_text: tool.is_some_and(Tool::takes_text).then(Unquote::first_value) }
    }

    /// Reads from `rest`, which begins with `c`.
    pub fn step(&mut self, c: char, rest: &str, ended: bool, blocks: &mut Blocks) -> Step {
        let known = self.json.len();
        let step = match &mut self.syntax {
            Syntax::Json(json) => json.step(c, &mut self.json),
            Syntax::Quoted(quoted) => quoted.step(c, rest, ended, &mut self.json),
            Syntax::Tagged(tagged) => tagged.step(c, rest, ended, &mut self.json),
        };
        self.send(known, blocks);
        step
    }

    /// The model ended its turn before the arguments' own end. Returns whether they are whole all the same.
    pub fn finish(&mut self, blocks: &mut Blocks) -> bool {
        let known = self.json.len();
        match &self.syntax {
            Syntax::Json(_) if known == 0 => self.json.push_str("{}"),
            Syntax::Tagged(tagged) => tagged.finish(&mut self.json),
            _ => {}
        }
        self.send(known, blocks);
        self.is_whole()
    }

    pub fn is_whole(&self) -> bool {
        self.json.starts_with('{') && serde_json::from_str::<IgnoredAny>(&self.json).is_ok()
    }

    fn send(&mut self, known: usize, blocks: &mut Blocks) {
        let new = &self.json[known..];
        match &mut self.free_text {
            Some(input) => blocks.add(&new.chars().filter_map(|c| input.push(c)).collect::<String>()),
            None => blocks.add(new),
        }
    }
}

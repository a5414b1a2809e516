//! A call's arguments, from any format's syntax to a stream of JSON, or of the input of a free-text tool.
//!
//! Arguments that cannot be read are completed to an object that the tool's schema refuses, so that the client tells
//! the model and the model tries again.

use serde_json::{Map, Value};

use super::blocks::Blocks;
use super::consumed::Consumed;
use super::garbled;
use super::json::{Unquote, quote};
use super::markup::Markup;
use super::notation::Notation;
use super::signature::Signature;
use super::tagged::{Reading, Tagged};
use crate::format::Arguments;
use crate::format::pattern::{Lenient, NoMatch, Pattern, Piece, find, find_with, first};
use crate::tool::{INPUT, UNREADABLE};
use crate::{ReplyLayout, Tool, ToolCall, generic};

/// A member after the bracket that should have been the last.
const LATE_MEMBER: Pattern = &[Piece::Text(", \""), Piece::Key, Piece::Text("\":")];

/// The start of the arguments of a free-text tool, as it is told to write them.
const INPUT_FIRST: Pattern = &[Piece::Text("{ \""), Piece::Text(INPUT), Piece::Text("\" : \"")];

/// The keys that stand beside the arguments in formats that write a whole call as JSON.
const BESIDE_ARGUMENTS: [&str; 3] = ["name", "id", "type"];

pub(super) struct ArgumentReader {
    tool: Signature,
    syntax: Syntax,
    /// The arguments so far.
    json: String,
    /// The bytes of them that have been sent.
    sent: usize,
    free_text: Option<Unquote>,
}

enum Syntax {
    /// The first character will tell.
    Unknown,
    Object(Notation),
    Tagged(Tagged),
    /// Some other value, which may hold the object, and its JSON so far.
    Wrapped(Notation, String),
}

impl ArgumentReader {
    pub fn new(layout: &ReplyLayout, name: &str) -> Self {
        let free_text = layout.tool(name).is_some_and(Tool::takes_text).then(Unquote::first_value);
        Self { tool: Signature::new(layout, name), syntax: Syntax::Unknown, json: String::new(), sent: 0, free_text }
    }

    /// Reads from `rest`, which begins with `c`.
    pub fn step(&mut self, c: char, rest: &str, markup: &Markup, ended: bool, blocks: &mut Blocks) -> Consumed {
        let step = match &mut self.syntax {
            Syntax::Unknown => self.begin(c, rest, markup, ended),
            Syntax::Object(_) => self.object(c, rest, markup, ended),
            Syntax::Tagged(tagged) => tagged.step(c, rest, Reading { markup, tool: &self.tool, ended }, &mut self.json),
            Syntax::Wrapped(notation, json) => match notation.step(c, rest, ended, json) {
                Consumed::Took(len) if notation.is_after_member() => {
                    let arguments = serde_json::from_str(json).ok().and_then(garbled::unwrap_arguments);
                    arguments.map_or(Consumed::Unreadable, |arguments| {
                        self.json = generic::spaced(&arguments);
                        Consumed::Ended(len)
                    })
                }
                Consumed::Ended(_) => Consumed::Unreadable,
                step => step,
            },
        };
        self.send(matches!(step, Consumed::Ended(_)), blocks);
        step
    }

    /// Sends arguments that were read in some other way.
    pub fn give(&mut self, arguments: &Value, blocks: &mut Blocks) {
        self.json = generic::spaced(arguments);
        self.send(true, blocks);
    }

    /// The model ended its turn before the arguments' own end. Returns whether they could be closed all the same.
    pub fn finish(&mut self, blocks: &mut Blocks) -> bool {
        let is_whole = match &self.syntax {
            Syntax::Unknown => true,
            Syntax::Object(_) => self.lacks_only_last_bracket(),
            Syntax::Tagged(tagged) => tagged.is_whole(),
            Syntax::Wrapped(..) => false,
        };
        if is_whole {
            self.json.push_str(if self.json.is_empty() { "{}" } else { "}" });
            self.send(true, blocks);
        }
        is_whole
    }

    /// Ends arguments of which `unread` could not be read. Returns whether the call is complete.
    pub fn reject(&mut self, unread: &str, blocks: &mut Blocks) -> bool {
        // Free text has no schema to break. If the model wrote no object at all, the text is the input itself.
        if self.free_text.is_some() {
            let is_input = matches!(self.syntax, Syntax::Unknown);
            if is_input {
                self.give(&ToolCall::text_arguments(unread), blocks);
            }
            return is_input;
        }
        let mut unread = unread.trim().to_owned();
        match &self.syntax {
            Syntax::Unknown => {}
            Syntax::Object(notation) => notation.abandon(&mut self.json),
            Syntax::Tagged(tagged) => tagged.abandon(&mut self.json),
            Syntax::Wrapped(_, json) => unread.insert_str(0, json),
        }
        if self.json.is_empty() {
            self.json.push('{');
        }
        let (given, mut value) = (self.given(), String::new());
        quote(&unread, &mut value);
        let members = self.tool.spoiler(&given).into_iter().chain([(UNREADABLE, &*value)]);
        for (index, (key, value)) in members.enumerate() {
            self.json.push_str(if index > 0 || !given.is_empty() { ", " } else { "" });
            quote(key, &mut self.json);
            self.json.extend([": ", value]);
        }
        self.json.push('}');
        self.send(true, blocks);
        true
    }

    fn begin(&mut self, c: char, rest: &str, markup: &Markup, ended: bool) -> Consumed {
        let style = &markup.calls.arguments;
        if c.is_whitespace() {
            return Consumed::Took(c.len_utf8());
        }
        if c == '<' && markup.is_lenient {
            match first([markup.first_head(rest, ended), markup.next_head(rest, ended)], ended) {
                Err(NoMatch::NotYet) => return Consumed::Wait,
                // The head came twice.
                Ok(head) if head.name == Some(&self.tool.name) => return Consumed::Took(head.len),
                _ => {}
            }
        }
        self.syntax = match (c, style) {
            ('{' | '(', _) => {
                self.json.push('{');
                self.syntax = Syntax::Object(Notation::object(style));
                return Consumed::Took(1);
            }
            (_, Arguments::Tagged(tags)) => Syntax::Tagged(Tagged::new(tags, &self.tool)),
            _ => match markup.boundary(rest, ended) {
                Err(NoMatch::NotYet) => return Consumed::Wait,
                Err(NoMatch::Never) if c != '}' && c != '"' && self.free_text.is_some() => return Consumed::Unreadable,
                Err(NoMatch::Never) if c != '}' => Syntax::Wrapped(Notation::list(style), String::new()),
                _ => {
                    self.json.push_str("{}");
                    return Consumed::Ended(0);
                }
            },
        };
        Consumed::Took(0)
    }

    fn object(&mut self, c: char, rest: &str, markup: &Markup, ended: bool) -> Consumed {
        let Syntax::Object(notation) = &mut self.syntax else { return Consumed::Unreadable };
        if markup.is_lenient && notation.is_after_member() && matches!(c, '}' | ']') {
            let member = find_with(LATE_MEMBER, &rest[1..], Some(Lenient { known: &self.tool.keys, ended }));
            match first([member], ended).map(|member| member.name) {
                Err(NoMatch::NotYet) => return Consumed::Wait,
                Ok(key) if self.tool.has(key) && !BESIDE_ARGUMENTS.contains(&key) => return Consumed::Took(1),
                _ => {}
            }
        }
        if markup.is_lenient && notation.is_in_marked_member() && c == '}' {
            match markup.final_closer(&rest[1..], ended) {
                Err(NoMatch::NotYet) => return Consumed::Wait,
                Ok(()) if !open_string_holds_member(&self.json, &self.tool) => {
                    self.json.push_str("\"}");
                    return Consumed::Ended(1);
                }
                _ => {}
            }
        }
        match notation.step(c, rest, ended, &mut self.json) {
            Consumed::Unreadable => match markup.boundary(rest, ended) {
                Err(NoMatch::NotYet) => Consumed::Wait,
                Ok(_) if self.lacks_only_last_bracket() => {
                    self.json.push('}');
                    Consumed::Ended(0)
                }
                _ => Consumed::Unreadable,
            },
            step => step,
        }
    }

    /// False too if the missing bracket may be an inner one, which would make a parameter of an inner key.
    fn lacks_only_last_bracket(&self) -> bool {
        let Syntax::Object(notation) = &self.syntax else { return false };
        let given = self.given();
        let mut inner = given.values().next_back().and_then(Value::as_object).into_iter().flat_map(Map::keys);
        notation.is_after_member() && !inner.any(|key| self.tool.has(key) && !given.contains_key(key))
    }

    /// The members so far, if all that they lack is the last bracket.
    fn given(&self) -> Map<String, Value> {
        serde_json::from_str(&format!("{}}}", self.json)).unwrap_or_default()
    }

    /// Free text streams only if the arguments begin with it.
    fn send(&mut self, is_whole: bool, blocks: &mut Blocks) {
        if self.free_text.is_some() && self.sent == 0 && find(INPUT_FIRST, &self.json).is_err() {
            if is_whole {
                blocks.add(&text_input(&self.json));
            }
            return;
        }
        let new = &self.json[self.sent..];
        self.sent = self.json.len();
        match &mut self.free_text {
            Some(input) => blocks.add(&new.chars().filter_map(|c| input.push(c)).collect::<String>()),
            None => blocks.add(new),
        }
    }
}

/// Whether the string that `json` ends within spells a parameter, before which it could have been meant to end.
fn open_string_holds_member(json: &str, tool: &Signature) -> bool {
    let members: Map<String, Value> = serde_json::from_str(&format!("{json}\"}}")).unwrap_or_default();
    let string = members.values().next_back().and_then(Value::as_str).unwrap_or_default();
    string.split(',').skip(1).filter_map(|part| part.split_once([':', '='])).any(|(key, _)| tool.has(key.trim()))
}

/// A free-text tool's input: the string under its key, or the only member. Any other arguments go as they are, for the
/// tool to refuse.
fn text_input(json: &str) -> String {
    let members: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
    let only = members.values().next().filter(|_| members.len() == 1);
    members.get(INPUT).or(only).and_then(Value::as_str).unwrap_or(if members.is_empty() { "" } else { json }).into()
}

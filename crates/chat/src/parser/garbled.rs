//! A call that could not be read as it streamed: where it ends, and what can be made of it once it is whole.

use serde_json::{Map, Value, json};

use super::markup::{Markup, after_fence, is_in_name};
use super::notation::Notation;
use super::signature::Signature;
use crate::format::Arguments;
use crate::format::pattern::{NoMatch, Piece, first, markers};
use crate::layout::MAX_NAME;
use crate::{ReplyLayout, Tool};

/// The name of a call that names no tool. Clients answer it as they do any tool that they lack.
const NO_TOOL: &str = "invalid_tool_call";

/// Looks for the end of a call in a text that grows.
#[derive(Default)]
pub(super) struct EndSearch {
    seen: usize,
    /// Something other than opening markers has come.
    pub has_body: bool,
    /// Whether quotes can be trusted to pair up, so that a marker between two is no end.
    heeds_quotes: bool,
    in_string: bool,
    escaped: bool,
}

impl EndSearch {
    pub fn from_head() -> Self {
        Self { heeds_quotes: true, ..Self::default() }
    }

    pub fn from_arguments() -> Self {
        Self { has_body: true, ..Self::default() }
    }

    /// The bytes of `text` before the call's closing markers or the next call, or `None` to wait.
    pub fn find(&mut self, text: &str, markup: &Markup, ended: bool) -> Option<usize> {
        while let Some(c) = text[self.seen..].chars().next() {
            let rest = &text[self.seen..];
            let found = [markup.closer(rest, ended).map(|_| None), markup.opener(rest, ended).map(Some)];
            match if self.in_string { Err(NoMatch::Never) } else { first(found, ended) } {
                Err(NoMatch::NotYet) => return None,
                Ok(Some(len)) if !self.has_body => {
                    self.in_string = rest[..len].ends_with('"');
                    self.seen += len;
                }
                Ok(_) => return Some(self.seen),
                Err(NoMatch::Never) => {
                    self.in_string ^= self.heeds_quotes && c == '"' && !self.escaped;
                    self.escaped = c == '\\' && !self.escaped;
                    self.has_body |= !c.is_whitespace();
                    self.seen += c.len_utf8();
                }
            }
        }
        ended.then_some(self.seen)
    }
}

/// The calls in `text`: a tool's name before its arguments, or objects that hold both in any order.
pub(super) fn read(text: &str, markup: &Markup, layout: &ReplyLayout) -> Option<Vec<(String, Value)>> {
    let (lead, body) = split_lead(text, markup);
    let style = &markup.calls.arguments;
    let name = only_name(&lead, markup);
    let (mut notation, body) = match name {
        Some(name) if body.is_empty() => {
            let literals = markup.calls.literals();
            let is_markup = |word: &str| word == name || literals.iter().any(|literal| literal.contains(word));
            let is_whole =
                lead.split(|c| !is_in_name(c)).all(is_markup) && Signature::new(layout, name).keys.is_empty();
            return is_whole.then(|| vec![(name.to_owned(), json!({}))]);
        }
        Some(_) => (Notation::object(style), body.strip_prefix(['{', '('])?.to_owned()),
        None if after_fence(lead.trim()).unwrap_or(lead.trim()).is_empty() => {
            (Notation::list(style), format!("{}]", body.trim_end().trim_end_matches('`')))
        }
        None => return None,
    };
    let (json, rest) = notation.read(&body)?;
    if !rest.chars().all(|c| c.is_whitespace() || "}])`".contains(c)) {
        return None;
    }
    let calls = match (name, serde_json::from_str(&json).ok()?) {
        (Some(name), arguments) => vec![(name.to_owned(), arguments)],
        (None, Value::Array(items)) => {
            let items =
                items.into_iter().flat_map(|item| if let Value::Array(list) = item { list } else { vec![item] });
            items.map(|item| open_envelope(item, markup, layout)).collect::<Option<_>>()?
        }
        _ => return None,
    };
    Some(calls).filter(|calls| !calls.is_empty())
}

/// The tool that an unreadable call was meant for, if it has parameters by which it can refuse the call.
pub(super) fn name<'a>(text: &'a str, markup: &Markup, layout: &ReplyLayout) -> &'a str {
    let can_refuse =
        |name: &&str| !layout.tool(name).is_some_and(Tool::takes_text) && !Signature::new(layout, name).keys.is_empty();
    only_name(text, markup).filter(can_refuse).unwrap_or(NO_TOOL)
}

/// The arguments that some other value stands for: a string of JSON as in OpenAI's API, a list of one, or nothing.
pub(super) fn unwrap_arguments(value: Value) -> Option<Value> {
    match value {
        Value::Object(_) => Some(value),
        Value::Null => Some(json!({})),
        Value::Array(mut items) if items.len() < 2 => items.pop().map_or(Some(json!({})), unwrap_arguments),
        Value::String(text) if text.trim().is_empty() => Some(json!({})),
        Value::String(text) => {
            let (json, rest) = Notation::object(&Arguments::Json).read(text.trim().strip_prefix('{')?)?;
            serde_json::from_str(&json).ok().filter(|_| rest.is_empty())
        }
        _ => None,
    }
}

/// What stands before the first bracket, without the format's markers, and the rest.
fn split_lead<'a>(mut text: &'a str, markup: &Markup) -> (String, &'a str) {
    let markers: Vec<_> = markup.calls.literals().into_iter().flat_map(markers).collect();
    let mut lead = String::new();
    while let Some(c) = text.chars().next() {
        let marker = markers.iter().find(|&marker| text.starts_with(marker));
        if marker.is_none() && "{[(".contains(c) {
            break;
        }
        lead.push(if marker.is_some() { ' ' } else { c });
        text = &text[marker.map_or(c.len_utf8(), |marker| marker.len())..];
    }
    (lead, text)
}

/// The offered tool that `text` names, if it names just one.
pub(super) fn only_name<'a>(text: &'a str, markup: &Markup) -> Option<&'a str> {
    let words = text.split(|c| !is_in_name(c));
    let mut names = words.map(|word| markup.tool_name(word)).filter(|name| markup.is_offered(name));
    names.next().filter(|name| names.all(|other| other == *name))
}

/// The name and the arguments in an object such as `{"arguments": {…}, "name": "f"}`.
fn open_envelope(mut call: Value, markup: &Markup, layout: &ReplyLayout) -> Option<(String, Value)> {
    if call["function"].is_object() {
        call = call["function"].take();
    }
    let Value::Object(mut members) = call else { return None };
    let key = ["name", "function", "tool", "tool_name"].into_iter().find(|&key| members.contains_key(key))?;
    let name = markup.tool_name(members.shift_remove(key)?.as_str()?).to_owned();
    if name.is_empty() || name.len() > MAX_NAME || !name.chars().all(|c| Piece::Name.admits(c)) {
        return None;
    }
    let tool = Signature::new(layout, &name);
    let is_flat = |members: &Map<String, Value>| members.keys().all(|key| tool.has(key) && key != "arguments");
    if is_flat(&members) {
        return Some((name, members.into()));
    }
    members.retain(|key, _| key != "id" && key != "type");
    let mut others = members.into_iter().map(|(_, value)| value);
    let arguments = others.next().map_or(Some(json!({})), unwrap_arguments).filter(|_| others.next().is_none())?;
    Some((name, arguments))
}

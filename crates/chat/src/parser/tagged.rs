//! Arguments with a tag for each parameter, rewritten as JSON.
//!
//! The tags do not tell `7` from `"7"`, so the tool's schema does. A value streams as a string from the moment that it
//! can be nothing else. Any other value is sent when it is whole: as what it converts to, or failing that as text.
//!
//! A value may spell any tag. It ends at its closing tag if the format goes on after that. Without one, it ends only at
//! a parameter of the schema that has not come yet, or where the call ends and no prose follows. If it then holds one of
//! the format's tags, it could have ended there too, and is not read.
//!
//! In a format with CDATA, only a string within that may spell its closing tag.

use std::mem;

use serde_json::Value;

use super::consumed::Consumed;
use super::json::{escape, quote};
use super::markup::{Markup, is_in_name};
use super::notation::Notation;
use super::signature::Signature;
use crate::format::pattern::{Found, Lenient, NoMatch, Piece, find, find_next, find_text, find_with, first, window};
use crate::format::{Arguments, Tags, Typing};
use crate::schema::Types;

pub(super) struct Tagged {
    tags: &'static Tags,
    /// `None` between parameters.
    value: Option<Parameter>,
    /// The keys of the schema that have not come yet.
    missing: Vec<String>,
    /// A value has ended without its closing tag.
    has_slipped: bool,
    /// Something other than a tag has come since the last parameter.
    has_stray_text: bool,
}

struct Parameter {
    key: String,
    types: Types,
    /// Where it begins in the output.
    start: usize,
    /// Whether the padding before the value may still come.
    at_start: bool,
    is_padded: bool,
    /// The mark that ends the CDATA which it stands in.
    cdata_end: Option<&'static str>,
    /// The value so far, or `None` once it streams.
    held: Option<String>,
}

/// What a step reads, and by what.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub markup: &'a Markup,
    pub tool: &'a Signature,
    pub ended: bool,
}

impl Tagged {
    pub fn new(tags: &'static Tags, tool: &Signature) -> Self {
        Self { tags, value: None, missing: tool.keys.clone(), has_slipped: false, has_stray_text: false }
    }

    pub fn step(&mut self, c: char, rest: &str, reading: Reading, out: &mut String) -> Consumed {
        let tags = self.tags;
        let Some(value) = &mut self.value else { return self.between(c, rest, reading, out) };
        if let Some([start, end]) = tags.cdata.filter(|_| value.at_start) {
            match first([find_text(start, rest)], reading.ended) {
                Ok(len) => {
                    value.begin_cdata(end);
                    return Consumed::Took(len);
                }
                Err(NoMatch::NotYet) => return Consumed::Wait,
                Err(NoMatch::Never) => {}
            }
        }
        if mem::take(&mut value.at_start) && !tags.pad.is_empty() && rest.starts_with(tags.pad) {
            value.is_padded = true;
            return Consumed::Took(tags.pad.len());
        }
        let end = match value.cdata_end {
            // A grammar ends a value at its closing tag, wherever that stands.
            Some(mark) if c != '<' || reading.markup.is_lenient => self.cdata_end(mark, rest, reading),
            _ if matches!(c, '\n' | '<') => self.value_end(rest, reading),
            _ => Err(NoMatch::Never),
        };
        let Some(value) = &mut self.value else { return Consumed::Unreadable };
        match end {
            Ok(ValueEnd::Repeated(len)) => {
                value.at_start = true;
                return Consumed::Took(len);
            }
            Ok(ValueEnd::Unclosed(_)) if value.has_other_end(out, tags) => return Consumed::Unreadable,
            Ok(_) => value.end(out),
            Err(NoMatch::NotYet) => return Consumed::Wait,
            Err(NoMatch::Never) => {
                value.push(c, out);
                return Consumed::Took(c.len_utf8());
            }
        }
        self.value = None;
        self.has_slipped |= matches!(end, Ok(ValueEnd::Unclosed(_)));
        Consumed::Took(if let Ok(ValueEnd::Closed(len) | ValueEnd::Unclosed(len)) = end { len } else { 0 })
    }

    /// Whether the arguments would be whole if they ended here.
    pub fn is_whole(&self) -> bool {
        self.value.is_none() && !self.has_stray_text
    }

    /// Completes the value that is open.
    pub fn abandon(&self, out: &mut String) {
        self.value.iter().for_each(|value| value.end(out));
    }

    /// A value may be XML of its own, so loose keys do not count `in_value`.
    fn key<'a>(&self, rest: &'a str, in_value: bool, reading: Reading) -> Result<(Found<'a>, Typing), NoMatch> {
        let is_lenient = reading.markup.is_lenient;
        let lenient = is_lenient.then_some(Lenient { known: &reading.tool.keys, ended: reading.ended });
        let loose = self.tags.loose_keys.iter().filter(|_| is_lenient && !in_value).map(|&key| (key, Typing::Schema));
        let keys = self.tags.keys.iter().copied().chain(loose);
        first(keys.map(|(key, typing)| Ok((find_with(key, rest, lenient)?, typing))), reading.ended)
    }

    fn between(&mut self, c: char, rest: &str, reading: Reading, out: &mut String) -> Consumed {
        let Reading { markup, tool, ended } = reading;
        if c.is_whitespace() {
            return Consumed::Took(c.len_utf8());
        }
        let (key, typing) = match self.key(rest, false, reading) {
            Ok(key) => key,
            Err(NoMatch::NotYet) => return Consumed::Wait,
            Err(NoMatch::Never) => return self.without_key(c, rest, markup, ended, out),
        };
        // A key that comes again shows that the first one was part of a value.
        let is_repeated = tool.has(key.name) && !self.missing.iter().any(|missing| missing == key.name);
        if is_repeated && self.has_slipped {
            return Consumed::Unreadable;
        }
        self.missing.retain(|missing| missing != key.name);
        let types = match typing {
            Typing::Schema => tool.types(key.name),
            Typing::String => Types::STRING,
            Typing::Json => Types::NOT_STRING,
        };
        self.value = Some(Parameter {
            key: key.name.into(),
            types,
            start: out.len(),
            at_start: true,
            is_padded: false,
            cdata_end: None,
            held: Some(String::new()),
        });
        self.has_stray_text = false;
        Consumed::Took(key.len)
    }

    fn without_key(&mut self, c: char, rest: &str, markup: &Markup, ended: bool, out: &mut String) -> Consumed {
        let ends = [markup.boundary(rest, ended).map(|_| None), find_text(self.tags.close, rest).map(Some)];
        match first(ends, ended) {
            Err(NoMatch::NotYet) => Consumed::Wait,
            // The text was a value whose key is lost.
            Ok(_) if self.has_stray_text => Consumed::Unreadable,
            Ok(Some(len)) => Consumed::Took(len),
            Ok(None) => {
                out.push_str(if out.is_empty() { "{}" } else { "}" });
                Consumed::Ended(0)
            }
            Err(NoMatch::Never) => {
                self.has_stray_text = true;
                Consumed::Took(c.len_utf8())
            }
        }
    }

    /// CDATA ends at its `mark` if the value could end after that.
    fn cdata_end(&self, mark: &'static str, rest: &str, reading: Reading) -> Result<ValueEnd, NoMatch> {
        let len = first([find_text(mark, rest)], reading.ended)?;
        let after = window(&rest[len..]).0;
        let len = len + after.len() - after.trim_start().len();
        match self.value_end(&rest[len..], reading)? {
            ValueEnd::Closed(tag) | ValueEnd::Unclosed(tag) => Ok(ValueEnd::Closed(len + tag)),
            ValueEnd::Repeated(_) => Err(NoMatch::Never),
        }
    }

    fn value_end(&self, rest: &str, reading: Reading) -> Result<ValueEnd, NoMatch> {
        let value = self.value.as_ref().ok_or(NoMatch::Never)?;
        match first([self.closing_tag(value, rest, reading)], reading.ended) {
            Err(NoMatch::Never) if reading.markup.is_lenient => {}
            closed => return closed.map(ValueEnd::Closed),
        }
        let (line, is_empty) = (rest.strip_prefix('\n'), value.held.as_ref().is_some_and(String::is_empty));
        let unpadded = line.unwrap_or(rest);
        let key = match line.is_some() || is_empty || !value.is_padded {
            true if unpadded.is_empty() || unpadded.starts_with('<') => self.key(unpadded, true, reading),
            _ => Err(NoMatch::Never),
        };
        let key = key.and_then(|(key, _)| match key.name {
            name if is_empty && name == value.key => Ok(ValueEnd::Repeated(rest.len() - unpadded.len() + key.len)),
            name if self.missing.iter().any(|missing| missing == name) => Ok(ValueEnd::Unclosed(0)),
            _ => Err(NoMatch::Never),
        });
        let call_end = reading.markup.last_closers(1, unpadded, reading.ended).map(|()| ValueEnd::Unclosed(0));
        let misspelled = self.misspelled_closing_tag(rest, reading).map(ValueEnd::Unclosed);
        first([key, call_end, misspelled], reading.ended)
    }

    /// The length of a tag that lacks its slash, its prefix or its last bracket, or has the name of the key's tag. It
    /// counts only where the value would end without it.
    fn misspelled_closing_tag(&self, rest: &str, reading: Reading) -> Result<usize, NoMatch> {
        let [close, key, _] = self.tags.names();
        let unprefixed = close.rsplit(|c| !is_in_name(c)).next().unwrap_or(close);
        let unpadded = rest.strip_prefix(self.tags.pad).unwrap_or(rest);
        let tag = |name| find(&[Piece::Text("<"), Piece::Maybe("/"), Piece::Text(name), Piece::Maybe(">")], unpadded);
        let after = &unpadded[first([close, unprefixed, key].map(tag), reading.ended)?.len..];
        find_next("<", after)?;
        let next = after.trim_start();
        let is_missing = |key: Found| self.missing.iter().any(|missing| missing == key.name);
        let key =
            self.key(next, true, reading).and_then(|(key, _)| is_missing(key).then_some(()).ok_or(NoMatch::Never));
        first([key, reading.markup.last_closers(1, next, reading.ended)], reading.ended)?;
        Ok(rest.len() - after.len())
    }

    /// The length of a closing tag that ends the value.
    fn closing_tag(&self, value: &Parameter, rest: &str, reading: Reading) -> Result<usize, NoMatch> {
        let Reading { markup, ended, .. } = reading;
        let unpadded = rest.strip_prefix(self.tags.pad).unwrap_or(rest);
        let len = rest.len() - unpadded.len() + find_text(self.tags.close, unpadded)?;
        let may_spell_tag = match value.types.meets(Types::STRING) {
            true => self.tags.cdata.is_none() || value.cdata_end.is_some(),
            false => value.held.as_ref().is_none_or(|held| held.contains(['"', '\''])),
        };
        if !may_spell_tag {
            return Ok(len);
        }
        let after = &rest[len..];
        let usual = self.tags.keys.iter().filter_map(|(key, _)| key[0].text()).chain([self.tags.end]);
        match first(usual.map(|next| find_next(next, after)), false) {
            Err(NoMatch::NotYet) if ended => Ok(len),
            Err(NoMatch::Never) if markup.is_lenient && !window(after).0.trim_start().is_empty() => {
                let next = after.trim_start();
                first([self.key(next, false, reading).map(drop), markup.last_closers(0, next, ended)], ended)
                    .map(|()| len)
            }
            next => next.map(|_| len),
        }
    }
}

#[derive(Clone, Copy)]
enum ValueEnd {
    /// By a closing tag of this length.
    Closed(usize),
    /// Without one, or by a misspelled one of this length.
    Unclosed(usize),
    /// It has not begun: these bytes are its key once more.
    Repeated(usize),
}

impl Parameter {
    fn begin_cdata(&mut self, end: &'static str) {
        (self.at_start, self.cdata_end) = (false, Some(end));
        if self.types.meets(Types::STRING) {
            self.types = Types::STRING;
        }
    }

    fn push(&mut self, c: char, out: &mut String) {
        let Some(held) = &mut self.held else { return escape(c, out) };
        held.push(c);
        let others = match held.as_bytes()[0] {
            b'{' => Types::OBJECT,
            b'[' => Types::ARRAY,
            b'-' | b'0'..=b'9' => Types::NUMBER,
            _ if held.len() <= "false".len() => Types::NULL | Types::BOOLEAN,
            _ => Types::NONE,
        };
        if self.types.meets(Types::STRING) && !self.types.meets(others) {
            begin_member(&self.key, out);
            out.push('"');
            held.chars().for_each(|c| escape(c, out));
            self.held = None;
        }
    }

    /// Whether a value without its closing tag could have been meant to end sooner.
    fn has_other_end(&self, out: &str, tags: &Tags) -> bool {
        let text = self.held.as_deref().unwrap_or(&out[self.start..]);
        let is_own = |tag: &str| {
            let tag = tag.trim_start_matches('/');
            tags.names().iter().any(|name| tag.strip_prefix(name).is_some_and(|rest| !rest.starts_with(is_in_name)))
        };
        text.split('<').skip(1).any(is_own) || ends_with_other_closer(text, &self.key, tags.close)
    }

    fn end(&self, out: &mut String) {
        let Some(held) = &self.held else { return out.push('"') };
        let may_be_text = self.types.meets(Types::STRING);
        let text = if may_be_text { held } else { held.trim() };
        if text.is_empty() && !may_be_text {
            return;
        }
        begin_member(&self.key, out);
        // Where it cannot be text, `None` is null whatever the schema says.
        let allowed = if may_be_text { self.types & Types::NOT_STRING } else { self.types | Types::NULL };
        let fits =
            |json: &String| serde_json::from_str(json).is_ok_and(|value: Value| Types::of(&value).meets(allowed));
        let converted = || {
            let (mut notation, list) = (Notation::list(&Arguments::Python), format!("{text}]"));
            let (json, rest) = notation.read(&list)?;
            (rest.is_empty() && !(may_be_text && notation.has_bare_words)).then(|| json[1..json.len() - 1].to_owned())
        };
        let json = Some(text.to_owned()).filter(fits).or_else(|| converted().filter(fits));
        match json.filter(|_| text.trim() == text && !(may_be_text && text.ends_with([',', ';']))) {
            Some(json) => out.push_str(&json),
            None => quote(held, out),
        }
    }
}

/// Whether a value ends with a tag that may as well be the model's way to close it: one named for its `key`, or much
/// like the proper `close`.
fn ends_with_other_closer(value: &str, key: &str, close: &str) -> bool {
    let Some((_, tag)) = value.strip_suffix('>').and_then(|value| value.rsplit_once("</")) else { return false };
    tag == key
        || tag.rsplit(|c: char| !c.is_alphabetic()).next().is_some_and(|word| word.len() > 3 && close.contains(word))
}

fn begin_member(key: &str, out: &mut String) {
    out.push_str(if out.is_empty() { "{" } else { ", " });
    quote(key, out);
    out.push_str(": ");
}

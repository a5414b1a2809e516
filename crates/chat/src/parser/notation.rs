//! Values in JSON, in Python's notation or with marked strings, rewritten as JSON while they stream.
//!
//! One reader takes all three, since a model's slips are mostly one of them in place of another. Valid JSON passes
//! unchanged, and whatever has been written can be completed to valid JSON.

use std::mem;

use serde_json::Value;

use super::consumed::Consumed;
use super::json::{escape, quote};
use crate::format::Arguments;
use crate::format::pattern::{NoMatch, find_text, first, window};

/// Clients' parsers refuse much deeper values.
const MAX_DEPTH: usize = 100;

/// What opens a string, and what closes it.
const QUOTES: [[&str; 2]; 6] = [[r#"""""#; 2], ["'''"; 2], ["\""; 2], ["'"; 2], ["“", "”"], ["‘", "’"]];

/// The bytes of the longest escape, which is a pair of UTF-16 halves.
const LONGEST_ESCAPE: usize = 12;

pub(super) struct Notation {
    style: &'static Arguments,
    /// The brackets that are still to be written, outermost first.
    open: Vec<char>,
    expects: Expect,
    string: Option<OpenString>,
    /// White space and a comma, which are written only once something follows them.
    gap: String,
    /// Whether a string or a key stood without quotes.
    pub has_bare_words: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Key,
    Colon,
    Value,
    Comma,
}

struct OpenString {
    close: &'static str,
    last: Option<char>,
    /// A quotation within it is open, whose quotes the model did not escape.
    is_quoting: bool,
}

impl Notation {
    /// A reader of an object, after its opening bracket.
    pub fn object(style: &'static Arguments) -> Self {
        Self { style, open: vec!['}'], expects: Expect::Key, string: None, gap: String::new(), has_bare_words: false }
    }

    /// A reader of a list, after its opening bracket.
    pub fn list(style: &'static Arguments) -> Self {
        Self { open: vec![']'], expects: Expect::Value, ..Self::object(style) }
    }

    /// Reads up to the closing bracket at once. Returns the JSON, with both brackets, and the text that follows.
    pub fn read<'a>(&mut self, mut rest: &'a str) -> Option<(String, &'a str)> {
        let mut json = String::from(if self.is_in_object() { '{' } else { '[' });
        loop {
            match self.step(rest.chars().next()?, rest, true, &mut json) {
                Consumed::Took(len) => rest = &rest[len..],
                Consumed::Ended(len) => return Some((json, &rest[len..])),
                Consumed::Wait | Consumed::Unreadable => return None,
            }
        }
    }

    /// Whether only the outermost bracket is open, and a whole value has just ended.
    pub fn is_after_member(&self) -> bool {
        self.open.len() == 1 && self.expects == Expect::Comma && self.string.is_none()
    }

    /// Whether only the outermost bracket is open, and a value in it has begun with the format's mark.
    pub fn is_in_marked_member(&self) -> bool {
        let is_marked = self.string.as_ref().is_some_and(|string| Some(string.close) == self.mark());
        self.open.len() == 1 && self.expects == Expect::Value && is_marked
    }

    /// Completes what is open, apart from the outermost bracket.
    pub fn abandon(&self, out: &mut String) {
        out.push_str(match (self.expects, self.string.is_some()) {
            (Expect::Key, true) => "\": null",
            (_, true) => "\"",
            (Expect::Colon, _) => ": null",
            (Expect::Value, _) if self.is_in_object() => "null",
            _ => "",
        });
        out.extend(self.open.iter().skip(1).rev());
    }

    /// Reads from `rest`, which begins with `c`.
    pub fn step(&mut self, c: char, rest: &str, ended: bool, out: &mut String) -> Consumed {
        if self.string.is_some() {
            return self.within_string(c, rest, ended, out);
        }
        // Anywhere else, a backtick begins the fence after the arguments.
        let backticks = (self.expects == Expect::Value).then_some(["`"; 2]);
        let quotes = self.mark().map(|mark| [mark; 2]).into_iter().chain(QUOTES).chain(backticks);
        let quote = match first(quotes.map(|[open, close]| Ok((find_text(open, rest)?, close))), ended) {
            Err(NoMatch::NotYet) => return Consumed::Wait,
            quote => quote.ok(),
        };
        let space = if self.style == &Arguments::Json { "" } else { " " };
        match (self.expects, c, quote) {
            (_, ' ' | '\t' | '\n' | '\r', _) if space.is_empty() => self.gap.push(c),
            _ if c.is_whitespace() => {}
            (_, '}' | ']' | ')', _) => return self.close(c, out),
            (Expect::Comma, ',' | ';', _) => self.comma(space),
            (Expect::Comma, _, _) => return self.without_comma(c, rest, quote, ended),
            (Expect::Colon, ':' | '=', _) => {
                self.write(":", out);
                out.push_str(space);
                self.expects = Expect::Value;
            }
            (Expect::Colon, _, _) => return Consumed::Unreadable,
            (Expect::Key, ',', _) => {}
            (Expect::Key, '{', _) if out == "{" => {}
            (Expect::Value, '{' | '[' | '(', _) if self.open.len() < MAX_DEPTH => {
                self.write(if c == '{' { "{" } else { "[" }, out);
                self.open.push(if c == '{' { '}' } else { ']' });
                self.expects = self.item();
            }
            (_, _, Some((len, close))) => {
                self.write("\"", out);
                self.string = Some(OpenString { close, last: None, is_quoting: false });
                return Consumed::Took(len);
            }
            _ => return self.word(rest, ended, out),
        }
        Consumed::Took(c.len_utf8())
    }

    fn mark(&self) -> Option<&'static str> {
        if let Arguments::Quoted(mark) = self.style { Some(mark) } else { None }
    }

    fn is_in_object(&self) -> bool {
        self.open.last() == Some(&'}')
    }

    /// What a member of the innermost bracket begins with.
    fn item(&self) -> Expect {
        if self.is_in_object() { Expect::Key } else { Expect::Value }
    }

    fn write(&mut self, json: &str, out: &mut String) {
        out.extend([&mem::take(&mut self.gap), json]);
    }

    fn comma(&mut self, space: &str) {
        self.gap.extend([",", space]);
        self.expects = self.item();
    }

    fn end_word(&mut self) {
        self.expects = if self.expects == Expect::Key { Expect::Colon } else { Expect::Comma };
    }

    /// A bracket of the wrong kind closes the inner one first.
    fn close(&mut self, c: char, out: &mut String) -> Consumed {
        let is_whole = self.expects == Expect::Comma || self.expects == self.item();
        let Some(bracket) = self.open.pop_if(|_| is_whole) else { return Consumed::Unreadable };
        if self.gap.contains(',') {
            self.gap.clear();
        }
        self.write(bracket.encode_utf8(&mut [0]), out);
        self.expects = Expect::Comma;
        if self.open.is_empty() { Consumed::Ended(1) } else { Consumed::Took(usize::from(c == bracket || c == ')')) }
    }

    /// After a value, where a comma is due: the next member, or the last string's mark once more.
    fn without_comma(&mut self, c: char, rest: &str, quote: Option<(usize, &str)>, ended: bool) -> Consumed {
        if let Some((len, _)) = quote.filter(|&(_, close)| Some(close) == self.mark()) {
            match rest[len..].chars().next() {
                None if !ended => return Consumed::Wait,
                Some(',' | '}' | ']') => return Consumed::Took(len),
                _ => {}
            }
        }
        if quote.is_none() && !(if self.is_in_object() { c.is_alphabetic() } else { c == '{' }) {
            return Consumed::Unreadable;
        }
        self.comma(" ");
        Consumed::Took(0)
    }

    /// A key, a number, a constant, or a string that lacks its first quote or both.
    fn word(&mut self, rest: &str, ended: bool, out: &mut String) -> Consumed {
        let (text, is_full) = window(rest);
        let is_key = self.expects == Expect::Key;
        let end = text.find(|c| ",{}[]()<\"`\n".contains(c) || if is_key { ":='".contains(c) } else { c == ';' });
        let (word, after) = match end {
            None if is_full => return Consumed::Unreadable,
            None if !ended => return Consumed::Wait,
            _ => rest.split_at(end.unwrap_or(text.len())),
        };
        let word = word.trim_end();
        let scalar = match word {
            "" => return Consumed::Unreadable,
            _ if is_key => None,
            "None" => Some("null"),
            "True" => Some("true"),
            "False" => Some("false"),
            _ => serde_json::from_str::<Value>(word).is_ok().then_some(word),
        };
        let quotes = self.mark().into_iter().chain(["\"", "'"]).map(|mark| {
            let len = find_text(mark, after)?;
            let next = after[len..].chars().next().ok_or(NoMatch::NotYet)?;
            if ":=,})".contains(next) { Ok(len) } else { Err(NoMatch::Never) }
        });
        // In a list, the string whose first quote is missing could have begun at any comma.
        let taken = match (first(quotes, ended), scalar) {
            (Err(NoMatch::NotYet), _) => return Consumed::Wait,
            (Ok(len), _) if self.is_in_object() => rest.len() - after.len() + len,
            (Err(_), Some(scalar)) => {
                self.write(scalar, out);
                self.end_word();
                return Consumed::Took(word.len());
            }
            _ if after.starts_with(['{', '[', '(', '<', '"', '`']) || word.ends_with('\'') => {
                return Consumed::Unreadable;
            }
            _ => word.len(),
        };
        self.write("", out);
        quote(if taken > word.len() && !is_key { &rest[..rest.len() - after.len()] } else { word }, out);
        self.has_bare_words = true;
        self.end_word();
        Consumed::Took(taken)
    }

    fn within_string(&mut self, c: char, rest: &str, ended: bool, out: &mut String) -> Consumed {
        let (mark, is_key, is_json) = (self.mark(), self.expects == Expect::Key, self.style == &Arguments::Json);
        let Some(string) = &mut self.string else { return Consumed::Unreadable };
        let is_marked = Some(string.close) == mark;
        let len = match first([find_text(string.close, rest)], ended) {
            Err(NoMatch::NotYet) => return Consumed::Wait,
            Err(NoMatch::Never) if c == '\\' && !is_marked => {
                string.last = Some(c);
                return unescape(rest, ended, !is_json || string.close == "'", out);
            }
            Err(NoMatch::Never) => return string.push(c, out),
            Ok(len) => len,
        };
        let is_ambiguous = !is_key && if is_marked { string.last.is_none() } else { len == 1 || c == '’' };
        if is_ambiguous {
            let next = rest[len..].chars().next();
            if next.is_none() && !ended {
                return Consumed::Wait;
            }
            // What cannot follow a value shows that this quote does not end one.
            let goes_on = next.is_some_and(|next| !next.is_whitespace() && !",:;}])<\"'`".contains(next));
            let is_apostrophe =
                "'’".contains(c) && [string.last, next].iter().all(|c| c.is_some_and(char::is_alphanumeric));
            if is_marked && goes_on {
                return Consumed::Took(len);
            } else if is_apostrophe {
                return string.push(c, out);
            } else if goes_on || string.is_quoting {
                string.is_quoting = !string.is_quoting;
                return string.push(c, out);
            }
        }
        out.push('"');
        self.string = None;
        self.end_word();
        Consumed::Took(len)
    }
}

impl OpenString {
    fn push(&mut self, c: char, out: &mut String) -> Consumed {
        self.last = Some(c);
        escape(c, out);
        Consumed::Took(c.len_utf8())
    }
}

/// The escape at the start of `rest`. A backslash that begins none stands for itself, as in a regular expression.
fn unescape(rest: &str, ended: bool, is_python: bool, out: &mut String) -> Consumed {
    let kind = rest.as_bytes().get(1);
    if !ended && kind.is_none_or(|kind| b"ux".contains(kind) && rest.len() < LONGEST_ESCAPE) {
        return Consumed::Wait;
    }
    let is_json = |escape: &&str| serde_json::from_str::<char>(&format!("\"{escape}\"")).is_ok();
    let hex = |len: usize| rest.get(2..len).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let valid = [2, 6, LONGEST_ESCAPE].into_iter().filter_map(|len| rest.get(..len)).find(is_json);
    let (json, len) = match (valid, kind, hex(4)) {
        (Some(escape), _, _) => ([escape, ""], escape.len()),
        (_, Some(b'\''), _) => (["'", ""], 2),
        (_, Some(b'u'), _) if hex(6).is_some() => (["\u{fffd}", ""], 6),
        (_, Some(b'x'), Some(digits)) if is_python => ([r"\u00", digits], 4),
        _ => ([r"\\", ""], 1),
    };
    out.extend(json);
    Consumed::Took(len)
}

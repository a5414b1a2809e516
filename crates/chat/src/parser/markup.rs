//! Where calls begin and end, as it follows from a format's description and the names of the offered tools.

use crate::ReplyLayout;
use crate::format::pattern::{Lenient, NoMatch, Piece, find, find_next, find_text, find_with, first, markers, window};
use crate::format::{Arguments, Calls};

pub(super) struct Markup {
    pub calls: &'static Calls,
    /// False under a grammar, where only what the grammar took for markup is markup.
    pub is_lenient: bool,
    pub names: Vec<String>,
    /// Each head of a reply's first call, after the opening of the section.
    first_heads: Vec<Vec<Piece>>,
    /// What a section or a call begins with.
    openers: Vec<&'static str>,
    /// The markers that follow a call's last value, outermost last.
    pub closers: Vec<&'static str>,
}

/// The start of a call.
pub(super) struct Head<'a> {
    pub len: usize,
    /// `None` if the call has to be whole before anything can be made of it.
    pub name: Option<&'a str>,
    /// It is written as the format says.
    pub is_exact: bool,
    /// It has some of the format's markers, and no sentence follows them.
    pub is_marked: bool,
}

impl Markup {
    pub fn new(calls: &'static Calls, layout: &ReplyLayout) -> Self {
        let is_lenient = !layout.holds_calls() && !layout.verbatim;
        let heads = calls.heads.iter().chain(if is_lenient { calls.loose_heads } else { &[] });
        let own = calls.heads[0][0].text().filter(|text| text.starts_with('<'));
        let own = own.map(|text| markers(text).next().unwrap_or(text));
        let loose = calls.loose_heads.iter().filter_map(|head| markers(head[0].text()?).next());
        // A marker that also opens reasoning says nothing of a call.
        let is_opener = |text: &&str| !text.is_empty() && layout.thinking.is_none_or(|it| !it.open.contains(text));
        Self {
            calls,
            is_lenient,
            names: layout.tools.iter().map(|tool| tool.name.clone()).collect(),
            first_heads: heads.map(|head| calls.opened(head)).collect(),
            openers: [calls.marker()].into_iter().chain(own).chain(loose).filter(is_opener).collect(),
            closers: calls.closers(),
        }
    }

    pub fn is_offered(&self, name: &str) -> bool {
        self.names.iter().any(|offered| offered == name)
    }

    /// `written` without the namespace that some models put before an offered tool.
    pub fn tool_name<'a>(&self, written: &'a str) -> &'a str {
        let bare = written.strip_prefix("functions.");
        bare.filter(|bare| self.is_offered(bare) && !self.is_offered(written)).unwrap_or(written)
    }

    /// A call that begins amid prose.
    pub fn first_head<'a>(&self, rest: &'a str, ended: bool) -> Result<Head<'a>, NoMatch> {
        if self.is_lenient && rest.starts_with(char::is_whitespace) {
            return Err(NoMatch::Never);
        }
        let heads = self.first_heads.iter().map(|head| self.head(head, rest, ended));
        first(heads.chain(std::iter::once_with(|| self.garbled_head(rest, ended))), ended)
    }

    /// A call that follows another, before the section has closed.
    pub fn next_head<'a>(&self, rest: &'a str, ended: bool) -> Result<Head<'a>, NoMatch> {
        let heads = self.calls.heads.iter().chain(self.calls.loose_heads).map(|head| self.head(head, rest, ended));
        let is_listed = rest.starts_with('{') && !self.openers.is_empty();
        let listed = is_listed.then_some(Head { len: 0, name: None, is_exact: false, is_marked: true });
        first(heads.chain([listed.ok_or(NoMatch::Never)]), ended)
    }

    fn head<'a>(&self, pattern: &[Piece], rest: &'a str, ended: bool) -> Result<Head<'a>, NoMatch> {
        let found = find_with(pattern, rest, self.is_lenient.then_some(Lenient { known: &self.names, ended }))?;
        let name = self.tool_name(found.name);
        let is_offered = self.is_offered(name);
        // Without a marker before it, only the name of an offered tool makes it a call.
        if rest.starts_with('{') && !is_offered {
            return Err(NoMatch::Never);
        }
        if found.slipped || (!is_offered && pattern.contains(&Piece::Skip)) {
            let tags = match &self.calls.arguments {
                Arguments::Tagged(tags) => {
                    let key = tags.keys[0].0[0].text().and_then(|key| key.split([' ', '=']).next());
                    key.into_iter().chain([tags.end]).collect()
                }
                _ => Vec::new(),
            };
            let starts = tags.into_iter().chain(["{", "("]);
            first(starts.map(|start| find_next(start, &rest[found.len..])), ended)?;
        }
        Ok(Head { len: found.len, name: Some(name), is_exact: !found.slipped, is_marked: found.marked })
    }

    /// An opening marker before something that is no head, unless it is a word of a sentence.
    fn garbled_head<'a>(&self, rest: &'a str, ended: bool) -> Result<Head<'a>, NoMatch> {
        let head = |is_marked| Head { len: 0, name: None, is_exact: false, is_marked };
        if !self.is_lenient {
            return Err(NoMatch::Never);
        }
        if self.calls.marker().is_empty() && self.calls.is_json() {
            let starts = [r#"{"parameters": {"#, r#"{"arguments": {"#];
            return first(starts.map(|start| find_text(start, rest)), ended).map(|_| head(false));
        }
        let (body, is_full) = window(&rest[self.opener(rest, ended)?..]);
        let (is_word_of_sentence, body) = (body.starts_with(' '), body.trim_start());
        if body.starts_with('`') {
            return match after_fence(body).and_then(|code| code.chars().next().ok_or(NoMatch::NotYet)) {
                Ok('{' | '[') => Ok(head(true)),
                Err(NoMatch::NotYet) if !is_full => Err(NoMatch::NotYet),
                _ => Err(NoMatch::Never),
            };
        }
        let body = body.strip_prefix(['"', '\'']).filter(|body| !body.starts_with('<')).unwrap_or(body);
        let (word, after) = body.split_at(body.find(|c| !is_in_name(c)).unwrap_or(body.len()));
        match after.chars().next() {
            None if is_full => Err(NoMatch::Never),
            None if !ended => Err(NoMatch::NotYet),
            None if word.is_empty() => Ok(head(true)),
            Some('{' | '[' | '<') => Ok(head(true)),
            Some('(' | ':' | '=' | '"' | '\'') if !word.is_empty() => Ok(head(true)),
            _ if self.is_offered(word) => Ok(head(true)),
            _ if !word.is_empty() && !is_word_of_sentence => Ok(head(false)),
            _ => Err(NoMatch::Never),
        }
    }

    pub fn opener(&self, rest: &str, ended: bool) -> Result<usize, NoMatch> {
        first(self.openers.iter().map(|opener| find_text(opener, rest)), ended)
    }

    pub fn closer(&self, rest: &str, ended: bool) -> Result<usize, NoMatch> {
        first(self.closers.iter().map(|closer| find_text(closer, rest)), ended)
    }

    /// Matches if a call's arguments can go no further.
    pub fn boundary(&self, rest: &str, ended: bool) -> Result<usize, NoMatch> {
        let markers = self.closers.iter().chain(&self.openers);
        let fenced = |&marker| find(&[Piece::Maybe("```"), Piece::Text(" "), Piece::Text(marker)], rest).map(|_| 0);
        first(markers.map(fenced), ended)
    }

    /// Matches if a closing marker comes, and then the end of the reply.
    pub fn final_closer(&self, rest: &str, ended: bool) -> Result<(), NoMatch> {
        match window(&rest[self.closer(rest, ended)?..]) {
            (after, is_full) if is_full || !after.trim().is_empty() => Err(NoMatch::Never),
            _ if ended => Ok(()),
            _ => Err(NoMatch::NotYet),
        }
    }

    /// Matches if at least `least` closing markers come, and then the end of the reply or another call. Markers that
    /// anything else follows may be part of a value.
    pub fn last_closers(&self, least: usize, rest: &str, ended: bool) -> Result<(), NoMatch> {
        let (mut rest, is_full) = window(rest);
        let (mut count, ended) = (0, ended && !is_full);
        let found = loop {
            match self.closer(rest, ended) {
                Ok(len) => (rest, count) = (rest[len..].trim_start(), count + 1),
                Err(NoMatch::NotYet) => break Err(NoMatch::NotYet),
                Err(NoMatch::Never) if count < least => break Err(NoMatch::Never),
                Err(NoMatch::Never) if rest.is_empty() => break Ok(()),
                Err(NoMatch::Never) => {
                    let heads = self.first_heads.iter().map(Vec::as_slice).chain(self.calls.heads.iter().copied());
                    break first(heads.map(|head| find(head, rest).map(drop)), ended);
                }
            }
        };
        found.map_err(|miss| if is_full { NoMatch::Never } else { miss })
    }
}

/// What follows the opening of a fenced block and the name of its language.
pub(super) fn after_fence(text: &str) -> Result<&str, NoMatch> {
    Ok(text[find_text("```", text)?..].trim_start_matches(char::is_alphanumeric).trim_start())
}

/// Whether `c` is usual in a tool's name.
pub(super) fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

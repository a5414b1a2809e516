//! Matching a format's markup against the start of a text whose rest is still to come.
//!
//! A match looks at no more than [`WINDOW`] bytes. That bounds what a parser holds back and keeps its work linear, and
//! the result does not depend on how the text was cut.
//!
//! A lenient match forgives the same slips in any pattern: a marker doubled, one marker or some punctuation dropped,
//! and another quote or separator. All but the first count only around a name that the request knows.

/// Several times the longest markup with the longest name.
const WINDOW: usize = 768;

pub(crate) type Pattern = &'static [Piece];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Piece {
    /// Fixed text.
    Text(&'static str),
    /// Fixed text that must follow, but belongs to what comes next.
    Ahead(&'static str),
    /// Fixed text that may be left out.
    Maybe(&'static str),
    /// A tool's name.
    Name,
    /// A parameter's name.
    Key,
    /// A call's id, which is dropped.
    Id,
    /// A call's number, which is dropped.
    Index,
    /// Any words of a header, up to the next fixed text or the pattern's last.
    Skip,
}

impl Piece {
    pub fn text(&self) -> Option<&'static str> {
        if let Self::Text(text) = *self { Some(text) } else { None }
    }

    /// Whether `c` may be part of this name, key or id.
    pub fn admits(self, c: char) -> bool {
        match self {
            Self::Key => !matches!(c, '<' | '>' | '"' | '\n'),
            Self::Index => c.is_ascii_digit(),
            _ => !c.is_whitespace() && !c.is_control() && !"\"<>[]{}\\`".contains(c),
        }
    }
}

/// Why a text does not match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NoMatch {
    Never,
    /// More text may make it match.
    NotYet,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Found<'a> {
    /// Bytes matched. White space at the pattern's end is not taken.
    pub len: usize,
    /// The name or key.
    pub name: &'a str,
    /// It matched only by a slip.
    pub slipped: bool,
    /// A marker or a tag was among what matched.
    pub marked: bool,
}

/// What a lenient match goes by.
#[derive(Clone, Copy)]
pub(crate) struct Lenient<'a> {
    /// The names or keys that the request knows.
    pub known: &'a [String],
    pub ended: bool,
}

/// The part of `text` that a match may look at, and whether there is more.
pub(crate) fn window(text: &str) -> (&str, bool) {
    (&text[..text.floor_char_boundary(WINDOW)], text.len() > WINDOW)
}

/// Matches at the very start of `text`, unless the pattern begins with white space.
pub(crate) fn find<'a>(pattern: &[Piece], text: &'a str) -> Result<Found<'a>, NoMatch> {
    find_with(pattern, text, None)
}

pub(crate) fn find_with<'a>(pattern: &[Piece], text: &'a str, lenient: Option<Lenient>) -> Result<Found<'a>, NoMatch> {
    let (window, is_full) = window(text);
    let lenient = lenient.map(|lenient| Lenient { ended: lenient.ended || is_full, ..lenient });
    let mut scanner = Scanner { rest: window, lenient, ..Scanner::default() };
    let mut name = "";
    let matched = pattern.iter().enumerate().try_for_each(|(index, &piece)| match piece {
        Piece::Text(literal) => scanner.literal(literal),
        Piece::Ahead(literal) => scanner.ahead(literal),
        Piece::Maybe(literal) => scanner.maybe(literal).map(drop),
        Piece::Skip => scanner.skip(&pattern[index + 1..]),
        Piece::Id | Piece::Index => scanner.word(piece, None).map(drop),
        Piece::Name | Piece::Key => {
            let may_be_quoted = scanner.rest.len() < window.len();
            scanner.name(piece, pattern.get(index + 1), may_be_quoted).map(|word| name = word)
        }
    });
    let Scanner { rest, slipped, marked, .. } = scanner;
    match matched {
        Ok(()) if slipped && !scanner.knows(name) => Err(NoMatch::Never),
        Ok(()) => Ok(Found { len: window.len() - rest.len(), name, slipped, marked }),
        Err(_) if is_full => Err(NoMatch::Never),
        Err(miss) => Err(miss),
    }
}

/// The length of `literal` at the start of `text`.
pub(crate) fn find_text(literal: &'static str, text: &str) -> Result<usize, NoMatch> {
    find(&[Piece::Text(literal.trim_start())], text).map(|found| found.len)
}

/// The same after any white space.
pub(crate) fn find_next(literal: &'static str, text: &str) -> Result<usize, NoMatch> {
    find(&[Piece::Text(" "), Piece::Text(literal)], text).map(|found| found.len)
}

/// The first of `attempts` that matches. One that may still match holds up those after it, until the text has `ended`.
pub(crate) fn first<T>(attempts: impl IntoIterator<Item = Result<T, NoMatch>>, ended: bool) -> Result<T, NoMatch> {
    let is_open = |attempt: &Result<T, NoMatch>| {
        attempt.as_ref().map_or_else(|&miss| miss == NoMatch::NotYet && !ended, |_| true)
    };
    attempts.into_iter().find(is_open).unwrap_or(Err(NoMatch::Never))
}

/// The marker that `literal` begins with: a whole tag such as `</think>`, or a word such as `[ARGS]`.
fn leading_marker(literal: &str) -> Option<&str> {
    let end = match literal.as_bytes() {
        [b'<', ..] => '>',
        [b'[', b'A'..=b'Z', ..] => ']',
        _ => return None,
    };
    literal.find(end).map(|at| &literal[..=at])
}

/// The markers in a format's fixed text.
pub(crate) fn markers(literal: &'static str) -> impl Iterator<Item = &'static str> {
    literal.char_indices().filter_map(|(at, _)| leading_marker(&literal[at..]))
}

#[derive(Clone, Copy, Default)]
struct Scanner<'a, 'k> {
    rest: &'a str,
    /// White space may come next.
    spaced: bool,
    lenient: Option<Lenient<'k>>,
    slipped: bool,
    dropped_marker: bool,
    marked: bool,
}

impl<'a> Scanner<'a, '_> {
    fn known(&self) -> &[String] {
        self.lenient.map_or(&[], |lenient| lenient.known)
    }

    fn knows(&self, name: &str) -> bool {
        self.known().iter().any(|known| known == name)
    }

    fn literal(&mut self, mut literal: &str) -> Result<(), NoMatch> {
        while let Some(c) = literal.chars().next() {
            let marker = self.lenient.and_then(|_| leading_marker(literal));
            match marker {
                Some(marker) => self.marker(marker)?,
                None => self.character(c)?,
            }
            literal = &literal[marker.map_or(c.len_utf8(), str::len)..];
        }
        Ok(())
    }

    fn character(&mut self, wanted: char) -> Result<(), NoMatch> {
        if wanted.is_whitespace() {
            self.spaced = true;
            return Ok(());
        }
        let rest = if self.spaced { self.rest.trim_start() } else { self.rest };
        let found = rest.chars().next().ok_or(NoMatch::NotYet)?;
        let taken = match (wanted, found) {
            _ if wanted == found => found.len_utf8(),
            _ if self.lenient.is_none() => return Err(NoMatch::Never),
            ('"', '\'') | (':', '=') | ('=', ':') => 1,
            ('"' | ',', _) | ('>', '\n') => 0,
            (':' | '=', ' ') if self.marked => 1,
            ('{' | '[', _) if self.marked => 0,
            _ => return Err(NoMatch::Never),
        };
        self.slipped |= wanted != found;
        self.marked |= wanted == '<';
        (self.rest, self.spaced) = (&rest[taken..], wanted == '{');
        Ok(())
    }

    /// Takes `literal` if it comes exactly so, and returns whether it did.
    fn maybe(&mut self, literal: &str) -> Result<bool, NoMatch> {
        let mut exact = Self { lenient: None, ..*self };
        match exact.literal(literal) {
            Ok(()) => *self = Self { lenient: self.lenient, ..exact },
            Err(NoMatch::NotYet) if !self.lenient.is_some_and(|lenient| lenient.ended) => return Err(NoMatch::NotYet),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Takes a marker once, several times, or not at all.
    fn marker(&mut self, marker: &str) -> Result<(), NoMatch> {
        if self.maybe(marker)? {
            (self.marked, self.spaced) = (true, true);
            while self.maybe(marker)? {
                self.spaced = true;
            }
            self.spaced = false;
        } else if self.dropped_marker {
            return Err(NoMatch::Never);
        } else {
            self.rest = self.rest.strip_prefix('\n').filter(|_| self.spaced).unwrap_or(self.rest);
            (self.slipped, self.dropped_marker) = (true, true);
        }
        Ok(())
    }

    fn ahead(&mut self, literal: &str) -> Result<(), NoMatch> {
        let mut exact = Self { lenient: None, ..*self };
        match exact.literal(literal) {
            // Either bracket may open the arguments.
            Err(_) if self.lenient.is_some() && matches!(literal, "{" | "(") && self.rest.starts_with(['{', '(']) => {
                self.slipped = true;
            }
            matched => matched.map(|()| self.marked = exact.marked)?,
        }
        Ok(())
    }

    fn skip(&mut self, following: &[Piece]) -> Result<(), NoMatch> {
        // Without the marker before it, any sentence would be a header.
        if !self.marked {
            return Err(NoMatch::Never);
        }
        let stops = [following.first(), following.last()].map(|piece| piece.and_then(Piece::text));
        let is_stop = |rest: &str| {
            rest.starts_with(['{', '\n', '`']) || stops.iter().flatten().any(|stop| rest.starts_with(stop))
        };
        let mut rests = self.rest.char_indices().map(|(at, _)| &self.rest[at..]);
        self.rest = rests.find(|rest| is_stop(rest)).ok_or(NoMatch::NotYet)?;
        Ok(())
    }

    /// A name or a key, before the piece `next`.
    fn name(&mut self, piece: Piece, next: Option<&Piece>, may_be_quoted: bool) -> Result<&'a str, NoMatch> {
        if self.spaced {
            self.rest = self.rest.trim_start();
        }
        let quote = self.rest.chars().next().filter(|&c| may_be_quoted && self.lenient.is_some() && "\"'".contains(c));
        if quote.is_some() {
            (self.rest, self.slipped) = (&self.rest[1..], true);
        }
        let may_be = |known: &String| self.rest.starts_with(known) || known.starts_with(self.rest);
        if self.slipped && !self.known().iter().any(may_be) {
            return Err(NoMatch::Never);
        }
        let name = self.word(piece, next)?;
        self.rest = quote.and_then(|quote| self.rest.strip_prefix(quote)).unwrap_or(self.rest);
        Ok(name)
    }

    fn word(&mut self, piece: Piece, next: Option<&Piece>) -> Result<&'a str, NoMatch> {
        let is_end = |c| match c {
            '(' => next == Some(&Piece::Ahead("(")),
            '\'' => self.slipped,
            _ => !piece.admits(c),
        };
        let mut word = &self.rest[..self.rest.find(is_end).ok_or(NoMatch::NotYet)?];
        // A name may hold the punctuation that follows it.
        if let Some(Piece::Text(":")) = next {
            word = word.rsplit_once(':').map_or(word, |(name, _)| name);
        }
        if !self.knows(word) {
            let ends = if self.slipped { "(', :=" } else { "(', " };
            word = word.split(|c| ends.contains(c)).next().filter(|start| self.knows(start)).unwrap_or(word);
        }
        (self.rest, self.spaced) = (&self.rest[word.len()..], false);
        if word.is_empty() { Err(NoMatch::Never) } else { Ok(word) }
    }
}

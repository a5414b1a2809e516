//! The parser's output: well-nested blocks, without the white space that only sets one off from the next.

use std::mem;

/// What a [`Parser`](super::Parser) yields: `(Open Delta* Close)*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// A block begins.
    Open(Kind),
    /// More of it, and never nothing.
    Delta(String),
    /// It ends.
    Close {
        /// False if it was cut short. The arguments of a complete call are a JSON object, or free text.
        complete: bool,
    },
}

/// What a block is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// What the model thinks.
    Reasoning,
    /// What it answers.
    Text,
    /// A tool call.
    Call {
        /// The tool.
        name: String,
        /// Whether the deltas are free text, and not a JSON object.
        free_text: bool,
    },
}

#[derive(Default)]
pub(super) struct Blocks {
    parts: Vec<Part>,
    open: bool,
    in_text: bool,
    /// Whether markup has come, so that white space before the next block is not the reply's own.
    after_markup: bool,
    /// White space that is dropped if markup follows.
    gap: String,
    /// The last two characters of the open block.
    last: [char; 2],
    /// Whether an odd number of runs of backticks have come in it.
    in_code: bool,
}

impl Blocks {
    pub fn take(&mut self) -> Vec<Part> {
        mem::take(&mut self.parts)
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Whether the text ends with the backtick that begins a span of code.
    pub fn opens_code(&self) -> bool {
        self.open && self.gap.is_empty() && matches!(self.last, [' ' | '\n' | '(', '`'])
    }

    /// Whether the text ends where a sentence would go on with a word.
    pub fn is_between_words(&self) -> bool {
        self.opens_code() || (self.open && self.gap.is_empty() && matches!(self.last[1], ' ' | '"' | '\'' | '('))
    }

    /// Whether markup here may well be quoted: within a sentence, a span of code or a fenced block.
    pub fn may_quote(&self) -> bool {
        self.is_between_words() || self.is_in_code()
    }

    /// Whether the text ends within a span of code or a fenced block.
    pub fn is_in_code(&self) -> bool {
        self.open && self.in_code
    }

    /// Whether `c` goes on with a word, so that no markup begins with it.
    pub fn continues_word(&self, c: char) -> bool {
        self.open && self.gap.is_empty() && [self.last[1], c].iter().all(|&c| c.is_ascii_alphanumeric() || c == '_')
    }

    pub fn hold(&mut self, space: char) {
        self.gap.push(space);
    }

    pub fn open(&mut self, kind: Kind) {
        self.open = true;
        self.in_text = kind == Kind::Text;
        (self.last, self.in_code) = (['\n'; 2], false);
        self.parts.push(Part::Open(kind));
    }

    /// Adds reasoning or text, and opens its block if need be.
    pub fn prose(&mut self, kind: Kind, text: &str) {
        let gap = mem::take(&mut self.gap);
        let mut kept = gap.as_str();
        if !self.open {
            if self.after_markup || kind == Kind::Reasoning {
                // The first line keeps its indentation.
                kept = gap.rsplit_once('\n').map_or("", |(_, indent)| indent);
            }
            self.open(kind);
        }
        self.add(kept);
        self.add(text);
    }

    pub fn add(&mut self, text: &str) {
        for c in text.chars() {
            self.in_code ^= c == '`' && self.last[1] != '`';
            self.last = [self.last[1], c];
        }
        match self.parts.last_mut() {
            Some(Part::Delta(delta)) => delta.push_str(text),
            _ if text.is_empty() => {}
            _ => self.parts.push(Part::Delta(text.into())),
        }
    }

    /// Closes the open block, if there is one, because markup has come.
    pub fn close(&mut self, complete: bool) {
        self.gap.clear();
        self.after_markup = true;
        self.in_text = false;
        if mem::take(&mut self.open) {
            self.parts.push(Part::Close { complete });
        }
    }

    /// Closes the last block. White space at the end of an answer is part of it.
    pub fn finish(&mut self, complete: bool) {
        if !self.gap.is_empty() && (self.in_text || !self.after_markup && !self.open) {
            self.prose(Kind::Text, "");
        }
        self.close(complete);
    }
}

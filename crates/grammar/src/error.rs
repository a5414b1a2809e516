//! Why a grammar was refused.

use std::fmt::Display;

/// Characters of llguidance's explanation that are passed on. It may quote a whole grammar.
const MAX_REASON_CHARS: usize = 300;

/// A refusal, which is the caller's fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} cannot be enforced: {problem}", label.as_deref().unwrap_or("the reply's grammar"))]
pub struct Error {
    /// That of the [`Part`](crate::Part) at fault, if it is one part.
    pub label: Option<String>,
    /// What is wrong.
    pub problem: Problem,
}

/// What is wrong with a schema or a grammar.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// One keyword of a JSON Schema.
    #[error("keyword `{keyword}` at `#{pointer}`: {reason}")]
    Keyword {
        /// The keyword.
        keyword: String,
        /// The JSON pointer of the schema that holds it.
        pointer: String,
        /// Why.
        reason: String,
    },
    /// It is past a stated limit.
    #[error("it has more than {limit} {what}; simplify it")]
    TooLarge {
        /// The limit.
        limit: usize,
        /// What the limit counts.
        what: &'static str,
    },
    /// It does not compile, for the reason given.
    #[error("{0}")]
    Invalid(String),
}

impl Problem {
    pub(crate) fn keyword(keyword: &str, pointer: &str, reason: impl Display) -> Self {
        Self::Keyword { keyword: keyword.into(), pointer: pointer.into(), reason: reason.to_string() }
    }

    pub(crate) fn check_size(size: usize, limit: usize, what: &'static str) -> Result<(), Self> {
        if size > limit { Err(Self::TooLarge { limit, what }) } else { Ok(()) }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { label: None, problem }
    }
}

/// An error of a library as one short line, without the state and the backtrace that it may append.
pub(crate) fn brief(error: impl Display) -> String {
    let text = format!("{error:#}");
    let lines = text.lines().take_while(|line| !line.starts_with('<')).map(str::trim);
    let quotes_source =
        |line: &&str| line.starts_with('^') || line.trim_start_matches(char::is_numeric).starts_with(" |");
    let line = lines.filter(|line| !quotes_source(line)).collect::<Vec<_>>().join(" ");
    line.chars().take(MAX_REASON_CHARS).collect()
}

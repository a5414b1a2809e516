//! Grammars against a made-up vocabulary: which replies they let through, and what they refuse.

mod composition;
mod drafts;
mod formats;
mod limits;
mod logic;
mod numbers;
mod schemas;
mod support;
mod unique;

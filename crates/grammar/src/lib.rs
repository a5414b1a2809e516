//! Internal to Dalsegno: structured output. Schemas, regular expressions and grammars go in, token masks come out.
//!
//! A [`Grammar`] describes an answer without naming a model. A model's [`Compiler`] joins it with [`Thinking`] into
//! the engine's [`Constraint`](dalsegno_engine::Constraint). Whatever a strict [`Part`] asks for is enforced or
//! refused: a grammar may allow fewer replies than its schema does, never more. This crate alone knows llguidance.

mod compiler;
mod cursor;
mod error;
mod grammar;
mod jump_forward;
mod lark;
mod lexer;
mod matcher;
mod numbers;
mod part;
mod schema;
mod thinking;
mod unique;
mod vocabulary;

pub use compiler::Compiler;
pub use error::{Error, Problem};
pub use grammar::{Checkpoint, Grammar};
pub use part::{Format, Part};
pub use schema::Excerpts;
pub use thinking::Thinking;
pub use vocabulary::Vocabulary;

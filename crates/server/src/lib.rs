//! Internal to Dalsegno: the HTTP server.
//!
//! A dialect turns a body into an `Ask`, and renders the events of the resulting `Generation`, streamed or not.
//! Everything else is shared by dialects: the guards, the limits, cancelling, and the log.

mod access;
mod call;
mod connection;
mod error;
mod format;
mod generation;
mod json;
mod limits;
mod log;
mod openai;
mod routes;
mod running;
mod server;
mod state;
mod stream;

pub use access::{Access, AccessError, Keys};
pub use limits::Limits;
pub use server::{Config, ServeError, Server};

//! Internal to Dalsegno: the HTTP server.
//!
//! A dialect turns a body into an `Ask`, and renders the events of the resulting `Generation`, streamed or not.
//! Everything else is shared by dialects: the guards, the limits, cancelling, and the log.

mod access;
mod error;
mod generation;
mod json;
mod log;
mod openai;
mod routes;
mod server;
mod state;

pub use access::{Access, AccessError};
pub use server::{Config, ServeError, Server};

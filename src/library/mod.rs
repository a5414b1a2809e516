//! The public library. No type of an internal crate shows through it, and each of its own types can grow.

mod chat;
mod error;
mod model;
mod reply;

pub use chat::Chat;
pub use error::{Error, ErrorKind};
pub use model::{Device, Loader, Model};
pub use reply::{Event, Finish, Reply, Summary};

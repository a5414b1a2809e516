//! One module for each command, with its `Args` and its `run`, and the arguments that several commands share.

pub mod bench;
pub mod common;
mod subject;
pub mod verify;

//! One module for each command, with its `Args` and its `run`, and the arguments that several commands share.

pub mod bench;
pub mod cache;
pub mod common;
pub mod list;
pub mod pull;
pub mod rm;
pub mod run;
pub mod serve;
pub mod show;
mod size;
mod subject;
pub mod verify;

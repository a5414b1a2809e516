//! Dalsegno as its users meet it: the real binary on loopback, and the public library, with made-up checkpoints.

mod commands;
mod exactness;
mod guards;
mod harness;
mod library;
mod lifecycle;
mod models;
mod real_model;
mod replies;
mod requests;
mod settings;
mod trials;

//! Run a local language model in your own process: load it, and stream a chat.
//!
//! ```no_run
//! use dalsegno::{Chat, Event, Model};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-360M-Instruct")?;
//! let chat = Chat::new().user("What is the capital of France?").max_tokens(64).seed(7);
//! for event in model.chat(&chat)? {
//!     match event? {
//!         Event::Text(text) => print!("{text}"),
//!         Event::End(summary) => println!("\n{} tokens", summary.completion_tokens),
//!         _ => {}
//!     }
//! }
//! # Ok::<(), dalsegno::Error>(())
//! ```
//!
//! A [`Model`] may be cloned and asked from many threads at once. Their replies are batched, and each is still the
//! one that its [`Chat`] gets alone, or from `dalsegno serve`.

mod library;

pub use library::{Chat, Device, Error, ErrorKind, Event, Finish, Loader, Model, Reply, Summary};

//! Streams a model's answer to one question.
//!
//! ```sh
//! cargo run --release --example ask -- HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"
//! ```

use std::env;
use std::io::{self, Write};

use anyhow::bail;
use dalsegno::{Chat, Event, Model};

fn main() -> anyhow::Result<()> {
    let [_, model, question] = &env::args().collect::<Vec<_>>()[..] else { bail!("usage: ask MODEL QUESTION") };
    let model = Model::load(model)?;
    let mut out = io::stdout();
    for event in model.chat(&Chat::new().user(question).max_tokens(256))? {
        match event? {
            Event::Text(text) => write!(out, "{text}").and_then(|()| out.flush())?,
            Event::End(summary) => writeln!(out, "\n({} tokens)", summary.completion_tokens)?,
            _ => {}
        }
    }
    Ok(())
}

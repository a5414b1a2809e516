//! A reply as a whole. It is built from the events alone, so a streamed and an unstreamed reply cannot differ.

use crate::{Block, Call, Delta, End, Event, OutputToken};

/// The sum of a reply's events so far.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Empty unless the prompt is echoed.
    pub prompt: Delta,
    /// The blocks in order. The last may still be open.
    pub items: Vec<Item>,
    /// Every generated token.
    pub steps: Vec<OutputToken>,
    /// Present once the reply has ended.
    pub end: Option<End>,
}

/// One block, with its deltas joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// What it is.
    pub block: Block,
    /// Its reasoning, text or arguments.
    pub text: String,
    /// Whether it has closed without being cut short.
    pub complete: bool,
}

impl Output {
    /// Adds the next event.
    pub fn push(&mut self, event: &Event) {
        match (event, self.items.last_mut()) {
            (Event::Prompt(delta), _) => self.prompt.clone_from(delta),
            (Event::Open(block), _) => {
                self.items.push(Item { block: block.clone(), text: String::new(), complete: false });
            }
            (Event::Reasoning(delta) | Event::Text(delta) | Event::Arguments(delta), item) => {
                item.into_iter().for_each(|item| item.text += &delta.text);
                self.steps.extend_from_slice(&delta.steps);
            }
            (Event::Close { complete }, item) => item.into_iter().for_each(|item| item.complete = *complete),
            (Event::End(end), _) => {
                self.steps.extend_from_slice(&end.steps);
                self.end = Some(end.clone());
            }
        }
    }

    /// All blocks of text, joined.
    pub fn text(&self) -> String {
        self.joined(&Block::Text)
    }

    /// All blocks of reasoning, joined.
    pub fn reasoning(&self) -> String {
        self.joined(&Block::Reasoning)
    }

    /// Each call with its arguments.
    pub fn calls(&self) -> impl Iterator<Item = (&Call, &str)> {
        self.items.iter().filter_map(|item| match &item.block {
            Block::Call(call) => Some((call, item.text.as_str())),
            _ => None,
        })
    }

    fn joined(&self, block: &Block) -> String {
        self.items.iter().filter(|item| item.block == *block).map(|item| item.text.as_str()).collect()
    }
}

//! The one stream of reply events, which every dialect renders.
//!
//! A reply is `Prompt? (Open delta* Close)* End`: each block closes before the next opens, and its deltas are of its
//! own kind and never empty. A block of text or reasoning has at least one delta.

use std::time::Duration;

use dalsegno_engine::{Logprobs, Token};

/// What a [`Reply`](crate::Reply) yields.
#[derive(Clone, Debug)]
pub enum Event {
    /// The prompt, if it is echoed.
    Prompt(Delta),
    /// A block begins.
    Open(Block),
    /// More of a [`Block::Reasoning`].
    Reasoning(Delta),
    /// More of a [`Block::Text`].
    Text(Delta),
    /// More of a [`Block::Call`]: a piece of a JSON object, or of a free-text tool's input.
    Arguments(Delta),
    /// The open block ends.
    Close {
        /// False if it was cut short. The arguments of such a call are not whole.
        complete: bool,
    },
    /// The last event.
    End(End),
}

/// What a stretch of a reply is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    /// What the model thinks.
    Reasoning,
    /// What it answers.
    Text,
    /// A tool call.
    Call(Call),
}

/// What is known of a call before its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Counts the reply's calls from zero.
    pub index: usize,
    /// Nine letters and digits, which every template accepts when the call is replayed.
    pub id: String,
    /// The tool.
    pub name: String,
    /// Whether the tool takes free text, so that the arguments are that text and not JSON.
    pub free_text: bool,
}

/// Whole characters, and the tokens since the last delta.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// Never part of a stop string that ends the reply.
    pub text: String,
    /// Several, if some had to wait for the rest of a character, a stop string or a marker.
    pub steps: Vec<OutputToken>,
}

/// One token.
#[derive(Clone, Debug)]
pub struct OutputToken {
    /// Its id.
    pub token: Token,
    /// Present if they were asked for, except on a prompt's first token.
    pub logprobs: Option<Logprobs>,
    /// The characters before it, counted from the start of the first delta.
    pub offset: usize,
}

/// How a reply ended.
#[derive(Clone, Debug)]
pub struct End {
    /// Why.
    pub finish: Finish,
    /// The stop string that ended it, if one did.
    pub stop: Option<String>,
    /// The last tokens, which gave no text: a stop token, markup, or those of a stop string.
    pub steps: Vec<OutputToken>,
    /// Its counts and timings.
    pub usage: Usage,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model sampled one of its stop tokens.
    StopToken,
    /// The text reached one of the request's stop strings.
    StopString,
    /// It reached its token limit or the end of the context.
    Length,
    /// The model ended its turn after one or more complete calls.
    ToolCalls,
    /// See [`Reply::cancel`](crate::Reply::cancel).
    Cancelled,
}

/// A reply's counts and timings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// Those of them that were not computed again.
    pub cached_tokens: usize,
    /// One for each generated [`OutputToken`].
    pub completion_tokens: usize,
    /// Those of them that reasoning took, with its markers.
    pub reasoning_tokens: usize,
    /// Tokens that were guessed ahead.
    pub drafted_tokens: usize,
    /// Those of them that the model sampled too.
    pub accepted_tokens: usize,
    /// From leaving the queue to the first token.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub completion_time: Duration,
}

//! The memory that a request's replies take on the host, beside their streams' state.
//!
//! A lone reply without log-probabilities or a grammar takes far less than its state, and is left to the margin.

use dalsegno_runtime::Job;

use crate::generation::Ask;
use crate::pool::Want;

/// A token that waits for its reader, in a list that doubles.
const STEP_BYTES: usize = 256;
/// One log-probability: as the engine gives it, as text in the chunk of an echo, and in a response's copies of its tree.
const ENTRY_BYTES: usize = 8;
const TEXT_BYTES: usize = 96;
const TREE_BYTES: usize = 6 << 10;

/// What the jobs of `ask` need if no reply is longer than `most` tokens.
pub fn want(ask: &Ask, jobs: &[Job], most: usize) -> Want {
    let grammars: usize = jobs.iter().map(|job| job.grammar_bytes() * (1 + ask.choices)).sum();
    let tokens = jobs.iter().map(|job| job.prompt_tokens() + job.max_tokens().min(most)).max().unwrap_or(0);
    Want { tokens, replies: grammars + step_bytes(ask, jobs, most) }
}

/// The part of that which grows with their length.
pub fn step_bytes(ask: &Ask, jobs: &[Job], most: usize) -> usize {
    let entries = ask.options.logprobs.map_or(0, |alternatives| 1 + alternatives);
    if entries == 0 && jobs.len() * ask.choices == 1 {
        return 0;
    }
    let generated = STEP_BYTES + entries * if ask.keeps_trees { TREE_BYTES } else { ENTRY_BYTES };
    let echoed = if ask.options.echo { generated + entries * TEXT_BYTES } else { 0 };
    let one = |job: &Job| job.prompt_tokens() * echoed + job.max_tokens().min(most) * generated;
    jobs.iter().map(one).sum::<usize>() * ask.choices
}

//! Everything that a reply said about each position, and how two such records differ.

use crate::{EngineError, Event, Logprobs, Reply, Request, Token};

type Entry = (Token, Logprobs);

/// The tokens and log-probabilities of consecutive positions.
pub(super) struct Transcript {
    start: usize,
    entries: Vec<Entry>,
}

/// How far apart two transcripts put the log-probabilities of the same tokens.
pub(super) struct Distance {
    pub(super) count: usize,
    /// The standard deviation of the first transcript's log-probabilities.
    pub(super) spread: f64,
    pub(super) mean: f64,
    /// The difference at the percentile that was asked for.
    pub(super) high: f64,
    pub(super) high_position: usize,
}

impl Transcript {
    /// Reads a reply to its end. The request must ask for log-probabilities.
    pub(super) fn read(request: &Request, reply: Reply) -> Result<Self, EngineError> {
        let mut entries = Vec::new();
        for event in reply {
            match event? {
                Event::PromptLogprobs(scores) => entries.extend(request.prompt[1..].iter().copied().zip(scores)),
                Event::Token { token, logprobs, .. } => entries.extend(logprobs.map(|logprobs| (token, logprobs))),
                Event::End { .. } => {}
            }
        }
        Ok(Self { start: if request.prompt_logprobs.is_some() { 1 } else { request.prompt.len() }, entries })
    }

    /// Its tokens from `position` on.
    pub(super) fn tokens_from(&self, position: usize) -> impl Iterator<Item = Token> {
        self.entries[position - self.start..].iter().map(|&(token, _)| token)
    }

    /// The first of its positions at which `other` does not have the same bits, in words.
    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        self.beside(other).find_map(|(position, (token, ours), theirs)| {
            let what = match theirs {
                None => "it is missing".to_owned(),
                Some((other, _)) if other != token => format!("token {token} became {other}"),
                Some((_, theirs)) if theirs.chosen.to_bits() != ours.chosen.to_bits() => {
                    format!("log-probability {} became {}", ours.chosen, theirs.chosen)
                }
                Some((_, theirs)) if !top_bits(theirs).eq(top_bits(ours)) => {
                    format!("alternatives {:?} became {:?}", ours.top, theirs.top)
                }
                Some(_) => return None,
            };
            Some(format!("at position {position}: {what}"))
        })
    }

    /// Gaps past the percentile are left out. A position that `other` lacks is infinitely far.
    pub(super) fn distance(&self, other: &Self, percentile: usize) -> Distance {
        let count = self.entries.len();
        let values = || self.entries.iter().map(|(_, logprobs)| f64::from(logprobs.chosen));
        let centre = values().sum::<f64>() / count as f64;
        let spread = (values().map(|value| (value - centre).powi(2)).sum::<f64>() / count as f64).sqrt();
        let mut gaps = Vec::new();
        for (position, (_, ours), theirs) in self.beside(other) {
            let gap = theirs.map_or(f64::INFINITY, |(_, theirs)| f64::from(ours.chosen - theirs.chosen).abs());
            gaps.push((gap, position));
        }
        gaps.sort_by(|a, b| a.0.total_cmp(&b.0));
        gaps.truncate(count.saturating_sub(1) * percentile / 100 + 1);
        let mean = gaps.iter().map(|(gap, _)| gap).sum::<f64>() / gaps.len() as f64;
        let (high, high_position) = gaps.last().copied().unwrap_or_default();
        Distance { count, spread, mean, high, high_position }
    }

    /// Each of its positions, with its own entry and that of `other`.
    fn beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (usize, &'a Entry, Option<&'a Entry>)> {
        (self.start..).zip(&self.entries).map(|(position, ours)| {
            (position, ours, position.checked_sub(other.start).and_then(|index| other.entries.get(index)))
        })
    }
}

fn top_bits(logprobs: &Logprobs) -> impl Iterator<Item = (Token, u32)> {
    logprobs.top.iter().map(|&(token, logprob)| (token, logprob.to_bits()))
}

//! The last minutes, second by second, so that a dashboard has a history as soon as it opens.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::record::RequestRecord;
use super::totals::Counts;
use crate::clock::unix_seconds;

pub const PERIOD: Duration = Duration::from_secs(1);
const KEPT: usize = 300;

#[derive(Clone, Serialize)]
pub struct RateSample {
    time: f64,
    /// Tokens a second since the sample before: computed ones of prompts, and generated ones.
    prefill_rate: f64,
    decode_rate: f64,
    running_streams: usize,
    waiting_streams: usize,
}

#[derive(Default)]
pub struct RateSamples {
    /// Oldest first.
    pub kept: VecDeque<RateSample>,
    /// The time of the last one, and the computed and generated tokens by then.
    last: Option<(Instant, [f64; 2])>,
}

impl RateSamples {
    pub fn take(&mut self, ended: Counts, running: &[RequestRecord]) {
        let mut all = running.iter().fold(ended, |sum, record| sum.plus(&Counts::of(record)));
        let tokens = ["computed_tokens", "completion_tokens"].map(|name| all.named(name).map_or(0.0, |sum| *sum));
        let Some((then, before)) = self.last.replace((Instant::now(), tokens)) else { return };
        // A count falls back when a reply is cut at a stop string that the engine had passed.
        let rate = |index: usize| (tokens[index] - before[index]).max(0.0) / then.elapsed().as_secs_f64();
        if self.kept.len() == KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back(RateSample {
            time: unix_seconds(),
            prefill_rate: rate(0),
            decode_rate: rate(1),
            running_streams: running.iter().map(|record| record.running_streams).sum(),
            waiting_streams: running.iter().map(|record| record.waiting_streams).sum(),
        });
    }
}

//! Continuous batching: which windows make up the next batch, and who holds the pages.
//!
//! The same calls give the same batches, except that a stream whose mask is late sits out. Running streams are older
//! than waiting ones, and a stream only ever loses its pages to an older one, so the oldest always ends.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dalsegno_plan::{Backend, BackendError, Limits, PAGE_TOKENS};

use crate::stream::Stream;
use crate::{EngineError, Options};

/// Short prompts go first, except in one of this many steps, so that they cannot starve a long one.
const OLDEST_FIRST_PERIOD: u64 = 4;

/// How long a batch waits for its masks, all told, once the forward pass has been handed over.
const MASK_PATIENCE: Duration = Duration::from_millis(1);

/// What a model on a back end has room for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) vocabulary: usize,
    /// Tokens in one stream. They always fit in the pages.
    pub(crate) context: usize,
    /// Streams that run at once. One row of each always fits in a batch.
    pub(crate) streams: usize,
    /// Pages of each pool that fit beside a state slot for every stream.
    pub(crate) pages: usize,
    pub(crate) limits: Limits,
}

impl Capacity {
    pub(crate) fn new(options: &Options, backend: &dyn Backend) -> Self {
        let (limits, layout) = (backend.limits(), backend.layout());
        let slots = (limits.bytes / 2).checked_div(layout.state_bytes()).unwrap_or(usize::MAX);
        let streams = options.max_streams.min(limits.rows).min(limits.outputs).min(slots).max(1);
        let pages = limits.bytes.saturating_sub(streams * layout.state_bytes()) / layout.page_bytes().max(1);
        Self {
            vocabulary: options.vocabulary,
            context: options.context.min(pages.saturating_mul(PAGE_TOKENS)),
            streams,
            pages,
            limits,
        }
    }
}

/// What one step ran.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub(crate) rows: usize,
    pub(crate) windows: usize,
    /// Windows that held only a stream's newest token.
    pub(crate) decoded: usize,
    /// Streams that lost computed positions to make room.
    pub(crate) paused: usize,
}

pub(crate) struct Scheduler<'a> {
    backend: &'a mut dyn Backend,
    capacity: Capacity,
    /// Oldest first.
    running: Vec<Stream>,
    /// Oldest first, so paused streams lead.
    waiting: VecDeque<Stream>,
    held_pages: usize,
    /// The pages to count on: fewer than the limit from when the back end refuses one until a stream ends.
    usable_pages: usize,
    steps: u64,
}

impl<'a> Scheduler<'a> {
    pub(crate) fn new(backend: &'a mut dyn Backend, capacity: Capacity) -> Self {
        let usable_pages = capacity.pages;
        Self { backend, capacity, running: Vec::new(), waiting: VecDeque::new(), held_pages: 0, usable_pages, steps: 0 }
    }

    pub(crate) fn add(&mut self, stream: Stream) {
        self.waiting.push_back(stream);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Runs one batch. Given how many streams are decoding, `prompt_rows` says how many rows prompts may add.
    pub(crate) fn step(&mut self, prompt_rows: impl Fn(usize) -> usize) -> Result<Step, BackendError> {
        self.resume();
        self.retire();
        self.admit();
        let mut shares = self.share_rows(prompt_rows);
        let paused = self.take_pages(&shares);
        shares.truncate(self.running.len());
        let step = self.run(&shares)?;
        self.retire();
        self.steps += 1;
        Ok(Step { paused, ..step })
    }

    /// Ends every stream with `error`, without another call to the back end.
    pub(crate) fn abort(self, error: &EngineError) {
        for mut stream in self.running.into_iter().chain(self.waiting) {
            stream.fail(error.clone());
        }
    }

    /// Lets parked streams draw. If no other stream could run, it waits a moment for their masks.
    fn resume(&mut self) {
        let patience = if self.running.iter().all(Stream::is_parked) { MASK_PATIENCE } else { Duration::ZERO };
        let deadline = Instant::now() + patience;
        self.running.iter_mut().for_each(|stream| stream.resume(deadline));
    }

    /// Drops the streams that have ended or been cancelled.
    fn retire(&mut self) {
        self.waiting.retain(|stream| !stream.is_over());
        while let Some(index) = self.running.iter().position(Stream::is_over) {
            self.evict(index);
            self.usable_pages = self.capacity.pages;
        }
    }

    /// Starts waiting streams in order, while the tokens known so far all fit. Those of a stream that was just paused
    /// do not, so it waits for another to end instead of being computed and paused over and over.
    fn admit(&mut self) {
        let demand = |stream: &Stream| stream.pages_for(stream.pending());
        let mut wanted: usize = self.running.iter().map(demand).sum();
        while self.running.len() < self.capacity.streams {
            let fits = |next: &mut Stream| self.running.is_empty() || wanted + demand(next) <= self.usable_pages;
            let Some(mut stream) = self.waiting.pop_front_if(fits) else { break };
            wanted += demand(&stream);
            stream.start(self.capacity.vocabulary);
            self.running.push(stream);
        }
    }

    /// The rows of each running stream in the next batch: one for each that decodes, then chunks of prompts.
    fn share_rows(&self, prompt_rows: impl Fn(usize) -> usize) -> Vec<usize> {
        let mut shares: Vec<usize> = self.running.iter().map(|stream| usize::from(stream.is_decoding())).collect();
        let decoding = shares.iter().sum();
        // A short prompt's first token waits for the whole step too, so it keeps the step as brief as decoding would.
        let shortest = self.running.iter().map(Stream::pending).filter(|&rows| rows > 0).min().unwrap_or(0);
        let wanted =
            if decoding == 0 { shortest.max(prompt_rows(1)).min(prompt_rows(0)) } else { prompt_rows(decoding) };
        let mut rows = wanted.min(self.capacity.limits.rows - decoding);
        let mut outputs = self.capacity.limits.outputs - decoding;

        let mut prefilling: Vec<usize> = (0..shares.len()).filter(|&index| shares[index] == 0).collect();
        if !self.steps.is_multiple_of(OLDEST_FIRST_PERIOD) {
            prefilling.sort_by_key(|&index| self.running[index].pending());
        }
        for index in prefilling {
            let stream = &self.running[index];
            shares[index] = stream.rows_within(outputs).min(rows);
            rows -= shares[index];
            outputs -= stream.outputs(shares[index]);
        }
        shares
    }

    /// Gives each stream the pages for its share, pausing the newest while there are none. Returns how many lost work.
    fn take_pages(&mut self, shares: &[usize]) -> usize {
        let mut paused = 0;
        for (index, &rows) in shares.iter().enumerate() {
            while self.running.get(index).is_some_and(|stream| stream.pages < stream.pages_for(rows)) {
                let stream = &mut self.running[index];
                if self.held_pages < self.usable_pages
                    && stream.holding.extend(self.backend, (stream.pages + 1) * PAGE_TOKENS)
                {
                    self.held_pages += 1;
                    stream.pages += 1;
                    continue;
                }
                let newest = self.running.len() - 1;
                let tokens = self.running[newest].pages * PAGE_TOKENS;
                self.usable_pages = if newest == 0 { self.capacity.pages } else { self.held_pages };
                let mut stream = self.evict(newest);
                if newest == 0 {
                    stream.fail(EngineError::OutOfMemory { tokens });
                } else {
                    paused += usize::from(tokens > 0);
                    self.waiting.push_front(stream);
                }
            }
        }
        paused
    }

    /// Takes a stream out of the running ones and frees its pages.
    fn evict(&mut self, index: usize) -> Stream {
        let mut stream = self.running.remove(index);
        self.held_pages -= stream.pages;
        stream.forget().release(self.backend);
        stream
    }

    fn run(&mut self, shares: &[usize]) -> Result<Step, BackendError> {
        let windows: Vec<_> = batch(&self.running, shares).map(|(stream, &rows)| stream.window(rows)).collect();
        if windows.is_empty() {
            return Ok(Step::default());
        }
        self.backend.forward(&windows)?;
        let decoded = batch(&self.running, shares).filter(|(stream, _)| stream.is_decoding()).count();
        let step = Step { rows: shares.iter().sum(), windows: windows.len(), decoded, paused: 0 };
        self.await_masks(shares)?;
        let picks: Vec<_> = batch(&self.running, shares).flat_map(|(stream, &rows)| stream.picks(rows)).collect();
        let results = self.backend.sample(&picks)?;
        if results.len() != picks.len() {
            return Err(BackendError::Device(format!("{} picks gave {} results", picks.len(), results.len())));
        }
        let mut results = results.into_iter();
        for (stream, &rows) in self.running.iter_mut().zip(shares) {
            stream.advance(rows, &mut results);
        }
        Ok(step)
    }

    /// Waits briefly for the masks of the batch that is running, and parks the streams whose masks do not come.
    fn await_masks(&mut self, shares: &[usize]) -> Result<(), BackendError> {
        let deadline = Instant::now() + MASK_PATIENCE;
        let mut outputs = 0;
        for (stream, &rows) in self.running.iter_mut().zip(shares).filter(|&(_, &rows)| rows > 0) {
            outputs += stream.outputs(rows);
            if stream.is_mask_late(rows, deadline) {
                // Fetching the logits waits for the device, which gives the mask more time.
                let logits = self.backend.logits(outputs - 1)?;
                if stream.is_mask_late(rows, deadline) {
                    stream.park(logits);
                }
            }
        }
        Ok(())
    }
}

/// The streams that have a share of rows.
fn batch<'a>(streams: &'a [Stream], shares: &'a [usize]) -> impl Iterator<Item = (&'a Stream, &'a usize)> {
    streams.iter().zip(shares).filter(|&(_, &rows)| rows > 0)
}

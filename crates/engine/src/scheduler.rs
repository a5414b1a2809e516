//! Continuous batching: which windows make up the next batch, and which streams have room to run.
//!
//! The same calls give the same batches, except that a stream sits out while its mask or its cached state is on its
//! way. Running streams are older than waiting ones, and a stream only ever loses its memory to an older one, so the
//! oldest always ends. The cache owns that memory; the scheduler knows only bytes and positions.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use dalsegno_cache::Cache;
use dalsegno_plan::BackendError;

use crate::EngineError;
use crate::capacity::Capacity;
use crate::sharing::Sharing;
use crate::stream::Stream;

/// Short prompts go first, except in one of this many steps, so that they cannot starve a long one.
const OLDEST_FIRST_PERIOD: u64 = 4;

/// How long a batch waits for its masks, all told, once the forward pass has been handed over.
const MASK_PATIENCE: Duration = Duration::from_millis(1);

/// How long a step spends on copying cached state to the device while streams decode.
const RESTORE_SLICE: Duration = Duration::from_millis(10);
/// The same while none does. Only then does it wait for the disk.
const RESTORE_PATIENCE: Duration = Duration::from_millis(100);

/// What one step ran.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub(crate) rows: usize,
    pub(crate) windows: usize,
    /// Windows that held only a stream's newest token.
    pub(crate) decoded: usize,
    /// Streams that gave up computed positions to make room.
    pub(crate) paused: usize,
    /// How long the batch took.
    pub(crate) elapsed: Duration,
}

pub(crate) struct Scheduler<'a> {
    pub(crate) cache: Cache<'a>,
    pub(crate) capacity: Capacity,
    /// Oldest first.
    pub(crate) running: Vec<Stream>,
    /// Oldest first, so paused streams lead.
    pub(crate) waiting: VecDeque<Stream>,
    /// From when memory runs out until a stream ends. Nothing starts meanwhile, or it would be paused over and over.
    pub(crate) crowded: bool,
    admitted: u64,
    steps: u64,
}

impl<'a> Scheduler<'a> {
    pub(crate) fn new(cache: Cache<'a>, capacity: Capacity) -> Self {
        Self { cache, capacity, running: Vec::new(), waiting: VecDeque::new(), crowded: false, admitted: 0, steps: 0 }
    }

    pub(crate) fn add(&mut self, stream: Stream) {
        self.waiting.push_back(stream);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Runs one batch. Given how many streams are decoding, `prompt_rows` says how many rows prompts may add.
    pub(crate) fn step(&mut self, prompt_rows: impl Fn(usize) -> usize) -> Result<Step, BackendError> {
        self.unpark();
        self.retire();
        self.admit();
        self.restore()?;
        let mut shares = self.share_rows(prompt_rows);
        let paused = self.reserve(&shares)?;
        shares.truncate(self.running.len());
        let step = self.run(&shares)?;
        self.retire();
        self.cache.save_after(step.elapsed, step.decoded > 0)?;
        self.steps += 1;
        Ok(Step { paused, ..step })
    }

    /// Ends every stream with [`EngineError::Stopped`], and leaves what they computed in the cache.
    pub(crate) fn stop(&mut self) {
        self.waiting.clear();
        self.running.drain(..).for_each(|mut stream| stream.vacate(&mut self.cache));
    }

    /// Ends every stream with `error`, without another call to the back end.
    pub(crate) fn abort(self, error: &EngineError) {
        for mut stream in self.running.into_iter().chain(self.waiting) {
            stream.fail(error.clone());
        }
    }

    /// Lets parked streams draw. If no other stream could run, it waits a moment for their masks.
    fn unpark(&mut self) {
        let patience = if self.running.iter().all(Stream::is_parked) { MASK_PATIENCE } else { Duration::ZERO };
        let deadline = Instant::now() + patience;
        self.running.iter_mut().for_each(|stream| stream.resume(deadline));
    }

    /// Drops the streams that have ended or been cancelled.
    pub(crate) fn retire(&mut self) {
        self.waiting.retain(|stream| !stream.is_over());
        for mut stream in self.running.extract_if(.., |stream| stream.is_over()) {
            stream.vacate(&mut self.cache);
            self.crowded = false;
        }
    }

    /// Starts waiting streams in order, while the tokens known so far all fit.
    fn admit(&mut self) {
        let capacity = &self.capacity;
        let lacks = |stream: &Stream| {
            let shared = if stream.lease.is_resuming() { capacity.shared_bytes(stream.sharing.common) } else { 0 };
            capacity.bytes(stream.known_rows()).saturating_sub(stream.lease.bytes() + shared)
        };
        while self.running.len() < capacity.streams
            && (self.running.is_empty() || !self.crowded)
            && let Some(next) = self.waiting.front()
        {
            let common = self.running.iter().map(|other| next.common_with(other)).max().unwrap_or(0);
            let wanted = self.cache.held_bytes() + self.running.iter().map(lacks).sum::<usize>();
            let fits = wanted + lacks(next) - capacity.shared_bytes(common) <= capacity.limits.bytes;
            let Some(mut stream) = self.waiting.pop_front_if(|_| fits || self.running.is_empty()) else { break };
            self.admitted += 1;
            stream.sharing = Sharing::new(self.admitted, common);
            stream.start(capacity.vocabulary, &mut self.cache);
            self.running.push(stream);
        }
    }

    /// Moves new streams past what the cache has, or what an older stream is about to compute.
    fn restore(&mut self) -> Result<(), BackendError> {
        let is_patient = !self.running.iter().any(Stream::is_decoding);
        let deadline = Instant::now() + if is_patient { RESTORE_PATIENCE } else { RESTORE_SLICE };
        loop {
            for index in 0..self.running.len() {
                if let [older @ .., stream] = &mut self.running[..=index]
                    && stream.lease.is_resuming()
                    && !stream.follows(older)
                {
                    stream.restore(&mut self.cache, deadline)?;
                }
            }
            let is_awaited = |stream: &Stream| stream.lease.is_resuming() && !stream.is_following();
            let could_start = |stream: &Stream| stream.is_fresh() && !stream.lease.is_resuming();
            let left = deadline.saturating_duration_since(Instant::now());
            if !is_patient
                || left.is_zero()
                || !self.running.iter().any(is_awaited)
                || self.running.iter().any(could_start)
            {
                break;
            }
            thread::park_timeout(left);
        }
        // What a stream is about to look for is not thrown away before it has.
        if !self.running.iter().any(|stream| stream.lease.is_resuming()) {
            self.cache.trim()?;
        }
        Ok(())
    }

    /// The rows of each running stream in the next batch: one for each that decodes, then chunks of prompts.
    fn share_rows(&self, prompt_rows: impl Fn(usize) -> usize) -> Vec<usize> {
        let mut shares: Vec<usize> = self.running.iter().map(|stream| usize::from(stream.is_decoding())).collect();
        let decoding = shares.iter().sum();
        // A first token waits for the whole step too, so one that is near keeps the step as brief as decoding would.
        let active = self.running.iter().filter(|stream| !stream.is_following() && !stream.is_parked());
        let nearest = active.map(|stream| if stream.lease.is_resuming() { 0 } else { stream.rows_to_go() }).min();
        let wanted = match decoding {
            0 => nearest.unwrap_or(0).max(prompt_rows(1)).min(prompt_rows(0)),
            _ => prompt_rows(decoding),
        };
        let mut rows = wanted.min(self.capacity.limits.rows - decoding);
        let mut outputs = self.capacity.limits.outputs - decoding;

        let mut prefilling: Vec<usize> = (0..shares.len()).filter(|&index| shares[index] == 0).collect();
        if !self.steps.is_multiple_of(OLDEST_FIRST_PERIOD) {
            prefilling.sort_by_key(|&index| self.running[index].rows_to_go());
        }
        for index in prefilling {
            let stream = &self.running[index];
            shares[index] = stream.rows_within(outputs).min(stream.lease.rows(&self.cache)).min(rows);
            rows -= shares[index];
            outputs -= stream.outputs(shares[index]);
        }
        shares
    }

    /// Gives each stream the memory for its share, pausing the newest while there is none. Returns how many of those
    /// had computed something, which stays in the cache for as long as a tier has room for it.
    fn reserve(&mut self, shares: &[usize]) -> Result<usize, BackendError> {
        let mut paused = 0;
        for (index, &rows) in shares.iter().enumerate().filter(|&(_, &rows)| rows > 0) {
            while let Some(stream) = self.running.get_mut(index)
                && !self.cache.reserve(&mut stream.lease, rows)?
                && let Some(mut newest) = self.running.pop()
            {
                let tokens = newest.lease.position();
                newest.vacate(&mut self.cache);
                self.crowded = !self.running.is_empty();
                if self.crowded {
                    paused += usize::from(tokens > 0);
                    self.waiting.push_front(newest);
                } else {
                    newest.fail(EngineError::OutOfMemory { tokens });
                }
            }
        }
        Ok(paused)
    }

    fn run(&mut self, shares: &[usize]) -> Result<Step, BackendError> {
        let windows: Vec<_> = batch(&self.running, shares).map(|(stream, &rows)| stream.window(rows)).collect();
        if windows.is_empty() {
            return Ok(Step::default());
        }
        let start = Instant::now();
        self.cache.backend().forward(&windows)?;
        let decoded = batch(&self.running, shares).filter(|(stream, _)| stream.is_decoding()).count();
        let step = Step { rows: shares.iter().sum(), windows: windows.len(), decoded, ..Step::default() };
        self.await_masks(shares)?;
        let picks: Vec<_> = batch(&self.running, shares).flat_map(|(stream, &rows)| stream.picks(rows)).collect();
        let results = self.cache.backend().sample(&picks)?;
        if results.len() != picks.len() {
            return Err(BackendError::Device(format!("{} picks gave {} results", picks.len(), results.len())));
        }
        let (mut results, elapsed) = (results.into_iter(), start.elapsed());
        for (stream, &rows) in self.running.iter_mut().zip(shares).filter(|&(_, &rows)| rows > 0) {
            stream.advance(rows, &mut results, &mut self.cache)?;
        }
        Ok(Step { elapsed, ..step })
    }

    /// Waits briefly for the masks of the batch that is running, and parks the streams whose masks do not come.
    fn await_masks(&mut self, shares: &[usize]) -> Result<(), BackendError> {
        let deadline = Instant::now() + MASK_PATIENCE;
        let mut outputs = 0;
        for (stream, &rows) in self.running.iter_mut().zip(shares).filter(|&(_, &rows)| rows > 0) {
            outputs += stream.outputs(rows);
            if stream.is_mask_late(rows, deadline) {
                // Fetching the logits waits for the device, which gives the mask more time.
                let logits = self.cache.backend().logits(outputs - 1)?;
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

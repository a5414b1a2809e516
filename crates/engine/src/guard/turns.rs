//! Busy models take turns on their device, in the order in which they ask.
//!
//! A turn lasts as long as the slowest other model's step, so a small model beside a large one gets equal time and not
//! just equal steps. A round of turns fits within the limit on stalls.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::lock;

/// The queue for one device.
#[derive(Default)]
pub struct Turns {
    queue: Mutex<Queue>,
    moved: Condvar,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    serving: u64,
    /// The length of each busy engine's latest step.
    steps: HashMap<ThreadId, Duration>,
}

/// The place in a queue of the engine whose thread made it.
pub struct Place {
    turns: Arc<Turns>,
    id: ThreadId,
    max_stall: Duration,
    step: Duration,
    /// When its turn began, while it has one.
    since: Option<Instant>,
}

impl Place {
    /// It has no turn yet.
    pub fn new(turns: Arc<Turns>, max_stall: Duration) -> Self {
        Self { turns, id: thread::current().id(), max_stall, step: Duration::ZERO, since: None }
    }

    /// Returns when the engine may take a step, with the number of busy engines.
    pub fn take_turn(&mut self) -> usize {
        let mut queue = lock(&self.turns.queue);
        queue.steps.insert(self.id, self.step);
        let slowest = queue.steps.iter().filter(|&(&id, _)| id != self.id).map(|(_, &step)| step).max();
        let slice = slowest.map(|step| step.min(self.max_stall / queue.steps.len() as u32));
        if self.since.take_if(|since| slice.is_some_and(|slice| since.elapsed() + self.step > slice)).is_some() {
            queue.serving += 1;
            self.turns.moved.notify_all();
        }
        if self.since.is_none() {
            let ticket = queue.issued;
            queue.issued += 1;
            let waited = self.turns.moved.wait_while(queue, |queue| queue.serving != ticket);
            queue = waited.unwrap_or_else(PoisonError::into_inner);
            self.since = Some(Instant::now());
        }
        queue.steps.len()
    }

    /// Notes how long the last step took.
    pub fn record(&mut self, step: Duration) {
        self.step = step;
    }

    /// Gives the device up, since the engine has nothing that it can run.
    pub(super) fn leave(&mut self) {
        if self.since.take().is_some() {
            let mut queue = lock(&self.turns.queue);
            queue.steps.remove(&self.id);
            queue.serving += 1;
            self.turns.moved.notify_all();
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}

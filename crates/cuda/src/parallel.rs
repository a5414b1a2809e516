//! Spreads the work of loading a model, or of reading from its files, over the host's cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::driver::Result;

/// The most threads that share a job.
pub fn threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(32)
}

/// Runs `job` on every item, with one `S` for each thread to reuse, and stops at the first error.
pub fn map<T: Sync, S: Default, R: Send>(items: &[T], job: impl Fn(&mut S, &T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let (mut state, mut done) = (S::default(), Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return Ok(done) };
            done.push((index, job(&mut state, item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?));
        }
    };
    let threads = threads().min(items.len());
    let shares: Result<Vec<_>> = thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        handles
            .into_iter()
            .map(|handle| handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    let mut results: Vec<_> = shares?.into_iter().flatten().collect();
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

//! Shares the host's margin among requests while they are parsed and tokenized, which takes far more than their text.
//!
//! Work that holds a place never waits for anything else, so a place always comes free.

use std::sync::{Condvar, Mutex, PoisonError};

use super::{Memory, MemoryError};

/// Work of up to this part of the margin needs no place. Eight threads of it take half, and larger work the other half.
const SMALL_SHARE: usize = 16;

/// The margin of a [`Guard`](super::Guard) on the host, less what it keeps for a GPU's compiler.
pub struct Workspace {
    margin: usize,
    limit: usize,
    taken: Mutex<usize>,
    freed: Condvar,
}

/// Held for as long as the work lasts.
pub struct Place<'a> {
    workspace: &'a Workspace,
    bytes: usize,
}

impl Workspace {
    pub(super) fn new(margin: usize, limit: usize) -> Self {
        Self { margin, limit, taken: Mutex::new(0), freed: Condvar::new() }
    }

    /// Blocks until work of `bytes` may start. What outgrows the margin runs alone, and only if the memory is free.
    pub fn enter(&self, bytes: usize) -> Result<Option<Place<'_>>, MemoryError> {
        let (half, is_small) = (self.margin / 2, bytes <= self.margin / SMALL_SHARE);
        if is_small {
            return Ok(None);
        }
        let taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.freed.wait_while(taken, |taken| *taken + bytes.min(half) > half);
        *waited.unwrap_or_else(PoisonError::into_inner) += bytes.min(half);
        let place = Place { workspace: self, bytes: bytes.min(half) };
        if bytes > self.margin {
            self.check(bytes)?;
        }
        Ok(Some(place))
    }

    /// Refuses `bytes` more if the process, as the system measures it now, has no room for them.
    pub fn check(&self, bytes: usize) -> Result<(), MemoryError> {
        let in_use = dalsegno_cpu::resident().map_or(0, |resident| resident.now);
        let terms = [("request", bytes), ("in_use", in_use)].map(|(name, bytes)| (name, Memory::Host.bytes(bytes)));
        MemoryError::check(&terms, Memory::Host.bytes(self.limit))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        // Each thread has a heap of its own, which would keep what the work freed.
        dalsegno_cpu::trim_heap();
        *self.workspace.taken.lock().unwrap_or_else(PoisonError::into_inner) -= self.bytes;
        self.workspace.freed.notify_all();
    }
}

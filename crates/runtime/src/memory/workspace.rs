//! Shares the host's margin among requests while they are parsed and tokenized, which takes far more than their text.
//!
//! Half of the margin is for large work, a quarter for small work, and a quarter for replies. Work that holds a place
//! waits for nothing else for long, so a place always comes free.

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use super::{Memory, MemoryError};

/// Work of up to this part of the margin needs no place, and is done by at most eight threads.
const SMALL_SHARE: usize = 32;
/// How long work waits for a loan: if the system says that the memory is free anyway, and if not.
const GLANCE: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(10);

/// Host memory that has been taken out of the models' room, until this is dropped.
pub type Loan = Box<dyn Send>;

/// Has caches and idle models make room for work that outgrows the margin.
pub trait Lender: Send + Sync {
    /// The most that it could ever lend.
    fn most(&self) -> usize;

    /// Blocks until `bytes` are free, or gives up after `patience`.
    fn lend(&self, bytes: usize, patience: Duration) -> Option<Loan>;
}

/// The margin of a [`Guard`](super::Guard) on the host, less what it keeps for a GPU's compiler.
pub struct Workspace {
    margin: usize,
    limit: usize,
    taken: Mutex<usize>,
    freed: Condvar,
    lender: OnceLock<Box<dyn Lender>>,
}

/// Held for as long as the work lasts.
pub struct Place<'a> {
    workspace: &'a Workspace,
    bytes: usize,
    _loan: Option<Loan>,
}

impl Workspace {
    pub(super) fn new(margin: usize, limit: usize) -> Self {
        Self { margin, limit, taken: Mutex::new(0), freed: Condvar::new(), lender: OnceLock::new() }
    }

    /// Only the first call counts.
    pub fn set_lender(&self, lender: impl Lender + 'static) {
        self.lender.get_or_init(|| Box::new(lender));
    }

    /// What replies may take together before they need room of their own.
    pub fn reply_bytes(&self) -> usize {
        self.margin / 4
    }

    /// Blocks until work of `bytes` may start. What outgrows its half of the margin runs alone, and borrows the rest.
    /// `beside` is what the model takes that has to stay for it.
    pub fn enter(&self, bytes: usize, beside: usize) -> Result<Option<Place<'_>>, MemoryError> {
        if bytes <= self.margin / SMALL_SHARE {
            return Ok(None);
        }
        let half = self.margin / 2;
        let taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.freed.wait_while(taken, |taken| *taken + bytes.min(half) > half);
        *waited.unwrap_or_else(PoisonError::into_inner) += bytes.min(half);
        let mut place = Place { workspace: self, bytes: bytes.min(half), _loan: None };
        if bytes > half {
            place._loan = self.borrow(bytes, bytes - half, beside)?;
        }
        Ok(Some(place))
    }

    /// Makes room for `bytes` that are held outside any place, if the process has none now. It may block.
    pub fn make_room(&self, bytes: usize) -> Result<Option<Loan>, MemoryError> {
        self.check(bytes).map(|()| None).or_else(|_| self.borrow(bytes, bytes, 0))
    }

    /// Refuses work of `bytes` that [`Workspace::enter`] could never let in.
    pub fn foresee(&self, bytes: usize) -> Result<(), MemoryError> {
        self.willing_lender(bytes.saturating_sub(self.margin / 2), 0).map_or_else(|| self.check(bytes), |_| Ok(()))
    }

    fn willing_lender(&self, bytes: usize, beside: usize) -> Option<&dyn Lender> {
        self.lender.get().map(|lender| &**lender).filter(|lender| bytes.saturating_add(beside) <= lender.most())
    }

    /// A loan of what `lacks`. Without one the work still goes ahead if the system says that its `bytes` are free.
    fn borrow(&self, bytes: usize, lacks: usize, beside: usize) -> Result<Option<Loan>, MemoryError> {
        let Some(lender) = self.willing_lender(lacks, beside) else { return self.check(bytes).map(|()| None) };
        match lender.lend(lacks, if self.check(bytes).is_ok() { GLANCE } else { PATIENCE }) {
            None => self.check(bytes).map(|()| None).map_err(|error| MemoryError { is_passing: true, ..error }),
            loan => Ok(loan),
        }
    }

    /// Refuses `bytes` more if the process, as the system measures it now, has no room for them.
    fn check(&self, bytes: usize) -> Result<(), MemoryError> {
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

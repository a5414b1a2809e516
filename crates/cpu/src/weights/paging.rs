//! Routed experts that lie in a mapped file, of which only so many bytes are resident.
//!
//! Matrices are read in as a product is about to need them, and the least recently used ones are unmapped to make
//! room. The system may still have those in its file cache. None of this can change what a product reads.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use memmap2::{Advice, Mmap, UncheckedAdvice};

/// The system reads no further ahead than this for one piece of advice.
const ADVICE_BYTES: usize = 128 << 10;
/// A fault also maps the cached pages around it, within this.
const NEIGHBOURHOOD: usize = 64 << 10;

/// How to run a model whose experts do not fit in memory.
#[derive(Clone, Debug)]
pub struct Paging {
    /// Where the repacked experts are kept, in a file for each model.
    pub folder: PathBuf,
    /// Bytes of them that stay in memory. One expert always does.
    pub resident: usize,
}

pub struct Pager {
    pub map: Mmap,
    pub budget: usize,
    resident: Mutex<Resident>,
}

#[derive(Default)]
struct Resident {
    bytes: usize,
    clock: u64,
    by_use: BTreeMap<u64, Range<usize>>,
    /// By where a matrix starts.
    last_use: HashMap<usize, u64>,
}

impl Pager {
    pub fn new(map: Mmap, budget: usize) -> Self {
        Self { map, budget, resident: Mutex::default() }
    }

    /// Starts to read these matrices, and makes room for them. Advice that the system refuses only costs time.
    pub fn admit(&self, extents: impl Iterator<Item = Range<usize>>) {
        let resident = &mut *self.resident.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = ..=resident.clock;
        for extent in extents {
            resident.clock += 1;
            match resident.last_use.insert(extent.start, resident.clock) {
                Some(used) => drop(resident.by_use.remove(&used)),
                None => {
                    resident.bytes += extent.len();
                    for start in extent.clone().step_by(ADVICE_BYTES) {
                        let _ = self.map.advise_range(Advice::WillNeed, start, ADVICE_BYTES.min(extent.end - start));
                    }
                }
            }
            resident.by_use.insert(resident.clock, extent);
        }
        while resident.bytes > self.budget
            && let Some(oldest) = resident.by_use.first_entry().filter(|entry| earlier.contains(entry.key()))
        {
            let extent = oldest.remove();
            resident.last_use.remove(&extent.start);
            resident.bytes -= extent.len();
            let start = extent.start / NEIGHBOURHOOD * NEIGHBOURHOOD;
            let end = extent.end.next_multiple_of(NEIGHBOURHOOD).min(self.map.len());
            // SAFETY: the mapping is of a file that never changes, so these pages read the same when they come back.
            let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

//! The pages of keys and values. Each is a mapping of its own, so memory follows use in both directions.
//!
//! A page holds its layers in order, and a layer its heads. A head is f16 keys as `[element][token]`, so that a lane
//! is a key, and then f16 values as `[token][element]`, so that a lane is an element of the result.

use dalsegno_plan::{KvId, KvLayer, PageId, Plan};
use memmap2::MmapRaw;

use crate::machine;

/// Freed pages stay mapped up to this many bytes, which spares short requests their page faults.
const RESERVE_BYTES: usize = 24 << 20;

pub struct Pages {
    /// Each layer, and where in a page it starts.
    layers: Vec<(KvLayer, usize)>,
    bytes: usize,
    limit: usize,
    /// Indexed by [`PageId`].
    taken: Vec<Option<MmapRaw>>,
    vacant: Vec<PageId>,
    reserve: Vec<MmapRaw>,
}

impl Pages {
    pub fn new(plan: &Plan, limit: usize) -> Self {
        let mut bytes = 0;
        let mut layers = Vec::new();
        for layer in &plan.kv_layers {
            layers.push((*layer, bytes));
            bytes += layer.page_bytes();
        }
        Self { layers, bytes, limit, taken: Vec::new(), vacant: Vec::new(), reserve: Vec::new() }
    }

    pub fn take(&mut self) -> Option<PageId> {
        if self.taken.len() - self.vacant.len() == self.limit {
            return None;
        }
        let memory = self.reserve.pop().or_else(|| machine::map(self.bytes).ok().map(MmapRaw::from))?;
        let page = self.vacant.pop().unwrap_or_else(|| {
            self.taken.push(None);
            PageId(self.taken.len() as u32 - 1)
        });
        self.taken[page.0 as usize] = Some(memory);
        Some(page)
    }

    pub fn free(&mut self, page: PageId) {
        if let Some(memory) = self.taken.get_mut(page.0 as usize).and_then(Option::take) {
            self.vacant.push(page);
            if (self.reserve.len() + 1) * self.bytes <= RESERVE_BYTES {
                self.reserve.push(memory);
            }
        }
    }

    pub fn is_taken(&self, page: PageId) -> bool {
        matches!(self.taken.get(page.0 as usize), Some(Some(_)))
    }

    pub fn layer(&self, kv: KvId) -> KvLayer {
        self.layers[kv.0].0
    }

    /// Where one head's keys and its values start. Each is `PAGE_TOKENS * head_size` f16.
    #[inline(always)]
    pub fn head(&self, page: PageId, kv: KvId, head: usize) -> [*mut u16; 2] {
        let (layer, start) = self.layers[kv.0];
        assert!(head < layer.heads);
        let half = dalsegno_plan::PAGE_TOKENS * layer.head_size;
        let memory = self.taken[page.0 as usize].as_ref().expect("a batch names only pages that are taken");
        let keys = memory.as_mut_ptr().wrapping_add(start).cast::<u16>().wrapping_add(head * 2 * half);
        [keys, keys.wrapping_add(half)]
    }
}

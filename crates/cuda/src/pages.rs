//! Pages in device memory, allocated a slab at a time as streams need them.

use std::sync::Arc;

use dalsegno_plan::PageId;

use crate::driver::{Address, Context, Memory};

/// Allocations are slow and are rounded up, so small pages are allocated together.
const SLAB_BYTES: usize = 64 << 20;

pub struct Pages {
    context: Arc<Context>,
    page_bytes: usize,
    limit: usize,
    slabs: Vec<Memory>,
    addresses: Vec<Address>,
    free: Vec<PageId>,
}

impl Pages {
    pub fn new(context: &Arc<Context>, page_bytes: usize, limit: usize) -> Self {
        Self { context: context.clone(), page_bytes, limit, slabs: Vec::new(), addresses: Vec::new(), free: Vec::new() }
    }

    pub fn address(&self, page: PageId) -> Address {
        self.addresses[page.0 as usize]
    }

    pub fn take(&mut self) -> Option<PageId> {
        if self.free.is_empty() && self.addresses.len() < self.limit {
            let first = self.addresses.len();
            let count = SLAB_BYTES.div_ceil(self.page_bytes).min(self.limit - first);
            self.context.enter().ok()?;
            let slab = Memory::new(&self.context, count * self.page_bytes).ok()?;
            self.addresses.extend((0..count).map(|index| slab.address + (index * self.page_bytes) as Address));
            self.free.extend((first..first + count).rev().map(|index| PageId(index as u32)));
            self.slabs.push(slab);
        }
        self.free.pop()
    }

    pub fn give_back(&mut self, page: PageId) {
        self.free.push(page);
    }
}

//! Pages and state slots. Each is a mapping of its own, so memory follows use in both directions.
//!
//! A page holds its pool's layers in order, and a layer its heads. A head is f16 keys as `[element][token]`, so that a
//! lane is a key, and then f16 values as `[token][element]`, so that a lane is an element of the result. Latents
//! are f16 as `[latent][element]`. [`coded`](crate::kernels::coded) gives the order of quantized heads.

use std::collections::HashSet;
use std::mem;

use dalsegno_plan::{
    BackendError, KvId, KvLayer, KvPlace, LatentId, LatentLayer, Layout, PAGE_TOKENS, PageId, Plan, Segment,
};
use half::f16;
use memmap2::MmapRaw;

use crate::kernels::coded::Head;
use crate::machine;

/// Freed pages stay mapped up to this many bytes, which spares short requests their page faults.
const RESERVE_BYTES: usize = 24 << 20;

/// A page or a state slot. The two share their numbers.
struct Entry {
    /// `None` for a state slot.
    pool: Option<usize>,
    memory: MmapRaw,
    /// Whether it was filled from elsewhere, and so may end in another stream's rows.
    is_copy: bool,
}

pub struct Store {
    pub layout: Layout,
    /// Bits in a code of a key or value, if they are quantized.
    pub code_bits: Option<usize>,
    layers: Vec<(KvLayer, KvPlace)>,
    latent_layers: Vec<(LatentLayer, KvPlace)>,
    /// Bytes that what is taken and the reserve may have between them.
    limit: usize,
    taken_bytes: usize,
    taken: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    reserve: Vec<MmapRaw>,
    reserve_bytes: usize,
}

impl Store {
    pub fn new(plan: &Plan, limit: usize) -> Self {
        let layers = plan.kv_layers.iter().enumerate().map(|(kv, &layer)| (layer, plan.kv_place(KvId(kv)))).collect();
        let latent_layers =
            (0..plan.latent_layers.len()).map(LatentId).map(|id| (plan[id], plan.latent_place(id))).collect();
        Self {
            layout: plan.layout(),
            code_bits: plan.kv_type.code_bits(),
            layers,
            latent_layers,
            limit,
            taken_bytes: 0,
            taken: Default::default(),
            vacant: Default::default(),
            reserve: Default::default(),
            reserve_bytes: 0,
        }
    }

    /// Zeroed memory for a page of a pool, or else for a state slot.
    pub fn take(&mut self, pool: Option<usize>) -> Option<u32> {
        let bytes = pool.map_or(self.layout.state_bytes(), |pool| self.layout.pools[pool].page_bytes);
        let taken_bytes = Some(self.taken_bytes + bytes).filter(|&sum| bytes > 0 && sum <= self.limit)?;
        let memory = match self.reserve.iter().rposition(|memory| memory.len() == bytes) {
            Some(index) => {
                let memory = self.reserve.swap_remove(index);
                self.reserve_bytes -= bytes;
                // SAFETY: the mapping has this length, and nothing else refers to it.
                unsafe { memory.as_mut_ptr().write_bytes(0, bytes) };
                memory
            }
            None => machine::map_resident(bytes).ok()?.into(),
        };
        let number = self.vacant.pop().unwrap_or_else(|| {
            self.taken.push(None);
            self.taken.len() as u32 - 1
        });
        (self.taken_bytes, self.taken[number as usize]) = (taken_bytes, Some(Entry { pool, memory, is_copy: false }));
        self.confine(self.limit);
        Some(number)
    }

    /// Moves the limit, and unmaps as much of the reserve as lies beyond it.
    pub fn confine(&mut self, limit: usize) {
        self.limit = limit;
        while let Some(memory) = self.reserve.pop_if(|_| self.taken_bytes + self.reserve_bytes > limit) {
            self.reserve_bytes -= memory.len();
        }
    }

    pub fn free(&mut self, number: u32) {
        if let Some(Entry { memory, .. }) = self.taken.get_mut(number as usize).and_then(Option::take) {
            self.vacant.push(number);
            self.taken_bytes -= memory.len();
            if self.reserve_bytes + memory.len() <= RESERVE_BYTES {
                self.reserve_bytes += memory.len();
                self.reserve.push(memory);
            }
        }
    }

    fn entry(&self, number: u32) -> Result<&Entry, BackendError> {
        let entry = self.taken.get(number as usize).and_then(Option::as_ref);
        entry.ok_or_else(|| BackendError::Device(format!("page or state slot {number} is not taken")))
    }

    fn bytes(&mut self, number: u32) -> Result<&mut [u8], BackendError> {
        let memory = &self.entry(number)?.memory;
        // SAFETY: the mapping is initialized, and is reached only through `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr(), memory.len()) })
    }

    /// Says what the mark was before.
    fn mark_copy(&mut self, number: u32, is_copy: bool) -> bool {
        let entry = self.taken.get_mut(number as usize).and_then(Option::as_mut);
        entry.is_some_and(|entry| mem::replace(&mut entry.is_copy, is_copy))
    }

    /// Zeroes the rows after a segment's last, in a page that began as a copy. They are another conversation's keys and
    /// values, which must not outlive it in this one's cache.
    pub fn clear_after(&mut self, segment: &Segment<'_>) -> Result<(), BackendError> {
        let end = segment.positions().end;
        let (depth, first) = (end / PAGE_TOKENS, end % PAGE_TOKENS);
        for pool in (0..self.layout.pools.len()).filter(|_| first > 0) {
            let Some(page) = segment.pages[pool][depth].filter(|page| self.mark_copy(page.0, false)) else { continue };
            let memory = &self.entry(page.0)?.memory;
            // SAFETY: the mapping is initialized, and is reached only through `self`.
            let bytes = unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr(), memory.len()) };
            for (layer, place) in self.layers.iter().filter(|(_, place)| place.pool == pool) {
                clear_heads(bytes, layer, place, self.code_bits, first);
            }
            for (layer, place) in self.latent_layers.iter().filter(|(_, place)| place.pool == pool) {
                let (latent_depth, before) = layer.place(end / layer.every);
                if latent_depth == depth {
                    bytes[place.offset..][before * size_of::<f16>()..layer.page_bytes()].fill(0);
                }
            }
        }
        Ok(())
    }

    pub fn copy(&mut self, from: u32, to: u32) -> Result<(), BackendError> {
        self.mark_copy(to, true);
        let (from, to) = (self.entry(from)?, self.entry(to)?);
        if from.pool != to.pool {
            return Err(BackendError::Device("a page can be copied only within its pool".into()));
        }
        // SAFETY: the mappings have one length, and are reached only through `self`.
        unsafe { to.memory.as_mut_ptr().copy_from(from.memory.as_ptr(), from.memory.len()) };
        Ok(())
    }

    pub fn read(&mut self, numbers: impl IntoIterator<Item = u32>, to: &mut [u8]) -> Result<(), BackendError> {
        self.transfer(numbers, to.len(), |entry, offset| to[offset..][..entry.len()].copy_from_slice(entry))
    }

    pub fn write(&mut self, numbers: impl IntoIterator<Item = u32>, from: &[u8]) -> Result<(), BackendError> {
        let numbers = Vec::from_iter(numbers);
        numbers.iter().for_each(|&number| _ = self.mark_copy(number, true));
        self.transfer(numbers, from.len(), |entry, offset| entry.copy_from_slice(&from[offset..][..entry.len()]))
    }

    /// Visits entries that lie end to end in a buffer of `length` bytes, each with its offset.
    fn transfer(
        &mut self,
        numbers: impl IntoIterator<Item = u32>,
        length: usize,
        mut visit: impl FnMut(&mut [u8], usize),
    ) -> Result<(), BackendError> {
        let mut offset = 0;
        for number in numbers {
            let bytes = self.bytes(number)?;
            if offset + bytes.len() <= length {
                visit(bytes, offset);
            }
            offset += bytes.len();
        }
        if offset == length { Ok(()) } else { Err(BackendError::transfer(offset, length)) }
    }

    /// Whether everything that a segment touches is taken, and of the right kind.
    pub fn serves(&self, segment: &Segment<'_>) -> bool {
        let holds = |number: Option<u32>, pool| number.is_some_and(|n| self.entry(n).is_ok_and(|it| it.pool == pool));
        let has_pages = self.layout.pools.iter().enumerate().all(|(index, pool)| {
            let pages = segment.pages.get(index).and_then(|pages| pages.get(pool.pages(segment.positions())));
            pages.is_some_and(|pages| pages.iter().all(|page| holds(page.map(|page| page.0), Some(index))))
        });
        has_pages && (self.layout.state.is_empty() || holds(segment.state.map(|state| state.0), None))
    }

    pub fn layer(&self, kv: KvId) -> (KvLayer, KvPlace) {
        self.layers[kv.0]
    }

    #[inline(always)]
    fn memory(&self, number: Option<u32>) -> &MmapRaw {
        let entry = number.and_then(|number| self.taken[number as usize].as_ref());
        &entry.expect("a batch is checked before it runs").memory
    }

    /// Where one head's keys and its values start. Each is `PAGE_TOKENS * head_size` f16.
    #[inline(always)]
    pub fn head(&self, page: Option<PageId>, kv: KvId, head: usize) -> [*mut u16; 2] {
        let (layer, place) = self.layers[kv.0];
        assert!(head < layer.heads);
        let half = PAGE_TOKENS * layer.head_size;
        let start = self.memory(page.map(|page| page.0)).as_mut_ptr().wrapping_add(place.offset);
        let keys = start.cast::<u16>().wrapping_add(head * 2 * half);
        [keys, keys.wrapping_add(half)]
    }

    /// The same for a head of codes with so many bits.
    #[inline(always)]
    pub fn coded_head(&self, page: Option<PageId>, kv: KvId, head: usize, bits: usize) -> Head {
        let (layer, place) = self.layers[kv.0];
        assert!(head < layer.heads);
        let (start, rows) = (self.memory(page.map(|page| page.0)).as_mut_ptr(), head * 2 * PAGE_TOKENS);
        let scales = start.wrapping_add(place.offset).cast::<f16>().wrapping_add(rows);
        Head { scales, codes: start.wrapping_add(place.codes + rows * layer.head_size * bits / 8) }
    }

    /// Where a latent of a segment's stream lies.
    #[inline(always)]
    pub fn latent_place(&self, segment: &Segment<'_>, layer: LatentId, latent: usize) -> *mut [f16] {
        let (layer, place) = self.latent_layers[layer.0];
        let (page, before) = layer.place(latent);
        let start = self.memory(segment.pages[place.pool][page].map(|page| page.0)).as_mut_ptr();
        std::ptr::slice_from_raw_parts_mut(
            start.wrapping_add(place.offset).cast::<f16>().wrapping_add(before),
            layer.width,
        )
    }

    /// The state slot of each segment. No two may have the same.
    pub fn states(&mut self, segments: &[Segment<'_>]) -> Vec<&mut [f32]> {
        let mut seen = HashSet::new();
        assert!(segments.iter().all(|segment| seen.insert(segment.state)));
        let slot = |segment: &Segment<'_>| {
            let memory = self.memory(segment.state.map(|state| state.0));
            // SAFETY: the mapping is initialized and aligned, is reached only through `self`, and is lent once.
            unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), memory.len() / size_of::<f32>()) }
        };
        segments.iter().map(slot).collect()
    }
}

/// Zeroes a layer's keys and values in a page, from the token `first` on.
fn clear_heads(page: &mut [u8], layer: &KvLayer, place: &KvPlace, code_bits: Option<usize>, first: usize) {
    const F16: usize = size_of::<f16>();
    // In each run, the tokens lie side by side with so many bytes each.
    let clear = |runs: &mut [u8], token_bytes: usize| {
        runs.chunks_exact_mut(PAGE_TOKENS * token_bytes).for_each(|run| run[first * token_bytes..].fill(0));
    };
    let (start, key_unit, row_bytes) = match code_bits {
        None => (place.offset, F16, layer.head_size * F16),
        Some(bits) => {
            clear(&mut page[place.offset..][..layer.heads * 2 * PAGE_TOKENS * F16], F16);
            (place.codes, 1, layer.head_size * bits / 8)
        }
    };
    for head in page[start..].chunks_exact_mut(2 * PAGE_TOKENS * row_bytes).take(layer.heads) {
        let (keys, values) = head.split_at_mut(PAGE_TOKENS * row_bytes);
        clear(keys, key_unit);
        clear(values, row_bytes);
    }
}

//! The keys and values that a row has selected, copied into pages of their own. The kernels of attention then read them
//! as they would consecutive tokens.

use std::array::from_fn;
use std::ptr;

use dalsegno_plan::{KvId, PAGE_TOKENS, PageId};
use half::f16;

use crate::kernels::coded::Head;
use crate::kernels::kv_split::PAGES;
use crate::simd::LINE;
use crate::store::Store;

const F16: usize = size_of::<f16>();
/// Those of one head of a page.
const SCALE_BYTES: usize = 2 * PAGE_TOKENS * F16;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached through pointers")] [u8; LINE]);

/// Room for one head of one KV split.
#[derive(Default)]
pub struct Gathered(Vec<Line>);

impl Gathered {
    /// Copies a head's tokens at `positions`, which are at most a KV split. Keys and values that are f16 lie where the
    /// codes would. The result is valid until the next call.
    ///
    /// # Safety
    /// Nothing may write those tokens of the pages meanwhile.
    pub unsafe fn fill(
        &mut self,
        store: &Store,
        pages: &[Option<PageId>],
        (kv, head): (KvId, usize),
        positions: &[usize],
    ) -> [Head; PAGES] {
        let bits = store.code_bits.unwrap_or(8 * F16);
        let (row_bytes, key_unit) = (store.layer(kv).0.head_size * bits / 8, bits.div_ceil(8));
        let (values, page_bytes) = (PAGE_TOKENS * row_bytes, SCALE_BYTES + 2 * PAGE_TOKENS * row_bytes);
        self.0.clear();
        // A row of values may end on half a vector, which is read whole.
        self.0.resize(PAGES * page_bytes / LINE + 1, Line([0; LINE]));
        let start = self.0.as_mut_ptr().cast::<u8>();
        let copies: [Head; PAGES] = from_fn(|page| {
            let own = start.wrapping_add(page * page_bytes);
            Head { scales: own.cast(), codes: own.wrapping_add(SCALE_BYTES) }
        });

        for (index, positions) in positions.chunks(PAGE_TOKENS).enumerate() {
            let (to, mut place) = (copies[index], 0);
            for run in positions.chunk_by(|&before, &next| next == before + 1 && !next.is_multiple_of(PAGE_TOKENS)) {
                let (page, token, count) = (pages[run[0] / PAGE_TOKENS], run[0] % PAGE_TOKENS, run.len());
                let from = match store.code_bits {
                    Some(bits) => store.coded_head(page, kv, head, bits),
                    None => Head { scales: ptr::null_mut(), codes: store.head(page, kv, head)[0].cast() },
                };
                // SAFETY: the run lies in one page of the store and in one of the copies, which are laid out alike.
                unsafe {
                    let keys = (from.codes.add(token * key_unit), to.codes.add(place * key_unit));
                    copy_keys(keys, count * key_unit, PAGE_TOKENS * key_unit, row_bytes / key_unit);
                    let first_value = from.codes.add(values + token * row_bytes);
                    first_value.copy_to_nonoverlapping(to.codes.add(values + place * row_bytes), count * row_bytes);
                    for half in [0, PAGE_TOKENS].into_iter().filter(|_| !from.scales.is_null()) {
                        from.scales.add(half + token).copy_to_nonoverlapping(to.scales.add(half + place), count);
                    }
                }
                place += count;
            }
        }
        copies
    }
}

/// Copies `count` runs of `length` bytes, which are `pitch` apart.
///
/// # Safety
/// The runs must be readable at `from` and writable at `to`.
unsafe fn copy_keys((from, to): (*mut u8, *mut u8), length: usize, pitch: usize, count: usize) {
    // SAFETY: passed on from the caller.
    let copy =
        |run: usize, length| unsafe { from.add(run * pitch).copy_to_nonoverlapping(to.add(run * pitch), length) };
    // A length that is known when this is compiled needs no call. These are the usual blocks, of four tokens.
    match length {
        4 => (0..count).for_each(|run| copy(run, 4)),
        8 => (0..count).for_each(|run| copy(run, 8)),
        _ => (0..count).for_each(|run| copy(run, length)),
    }
}

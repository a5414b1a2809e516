//! One KV split of attention for a few queries that share a key head.
//!
//! A score is one chain of fused multiply-adds over the head's elements, and an element of the result is one chain
//! over the visible keys, so both halves are [`accumulate`]. Scores are computed for whole pages and masked; values
//! are read only where they are visible. Whatever else a page holds, NaN included, cannot reach a result.

use std::array::from_fn;
use std::ops::Range;

use dalsegno_plan::math::exp;
use dalsegno_plan::reference::{KV_SPLIT, Partial, add_lanes};
use dalsegno_plan::{Float, MAX_HEAD_SIZE, PAGE_TOKENS};

pub use super::tile::TILE_ROWS;
use super::tile::{Ahead, BEAT, Grid, accumulate, tile_rows};
use crate::simd::{Kernel, LANES, LINE, Simd, WIDE, Wide};

/// Pages in a KV split.
pub const PAGES: usize = KV_SPLIT / PAGE_TOKENS;
/// How many pages ahead of their use keys and values are prefetched.
const LEAD: usize = 2;

/// Vectors in a tile: the keys of one page, or as many elements of a value.
const VECTORS: usize = PAGE_TOKENS / WIDE;
const HALF_BYTES: usize = LANES * size_of::<u16>();

/// One head's part of the pages of a KV split.
pub struct KvSplit {
    /// Where each page's keys and values start.
    pub pages: [[*mut u16; 2]; PAGES],
    /// The keys of the pages that are likely to be read after this KV split. They are only prefetched.
    pub following: [*const u16; LEAD],
    pub head_size: usize,
    pub scale: f32,
}

/// A rotated query, and the keys that it sees, counted from the start of the KV split.
pub struct Query<'a> {
    pub elements: &'a [f32],
    pub keys: Range<usize>,
}

#[repr(align(64))]
struct Scores([f32; KV_SPLIT]);

/// The arguments of [`KvSplit::attend`], whose caller vouches for the pages.
struct Attend<'a> {
    kv_split: &'a KvSplit,
    queries: &'a [Query<'a>],
    partials: &'a mut [Partial],
}

impl Kernel for Attend<'_> {
    fn run<W: Wide>(self, wide: W) {
        let Self { kv_split, queries, partials } = self;
        let (scores, mut done) = (&mut [const { Scores([0.0; KV_SPLIT]) }; 2 * TILE_ROWS], 0);
        while done < queries.len() {
            let count = tile_rows::<W>(queries.len() - done);
            let attend = match count {
                1 => KvSplit::attend_rows::<W, 1>,
                2 => KvSplit::attend_rows::<W, 2>,
                4.. if W::ROOMY => KvSplit::attend_rows::<W, { 2 * TILE_ROWS }>,
                _ => KvSplit::attend_rows::<W, TILE_ROWS>,
            };
            // SAFETY: only `KvSplit::attend` makes this kernel, after its checks.
            unsafe { attend(kv_split, wide, &queries[done..], scores, &mut partials[done..]) };
            done += count;
        }
    }
}

impl KvSplit {
    /// Replaces `partials` with the results of as many `queries`. Later queries see keys that start and end no
    /// earlier. The result of one that sees no key means nothing.
    ///
    /// # Safety
    /// Every page from the first query's first key to the last query's last must be readable and not being written.
    pub unsafe fn attend<S: Simd>(&self, simd: S, queries: &[Query<'_>], partials: &mut [Partial]) {
        assert!(self.head_size <= MAX_HEAD_SIZE && self.head_size.is_multiple_of(LANES));
        assert!(queries.len() == partials.len() && queries.iter().all(|query| query.elements.len() == self.head_size));
        simd.launch(Attend { kv_split: self, queries, partials });
    }

    /// # Safety
    /// As for [`Self::attend`], whose checks must have passed.
    unsafe fn attend_rows<W: Wide, const ROWS: usize>(
        &self,
        wide: W,
        queries: &[Query<'_>],
        scores: &mut [Scores],
        partials: &mut [Partial],
    ) {
        let (queries, scores, partials) = (&queries[..ROWS], &mut scores[..ROWS], &mut partials[..ROWS]);
        wide.enter(
            #[inline(always)]
            // SAFETY: passed on from the caller.
            || unsafe { self.attend_tile::<W, ROWS>(wide, queries, scores, partials) },
        );
    }

    /// # Safety
    /// As for [`Self::attend_rows`], and each slice must have `ROWS` items.
    #[inline(always)]
    unsafe fn attend_tile<W: Wide, const ROWS: usize>(
        &self,
        wide: W,
        queries: &[Query<'_>],
        scores: &mut [Scores],
        partials: &mut [Partial],
    ) {
        let pages = queries[0].keys.start / PAGE_TOKENS..queries[ROWS - 1].keys.end.div_ceil(PAGE_TOKENS);
        // All keys are read, then all values, and then the following keys.
        let ahead = |read: usize| {
            let next = match read + LEAD {
                later if later < pages.len() => self.pages[pages.start + later][0],
                later if later < 2 * pages.len() => self.pages[pages.start + later - pages.len()][1],
                later => self.following[later - 2 * pages.len()],
            };
            Ahead { next: next.cast(), spread: LINE, rate: BEAT * LINE, inputs: None }
        };

        let first = scores.as_mut_ptr();
        for page in pages.clone() {
            let start = self.pages[page][0].cast();
            let grid = Grid { float: Float::F16, start, along: 2 * VECTORS * HALF_BYTES, across: HALF_BYTES };
            let inputs = from_fn(|row| queries[row].elements.as_ptr());
            let sums = from_fn(|row| first.wrapping_add(row).cast::<f32>().wrapping_add(page * PAGE_TOKENS));
            let mut ahead = ahead(page - pages.start);
            // SAFETY: a page has `head_size` steps of keys, and a row of scores has room for each page.
            unsafe { accumulate::<W, VECTORS, ROWS>(wide, grid, self.head_size, inputs, sums, true, &mut ahead) };
        }

        for ((scores, query), partial) in scores.iter_mut().zip(queries).zip(&mut *partials) {
            (partial.largest, partial.total) = softmax_weights(wide, &mut scores.0, query.keys.clone(), self.scale);
            partial.values[..self.head_size].fill(0.0);
        }

        let first = partials.as_mut_ptr();
        // SAFETY: there are `ROWS` partials.
        let sums: [*mut f32; ROWS] = from_fn(|row| unsafe { &raw mut (*first.add(row)).values }.cast());
        let weights: [*const f32; ROWS] = from_fn(|row| scores[row].0.as_ptr());
        for page in pages.clone() {
            let seen = |row: usize| {
                let clamp = |key: usize| key.clamp(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS);
                clamp(queries[row].keys.start)..clamp(queries[row].keys.end)
            };
            let mut ahead = ahead(pages.len() + page - pages.start);
            // SAFETY: the keys lie in this page, and a partial has room for any head.
            unsafe {
                if seen(0) == seen(ROWS - 1) {
                    self.weigh(wide, page, seen(0), weights, sums, &mut ahead);
                } else {
                    for row in 0..ROWS {
                        self.weigh(wide, page, seen(row), [weights[row]], [sums[row]], &mut ahead);
                    }
                }
            }
        }
    }

    /// Adds the values of `keys`, each times its weight, to `sums`.
    ///
    /// # Safety
    /// The keys must lie in `page`, which must be readable. Each row needs a KV split of weights and a partial's sums.
    #[inline(always)]
    unsafe fn weigh<W: Wide, const ROWS: usize>(
        &self,
        wide: W,
        page: usize,
        keys: Range<usize>,
        weights: [*const f32; ROWS],
        sums: [*mut f32; ROWS],
        ahead: &mut Ahead,
    ) {
        let values = self.pages[page][1].wrapping_add(keys.start % PAGE_TOKENS * self.head_size);
        let weights = weights.map(|weights| weights.wrapping_add(keys.start));
        let mut element = 0;
        while element < self.head_size {
            let (start, along) = (values.wrapping_add(element).cast(), self.head_size * size_of::<u16>());
            let (sums, left) = (sums.map(|sums| sums.wrapping_add(element)), self.head_size - element);
            // A head that ends on half a vector reads that half twice. The spare sums lie past the head and are ignored.
            let grid = |across| Grid { float: Float::F16, start, along, across };
            // SAFETY: the reads end inside the head, and the sums inside the largest head.
            unsafe {
                if left >= VECTORS * WIDE {
                    accumulate::<W, VECTORS, ROWS>(wide, grid(HALF_BYTES), keys.len(), weights, sums, false, ahead);
                    element += VECTORS * WIDE;
                } else {
                    let grid = grid(if left == LANES { 0 } else { HALF_BYTES });
                    accumulate::<W, 1, ROWS>(wide, grid, keys.len(), weights, sums, false, ahead);
                    element += WIDE;
                }
            }
        }
    }
}

/// Turns the products of `keys` into weights. Returns the largest score and the sum of the weights.
#[inline(always)]
pub(super) fn softmax_weights<W: Wide>(
    wide: W,
    scores: &mut [f32; KV_SPLIT],
    keys: Range<usize>,
    scale: f32,
) -> (f32, f32) {
    let whole = keys.start / PAGE_TOKENS * PAGE_TOKENS..keys.end.next_multiple_of(PAGE_TOKENS);
    for score in &mut scores[whole.clone()] {
        *score *= scale;
    }
    scores[whole.start..keys.start].fill(f32::NEG_INFINITY);
    scores[keys.end..whole.end].fill(f32::NEG_INFINITY);
    let scores = &mut scores[whole];

    let mut lanes = wide.splat(f32::NEG_INFINITY);
    for vector in scores.as_chunks().0 {
        lanes = wide.max(wide.load(*vector), lanes);
    }
    let largest = wide.values(lanes).into_iter().fold(f32::NEG_INFINITY, f32::max);
    for score in &mut *scores {
        *score = exp(*score - largest);
    }
    let mut lanes = [0.0; LANES];
    for weights in scores.as_chunks::<LANES>().0 {
        lanes.iter_mut().zip(weights).for_each(|(lane, weight)| *lane += weight);
    }
    (largest, add_lanes(lanes))
}

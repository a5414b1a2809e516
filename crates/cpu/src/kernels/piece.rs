//! One piece of attention for a few queries that share a key head.
//!
//! A score is one chain of fused multiply-adds over the head's elements, and an element of the result is one chain
//! over the visible keys, so both halves are [`accumulate`]. Scores are computed for whole pages and masked; values
//! are read only where they are visible. Whatever else a page holds, NaN included, cannot reach a result.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;
use dalsegno_plan::math::exp;
use dalsegno_plan::scalar::{PIECE, Partial, add_lanes};
use dalsegno_plan::{Float, MAX_HEAD_SIZE, PAGE_TOKENS};

pub use super::tile::TILE_ROWS;
use super::tile::{Ahead, BEAT, Grid, accumulate};
use crate::simd::{LANES, LINE, Simd};

/// Pages in a piece.
pub const PAGES: usize = PIECE / PAGE_TOKENS;

/// Vectors in a tile: the keys of one page, or as many elements of a value.
const VECTORS: usize = PAGE_TOKENS / LANES;
const VECTOR_BYTES: usize = LANES * size_of::<u16>();

/// One head's part of the pages of a piece.
pub struct Piece {
    /// Where each page's keys and values start.
    pub pages: [[*mut u16; 2]; PAGES],
    /// The keys that are likely to be read after this piece. They are only prefetched.
    pub following: *const u16,
    pub head_size: usize,
    pub scale: f32,
}

/// A rotated query, and the keys that it sees, counted from the start of the piece.
pub struct Query<'a> {
    pub elements: &'a [f32],
    pub keys: Range<usize>,
}

#[repr(align(64))]
struct Scores([f32; PIECE]);

impl Piece {
    /// Replaces `partials` with the results of as many `queries`, at most [`TILE_ROWS`]. Later queries see keys that
    /// start and end no earlier. The result of one that sees no key means nothing.
    ///
    /// # Safety
    /// Every page from the first query's first key to the last query's last must be readable and not being written.
    pub unsafe fn attend<S: Simd>(&self, simd: S, queries: &[Query<'_>], partials: &mut [Partial]) {
        assert!(self.head_size <= MAX_HEAD_SIZE && self.head_size.is_multiple_of(LANES));
        assert!(queries.len() == partials.len() && queries.iter().all(|query| query.elements.len() == self.head_size));
        // SAFETY: the caller vouches for the pages, and the sizes have just been checked.
        simd.enter(
            #[inline(always)]
            || unsafe {
                match queries.len() {
                    1 => self.attend_rows::<S, 1>(simd, queries, partials),
                    2 => self.attend_rows::<S, 2>(simd, queries, partials),
                    _ => self.attend_rows::<S, TILE_ROWS>(simd, queries, partials),
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::attend`], whose checks must have passed.
    #[inline(always)]
    unsafe fn attend_rows<S: Simd, const ROWS: usize>(&self, simd: S, queries: &[Query<'_>], partials: &mut [Partial]) {
        let (queries, partials) = (&queries[..ROWS], &mut partials[..ROWS]);
        let pages = queries[0].keys.start / PAGE_TOKENS..queries[ROWS - 1].keys.end.div_ceil(PAGE_TOKENS);
        let next = |page: usize, half: usize, last: *const u16| Ahead {
            next: if page + 1 < pages.end { self.pages[page + 1][half] } else { last }.cast(),
            spread: self.head_size * PAGE_TOKENS * size_of::<u16>() / BEAT,
            rate: LINE,
        };

        let mut scores = [const { Scores([0.0; PIECE]) }; ROWS];
        for page in pages.clone() {
            let start = self.pages[page][0].cast();
            let grid = Grid { float: Float::F16, start, along: VECTORS * VECTOR_BYTES, across: VECTOR_BYTES };
            let inputs = from_fn(|row| queries[row].elements.as_ptr());
            let sums = scores.each_mut().map(|scores| scores.0[page * PAGE_TOKENS..].as_mut_ptr());
            let mut ahead = next(page, 0, self.pages[pages.start][1]);
            // SAFETY: a page has `head_size` steps of keys, and a row of scores has room for each page.
            unsafe { accumulate::<S, VECTORS, ROWS>(simd, grid, self.head_size, inputs, sums, &mut ahead) };
        }

        for ((scores, query), partial) in scores.iter_mut().zip(queries).zip(&mut *partials) {
            (partial.largest, partial.total) = soften(simd, &mut scores.0, query.keys.clone(), self.scale);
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
            let mut ahead = next(page, 1, self.following);
            // SAFETY: the keys lie in this page, and a partial has room for any head.
            unsafe {
                if seen(0) == seen(ROWS - 1) {
                    self.weigh(simd, page, seen(0), weights, sums, &mut ahead);
                } else {
                    for row in 0..ROWS {
                        self.weigh(simd, page, seen(row), [weights[row]], [sums[row]], &mut ahead);
                    }
                }
            }
        }
    }

    /// Adds the values of `keys`, each times its weight, to `sums`.
    ///
    /// # Safety
    /// The keys must lie in `page`, which must be readable. Each row needs a piece of weights and a head of sums.
    #[inline(always)]
    unsafe fn weigh<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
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
            let grid = Grid { float: Float::F16, start, along, across: VECTOR_BYTES };
            let sums = sums.map(|sums| sums.wrapping_add(element));
            // SAFETY: the tile's vectors end inside the head.
            unsafe {
                if element + VECTORS * LANES <= self.head_size {
                    accumulate::<S, VECTORS, ROWS>(simd, grid, keys.len(), weights, sums, ahead);
                    element += VECTORS * LANES;
                } else {
                    accumulate::<S, 1, ROWS>(simd, grid, keys.len(), weights, sums, ahead);
                    element += LANES;
                }
            }
        }
    }
}

/// Turns the products of `keys` into weights. Returns the largest score and the sum of the weights.
#[inline(always)]
fn soften<S: Simd>(simd: S, scores: &mut [f32; PIECE], keys: Range<usize>, scale: f32) -> (f32, f32) {
    let whole = keys.start / PAGE_TOKENS * PAGE_TOKENS..keys.end.next_multiple_of(PAGE_TOKENS);
    for score in &mut scores[whole.clone()] {
        *score *= scale;
    }
    scores[whole.start..keys.start].fill(f32::NEG_INFINITY);
    scores[keys.end..whole.end].fill(f32::NEG_INFINITY);
    let scores = &mut scores[whole];

    let mut lanes = simd.splat(f32::NEG_INFINITY);
    for vector in scores.as_chunks::<LANES>().0 {
        lanes = simd.max(cast(*vector), lanes);
    }
    let largest = cast::<_, [f32; LANES]>(lanes).into_iter().fold(f32::NEG_INFINITY, f32::max);
    for score in &mut *scores {
        *score = exp(*score - largest);
    }
    let mut lanes = simd.splat(0.0);
    for vector in scores.as_chunks::<LANES>().0 {
        lanes = simd.add(lanes, cast(*vector));
    }
    (largest, add_lanes(cast(lanes)))
}

//! Quantized keys and values: how a head of a page is written, and one KV split of attention over such pages.
//!
//! A head's scales are those of its keys and then those of its values. Its codes are the keys as `[element][token]`, then
//! the values as `[token][element]`. At four bits, a byte holds an element of the head's first half in its low bits and
//! the same of the second half in its high bits, each plus 8; a KV split is unpacked to bytes in the cache before use.
//!
//! Codes are always finite, so a key that a query does not see is read with the others and given a weight of zero.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;
use std::slice;

use dalsegno_plan::reference::kv::encode;
use dalsegno_plan::reference::{KV_SPLIT, Partial};
use dalsegno_plan::{Float, MAX_HEAD_SIZE, PAGE_TOKENS};
use half::f16;

use super::kv_split::{PAGES, Query, TILE_ROWS, softmax_weights};
use crate::simd::{Kernel, LANES, LINE, Simd, WIDE, Wide};

/// Codes in a step of a tile: the keys of a page, or as many elements of a value.
const TILE: usize = PAGE_TOKENS;

/// One head of one page. Both pointers are null for a page that nothing reads.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub scales: *mut f16,
    pub codes: *mut u8,
}

impl Head {
    /// Writes a token's key, which has been spread, and its value.
    ///
    /// # Safety
    /// This must be a head of their size with codes of `bits` bits, and nothing else may use this token of it.
    #[inline(always)]
    pub unsafe fn write(self, bits: usize, token: usize, [key, value]: [&[f32]; 2]) {
        let (codes, bytes) = (&mut [0; MAX_HEAD_SIZE][..key.len()], key.len() * bits / 8);
        let places = [(key, token, PAGE_TOKENS), (value, (PAGE_TOKENS + token) * bytes, 1)];
        for (half, (elements, start, stride)) in places.into_iter().enumerate() {
            let scale = encode(elements, bits, codes);
            let nibble = |index: usize| (codes[index] as u8).wrapping_add(8) & 15;
            let byte =
                |index: usize| if bits == 8 { codes[index] as u8 } else { nibble(index) | nibble(bytes + index) << 4 };
            // SAFETY: these are the token's places in the head.
            unsafe {
                self.scales.add(half * PAGE_TOKENS + token).write(scale);
                (0..bytes).for_each(|index| self.codes.add(start + index * stride).write(byte(index)));
            }
        }
    }
}

/// One head's part of the pages of a KV split.
pub struct CodedKvSplit {
    pub pages: [Head; PAGES],
    pub head_size: usize,
    pub bits: usize,
    pub scale: f32,
}

impl CodedKvSplit {
    /// Like [`KvSplit::attend`](super::KV split::KV split::attend), for queries that have been spread.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn attend<S: Simd>(&self, simd: S, queries: &[Query<'_>], partials: &mut [Partial]) {
        assert!(self.head_size <= MAX_HEAD_SIZE && self.head_size.is_multiple_of(LANES));
        assert!(queries.len() == partials.len() && queries.iter().all(|query| query.elements.len() == self.head_size));
        thread_local!(static UNPACKED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        UNPACKED.with_borrow_mut(|unpacked| {
            let (mut bytes, length) = (self.pages.map(|head| head.codes.cast_const()), 2 * TILE * self.head_size);
            let pages = pages_of(queries);
            self.pages[pages.clone()].iter().for_each(|head| {
                (0..2).for_each(|half| simd.prefetch(head.scales.wrapping_add(half * PAGE_TOKENS).cast()));
            });
            if self.bits == 4 {
                // A row of values may end on half a vector, which is read whole.
                unpacked.resize(PAGES * length + LANES, 0);
                for (page, to) in unpacked.chunks_exact_mut(length).enumerate().take(pages.end).skip(pages.start) {
                    // SAFETY: the caller vouches for the page.
                    let from = unsafe { slice::from_raw_parts(self.pages[page].codes, length / 2) };
                    unpack(simd, from, self.pages[(page + 1).min(pages.end - 1)].codes, to);
                }
                bytes = from_fn(|page| unpacked.as_ptr().wrapping_add(page * length));
            }
            simd.launch(Attend { kv_split: self, bytes, queries, partials });
        });
    }
}

fn pages_of(queries: &[Query<'_>]) -> Range<usize> {
    queries[0].keys.start / PAGE_TOKENS..queries[queries.len() - 1].keys.end.div_ceil(PAGE_TOKENS)
}

/// Turns a head's nibbles into bytes: for the keys and then the values, all the low ones and then all the high ones.
fn unpack<S: Simd>(simd: S, from: &[u8], next: *const u8, to: &mut [u8]) {
    simd.enter(
        #[inline(always)]
        || {
            (0..from.len()).step_by(LINE).for_each(|line| simd.prefetch(next.wrapping_add(line)));
            for (from, to) in from.chunks_exact(from.len() / 2).zip(to.chunks_exact_mut(from.len())) {
                let (lows, highs) = to.split_at_mut(from.len());
                for ((byte, low), high) in from.iter().zip(lows).zip(highs) {
                    (*low, *high) = ((byte & 15).wrapping_sub(8), (byte >> 4).wrapping_sub(8));
                }
            }
        },
    );
}

/// The arguments of [`CodedKvSplit::attend`], whose caller vouches for the pages.
struct Attend<'a> {
    kv_split: &'a CodedKvSplit,
    /// Each page's codes, a byte each.
    bytes: [*const u8; PAGES],
    queries: &'a [Query<'a>],
    partials: &'a mut [Partial],
}

impl Kernel for Attend<'_> {
    fn run<W: Wide>(mut self, wide: W) {
        for first in (0..self.queries.len()).step_by(TILE_ROWS) {
            match self.queries.len() - first {
                1 => self.rows::<W, 1>(wide, first),
                2 => self.rows::<W, 2>(wide, first),
                _ => self.rows::<W, TILE_ROWS>(wide, first),
            }
        }
    }
}

impl Attend<'_> {
    fn rows<W: Wide, const ROWS: usize>(&mut self, wide: W, first: usize) {
        let (queries, weights) = (&self.queries[first..][..ROWS], &mut [[0.0; KV_SPLIT]; ROWS]);
        wide.enter(
            #[inline(always)]
            || {
                let scales = self.score(wide, queries, weights);
                for ((weights, query), partial) in weights.iter_mut().zip(queries).zip(&mut self.partials[first..]) {
                    let keys = query.keys.clone();
                    (partial.largest, partial.total) =
                        softmax_weights(wide, weights, keys.clone(), self.kv_split.scale);
                    weights[..keys.start].fill(0.0);
                    weights[keys.end..].fill(0.0);
                    weights[keys.clone()].iter_mut().zip(&scales[keys]).for_each(|(weight, scale)| *weight *= scale);
                }
                self.weigh(wide, first, weights);
            },
        );
    }

    /// Fills in the products of queries and keys, and gives the scales of the values.
    #[inline(always)]
    fn score<W: Wide, const ROWS: usize>(
        &self,
        wide: W,
        queries: &[Query<'_>],
        scores: &mut [[f32; KV_SPLIT]; ROWS],
    ) -> [f32; KV_SPLIT] {
        let (size, mut value_scales) = (self.kv_split.head_size, [0.0; KV_SPLIT]);
        for page in pages_of(queries) {
            let (mut held, inputs) = ([[wide.splat(0.0); 2]; ROWS], from_fn(|row| queries[row].elements));
            let halves = from_fn(|half| self.bytes[page].wrapping_add(half * LANES));
            let ahead = [self.bytes[page].wrapping_add(TILE * size), self.bytes[(page + 1) % PAGES]];
            // SAFETY: a page has `size` scales of keys.
            unsafe { accumulate(wide, halves, TILE, inputs, &mut held, &ahead) };
            for vector in 0..2 {
                let at = page * PAGE_TOKENS + vector * WIDE;
                let scales = |half: usize| {
                    let start = self.kv_split.pages[page].scales.wrapping_add(half * PAGE_TOKENS + vector * WIDE);
                    [start.cast_const().cast(), start.wrapping_add(LANES).cast_const().cast()]
                };
                // SAFETY: a page has a scale for each key and each value.
                let (keys, values) =
                    unsafe { (wide.read_floats(Float::F16, scales(0)), wide.read_floats(Float::F16, scales(1))) };
                value_scales[at..][..WIDE].copy_from_slice(&wide.values(values));
                for (scores, held) in scores.iter_mut().zip(&held) {
                    scores[at..][..WIDE].copy_from_slice(&wide.values(wide.mul(held[vector], keys)));
                }
            }
        }
        value_scales
    }

    /// Sums the values' codes, each times its weight, into the partials from `first`.
    #[inline(always)]
    fn weigh<W: Wide, const ROWS: usize>(&mut self, wide: W, first: usize, weights: &[[f32; KV_SPLIT]; ROWS]) {
        let size = self.kv_split.head_size;
        // Unpacked values lie in two planes, each with half of the elements.
        let width = size * self.kv_split.bits / 8;
        for plane in (0..size).step_by(width) {
            for column in (0..width).step_by(TILE) {
                let (mut held, count) = ([[wide.splat(0.0); 2]; ROWS], TILE.min(width - column));
                for page in pages_of(&self.queries[first..][..ROWS]) {
                    let start = self.bytes[page].wrapping_add(TILE * (size + plane) + column);
                    let halves =
                        from_fn(|half| start.wrapping_add(if half * LANES < count { half * LANES } else { 0 }));
                    let inputs = from_fn(|row| &weights[row][page * PAGE_TOKENS..][..PAGE_TOKENS]);
                    // SAFETY: a plane has a row for each token, and each half starts inside the row.
                    unsafe { accumulate(wide, halves, width, inputs, &mut held, &[]) };
                }
                for (partial, held) in self.partials[first..].iter_mut().zip(held) {
                    let sums = [wide.values(held[0]), wide.values(held[1])];
                    partial.values[plane + column..][..count].copy_from_slice(&sums.as_flattened()[..count]);
                }
            }
        }
    }
}

/// Adds each of a row's inputs times a step of codes, whose four halves advance by `along`. It prefetches as far from
/// each of `ahead`.
///
/// # Safety
/// [`LANES`] bytes must be readable at each half of each step. The inputs must have one length.
#[inline(always)]
unsafe fn accumulate<W: Wide, const ROWS: usize>(
    wide: W,
    halves: [*const u8; 4],
    along: usize,
    inputs: [&[f32]; ROWS],
    held: &mut [[W::Floats; 2]; ROWS],
    ahead: &[*const u8],
) {
    for step in 0..inputs[0].len() {
        ahead.iter().for_each(|start| wide.prefetch(start.wrapping_add(step * along)));
        for vector in 0..2 {
            // SAFETY: the caller vouches for this step.
            unsafe {
                let codes =
                    wide.read_i8([halves[2 * vector].add(step * along), halves[2 * vector + 1].add(step * along)]);
                for (held, inputs) in held.iter_mut().zip(inputs) {
                    held[vector] = wide.mul_add(codes, wide.splat(*inputs.get_unchecked(step)), held[vector]);
                }
            }
        }
    }
}

//! An N tile of quantized weights times rows of int8 activations.
//!
//! For each run of weights under one scale, in the order of K, a lane computes
//!
//! ```text
//! sum = fma(fma(scale, -zero, min), Σ x * x_scale, sum)
//! sum = fma(Σ code · x, scale * x_scale, sum)             both Σ are exact: they stay below 2^24
//! ```
//!
//! Two panels make a wide vector, and a few rows at a time pass over one block of them. Few rows unpack the codes in
//! registers as they go; for many, the block is unpacked once into the cache.

mod codes;

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use dalsegno_plan::reference::{BLOCK, quantize};
use dalsegno_plan::{Levels, Scheme};

use self::codes::{Codes, DIGIT, Format, QUADS, Unpacked};
use super::Sums;
use crate::simd::{Kernel, LANES, LINE, QUAD, Simd, WIDE, Wide};
use crate::weights::{NTile, Order, PANELS};

/// How far ahead of its use a stream is prefetched, in bytes: each of four, or the only one.
const PREFETCH: usize = 768;
const WOVEN_PREFETCH: usize = 10 << 10;

/// Consecutive activations of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    quads: [[i8; QUAD]; QUADS],
    scale: f32,
    /// The scale times the sum of the levels: of all, of the first half and of the second.
    totals: [f32; 3],
}

impl Block {
    #[inline(always)]
    pub fn new(values: &[f32; BLOCK]) -> Self {
        let (scale, levels) = quantize(values);
        let total = |half: &[i8]| half.iter().map(|&level| i16::from(level)).sum::<i16>();
        let (first, second) = (total(&levels[..BLOCK / 2]), total(&levels[BLOCK / 2..]));
        Self { quads: cast(levels), scale, totals: [first + second, first, second].map(|sum| f32::from(sum) * scale) }
    }
}

/// Adds the products to `sums`. `input` is `[block][row]`.
pub fn multiply<S: Simd>(simd: S, scheme: &Scheme, n_tile: NTile<'_>, input: &[Block], sums: &mut [Sums]) {
    simd.launch(Multiply { scheme, n_tile, input, sums });
}

struct Multiply<'a> {
    scheme: &'a Scheme,
    n_tile: NTile<'a>,
    input: &'a [Block],
    sums: &'a mut [Sums],
}

impl Kernel for Multiply<'_> {
    fn run<W: Wide>(self, wide: W) {
        match (self.scheme.levels, self.scheme.bits) {
            (Levels::Table(_) | Levels::Signed(_), _) => {
                // Without byte dots, seven bits take one pass where eight take two.
                if const { !W::BYTE_DOTS && !W::PLAIN } && matches!(self.scheme.levels, Levels::Signed(_)) {
                    return self.run_as::<W, 4, 7>(wide);
                }
                self.run_as::<W, 4, 8>(wide)
            }
            (_, 2) => self.run_as::<W, 2, 2>(wide),
            (_, 3) => self.run_as::<W, 3, 3>(wide),
            (_, 4) => self.run_as::<W, 4, 4>(wide),
            (_, 5) => self.run_as::<W, 5, 5>(wide),
            (_, 6) => self.run_as::<W, 6, 6>(wide),
            _ => self.run_as::<W, 8, 8>(wide),
        }
    }
}

impl Multiply<'_> {
    /// Codes are stored in `STORED` bits and unpack to `BITS`.
    fn run_as<W: Wide, const STORED: usize, const BITS: usize>(self, wide: W) {
        match self.scheme.group {
            ..BLOCK => Format::<W, STORED, BITS, 2>::new(wide, self.scheme).multiply(self),
            _ => Format::<W, STORED, BITS, 1>::new(wide, self.scheme).multiply(self),
        }
    }
}

impl<W: Wide, const STORED: usize, const BITS: usize, const RUNS: usize> Format<W, STORED, BITS, RUNS> {
    /// Whether there are tiles of two rows. They are more code to build, so what is seldom used goes without: no file
    /// format has groups of 16 with plain codes of four, five or eight bits.
    const PAIRS: bool = !W::PLAIN && (RUNS == 1 || STORED < BITS || matches!(BITS, 2 | 3 | 6));
    /// Likewise of three and four. Codes of five and six bits need twice the registers to pass through 16-bit sums.
    const FOURS: bool = Self::PAIRS && (W::BYTE_DOTS || !matches!(BITS, 5 | 6));

    fn multiply(self, Multiply { n_tile, input, sums, .. }: Multiply<'_>) {
        let blocks = input.len() / sums.len();
        assert!(blocks.is_multiple_of(self.layout.blocks));
        assert!(n_tile.holds(blocks / self.layout.blocks, self.layout.unit_bytes()));
        // SAFETY: the N tile has just been checked.
        self.wide.enter(
            #[inline(always)]
            move || unsafe {
                match sums.len() {
                    1 if Self::PAIRS => self.walk::<1>(n_tile, input, sums),
                    2 if Self::PAIRS => self.walk::<2>(n_tile, input, sums),
                    3 if Self::FOURS => self.walk::<3>(n_tile, input, sums),
                    4 if Self::FOURS => self.walk::<4>(n_tile, input, sums),
                    _ => self.walk::<0>(n_tile, input, sums),
                }
            },
        );
    }

    /// `FEW` is the number of rows if they are one tile, and otherwise zero.
    ///
    /// # Safety
    /// Each panel of the N tile must have this format, and a block for each of a row of the input.
    #[inline(always)]
    unsafe fn walk<const FEW: usize>(self, n_tile: NTile<'_>, input: &[Block], sums: &mut [Sums]) {
        let Self { wide, layout, .. } = self;
        let sums = if FEW > 0 { &mut sums[..FEW] } else { sums };
        let (mut header, mut left) = (n_tile.bytes.as_ptr(), layout.blocks);
        let mut codes = header.wrapping_add(layout.header_bytes);
        // Each block prefetches as many bytes as it takes, in the order in which they lie.
        let rate = n_tile.pitch.div_ceil(layout.blocks);
        let (distance, spread) = match n_tile.order() {
            Order::Apart => (PREFETCH, n_tile.stride),
            Order::Woven => (WOVEN_PREFETCH, rate / PANELS),
        };
        let mut ahead = header.wrapping_add(distance);
        for blocks in input.chunks_exact(sums.len()) {
            if left == 0 {
                (header, left) = (header.wrapping_add(n_tile.pitch), layout.blocks);
                (codes, ahead) = (header.wrapping_add(layout.header_bytes), header.wrapping_add(distance));
            }
            for pair in 0..PANELS / 2 {
                for line in 0..=STORED * LANES * QUAD / LINE {
                    wide.prefetch(ahead.wrapping_add(2 * pair * spread + line * LINE));
                    wide.prefetch(ahead.wrapping_add((2 * pair + 1) * spread + line * LINE));
                }
                let offset = 2 * pair * n_tile.stride;
                // SAFETY: these are the places of this block and of its unit.
                let packed = unsafe { self.block(header.add(offset), codes.add(offset), n_tile.stride) };
                if const { FEW > 0 } {
                    tile::<W, FEW, RUNS, _>(wide, &packed, pair, blocks, sums);
                    continue;
                }
                let (unpacked, mut done) = (Unpacked::new(&packed), 0);
                if Self::FOURS {
                    done += tiles::<W, 4, RUNS, _>(wide, &unpacked, pair, blocks, sums);
                }
                if Self::PAIRS {
                    done += tiles::<W, 2, RUNS, _>(wide, &unpacked, pair, &blocks[done..], &mut sums[done..]);
                }
                tiles::<W, 1, RUNS, _>(wide, &unpacked, pair, &blocks[done..], &mut sums[done..]);
            }
            (codes, ahead, left) = (codes.wrapping_add(layout.block_bytes), ahead.wrapping_add(rate), left - 1);
        }
    }
}

/// Multiplies as many rows as fill whole tiles, and returns their count.
#[inline(always)]
fn tiles<W: Wide, const ROWS: usize, const RUNS: usize, C: Codes<W>>(
    wide: W,
    codes: &C,
    pair: usize,
    blocks: &[Block],
    sums: &mut [Sums],
) -> usize {
    for (blocks, sums) in blocks.as_chunks::<ROWS>().0.iter().zip(sums.as_chunks_mut::<ROWS>().0) {
        tile::<W, ROWS, RUNS, C>(wide, codes, pair, blocks, sums);
    }
    blocks.len() / ROWS * ROWS
}

#[inline(always)]
fn tile<W: Wide, const ROWS: usize, const RUNS: usize, C: Codes<W>>(
    wide: W,
    codes: &C,
    pair: usize,
    blocks: &[Block],
    sums: &mut [Sums],
) {
    let (blocks, sums) = (&blocks[..ROWS], &mut sums[..ROWS]);
    for run in 0..RUNS {
        let first = run * QUADS / RUNS;
        let rows = from_fn(|row| &blocks[row].quads[first..first + QUADS / RUNS]);
        let mut dots: [_; ROWS] = codes.dots(wide, 0, first, rows);
        if C::HAS_DIGITS {
            for (dot, high) in dots.iter_mut().zip(codes.dots(wide, 1, first, rows)) {
                *dot = wide.mul_add(high, wide.splat((1 << DIGIT) as f32), *dot);
            }
        }
        let [scale, floor] = codes.factors(run);
        for ((block, sums), dot) in blocks.iter().zip(&mut *sums).zip(dots) {
            let (x_scale, total) = (wide.splat(block.scale), wide.splat(block.totals[RUNS - 1 + run]));
            let sum = &mut sums.0.as_chunks_mut::<WIDE>().0[pair];
            *sum =
                wide.values(wide.mul_add(dot, wide.mul(scale, x_scale), wide.mul_add(floor, total, wide.load(*sum))));
        }
    }
}

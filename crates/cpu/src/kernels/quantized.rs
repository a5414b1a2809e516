//! A strip of quantized weights times rows of int8 activations.
//!
//! For each run of weights under one scale, in the order of K, a lane computes
//!
//! ```text
//! sum = fma(fma(scale, -zero, min), Σ x * step, sum)
//! sum = fma(Σ code · x, scale * step, sum)             both Σ are exact: they stay below 2^24
//! ```
//!
//! A block is unpacked once and every row then passes over it, a few at a time. Integer products take two vectors of
//! codes at once: those of two panels, or, where codes are too wide to be summed in 16 bits, the low and the high
//! four bits of one panel.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{Pod, Zeroable, cast};
use dalsegno_plan::scalar::{BLOCK, quantize, zero_code};
use dalsegno_plan::{Levels, Scheme};

use super::Sums;
use crate::simd::{LANES, LINE, QUAD, Simd, read};
use crate::weights::{Layout, PANELS, Strip, planes};

const QUADS: usize = BLOCK / QUAD;
/// Bits in half of a wide code.
const DIGIT: usize = 4;
/// How far ahead of its use each panel is prefetched, in bytes.
const PREFETCH: usize = 768;

/// Consecutive activations of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    quads: [[i8; QUAD]; QUADS],
    step: f32,
    /// The step times the sum of the levels: of all, of the first half and of the second.
    totals: [f32; 3],
}

impl Block {
    #[inline(always)]
    pub fn new(values: &[f32; BLOCK]) -> Self {
        let (step, levels) = quantize(values);
        let total = |half: &[i8]| half.iter().map(|&level| i16::from(level)).sum::<i16>();
        let (first, second) = (total(&levels[..BLOCK / 2]), total(&levels[BLOCK / 2..]));
        Self { quads: cast(levels), step, totals: [first + second, first, second].map(|sum| f32::from(sum) * step) }
    }
}

/// Adds the products to `sums`. `input` is `[block][row]`.
pub fn multiply<S: Simd>(simd: S, scheme: &Scheme, strip: Strip<'_>, input: &[Block], sums: &mut [Sums]) {
    let kernel = match (scheme.levels, scheme.bits) {
        (Levels::Table(_), _) => choose::<S, 4, true>(scheme),
        (_, 2) => choose::<S, 2, false>(scheme),
        (_, 3) => choose::<S, 3, false>(scheme),
        (_, 4) => choose::<S, 4, false>(scheme),
        (_, 5) => choose::<S, 5, false>(scheme),
        (_, 6) => choose::<S, 6, false>(scheme),
        _ => choose::<S, 8, true>(scheme),
    };
    kernel(simd, scheme, strip, input, sums);
}

type Multiply<S> = fn(S, &Scheme, Strip<'_>, &[Block], &mut [Sums]);

fn choose<S: Simd, const BITS: usize, const WIDE: bool>(scheme: &Scheme) -> Multiply<S> {
    if scheme.group < BLOCK { Kernel::<S, BITS, WIDE, 2>::multiply } else { Kernel::<S, BITS, WIDE, 1>::multiply }
}

/// Codes are stored in `BITS` bits, and a block has `RUNS` scales. `WIDE` codes unpack to whole bytes: eight-bit ones
/// as they are, four-bit ones through their table.
#[derive(Clone, Copy)]
struct Kernel<S: Simd, const BITS: usize, const WIDE: bool, const RUNS: usize> {
    simd: S,
    layout: Layout,
    mins: bool,
    minus_zero: S::Floats,
    /// The low and the high digit of each entry of the table.
    digits: [[u8; 16]; 2],
}

/// One block of the panels that are multiplied together.
struct Unpacked<S: Simd, const RUNS: usize> {
    codes: [[S::Bytes; QUADS]; 2],
    /// For each panel and run: the scale, and the value of code zero.
    factors: [[[S::Floats; 2]; RUNS]; 2],
}

impl<S: Simd, const BITS: usize, const WIDE: bool, const RUNS: usize> Kernel<S, BITS, WIDE, RUNS> {
    /// Panels in an [`Unpacked`].
    const TOGETHER: usize = if WIDE { 1 } else { 2 };
    /// Bits in an unpacked code.
    const CODE_BITS: usize = if WIDE { DIGIT } else { BITS };

    fn multiply(simd: S, scheme: &Scheme, strip: Strip<'_>, input: &[Block], sums: &mut [Sums]) {
        let (layout, zero) = (Layout::new(scheme), zero_code(&scheme.levels));
        assert!(usize::from(scheme.bits) == BITS && layout.runs == RUNS && input.len().is_multiple_of(layout.blocks));
        let panel_bytes = layout.panel_bytes(input.len() / sums.len() * BLOCK);
        assert_eq!(strip.bytes.len(), (PANELS - 1) * strip.stride + panel_bytes);
        let table = match scheme.levels {
            Levels::Table(table) => table.map(|level| zero.wrapping_add_signed(level)),
            Levels::Offset(_) => [0; 16],
        };
        let digits = [table.map(|code| code & 15), table.map(|code| code >> DIGIT)];
        let kernel = Self { simd, layout, mins: scheme.mins, minus_zero: cast([-f32::from(zero); LANES]), digits };
        // SAFETY: the strip has a block for each of the input's, laid out as the constants say.
        simd.enter(
            #[inline(always)]
            move || unsafe {
                match sums.len() {
                    1 => kernel.walk_holding::<1>(strip, input, sums),
                    2 => kernel.walk_holding::<2>(strip, input, sums),
                    _ => kernel.walk::<0>(strip, input, sums),
                }
            },
        );
    }

    /// Decoding gets loops of its own, in which the codes never leave their registers.
    ///
    /// # Safety
    /// As for [`Self::walk`].
    #[inline(always)]
    unsafe fn walk_holding<const ROWS: usize>(self, strip: Strip<'_>, input: &[Block], sums: &mut [Sums]) {
        let mut held: [Sums; ROWS] = from_fn(|row| sums[row]);
        // SAFETY: passed on from the caller.
        unsafe { self.walk::<ROWS>(strip, input, &mut held) };
        sums.copy_from_slice(&held);
    }

    /// `HELD` is the number of rows, or zero for any number.
    ///
    /// # Safety
    /// Each panel of the strip must have this kernel's layout, and a block for each of a row of the input.
    #[inline(always)]
    unsafe fn walk<const HELD: usize>(self, strip: Strip<'_>, input: &[Block], sums: &mut [Sums]) {
        let (mut header, mut codes, mut left) = (0, 0, 0);
        for blocks in input.chunks_exact(sums.len()) {
            if left == 0 {
                (header, codes, left) = (codes, codes + self.layout.header_bytes, self.layout.blocks);
            }
            for first in (0..PANELS / Self::TOGETHER).map(|index| index * Self::TOGETHER) {
                // SAFETY: these are the offsets of this block and of its unit.
                let unpacked = unsafe { self.unpack(strip, first, header, codes) };
                if HELD == 1 {
                    self.tiles::<1, false>(&unpacked, first, blocks, sums);
                } else if HELD == 2 {
                    self.tiles::<2, false>(&unpacked, first, blocks, sums);
                } else {
                    // Wider codes need two sets of integer sums, so fewer rows fit the registers.
                    let mut done = 0;
                    if Self::CODE_BITS <= DIGIT {
                        done += self.tiles::<4, true>(&unpacked, first, blocks, sums);
                    }
                    done += self.tiles::<2, true>(&unpacked, first, &blocks[done..], &mut sums[done..]);
                    self.tiles::<1, true>(&unpacked, first, &blocks[done..], &mut sums[done..]);
                }
            }
            (codes, left) = (codes + self.layout.block_bytes, left - 1);
        }
    }

    /// Multiplies as many rows as fill whole tiles, and returns their count. `STORED` keeps the codes in memory.
    #[inline(always)]
    fn tiles<const ROWS: usize, const STORED: bool>(
        self,
        unpacked: &Unpacked<S, RUNS>,
        first: usize,
        blocks: &[Block],
        sums: &mut [Sums],
    ) -> usize {
        let simd = self.simd;
        for (blocks, sums) in blocks.as_chunks::<ROWS>().0.iter().zip(sums.as_chunks_mut::<ROWS>().0) {
            let Unpacked { codes, factors } = if STORED { black_box(unpacked) } else { unpacked };
            for run in 0..RUNS {
                let part = || run * QUADS / RUNS..(run + 1) * QUADS / RUNS;
                let rows = from_fn(|row| &blocks[row].quads[part()]);
                let dots = simd.dots::<ROWS>([&codes[0][part()], &codes[1][part()]], Self::CODE_BITS, rows);
                for ((block, sums), mut dots) in blocks.iter().zip(&mut *sums).zip(dots) {
                    if WIDE {
                        dots[0] = simd.mul_add(dots[1], simd.splat((1 << DIGIT) as f32), dots[0]);
                    }
                    let (step, total) = (simd.splat(block.step), simd.splat(block.totals[RUNS - 1 + run]));
                    for panel in 0..Self::TOGETHER {
                        let sum = &mut sums.0.as_chunks_mut::<LANES>().0[first + panel];
                        let [scale, floor] = factors[panel][run];
                        *sum = cast(simd.mul_add(
                            dots[panel],
                            simd.mul(scale, step),
                            simd.mul_add(floor, total, cast(*sum)),
                        ));
                    }
                }
            }
        }
        blocks.len() / ROWS * ROWS
    }

    /// # Safety
    /// In the panels from `first`, `header` must be the offset of a unit and `codes` that of one of its blocks.
    #[inline(always)]
    unsafe fn unpack(self, strip: Strip<'_>, first: usize, header: usize, codes: usize) -> Unpacked<S, RUNS> {
        let mut unpacked = Unpacked { codes: Zeroable::zeroed(), factors: [[[self.minus_zero; 2]; RUNS]; 2] };
        for panel in 0..Self::TOGETHER {
            let start = strip.bytes.as_ptr().wrapping_add((first + panel) * strip.stride);
            for line in 0..=BITS * LANES * QUAD / LINE {
                self.simd.prefetch(start.wrapping_add(codes + PREFETCH + line * LINE));
            }
            for run in 0..RUNS {
                // SAFETY: the caller vouches for the offsets.
                let (scale, min) = unsafe {
                    let (header, codes) = (start.add(header), start.add(codes));
                    let min = if self.mins { self.factor(header, codes, 1, run) } else { self.simd.splat(0.0) };
                    (self.factor(header, codes, 0, run), min)
                };
                unpacked.factors[panel][run] = [scale, self.simd.mul_add(scale, self.minus_zero, min)];
            }
            // SAFETY: a block starts with its bit planes.
            let vectors = unsafe { read(start.add(codes)) };
            for quad in 0..QUADS {
                unpacked.codes[panel][quad] = self.quad(&vectors, quad, 0);
                if WIDE {
                    unpacked.codes[1][quad] = self.quad(&vectors, quad, 1);
                }
            }
        }
        unpacked
    }

    /// One quad of a block's codes, or one digit of it if they are wide.
    #[inline(always)]
    fn quad(self, vectors: &[S::Bytes; BITS], quad: usize, digit: usize) -> S::Bytes {
        let (simd, (low, high)) = (self.simd, const { planes(BITS) });
        if BITS == 8 {
            return simd.field(vectors[quad], DIGIT, digit * DIGIT, 0);
        }
        let codes = simd.field(vectors[quad % low], low, quad / low * low, 0);
        if WIDE {
            simd.look_up(self.digits[digit], codes)
        } else if high > 0 {
            simd.or(codes, simd.field(vectors[low + quad % high], high, quad / high * high, low))
        } else {
            codes
        }
    }

    /// A run's scale (`kind` 0) or minimum (`kind` 1).
    ///
    /// # Safety
    /// `header` must point to a unit that has this kind, and `codes` to one of its blocks.
    #[inline(always)]
    unsafe fn factor(self, header: *const u8, codes: *const u8, kind: usize, run: usize) -> S::Floats {
        let Self { simd, layout, .. } = self;
        // SAFETY: these are the places that `Layout` gives.
        unsafe {
            let stored = header.add(kind * layout.to_min);
            if layout.nested {
                let multipliers = read(codes.add((BITS * QUAD + kind * RUNS + run) * LANES));
                simd.mul(simd.widen_f16(read(stored)), simd.widen_i8(multipliers))
            } else {
                simd.read_floats(layout.float, stored.add(run * layout.scale_bytes))
            }
        }
    }
}

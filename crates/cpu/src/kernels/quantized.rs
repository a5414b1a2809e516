//! A strip of quantized weights times rows of int8 activations.
//!
//! One block of one panel is unpacked into eight registers and stays there while every row passes over it, so one
//! loop serves decode and prefill. For each run of weights under one scale, a lane computes
//!
//! ```text
//! dot  = Σ level · x                      exact: below 2^24 in magnitude
//! term = dot * scale;  term = fma(min, Σ x, term)
//! sum  = fma(term, step, sum)             runs in the order of K
//! ```

use bytemuck::{Pod, Zeroable, cast};
use dalsegno_plan::scalar::{BLOCK, quantize};
use dalsegno_plan::{Levels, Scheme};

use super::Sums;
use crate::simd::{LANES, LINE, QUAD, Simd, read};
use crate::weights::{Layout, PANELS, Strip, planes};

const QUADS: usize = BLOCK / QUAD;

/// How far ahead of its use each panel is prefetched, in bytes.
const PREFETCH: usize = 768;

/// Consecutive activations of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    quads: [[i8; QUAD]; QUADS],
    step: f32,
    /// The sums of the levels: of all, of the first half and of the second.
    totals: [f32; 3],
}

impl Block {
    #[inline(always)]
    pub fn new(values: &[f32; BLOCK]) -> Self {
        let (step, levels) = quantize(values);
        let total = |half: &[i8]| half.iter().map(|&level| i16::from(level)).sum::<i16>();
        let (first, second) = (total(&levels[..BLOCK / 2]), total(&levels[BLOCK / 2..]));
        Self { quads: cast(levels), step, totals: [(first + second).into(), first.into(), second.into()] }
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

type Kernel<S> = fn(S, &Scheme, Strip<'_>, &[Block], &mut [Sums]);

fn choose<S: Simd, const BITS: usize, const SIGNED: bool>(scheme: &Scheme) -> Kernel<S> {
    match (scheme.group < BLOCK, scheme.mins) {
        (false, false) => kernel::<S, BITS, SIGNED, 1, false>,
        (false, true) => kernel::<S, BITS, SIGNED, 1, true>,
        (true, false) => kernel::<S, BITS, SIGNED, 2, false>,
        (true, true) => kernel::<S, BITS, SIGNED, 2, true>,
    }
}

/// `SIGNED` codes unpack to signed bytes: eight-bit ones as they are, four-bit ones through the table.
fn kernel<S: Simd, const BITS: usize, const SIGNED: bool, const RUNS: usize, const MINS: bool>(
    simd: S,
    scheme: &Scheme,
    strip: Strip<'_>,
    input: &[Block],
    sums: &mut [Sums],
) {
    let (layout, rows) = (Layout::new(scheme), sums.len());
    let units = input.len() / (rows * layout.blocks);
    assert!(usize::from(scheme.bits) == BITS && layout.runs == RUNS && scheme.mins == MINS);
    assert_eq!(strip.bytes.len(), (PANELS - 1) * strip.stride + units * layout.unit_bytes());
    // A level is the unpacked byte plus `shift`.
    let (table, shift) = match scheme.levels {
        Levels::Table(table) => (table, 0.0),
        Levels::Offset(zero) => ([0; 16], if SIGNED { 128.0 } else { 0.0 } - f32::from(zero)),
    };
    simd.enter(
        #[inline(always)]
        move || {
            let shift = simd.splat(shift);
            let mut blocks = input.chunks_exact(rows);
            for unit in (0..units).map(|unit| unit * layout.unit_bytes()) {
                for (index, blocks) in blocks.by_ref().take(layout.blocks).enumerate() {
                    for panel in 0..PANELS {
                        let header = strip.bytes.as_ptr().wrapping_add(panel * strip.stride + unit);
                        let codes = header.wrapping_add(layout.header_bytes + index * layout.block_bytes);
                        for line in 0..=BITS * LANES * QUAD / LINE {
                            simd.prefetch(codes.wrapping_add(PREFETCH + line * LINE));
                        }
                        // SAFETY: the strip holds `units` units of each panel, laid out as the constants say.
                        let (quads, [scales, mins]) = unsafe {
                            let factors = factors::<S, BITS, RUNS, MINS>(simd, &layout, header, codes);
                            (unpack::<S, BITS, SIGNED>(simd, read(codes), table), factors)
                        };
                        for (block, sums) in blocks.iter().zip(&mut *sums) {
                            let sum = &mut sums.0.as_chunks_mut::<LANES>().0[panel];
                            let mut value = cast(*sum);
                            for run in 0..RUNS {
                                let part = run * QUADS / RUNS..(run + 1) * QUADS / RUNS;
                                let (quads, levels) = (&quads[part.clone()], &block.quads[part]);
                                let dot = match SIGNED {
                                    true => simd.dot_signed(quads, levels),
                                    false => simd.dot_unsigned(quads, BITS, levels),
                                };
                                let total = simd.splat(block.totals[RUNS - 1 + run]);
                                let mut term = simd.mul(simd.mul_add(total, shift, dot), scales[run]);
                                if MINS {
                                    term = simd.mul_add(mins[run], total, term);
                                }
                                value = simd.mul_add(term, simd.splat(block.step), value);
                            }
                            *sum = cast(value);
                        }
                    }
                }
            }
        },
    );
}

/// A block's quads from its bit planes.
#[inline(always)]
fn unpack<S: Simd, const BITS: usize, const SIGNED: bool>(
    simd: S,
    vectors: [S::Bytes; BITS],
    table: [i8; 16],
) -> [S::Bytes; QUADS] {
    let (low, high) = const { planes(BITS) };
    let mut quads = [vectors[0]; QUADS];
    for (quad, codes) in quads.iter_mut().enumerate() {
        *codes = vectors[quad % low];
        if BITS < 8 {
            *codes = simd.field(*codes, low, quad / low * low, 0);
            if high > 0 {
                *codes = simd.or(*codes, simd.field(vectors[low + quad % high], high, quad / high * high, low));
            }
            if SIGNED {
                *codes = simd.look_up(table, *codes);
            }
        }
    }
    quads
}

/// The scale of each run of a block, and its minimum.
///
/// # Safety
/// `header` must point to a unit with this layout, and `codes` to one of its blocks.
#[inline(always)]
unsafe fn factors<S: Simd, const BITS: usize, const RUNS: usize, const MINS: bool>(
    simd: S,
    layout: &Layout,
    header: *const u8,
    codes: *const u8,
) -> [[S::Floats; RUNS]; 2] {
    let mut factors = [[simd.splat(0.0); RUNS]; 2];
    for (kind, factors) in factors.iter_mut().enumerate().take(1 + usize::from(MINS)) {
        for (run, factor) in factors.iter_mut().enumerate() {
            // SAFETY: these are the places that `Layout` gives.
            *factor = unsafe {
                let stored = header.add(kind * layout.to_min);
                if layout.nested {
                    let multipliers = read(codes.add((BITS * QUAD + kind * RUNS + run) * LANES));
                    simd.mul(simd.widen_f16(read(stored)), simd.widen_i8(multipliers))
                } else {
                    simd.read_floats(layout.float, stored.add(run * LANES * layout.float.size()))
                }
            };
        }
    }
    factors
}

//! The register tile under float matrices and both halves of attention.
//!
//! Each lane of each sum takes one fused multiply-add for each step, in order. The tile's shape only decides how
//! many such chains run side by side.

use dalsegno_plan::Float;

use crate::simd::{LANES, Simd, read};

/// The most rows in a tile. With four vectors, their sums and operands fill sixteen registers.
pub const TILE_ROWS: usize = 3;
/// Steps between prefetches, and lines in each.
pub const BEAT: usize = 4;

/// Vectors in memory: vector `v` of step `s` is `s * along + v * across` bytes from the start.
#[derive(Clone, Copy)]
pub struct Grid {
    pub float: Float,
    pub start: *const u8,
    pub along: usize,
    pub across: usize,
}

/// What to prefetch: on each beat, [`BEAT`] addresses that are `spread` bytes apart and then advance by `rate`.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub next: *const u8,
    pub spread: usize,
    pub rate: usize,
}

/// For each row, adds `inputs[row][step]` times the grid's `VECTORS` vectors to `sums[row]`, for each of `steps`.
///
/// # Safety
/// The grid and each input must be readable for that many steps, and each sum writable for that many vectors.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    grid: Grid,
    steps: usize,
    inputs: [*const f32; ROWS],
    sums: [*mut f32; ROWS],
    ahead: &mut Ahead,
) {
    // SAFETY: every access is to a step below `steps`, a vector below `VECTORS` and a row below `ROWS`.
    unsafe {
        let mut held = [[simd.splat(0.0); VECTORS]; ROWS];
        for (held, sum) in held.iter_mut().zip(sums) {
            *held = read(sum.cast());
        }
        for beat in 0..steps / BEAT {
            for line in 0..BEAT {
                simd.prefetch(ahead.next.wrapping_add(line * ahead.spread));
            }
            ahead.next = ahead.next.wrapping_add(ahead.rate);
            for offset in 0..BEAT {
                advance(simd, grid, beat * BEAT + offset, inputs, &mut held);
            }
        }
        for step in steps / BEAT * BEAT..steps {
            advance(simd, grid, step, inputs, &mut held);
        }
        for (held, sum) in held.iter().zip(sums) {
            for (vector, &value) in held.iter().enumerate() {
                sum.add(vector * LANES).cast::<S::Floats>().write_unaligned(value);
            }
        }
    }
}

/// # Safety
/// The grid and each input must be readable at `step`.
#[inline(always)]
unsafe fn advance<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    grid: Grid,
    step: usize,
    inputs: [*const f32; ROWS],
    held: &mut [[S::Floats; VECTORS]; ROWS],
) {
    let mut factors = [simd.splat(0.0); ROWS];
    for (factor, input) in factors.iter_mut().zip(inputs) {
        // SAFETY: the caller vouches for this step.
        *factor = simd.splat(unsafe { *input.add(step) });
    }
    for vector in 0..VECTORS {
        // SAFETY: likewise.
        let weights = unsafe { simd.read_floats(grid.float, grid.start.add(step * grid.along + vector * grid.across)) };
        for (held, factor) in held.iter_mut().zip(factors) {
            held[vector] = simd.settle(simd.mul_add(weights, factor, held[vector]));
        }
    }
}

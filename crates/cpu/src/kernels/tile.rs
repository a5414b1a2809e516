//! The register tile under float matrices and both halves of attention.
//!
//! Each lane of each sum takes one fused multiply-add for each step, in order. The tile's shape only decides how
//! many such chains run side by side.

use dalsegno_plan::Float;

use crate::simd::{WIDE, Wide};

/// Rows in a tile of two vectors, whose sums and operands fill the registers. [`Wide::ROOMY`] ones hold twice that.
pub const TILE_ROWS: usize = 3;
/// Steps between prefetches, and lines in each.
pub const BEAT: usize = 4;

/// The rows of the next tile, when so many are left: 1, 2, [`TILE_ROWS`] or twice that.
#[inline(always)]
pub fn tile_rows<W: Wide>(left: usize) -> usize {
    match left {
        _ if W::ROOMY && left >= 2 * TILE_ROWS => 2 * TILE_ROWS,
        // One row has too few chains to keep the multipliers busy, so two and two are quicker than three and one.
        4 => 2,
        _ => left.min(TILE_ROWS),
    }
}

/// Half vectors in memory: half `h` of step `s` is `s * along + h * across` bytes from the start.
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
    /// The next tile's inputs, end to end, if they are not in the cache.
    pub inputs: Option<*const f32>,
}

/// For each row, adds `inputs[row][step]` times the grid's `VECTORS` vectors to `sums[row]`, for each of `steps`.
/// `fresh` sums start from zero.
///
/// # Safety
/// The grid and each input must be readable for that many steps, and each sum writable for that many vectors.
#[inline(always)]
pub unsafe fn accumulate<W: Wide, const VECTORS: usize, const ROWS: usize>(
    wide: W,
    grid: Grid,
    steps: usize,
    inputs: [*const f32; ROWS],
    sums: [*mut f32; ROWS],
    fresh: bool,
    ahead: &mut Ahead,
) {
    // SAFETY: every access is to a step below `steps`, a vector below `VECTORS` and a row below `ROWS`.
    unsafe {
        let mut held = [[wide.splat(0.0); VECTORS]; ROWS];
        if !fresh {
            for (held, sum) in held.iter_mut().zip(sums) {
                for (vector, held) in held.iter_mut().enumerate() {
                    *held = wide.load(sum.add(vector * WIDE).cast::<[f32; WIDE]>().read());
                }
            }
        }
        for beat in 0..steps / BEAT {
            for line in 0..BEAT {
                wide.prefetch(ahead.next.wrapping_add(line * ahead.spread));
            }
            ahead.next = ahead.next.wrapping_add(ahead.rate);
            if let Some(inputs) = ahead.inputs {
                wide.prefetch(inputs.wrapping_add(beat * BEAT * ROWS).cast());
            }
            // Written out, because the compiler would leave a loop.
            advance(wide, grid, beat * BEAT, inputs, &mut held);
            advance(wide, grid, beat * BEAT + 1, inputs, &mut held);
            advance(wide, grid, beat * BEAT + 2, inputs, &mut held);
            advance(wide, grid, beat * BEAT + 3, inputs, &mut held);
        }
        for step in steps / BEAT * BEAT..steps {
            advance(wide, grid, step, inputs, &mut held);
        }
        for (held, sum) in held.iter().zip(sums) {
            for (vector, &value) in held.iter().enumerate() {
                sum.add(vector * WIDE).cast::<[f32; WIDE]>().write(wide.values(value));
            }
        }
    }
}

/// # Safety
/// The grid and each input must be readable at `step`.
#[inline(always)]
unsafe fn advance<W: Wide, const VECTORS: usize, const ROWS: usize>(
    wide: W,
    grid: Grid,
    step: usize,
    inputs: [*const f32; ROWS],
    held: &mut [[W::Floats; VECTORS]; ROWS],
) {
    let mut factors = [wide.splat(0.0); ROWS];
    for (factor, input) in factors.iter_mut().zip(inputs) {
        // SAFETY: the caller vouches for this step.
        *factor = wide.splat(unsafe { *input.add(step) });
    }
    for vector in 0..VECTORS {
        let low = grid.start.wrapping_add(step * grid.along + 2 * vector * grid.across);
        let mut sums = factors;
        for (sum, held) in sums.iter_mut().zip(&*held) {
            *sum = held[vector];
        }
        // SAFETY: likewise.
        sums = unsafe { wide.add_multiples(grid.float, [low, low.add(grid.across)], factors, sums) };
        for (held, sum) in held.iter_mut().zip(sums) {
            held[vector] = sum;
        }
    }
}

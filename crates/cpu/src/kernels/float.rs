//! A strip of float weights times rows of f32 activations.
//!
//! K is cut into chunks, so that a chunk of the strip stays in the first-level cache while every row passes over it.
//! Sums carry on from chunk to chunk, which leaves one chain of fused multiply-adds in the order of K.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use dalsegno_plan::Float;

use super::Sums;
use super::tile::{Ahead, BEAT, Grid, TILE_ROWS, accumulate};
use crate::simd::{LANES, Simd};
use crate::weights::{PANELS, Strip};

/// Activations in a [`Chunk`].
pub const CHUNK: usize = 128;

/// Consecutive activations of one row. The last chunk of a row may be partly unused.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Chunk(pub [f32; CHUNK]);

/// Adds the products to `sums`. `input` is `[chunk][row]`.
pub fn multiply<S: Simd>(simd: S, float: Float, columns: usize, strip: Strip<'_>, input: &[Chunk], sums: &mut [Sums]) {
    assert_eq!(input.len(), columns.div_ceil(CHUNK) * sums.len());
    assert_eq!(strip.bytes.len(), (PANELS - 1) * strip.stride + columns * LANES * float.size());
    simd.enter(
        #[inline(always)]
        || match float {
            Float::F32 => multiply_as(simd, Float::F32, columns, strip, input, sums),
            Float::F16 => multiply_as(simd, Float::F16, columns, strip, input, sums),
            Float::Bf16 => multiply_as(simd, Float::Bf16, columns, strip, input, sums),
        },
    );
}

#[inline(always)]
fn multiply_as<S: Simd>(simd: S, float: Float, columns: usize, strip: Strip<'_>, input: &[Chunk], sums: &mut [Sums]) {
    let along = LANES * float.size();
    // The tiles share the fetching of the next chunk, so that memory stays busy while all of them compute.
    let rate = (BEAT * along).div_ceil(sums.len().div_ceil(TILE_ROWS));
    for (index, chunks) in input.chunks_exact(sums.len()).enumerate() {
        let start = strip.bytes[index * CHUNK * along..].as_ptr();
        let grid = Grid { float, start, along, across: strip.stride };
        let steps = CHUNK.min(columns - index * CHUNK);
        let mut ahead = Ahead { next: start.wrapping_add(CHUNK * along), spread: strip.stride, rate };
        for (chunks, sums) in chunks.chunks(TILE_ROWS).zip(sums.chunks_mut(TILE_ROWS)) {
            // SAFETY: `multiply` checked that each panel has `columns` steps, and these lie among them.
            unsafe {
                match sums.len() {
                    1 => tile::<S, 1>(simd, grid, steps, chunks, sums, &mut ahead),
                    2 => tile::<S, 2>(simd, grid, steps, chunks, sums, &mut ahead),
                    _ => tile::<S, TILE_ROWS>(simd, grid, steps, chunks, sums, &mut ahead),
                }
            }
        }
    }
}

/// # Safety
/// The grid must be readable for `steps` steps, at most [`CHUNK`], and there must be `ROWS` sums.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    grid: Grid,
    steps: usize,
    chunks: &[Chunk],
    sums: &mut [Sums],
    ahead: &mut Ahead,
) {
    let first = sums.as_mut_ptr();
    let (inputs, sums) = (from_fn(|row| chunks[row].0.as_ptr()), from_fn(|row| first.wrapping_add(row).cast()));
    // SAFETY: a chunk has `CHUNK` steps and a sum has `PANELS` vectors.
    unsafe { accumulate::<S, PANELS, ROWS>(simd, grid, steps, inputs, sums, ahead) }
}

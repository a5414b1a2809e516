//! Small f32 matrices. Each value of a matmul is one chain of fused multiply-adds from zero, in the order of K.

use std::array::from_fn;

use crate::simd::Simd;

/// The sums that are held in registers.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 16;

/// Row-major, with each row padded to whole tiles.
pub struct Table {
    pub columns: usize,
    stride: usize,
    values: Vec<f32>,
}

impl Table {
    pub fn new(rows: usize, columns: usize) -> Self {
        // An odd number of cache lines keeps a column from falling into a few cache sets.
        let stride = (columns.div_ceil(TILE_COLUMNS) | 1) * TILE_COLUMNS;
        Self { columns, stride, values: vec![0.0; rows * stride] }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.columns]
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.stride).map(|row| &row[..self.columns])
    }

    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_exact_mut(self.stride).map(|row| &mut row[..self.columns])
    }

    pub fn transposed(&self) -> Self {
        let mut other = Self::new(self.columns, self.rows().len());
        for (index, row) in self.rows().enumerate() {
            other.rows_mut().zip(row).for_each(|(column, &value)| column[index] = value);
        }
        other
    }

    /// The matmul with the first `columns` of `right`.
    pub fn times<S: Simd>(&self, simd: S, right: &Self, columns: usize) -> Self {
        assert!(self.columns == right.rows().len() && columns <= right.columns);
        let rows = self.rows().len();
        let mut matmul = Self::new(rows, columns);
        simd.enter(
            #[inline(always)]
            || {
                for column in (0..columns).step_by(TILE_COLUMNS) {
                    for first in (0..rows).step_by(TILE_ROWS) {
                        let tile = right.tile(from_fn(|row| self.row((first + row).min(rows - 1))), column);
                        for (row, sums) in (first..rows).zip(&tile) {
                            matmul.values[row * matmul.stride + column..][..TILE_COLUMNS].copy_from_slice(sums);
                        }
                    }
                }
            },
        );
        matmul
    }

    /// The products of a few rows with this table's columns from `column` on.
    #[inline(always)]
    fn tile(&self, left: [&[f32]; TILE_ROWS], column: usize) -> [[f32; TILE_COLUMNS]; TILE_ROWS] {
        let mut sums = [[0.0; TILE_COLUMNS]; TILE_ROWS];
        for (step, right) in self.values.chunks_exact(self.stride).enumerate() {
            let right = &right[column..][..TILE_COLUMNS];
            for row in 0..TILE_ROWS {
                let factor = left[row][step];
                for lane in 0..TILE_COLUMNS {
                    sums[row][lane] = right[lane].mul_add(factor, sums[row][lane]);
                }
            }
        }
        sums
    }
}

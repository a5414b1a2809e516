//! The rows of a matrix of floats or FP8 whose file holds its transpose.
//!
//! Any few rows are then spread over the whole tensor. So it is turned once, and kept until every row has been read.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use dalsegno_plan::{Matrix, ReadError, RowSource, Rows};

use crate::unpack::{Fp8, reset};

/// Stored rows that are turned at a time.
const TILE: usize = 64;

/// Every `step`th column of `stored`, from column `first`, as one of `rows` rows.
pub(crate) struct Transposed {
    stored: Matrix,
    /// Bytes in a weight.
    size: usize,
    rows: usize,
    step: usize,
    first: usize,
    turned: Mutex<Turned>,
}

#[derive(Default)]
struct Turned {
    data: Vec<u8>,
    unread_rows: usize,
}

impl Transposed {
    pub fn new(stored: Matrix, size: usize, rows: usize, step: usize, first: usize) -> Self {
        Self { stored, size, rows, step, first, turned: Mutex::default() }
    }

    fn turn<const SIZE: usize>(&self) -> Result<Turned, ReadError> {
        let (rows, columns) = (self.rows, self.stored.rows);
        let (mut data, mut tile) = (vec![0; rows * columns * SIZE], Rows::default());
        for start in (0..columns).step_by(TILE) {
            self.stored.source.read(start..columns.min(start + TILE), &mut tile)?;
            let stored = tile.data.as_chunks::<SIZE>().0;
            for (index, row) in data.as_chunks_mut().0.chunks_exact_mut(columns).enumerate() {
                let column = stored[index * self.step + self.first..].iter().step_by(self.stored.columns);
                row[start..].iter_mut().zip(column).for_each(|(to, from)| *to = *from);
            }
        }
        Ok(Turned { data, unread_rows: rows })
    }
}

impl RowSource for Transposed {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        let mut turned = self.turned.lock().unwrap_or_else(PoisonError::into_inner);
        if turned.unread_rows == 0 {
            *turned = match self.size {
                4 => self.turn::<4>(),
                2 => self.turn::<2>(),
                _ => self.turn::<1>(),
            }?;
        }
        let width = self.stored.rows * self.size;
        let missing = || ReadError(format!("tensor `{}` has no rows {rows:?}", self.stored.name));
        reset(out, 0);
        out.data.extend_from_slice(turned.data.get(rows.start * width..rows.end * width).ok_or_else(missing)?);
        turned.unread_rows = turned.unread_rows.saturating_sub(rows.len());
        if turned.unread_rows == 0 {
            *turned = Turned::default();
        }
        Ok(())
    }
}

/// Such rows of FP8 codes, with their scales.
pub(crate) struct TransposedFp8 {
    pub codes: Transposed,
    pub scales: Fp8,
}

impl RowSource for TransposedFp8 {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        self.codes.read(rows.clone(), out)?;
        let unpacked = self.scales.unpack(rows, &mut Vec::new(), out);
        unpacked.map_err(|cause| self.scales.grid.read_error(&self.codes.stored.name, &cause))
    }
}

//! Eight-bit floats (E4M3) with a scale for each block of rows and columns. Every row gets its own copy of its scales.

use std::io;
use std::ops::Range;

use dalsegno_plan::{Encoding, FP8_GROUPS, Float, Rows};

use super::Fp4;
use crate::file::Extent;

#[derive(Clone, Copy, Debug)]
pub(crate) enum ScaleType {
    Float(Float),
    /// A power of two in one byte (E8M0).
    Exponent,
}

impl ScaleType {
    pub fn size(self) -> usize {
        if let Self::Float(float) = self { float.size() } else { 1 }
    }

    fn read(self, bytes: &[u8]) -> f32 {
        if let Self::Float(float) = self { float.read(bytes) } else { 2.0 * Fp4::Mx.scale(bytes[0]) }
    }
}

/// The scales of an FP8 tensor.
#[derive(Clone, Debug)]
pub(crate) struct Fp8 {
    /// Rows and columns under one scale.
    block: [usize; 2],
    columns: usize,
    /// Divides both the block's columns and the tensor's.
    group: usize,
    scale_type: ScaleType,
    pub grid: Extent,
    /// Rows of the grid's matrix that lie before this tensor's.
    first_row: usize,
    /// If the grid is that of the transpose, the scales in one of its rows.
    transposed_width: Option<usize>,
}

impl Fp8 {
    pub const NAME: &str = "F8_E4M3";

    /// `None` if no group fits.
    pub fn new(block: [usize; 2], columns: usize, scale_type: ScaleType, grid: Extent) -> Option<Self> {
        let group =
            FP8_GROUPS.into_iter().find(|&group| block[1].is_multiple_of(group) && columns.is_multiple_of(group))?;
        Some(Self { block, columns, group, scale_type, grid, first_row: 0, transposed_width: None })
    }

    /// The scales of the transpose of a matrix of `rows` rows, from its column `first` on. `None` if no group fits.
    pub fn transposed(&self, rows: usize, first: usize) -> Option<Self> {
        let [height, width] = self.block;
        let turned = Self::new([width, height], rows, self.scale_type, self.grid.clone())?;
        Some(Self { first_row: first, transposed_width: Some(self.columns.div_ceil(width)), ..turned })
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::Fp8 { group: self.group }
    }

    /// The group of codes that have no grid of scales: the largest that divides their rows, or else the smallest.
    pub fn bare_group(columns: usize) -> usize {
        let [larger @ .., smallest] = FP8_GROUPS;
        larger.into_iter().find(|&group| columns.is_multiple_of(group)).unwrap_or(smallest)
    }

    /// Adds scales of one to such codes, which `out` holds.
    pub fn unpack_bare(columns: usize, out: &mut Rows) -> io::Result<()> {
        out.scales.resize(out.data.len() / Self::bare_group(columns), 1.0);
        require_numbers(&out.data)
    }

    /// The scales of some of a tensor of this shape, along its outermost dimension.
    pub fn slice(&self, outer: Range<usize>, shape: &[usize]) -> Self {
        match shape {
            [_, _] => Self { first_row: self.first_row + outer.start, ..self.clone() },
            _ => Self { grid: self.grid.parts(outer, shape[0]), ..self.clone() },
        }
    }

    /// Adds the scales of `rows` to their codes, which `out` holds. `packed` is scratch.
    pub fn unpack(&self, rows: Range<usize>, packed: &mut Vec<u8>, out: &mut Rows) -> io::Result<()> {
        require_numbers(&out.data)?;
        let ([height, width], size) = (self.block, self.scale_type.size());
        packed.resize(self.columns.div_ceil(width) * size, 0);
        for row in self.first_row + rows.start..self.first_row + rows.end {
            if out.scales.is_empty() || row.is_multiple_of(height) {
                self.read_grid_row(row / height, packed)?;
            }
            let columns = (0..self.columns).step_by(self.group);
            out.scales.extend(columns.map(|column| self.scale_type.read(&packed[column / width * size..])));
        }
        Ok(())
    }

    fn read_grid_row(&self, row: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(width) = self.transposed_width else { return self.grid.read(row * out.len(), out) };
        let (grid, size) = (self.grid.read_all()?, self.scale_type.size());
        let column = grid.chunks_exact(size).skip(row).step_by(width);
        out.chunks_exact_mut(size).zip(column).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }
}

fn require_numbers(codes: &[u8]) -> io::Result<()> {
    let has_nan = codes.iter().fold(false, |any, code| any | (code & 0x7f == 0x7f));
    if has_nan { Err(io::Error::other("one of its weights is not a number")) } else { Ok(()) }
}

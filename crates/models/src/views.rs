//! Matrices that are parts of others, for layers that give each head a matrix of its own.

use std::ops::Range;
use std::sync::Arc;

use dalsegno_plan::{Encoding, Float, Matrix, ReadError, RowSource, Rows};

/// Some consecutive rows.
pub(crate) fn slice(matrix: &Matrix, rows: Range<usize>) -> Matrix {
    Matrix {
        rows: rows.len(),
        source: Arc::new(Slice { all: matrix.source.clone(), first: rows.start }),
        ..matrix.clone()
    }
}

/// The rows in `count` equal runs.
pub(crate) fn runs(matrix: &Matrix, count: usize) -> Vec<Matrix> {
    let rows = matrix.rows / count;
    (0..count).map(|index| slice(matrix, index * rows..(index + 1) * rows)).collect()
}

struct Slice {
    all: Arc<dyn RowSource>,
    first: usize,
}

impl RowSource for Slice {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        self.all.read(self.first + rows.start..self.first + rows.end, out)
    }
}

/// The transpose of a small matrix. Scales run along rows, so a quantized one becomes the f32 values that it stands for.
pub(crate) fn transposed(matrix: Matrix) -> Matrix {
    let float = if let Encoding::Float(float) = matrix.encoding { float } else { Float::F32 };
    let (name, rows, columns) = (matrix.name.clone(), matrix.columns, matrix.rows);
    Matrix { name, rows, columns, encoding: Encoding::Float(float), source: Arc::new(Transposed { matrix, float }) }
}

struct Transposed {
    matrix: Matrix,
    float: Float,
}

impl RowSource for Transposed {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        let (Matrix { encoding, columns, source, .. }, size) = (&self.matrix, self.float.size());
        let mut all = Rows::default();
        source.read(0..self.matrix.rows, &mut all)?;
        let values = if matches!(encoding, Encoding::Float(_)) { Vec::new() } else { all.values(encoding) };
        *out = Rows::default();
        for index in rows.flat_map(|column| (column..self.matrix.rows * columns).step_by(*columns)) {
            match values.get(index) {
                Some(value) => out.data.extend(value.to_le_bytes()),
                None => out.data.extend(&all.data[index * size..][..size]),
            }
        }
        Ok(())
    }
}

//! Tensors in files, and reading their rows.
//!
//! A tensor's extents were checked against its shape when its header was read, so each row is an equal share of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use dalsegno_plan::{Encoding, Float, Matrix, ReadError, RowSource, Rows};

use crate::Error;
use crate::file::Extent;
use crate::unpack::{Affine, GgmlType, float_name, reset};

/// Tensors by the names that transformers gives them.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// In weights, outermost first.
    pub shape: Vec<usize>,
    pub storage: Storage,
    pub data: Extent,
    /// Set to the head size if the file interleaves the two halves of each head's rows.
    pub interleaved: Option<usize>,
    /// Set if the file holds a function of a vector's values.
    pub restore: Option<Restore>,
}

/// Undoes what a converter worked out beforehand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Restore {
    /// It added the one of a `1 + weight` norm.
    Shift,
    /// It stored `-exp(x)`.
    NegatedExp,
}

impl Restore {
    /// For a tensor of a model whose norms were shifted. A delta layer's own norm has no one to add.
    pub fn of_shifted_norm(name: &str) -> Option<Self> {
        (name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight")).then_some(Self::Shift)
    }

    pub fn apply(self, stored: f32) -> f32 {
        match self {
            Self::Shift => stored - 1.0,
            Self::NegatedExp => libm::logf(-stored),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Storage {
    Float(Float),
    Ggml(&'static GgmlType),
    Mlx {
        affine: Affine,
        scales: Extent,
        biases: Extent,
    },
    /// Refused only when it is read, so that such a file can be described and an unknown family is named first.
    Unsupported {
        name: String,
        supported: fn() -> Vec<&'static str>,
    },
}

impl Tensor {
    pub fn type_name(&self) -> String {
        match &self.storage {
            Storage::Float(float) => float_name(*float).into(),
            Storage::Ggml(kind) => kind.name.into(),
            Storage::Mlx { affine, .. } => format!("{}-bit in groups of {}", affine.bits, affine.group),
            Storage::Unsupported { name, .. } => name.clone(),
        }
    }

    pub fn parameters(&self) -> u64 {
        count(&self.shape)
    }

    pub fn bytes(&self) -> u64 {
        match &self.storage {
            Storage::Mlx { scales, biases, .. } => self.data.len + scales.len + biases.len,
            _ => self.data.len,
        }
    }

    /// Cuts a GGUF matrix in two before a row. `None` unless both parts have rows.
    pub fn split(&self, row: usize) -> Option<[Self; 2]> {
        let &[rows, columns] = self.shape.as_slice() else { return None };
        let width = self.data.len.checked_div(rows as u64)?;
        let part = |rows: Range<usize>| {
            let (start, len) = (self.data.start + rows.start as u64 * width, rows.len() as u64 * width);
            Self { shape: vec![rows.len(), columns], data: Extent { start, len, ..self.data.clone() }, ..self.clone() }
        };
        (1..rows).contains(&row).then(|| [part(0..row), part(row..rows)])
    }

    /// The tensor, of one or two dimensions, as a matrix. A vector is one column.
    pub fn matrix(&self, name: &str) -> Result<Matrix, Error> {
        let encoding = match &self.storage {
            Storage::Float(float) => Encoding::Float(*float),
            Storage::Ggml(kind) => Encoding::Quantized(kind.scheme),
            Storage::Mlx { affine, .. } => Encoding::Quantized(affine.scheme()),
            Storage::Unsupported { name: kind, supported } => {
                return Err(Error::unsupported(format!("the weight type {kind} of tensor `{name}`"), supported()));
            }
        };
        let (rows, columns) = (self.shape[0], self.shape.get(1).copied().unwrap_or(1));
        require_whole_blocks(name, columns, &encoding, &self.type_name())?;
        let source = Arc::new(StoredRows { name: name.into(), tensor: self.clone() });
        Ok(Matrix { name: name.into(), rows, columns, encoding, source })
    }

    /// Replaces `out` with the bytes that `extent` holds for `rows`, in the order of transformers.
    fn gather(&self, extent: &Extent, rows: Range<usize>, out: &mut Vec<u8>) -> io::Result<()> {
        let width = extent.len as usize / self.shape[0].max(1);
        let Some(head) = self.interleaved else {
            out.resize(rows.len() * width, 0);
            return extent.read(rows.start * width, out);
        };
        // The rows of half a head are every other row in the file: read across them, then close the gaps.
        let half = head / 2;
        out.clear();
        let mut row = rows.start;
        while row < rows.end {
            let run = (half - row % half).min(rows.end - row);
            let stored = row - row % head + row % half * 2 + row % head / half;
            let start = out.len();
            out.resize(start + (2 * run - 1) * width, 0);
            extent.read(stored * width, &mut out[start..])?;
            for index in 1..run {
                let from = start + 2 * index * width;
                out.copy_within(from..from + width, start + index * width);
            }
            out.truncate(start + run * width);
            row += run;
        }
        Ok(())
    }

    fn unpack(&self, rows: Range<usize>, packed: &mut Vec<u8>, out: &mut Rows) -> io::Result<()> {
        match &self.storage {
            Storage::Float(_) => {
                reset(out, out.data.len());
                self.gather(&self.data, rows, &mut out.data)?;
            }
            Storage::Ggml(kind) => {
                self.gather(&self.data, rows, packed)?;
                kind.unpack(packed, out);
            }
            Storage::Mlx { affine, scales, biases } => {
                self.gather(&self.data, rows.clone(), packed)?;
                affine.unpack_codes(packed, out);
                for (extent, values) in [(scales, &mut out.scales), (biases, &mut out.mins)] {
                    self.gather(extent, rows.clone(), packed)?;
                    values.extend(packed.chunks_exact(affine.scales.size()).map(|bytes| affine.scales.read(bytes)));
                }
            }
            Storage::Unsupported { .. } => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(())
    }
}

/// The weights in a shape, or `u64::MAX` if there are more.
pub(crate) fn count(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |product, &len| product.saturating_mul(len as u64))
}

pub(crate) fn require_whole_blocks(name: &str, columns: usize, encoding: &Encoding, kind: &str) -> Result<(), Error> {
    match encoding {
        Encoding::Quantized(scheme) if !columns.is_multiple_of(scheme.block()) => {
            Err(Error::PartialBlock { name: name.into(), columns, kind: kind.into(), block: scheme.block() })
        }
        _ => Ok(()),
    }
}

struct StoredRows {
    name: String,
    tensor: Tensor,
}

impl RowSource for StoredRows {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        /// A thread keeps no more than this between reads.
        const KEPT_BYTES: usize = 4 << 20;
        thread_local!(static PACKED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

        let Self { name, tensor } = self;
        if rows.end > tensor.shape[0] {
            return Err(ReadError(format!("tensor `{name}` has no rows {rows:?}")));
        }
        let result = PACKED.with_borrow_mut(|packed| {
            let result = tensor.unpack(rows, packed, out);
            if packed.capacity() > KEPT_BYTES {
                *packed = Vec::new();
            }
            result
        });
        result.map_err(|cause| {
            let cause = match cause.kind() {
                io::ErrorKind::UnexpectedEof => "the file was cut short while it was open".into(),
                _ => cause.to_string(),
            };
            ReadError(format!("cannot read tensor `{name}` from {}: {cause}", tensor.data.file.path.display()))
        })
    }
}

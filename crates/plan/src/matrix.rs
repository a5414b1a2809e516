//! Weight matrices, in the one form that every file format maps onto without loss.
//!
//! A [`Matrix`] holds no weights. A back end reads it a few rows at a time and repacks them into its own layout, so
//! loading never needs a second copy of the model.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::Codebook;
use crate::reference::BLOCK;

/// Weights that share one outer scale under [`Scales::Nested`].
pub const NESTED_BLOCK: usize = 256;

/// A floating-point storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    Bf16,
}

impl Float {
    /// Bytes in one value.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Reads the little-endian value at the start of `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        }
    }
}

/// How a code becomes a signed integer level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The code minus this number.
    Offset(u8),
    /// The entry at the code, which has four bits.
    Table([i8; 16]),
    /// The entry at the code's low three bits, negated if the fourth is set. Magnitudes are below 64.
    Signed([i8; 8]),
}

impl Levels {
    /// The level that `code` stands for.
    #[inline]
    pub fn of(&self, code: u8) -> i32 {
        match self {
            Self::Offset(zero) => i32::from(code) - i32::from(*zero),
            Self::Table(table) => i32::from(table[usize::from(code & 15)]),
            Self::Signed(table) => i32::from(table[usize::from(code & 7)]) * if code & 8 == 0 { 1 } else { -1 },
        }
    }
}

/// How a group's scale and minimum are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// One float for each group.
    Direct(Float),
    /// One f16 for each [`NESTED_BLOCK`] weights, times one `i8` for each group. The product is exact in f32.
    Nested,
}

/// A quantization: along a row, `weight = scale * level + min`, with one scale and minimum for each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// Bits in a code: 2, 3, 4, 5, 6 or 8.
    pub bits: u8,
    /// Weights in a group: 16, 32, 64 or 128.
    pub group: usize,
    /// How codes become levels.
    pub levels: Levels,
    /// How scales and minimums are stored.
    pub scales: Scales,
    /// Whether groups have a minimum. Without one it is zero.
    pub mins: bool,
}

impl Scheme {
    /// Weights that share one entry of [`Rows::scales`]. A row is a whole number of these, and of 32.
    pub const fn block(&self) -> usize {
        match self.scales {
            Scales::Direct(_) => self.group,
            Scales::Nested => NESTED_BLOCK,
        }
    }
}

/// How a matrix stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One float for each weight.
    Float(Float),
    /// Small integer codes with scales.
    Quantized(Scheme),
    /// Indices into a codebook, with signs and scales.
    Indexed(Codebook),
    /// Finite eight-bit floats (E4M3), each times the f32 scale of its group.
    Fp8 {
        /// Weights in a group: one of [`FP8_GROUPS`]. A row is a whole number of them.
        group: usize,
    },
}

impl Encoding {
    /// A row is a whole number of this many weights.
    pub fn block(&self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Quantized(scheme) => scheme.block().max(BLOCK),
            Self::Indexed(codebook) => codebook.geometry().block,
            Self::Fp8 { group } => *group,
        }
    }
}

/// The groups of [`Encoding::Fp8`], largest first.
pub const FP8_GROUPS: [usize; 4] = [128, 64, 32, 16];
/// What turns [`fp8_as_f16`] into the value of its code.
pub const FP8_AS_F16: f32 = 256.0;

/// The f16 that has an E4M3 code's sign, exponent and mantissa.
#[inline(always)]
pub fn fp8_as_f16(code: u8) -> u16 {
    (i16::from(code as i8) << 7) as u16 & 0xbfff
}

/// Consecutive rows of a matrix. Every field is row-major, and empty if the encoding has no use for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    /// Little-endian floats, one code in each byte, or [`Octet`](crate::Octet)s.
    pub data: Vec<u8>,
    /// One for each [`Scheme::block`], exactly representable in the scheme's scale type; or one for each FP8 group,
    /// or for each [block](crate::Geometry::block) under a codebook.
    pub scales: Vec<f32>,
    /// Laid out like `scales`.
    pub mins: Vec<f32>,
    /// Under [`Scales::Nested`] or a codebook, each group's multiplier of its block's scale.
    pub sub_scales: Vec<i8>,
    /// Under [`Scales::Nested`], each group's multiplier of its block's minimum.
    pub sub_mins: Vec<i8>,
}

impl Rows {
    /// The scale and minimum of a group, counted from the first of these rows.
    #[inline]
    pub fn group(&self, scheme: &Scheme, group: usize) -> (f32, f32) {
        let of = |outer: &[f32], inner: &[i8]| match scheme.scales {
            Scales::Direct(_) => outer[group],
            Scales::Nested => outer[group * scheme.group / NESTED_BLOCK] * f32::from(inner[group]),
        };
        (of(&self.scales, &self.sub_scales), if scheme.mins { of(&self.mins, &self.sub_mins) } else { 0.0 })
    }

    /// The weights that these rows stand for. The product and the sum each round to f32.
    pub fn values(&self, encoding: &Encoding) -> Vec<f32> {
        match encoding {
            Encoding::Float(float) => self.data.chunks_exact(float.size()).map(|bytes| float.read(bytes)).collect(),
            Encoding::Quantized(scheme) => (self.data.chunks_exact(scheme.group).enumerate())
                .flat_map(|(group, codes)| {
                    let (scale, min) = self.group(scheme, group);
                    codes.iter().map(move |&code| scale * scheme.levels.of(code) as f32 + min)
                })
                .collect(),
            Encoding::Indexed(codebook) => codebook.expand(self).values(&Encoding::Quantized(codebook.expanded())),
            Encoding::Fp8 { group } => (self.data.iter().enumerate())
                .map(|(index, &code)| {
                    f16::from_bits(fp8_as_f16(code)).to_f32() * (self.scales[index / group] * FP8_AS_F16)
                })
                .collect(),
        }
    }
}

/// Rows could not be read. The message names the file and the tensor.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(pub String);

/// Where a matrix's rows come from: a file, or a seeded generator. Threads read at the same time.
pub trait RowSource: Send + Sync {
    /// Replaces the contents of `out` with `rows`, reusing its allocations.
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError>;

    /// Which row of the named tensor a row is. `None` unless it is one, whole and unchanged: no adapter then fits.
    fn tensor_row(&self, _row: usize) -> Option<usize> {
        None
    }
}

/// A weight matrix: one row for each output, one column for each input.
#[derive(Clone)]
pub struct Matrix {
    /// The tensor's name, for messages.
    pub name: String,
    /// Outputs.
    pub rows: usize,
    /// Inputs: the K of a matmul.
    pub columns: usize,
    /// How the weights are stored.
    pub encoding: Encoding,
    /// Where they come from.
    pub source: Arc<dyn RowSource>,
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{} x {}] {:?}", self.name, self.rows, self.columns, self.encoding)
    }
}

//! The operations. Each maps one row to one row; only [`Op::Attend`] sees other positions, and only through pages.
//!
//! An operation never writes a buffer that it reads, except that [`Write::Add`] reads its own output.

use crate::{BufferId, KvId, MatrixId, RopeId};

/// One step of a [`Plan`](crate::Plan).
#[derive(Clone, Debug)]
pub enum Op {
    /// Looks up each row's token.
    Embed {
        /// One row for each token.
        table: MatrixId,
        /// As wide as the table's rows.
        output: BufferId,
    },
    /// Normalizes a whole row.
    Norm {
        /// As wide as the norm's weight.
        input: BufferId,
        /// The weight and epsilon.
        norm: Norm,
        /// As wide as the input.
        output: BufferId,
    },
    /// Multiplies by a stack of matrices, whose outputs lie side by side. Their encodings may differ.
    Linear {
        /// As wide as each matrix has columns.
        input: BufferId,
        /// The stack, in the order of the output's columns.
        weights: Vec<MatrixId>,
        /// Added to the finished product; as wide as the output.
        bias: Option<Vec<f32>>,
        /// As wide as the stack has rows.
        output: BufferId,
        /// What happens to the output's old value.
        write: Write,
    },
    /// `activation(gate · input) * (up · input)`. The two matrices have one shape; their encodings may differ.
    Gated {
        /// As wide as each matrix has columns.
        input: BufferId,
        /// The matrix whose product is activated.
        gate: MatrixId,
        /// The matrix whose product is multiplied in.
        up: MatrixId,
        /// Added to the finished products: the gate's biases, then the up matrix's.
        bias: Option<Vec<f32>>,
        /// The gate's non-linearity.
        activation: Activation,
        /// As wide as one matrix has rows.
        output: BufferId,
    },
    /// Causal attention over the stream's pages.
    Attend(Attention),
}

impl Op {
    /// The buffer that it writes.
    pub fn output(&self) -> BufferId {
        match self {
            Self::Embed { output, .. }
            | Self::Norm { output, .. }
            | Self::Linear { output, .. }
            | Self::Gated { output, .. }
            | Self::Attend(Attention { output, .. }) => *output,
        }
    }

    /// Whether its result depends on what `buffer` holds.
    pub fn reads(&self, buffer: BufferId) -> bool {
        match self {
            Self::Embed { .. } => false,
            Self::Linear { input, output, write: Write::Add, .. } => [*input, *output].contains(&buffer),
            Self::Norm { input, .. }
            | Self::Linear { input, .. }
            | Self::Gated { input, .. }
            | Self::Attend(Attention { input, .. }) => *input == buffer,
        }
    }
}

/// Root-mean-square normalization: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One factor for each element.
    pub weight: Vec<f32>,
    /// Keeps the root above zero.
    pub epsilon: f32,
}

/// How a result reaches its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// It replaces the old value.
    Store,
    /// It is added to the old value, as into a residual.
    Add,
}

/// A gate's non-linearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
}

/// Normalizes and rotates queries and keys, writes keys and values to the pages as f16, and reads them back.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The query heads, then the key heads, then the value heads.
    pub input: BufferId,
    /// The layer of the pages that holds the keys and values. It gives the head size and the window.
    pub kv: KvId,
    /// Query heads: a multiple of the layer's heads. Consecutive query heads share a key head.
    pub heads: usize,
    /// Applied to each query head before the rotation.
    pub query_norm: Option<Norm>,
    /// Applied to each key head before the rotation.
    pub key_norm: Option<Norm>,
    /// Rotates queries and keys by their position.
    pub rope: RopeId,
    /// Multiplies each score before the softmax.
    pub scale: f32,
    /// One head after another.
    pub output: BufferId,
}

/// Rotary position embedding. With `n` frequencies, element `i` of a head pairs with element `i + n`, and elements
/// from `2n` on pass unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians for each position, one for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine (YaRN's attention factor).
    pub magnitude: f32,
}

impl Rope {
    /// The cosine and sine that turn `pair` at `position`. The angle rounds to f32, as it does in transformers.
    pub fn turn(&self, position: usize, pair: usize) -> (f32, f32) {
        let (sin, cos) = libm::sincosf(position as f32 * self.frequencies[pair]);
        (cos * self.magnitude, sin * self.magnitude)
    }
}

//! Hyper-connections: the residual is several *residual streams*, side by side in one row. A block reads a weighted sum of them,
//! and its result is added to each while they are mixed with each other. *Gated* residual streams have a weight for each
//! value instead, and are not mixed.

use crate::{BufferId, Columns, Norm};

/// The most residual streams that back ends must run.
pub const MAX_RESIDUAL_STREAMS: usize = 16;

/// See [`HyperKind::Recall`].
pub const LEAST_MATCH: f32 = 1e-6;

/// One step into or out of the residual streams.
#[derive(Clone, Debug)]
pub struct Hyper {
    /// From 1 to [`MAX_RESIDUAL_STREAMS`].
    pub streams: usize,
    /// The residual streams; for [`HyperKind::Spread`], one of them.
    pub input: BufferId,
    /// What is done.
    pub step: HyperKind,
    /// The new residual streams; for [`HyperKind::Gather`] and [`HyperKind::Blend`], one row of a residual stream's width.
    pub output: BufferId,
}

/// What a [`Hyper`] does.
#[derive(Clone, Debug)]
pub enum HyperKind {
    /// Copies the input to every residual stream.
    Spread,
    /// Adds up the residual streams, each times `sigmoid(gate) + epsilon`.
    Gather(Gates),
    /// Mixes the residual streams, and adds a block's result to each, times `2 sigmoid(gate)`.
    Scatter {
        /// The gates of the result are the second run of `streams`. The mix follows, as `[from][to]`.
        gates: Gates,
        /// As wide as a residual stream.
        result: BufferId,
        /// Of the Sinkhorn-Knopp iteration, which brings the sums of the mix's rows and columns close to one.
        rounds: usize,
    },
    /// Normalizes each residual stream by itself. The weight covers them all.
    Normalize(Norm),
    /// Adds up the residual streams, each value times the sigmoid of its own gate in this buffer.
    Blend(BufferId),
    /// Adds a block's result to each residual stream, times `2 sigmoid(gate)`.
    Inject {
        /// One for each residual stream.
        gates: Columns,
        /// As wide as a residual stream.
        result: BufferId,
    },
    /// Replaces each residual stream with a value, times the sigmoid of the signed root of its *match*: its product with
    /// its key, over the root of its width. The root is taken of at least [`LEAST_MATCH`].
    Recall {
        /// One for each residual stream, and as wide.
        keys: BufferId,
        /// As wide as a residual stream.
        value: BufferId,
    },
}

/// A row's gates: `product * scale + base`.
#[derive(Clone, Debug)]
pub struct Gates {
    /// The products.
    pub input: BufferId,
    /// One for each product.
    pub scales: Vec<f32>,
    /// One for each product.
    pub bases: Vec<f32>,
    /// Keeps weights and divisors above zero.
    pub epsilon: f32,
}

impl Hyper {
    /// Its step's [`Gates`], if it has such.
    pub fn gates(&self) -> Option<&Gates> {
        match &self.step {
            HyperKind::Gather(gates) | HyperKind::Scatter { gates, .. } => Some(gates),
            _ => None,
        }
    }

    /// The buffers that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = BufferId> {
        let others = match self.step {
            HyperKind::Spread | HyperKind::Normalize(_) => Vec::new(),
            HyperKind::Gather(Gates { input, .. }) | HyperKind::Blend(input) => vec![input],
            HyperKind::Scatter { gates: Gates { input, .. }, result, .. } => vec![input, result],
            HyperKind::Inject { gates, result } => vec![gates.buffer, result],
            HyperKind::Recall { keys, value } => vec![keys, value],
        };
        [self.input].into_iter().chain(others)
    }
}

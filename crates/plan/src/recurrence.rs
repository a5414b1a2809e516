//! The layers whose memory of earlier tokens has a fixed size, and lies in a state slot.
//!
//! Each starts with a short causal convolution of its *channels*. All but the mere convolutions then keep a matrix
//! `S` for each value head, which maps keys to values: a token decays it, writes to it by its key, and reads it by its
//! query.

use crate::{BufferId, Norm, RecurrentId};

/// The largest head of a recurrent layer that back ends must run. A head's size is also a multiple of 8.
pub const MAX_RECURRENT_HEAD_SIZE: usize = 256;
/// The longest convolution that back ends must run.
pub const MAX_TAPS: usize = 8;

/// What a recurrent layer computes, and what a row of its input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The gated delta rule. The input has the channels, a gate for each value, each value head's beta, and each
    /// one's step.
    ///
    /// The convolved channels pass SiLU; then keys get length 1 and queries length `1 / sqrt(key_size)`. After the
    /// decay, `S += key ⊗ (value - key · S) * sigmoid(beta)`. A head gives `query · S`, normalized, times the SiLU
    /// of its gates.
    Delta,
    /// The same with the sigmoid of the gates.
    SigmoidDelta,
    /// Kimi Delta Attention: the delta rule with as many key heads as value heads, a step and a decay for each row of a
    /// matrix, and the sigmoid of the gates. A row's decay is `exp(decay_bound * sigmoid(-rate * (step + step_bias)))`.
    Kda,
    /// Mamba2, whose `C`, `B` and `x` are the queries, keys and values. The input has the channels, a gate for each
    /// value, and each value head's step.
    ///
    /// The convolved channels pass SiLU. After the decay, `S += key ⊗ value * softplus(step + step_bias)`. A head gives
    /// `query · S + skip * value`, times the SiLU of its gates.
    Mamba2,
    /// LFM2's gated convolution. The input is three equal parts. The first times the last are the channels, and the
    /// second multiplies their convolution.
    ShortConvolution,
    /// The SiLU of a convolution whose taps are so many tokens apart. The input is the channels.
    DilatedConvolution(usize),
}

/// What one recurrent layer keeps in a state slot, in f32: a matrix for each value head, as `[head][key][value]`, and
/// then the convolution's last inputs, as `[token][channel]` with the oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentLayer {
    /// What it computes.
    pub rule: Rule,
    /// Query heads, and as many key heads.
    pub key_heads: usize,
    /// Values in a query or key head, up to [`MAX_RECURRENT_HEAD_SIZE`].
    pub key_size: usize,
    /// A multiple of the key heads.
    pub value_heads: usize,
    /// Values in a value head, up to [`MAX_RECURRENT_HEAD_SIZE`] if it has a matrix.
    pub value_size: usize,
    /// Tokens that the convolution reads, the current one included: from 2 to [`MAX_TAPS`].
    pub taps: usize,
}

impl RecurrentLayer {
    /// It has no keys, and so no matrix.
    pub const fn short_convolution(channels: usize, taps: usize) -> Self {
        Self { rule: Rule::ShortConvolution, key_heads: 0, key_size: 0, value_heads: 1, value_size: channels, taps }
    }

    /// Whether the convolution is all that it has.
    pub const fn is_convolution(&self) -> bool {
        matches!(self.rule, Rule::ShortConvolution | Rule::DilatedConvolution(_))
    }

    /// Tokens from one tap to the next.
    pub const fn dilation(&self) -> usize {
        if let Rule::DilatedConvolution(dilation) = self.rule { dilation } else { 1 }
    }

    /// Tokens whose inputs the convolution keeps.
    pub const fn history(&self) -> usize {
        (self.taps - 1) * self.dilation()
    }

    /// What the convolution runs over: the query heads, the key heads and the value heads.
    pub const fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.output_width()
    }

    /// Values in a row of [`Recurrence::input`].
    pub const fn input_width(&self) -> usize {
        match self.rule {
            Rule::Delta | Rule::SigmoidDelta => self.channels() + self.output_width() + 2 * self.value_heads,
            Rule::Kda => self.channels() + self.output_width() + self.value_heads * (1 + self.key_size),
            Rule::Mamba2 => self.channels() + self.output_width() + self.value_heads,
            Rule::ShortConvolution => 3 * self.channels(),
            Rule::DilatedConvolution(_) => self.channels(),
        }
    }

    /// Values in a row of [`Recurrence::output`].
    pub const fn output_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// Values in the matrices, which is where the convolution's inputs start.
    pub const fn matrix_values(&self) -> usize {
        self.key_size * self.output_width()
    }

    /// Values that this layer takes in a state slot.
    pub const fn state_values(&self) -> usize {
        self.matrix_values() + self.history() * self.channels()
    }
}

/// A recurrent layer between its projections. The weights that its [`Rule`] has no use for are empty.
#[derive(Clone, Debug, Default)]
pub struct Recurrence {
    /// As its rule says.
    pub input: BufferId,
    /// Its part of the state slot. It gives the rule and the sizes.
    pub layer: RecurrentId,
    /// Which value heads share a query and a key.
    pub order: HeadOrder,
    /// The weights as `[tap][channel]`, from the oldest token to the current one.
    pub convolution: Vec<f32>,
    /// What each channel's sum starts from, if not zero.
    pub convolution_bias: Option<Vec<f32>>,
    /// For each value head, below zero: its decay is `exp(rate * softplus(step + step_bias))`.
    pub rates: Vec<f32>,
    /// For each step.
    pub step_bias: Vec<f32>,
    /// The logarithm of the strongest decay under [`Rule::Kda`].
    pub decay_bound: f32,
    /// For each value head of Mamba2, which calls it `D`.
    pub skip: Vec<f32>,
    /// Applied to what each head of the delta rules reads.
    pub norm: Option<Norm>,
    /// One value head after another.
    pub output: BufferId,
}

impl Recurrence {
    /// The query and key head of a value head.
    pub fn key_head(&self, layer: &RecurrentLayer, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (layer.value_heads / layer.key_heads),
            HeadOrder::Tiled => value_head % layer.key_heads,
        }
    }
}

/// How value heads are dealt to fewer key heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeadOrder {
    /// `0, 0, 1, 1`.
    #[default]
    Grouped,
    /// `0, 1, 0, 1`.
    Tiled,
}

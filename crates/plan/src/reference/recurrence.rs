//! A [`Recurrence`], one token at a time.

use std::borrow::Cow;

use super::{gate, normalize, open_gates, sigmoid, sum_of_squares};
use crate::math::{exp, ln};
use crate::{Activation, Recurrence, RecurrentLayer, Rule};

/// Keeps the length of a query or key above zero.
pub const LENGTH_EPSILON: f32 = 1e-6;
/// From here on `softplus(x)` rounds to `x`.
const SOFTPLUS_LIMIT: f32 = 20.0;

/// The channels of a row of the operation's input.
#[inline(always)]
pub fn take_channels(layer: &RecurrentLayer, input: &[f32], channels: &mut [f32]) {
    channels.copy_from_slice(&input[..layer.channels()]);
    if layer.rule == Rule::ShortConvolution {
        channels.iter_mut().zip(&input[2 * layer.channels()..]).for_each(|(channel, factor)| *channel *= factor);
    }
}

/// Convolves a token's channels. `input` gives those of each tap, oldest first.
#[inline(always)]
pub fn convolve<'a>(op: &Recurrence, input: impl Fn(usize) -> &'a [f32], sums: &mut [f32]) {
    match &op.convolution_bias {
        Some(bias) => sums.copy_from_slice(bias),
        None => sums.fill(0.0),
    }
    for (tap, weights) in op.convolution.chunks_exact(sums.len()).enumerate() {
        for ((sum, weight), value) in sums.iter_mut().zip(weights).zip(input(tap)) {
            *sum = weight.mul_add(*value, *sum);
        }
    }
}

/// Makes the output of a mere convolution from its sums and a row of its input.
#[inline(always)]
pub fn gate_convolved(layer: &RecurrentLayer, input: &[f32], sums: &mut [f32]) {
    if layer.rule != Rule::ShortConvolution {
        return sums.iter_mut().for_each(|sum| *sum = gate(Activation::Silu, *sum, 1.0));
    }
    let gates = &input[sums.len()..];
    sums.iter_mut().zip(gates).for_each(|(sum, gate)| *sum *= gate);
}

/// Makes queries, keys and values of a token's convolved channels.
#[inline(always)]
pub fn activate(layer: &RecurrentLayer, mixed: &mut [f32]) {
    for value in &mut *mixed {
        *value = gate(Activation::Silu, *value, 1.0);
    }
    if layer.rule == Rule::Mamba2 {
        return;
    }
    for (index, head) in mixed.chunks_exact_mut(layer.key_size).take(2 * layer.key_heads).enumerate() {
        let length = (sum_of_squares(head) + LENGTH_EPSILON).sqrt();
        let factor = 1.0 / if index < layer.key_heads { length * (layer.key_size as f32).sqrt() } else { length };
        head.iter_mut().for_each(|value| *value *= factor);
    }
}

/// What one token does to one head's matrix.
#[derive(Clone, Debug)]
pub struct Update<'a> {
    /// Reads the new matrix.
    pub query: &'a [f32],
    /// Where the value is written.
    pub key: &'a [f32],
    /// What the key should recall from now on.
    pub value: &'a [f32],
    /// The share of the old matrix that is kept.
    pub decay: f32,
    /// Under KDA that is one, and each row has its own share here,
    pub row_decays: Vec<f32>,
    /// which also multiplies the key that recalls.
    pub recalling: Cow<'a, [f32]>,
    /// Multiplies what is written.
    pub beta: f32,
    /// Whether that is the value less what the key recalls, as in the delta rule, and not the whole value.
    pub corrects: bool,
}

impl<'a> Update<'a> {
    /// For a value head, from a row of the operation's input and what [`activate`] made of it.
    #[inline(always)]
    pub fn new(op: &Recurrence, layer: &RecurrentLayer, head: usize, input: &[f32], mixed: &'a [f32]) -> Self {
        let (keys, shared) = (layer.key_heads * layer.key_size, op.key_head(layer, head) * layer.key_size);
        let (key, scalars) =
            (&mixed[keys + shared..][..layer.key_size], &input[layer.channels() + layer.output_width()..]);
        let mut update = Self {
            query: &mixed[shared..][..layer.key_size],
            key,
            value: &mixed[2 * keys + head * layer.value_size..][..layer.value_size],
            decay: 1.0,
            row_decays: Vec::new(),
            recalling: Cow::Borrowed(key),
            beta: 0.0,
            corrects: layer.rule != Rule::Mamba2,
        };
        if layer.rule == Rule::Kda {
            let steps = scalars[layer.value_heads + shared..][..layer.key_size].iter().zip(&op.step_bias[shared..]);
            update.row_decays =
                steps.map(|(step, bias)| exp(op.decay_bound * sigmoid(-op.rates[head] * (step + bias)))).collect();
            update.recalling = key.iter().zip(&update.row_decays).map(|(key, decay)| key * decay).collect();
            update.beta = sigmoid(scalars[head]);
        } else {
            let step = softplus(input[input.len() - layer.value_heads + head] + op.step_bias[head]);
            update.decay = exp(op.rates[head] * step);
            update.beta = if update.corrects { sigmoid(scalars[head]) } else { step };
        }
        update
    }

    /// The share of one row of the old matrix that is kept.
    fn decay_of(&self, row: usize) -> f32 {
        self.row_decays.get(row).copied().unwrap_or(self.decay)
    }

    /// What a column gains along the key, given what the key recalled from it before the decay.
    #[inline(always)]
    pub fn correction(&self, column: usize, recalled: f32) -> f32 {
        let value = self.value[column];
        self.beta * if self.corrects { recalled.mul_add(-self.decay, value) } else { value }
    }

    /// Updates a matrix, `[key][value]`, and reads it with the query.
    fn apply(&self, matrix: &mut [f32], output: &mut [f32]) {
        let width = self.value.len();
        for (column, output) in output.iter_mut().enumerate() {
            let read = |matrix: &[f32], by: &[f32]| {
                matrix[column..].iter().step_by(width).zip(by).fold(0.0, |sum, (cell, by)| cell.mul_add(*by, sum))
            };
            let correction = self.correction(column, read(matrix, &self.recalling));
            for (row, (cell, key)) in matrix[column..].iter_mut().step_by(width).zip(self.key).enumerate() {
                *cell = key.mul_add(correction, *cell * self.decay_of(row));
            }
            *output = read(matrix, self.query);
        }
    }
}

/// `ln(1 + exp(x))`. The quotient makes up for what the sum rounds away.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let (power, sum) = (exp(x), 1.0 + exp(x));
    if x >= SOFTPLUS_LIMIT {
        x
    } else if sum == 1.0 {
        power
    } else {
        ln(sum) * (power / (sum - 1.0))
    }
}

/// Finishes what a head read, given its `value`, and gates it by its part of the operation's input.
#[inline(always)]
pub fn finish(op: &Recurrence, layer: &RecurrentLayer, head: usize, input: &[f32], value: &[f32], output: &mut [f32]) {
    if let Some(norm) = &op.norm {
        normalize(output, norm);
    }
    if let Some(skip) = op.skip.get(head) {
        output.iter_mut().zip(value).for_each(|(output, value)| *output = skip.mul_add(*value, *output));
    }
    let gates = &input[layer.channels() + head * layer.value_size..];
    if matches!(layer.rule, Rule::Kda | Rule::SigmoidDelta) {
        return open_gates(output, gates);
    }
    for (value, &opening) in output.iter_mut().zip(gates) {
        *value = gate(Activation::Silu, opening, *value);
    }
}

/// One token's output. `state` is the layer's part of a state slot.
pub fn recur(op: &Recurrence, layer: &RecurrentLayer, input: &[f32], state: &mut [f32]) -> Vec<f32> {
    let ((matrices, history), channels) = (state.split_at_mut(layer.matrix_values()), layer.channels());
    let mut mixed = vec![0.0; channels];
    take_channels(layer, input, &mut mixed);
    let inputs = [&*history, &mixed].concat();
    history.copy_from_slice(&inputs[channels..]);
    convolve(op, |tap| &inputs[tap * layer.dilation() * channels..], &mut mixed);
    if layer.is_convolution() {
        gate_convolved(layer, input, &mut mixed);
        return mixed;
    }
    activate(layer, &mut mixed);

    let mut output = vec![0.0; layer.output_width()];
    let matrices = matrices.chunks_mut(layer.key_size * layer.value_size);
    for (head, (matrix, output)) in matrices.zip(output.chunks_mut(layer.value_size)).enumerate() {
        let update = Update::new(op, layer, head, input, &mixed);
        update.apply(matrix, output);
        finish(op, layer, head, input, update.value, output);
    }
    output
}

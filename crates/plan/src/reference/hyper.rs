//! [`Hyper`] for one row.

use super::{LANES, add_lanes, normalize_by, sigmoid};
use crate::math::exp;
use crate::{BufferId, Gates, Hyper, HyperKind, LEAST_MATCH};

/// `row` gives this row of a buffer.
#[inline(always)]
pub fn connect<'a>(op: &Hyper, row: impl Fn(BufferId) -> &'a [f32], output: &mut [f32]) {
    let (input, count) = (row(op.input), op.streams);
    let gate = |gates: &Gates, index: usize| row(gates.input)[index].mul_add(gates.scales[index], gates.bases[index]);
    let width = input.len().max(output.len()) / count;
    output.fill(0.0);
    match &op.step {
        HyperKind::Spread => output.chunks_exact_mut(input.len()).for_each(|stream| stream.copy_from_slice(input)),
        HyperKind::Gather(gates) => {
            for (index, stream) in input.chunks_exact(output.len()).enumerate() {
                add_scaled(output, stream, sigmoid(gate(gates, index)) + gates.epsilon);
            }
        }
        HyperKind::Scatter { gates, result, rounds } => {
            let mut mix: Vec<f32> = (2 * count..(2 + count) * count).map(|index| gate(gates, index)).collect();
            balance(&mut mix, count, *rounds, gates.epsilon);
            let result = row(*result);
            for (to, output) in output.chunks_exact_mut(result.len()).enumerate() {
                for (stream, weights) in input.chunks_exact(result.len()).zip(mix.chunks_exact(count)) {
                    add_scaled(output, stream, weights[to]);
                }
                add_scaled(output, result, 2.0 * sigmoid(gate(gates, count + to)));
            }
        }
        HyperKind::Normalize(norm) => {
            output.copy_from_slice(input);
            for (stream, weight) in output.chunks_exact_mut(width).zip(norm.weight.chunks_exact(width)) {
                normalize_by(stream, weight, norm.epsilon);
            }
        }
        HyperKind::Blend(gates) => {
            for (stream, gates) in input.chunks_exact(width).zip(row(*gates).chunks_exact(width)) {
                for ((sum, value), &gate) in output.iter_mut().zip(stream).zip(gates) {
                    *sum = value.mul_add(sigmoid(gate), *sum);
                }
            }
        }
        HyperKind::Inject { gates, result } => {
            output.copy_from_slice(input);
            for (stream, &gate) in output.chunks_exact_mut(width).zip(&row(gates.buffer)[gates.start..]) {
                add_scaled(stream, row(*result), 2.0 * sigmoid(gate));
            }
        }
        HyperKind::Recall { keys, value } => {
            let pairs = input.chunks_exact(width).zip(row(*keys).chunks_exact(width));
            for (output, (stream, key)) in output.chunks_exact_mut(width).zip(pairs) {
                add_scaled(output, row(*value), sigmoid(signed_root(lane_dot(stream, key) / (width as f32).sqrt())));
            }
        }
    }
}

#[inline(always)]
fn lane_dot(left: &[f32], right: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    for (left, right) in left.chunks(LANES).zip(right.chunks(LANES)) {
        for ((lane, left), right) in lanes.iter_mut().zip(left).zip(right) {
            *lane = left.mul_add(*right, *lane);
        }
    }
    add_lanes(lanes)
}

/// It keeps a zero and a NaN.
#[inline(always)]
fn signed_root(x: f32) -> f32 {
    if x.abs() > 0.0 { x.abs().max(LEAST_MATCH).sqrt().copysign(x) } else { x }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32], weight: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = value.mul_add(weight, *sum);
    }
}

/// Each round divides the rows, and then the columns, by their sums. The first takes the rows' softmax instead.
fn balance(mix: &mut [f32], count: usize, rounds: usize, epsilon: f32) {
    let sum = |row: &[f32]| row.iter().fold(0.0, |sum, value| sum + value);
    for round in 0..rounds {
        for row in mix.chunks_exact_mut(count) {
            if round == 0 {
                let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                row.iter_mut().for_each(|value| *value = exp(*value - largest));
            }
            let (total, added) = if round == 0 { (sum(row), epsilon) } else { (sum(row) + epsilon, 0.0) };
            row.iter_mut().for_each(|value| *value = *value / total + added);
        }
        for to in 0..count {
            let total = mix.chunks_exact(count).fold(0.0, |sum, row| sum + row[to]) + epsilon;
            mix.chunks_exact_mut(count).for_each(|row| row[to] /= total);
        }
    }
}

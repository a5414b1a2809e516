//! An [`Adjustment`](crate::Adjustment) of one row.

use super::encoder::{activate, layer_norm};
use super::{gate, normalize, place_head, sigmoid};
use crate::Change;
use crate::math::ln;

/// `input` is the row of [`Change::input`], if there is one.
#[inline(always)]
pub fn adjust(change: &Change, position_id: usize, input: &[f32], row: &mut [f32]) {
    match *change {
        Change::Scale(factor) => row.iter_mut().for_each(|value| *value *= factor),
        Change::ScaleByPosition { ref columns, beta, period } => {
            let factor = beta.mul_add(ln((1 + position_id / period) as f32), 1.0);
            row[columns.clone()].iter_mut().for_each(|value| *value *= factor);
        }
        // A `tanh` is twice the sigmoid of twice its argument, less one.
        Change::SoftCap(cap) => {
            let slope = 2.0 / cap;
            for value in row {
                *value = sigmoid(*value * slope).mul_add(2.0 * cap, -cap);
            }
        }
        Change::Normalize(ref columns, ref norm) => {
            for head in row[columns.clone()].chunks_exact_mut(norm.weight.len()) {
                normalize(head, norm);
            }
        }
        Change::Rotate(ref columns, ref rope) => {
            let rope_table: Vec<_> = (0..rope.frequencies.len()).map(|pair| rope.cos_sin(position_id, pair)).collect();
            for head in row[columns.clone()].chunks_exact_mut(2 * rope_table.len()) {
                place_head(head, None, &rope_table);
            }
        }
        Change::LayerNorm(ref norm, ref bias) => layer_norm(row, norm, bias),
        Change::Activate(function) => activate(row, function),
        Change::Add(_) => row.iter_mut().zip(input).for_each(|(value, addend)| *value += addend),
        Change::Multiply(_) => row.iter_mut().zip(input).for_each(|(value, factor)| *value *= factor),
        Change::Gather(_, ref columns) => {
            row.iter_mut().zip(&**columns).for_each(|(value, &column)| *value = input[column as usize]);
        }
        Change::Gate { activation, first, .. } => {
            for (value, &partner) in row.iter_mut().zip(&input[first..]) {
                *value = gate(activation, *value, partner);
            }
        }
    }
}

//! Chooses a group's scale and bias, and its codes.
//!
//! Each candidate takes the codes of a spread a little wider or narrower than the group's, and fits a line to them.
//! Candidates are judged as they will be stored, by a squared error in which each column counts as much as it is used.
//!
//! Where that is not known, large weights count for more, and a layer's line keeps zero among its levels. That raises the
//! squared error, but lowers the divergence: many weights are near zero, and their errors would share a sign.

use dalsegno_plan::Float;
use dalsegno_plan::math::ROUNDER;
use half::{bf16, f16};

use crate::unpack::Affine;

/// Levels that a candidate adds to the spread.
const STRETCHES: [f32; 11] = [-1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0, 1.4, 2.0];
/// A column counts as if it had this much more of the mean energy, since other texts may use it more.
const ENERGY_FLOOR: f32 = 0.1;
const LANES: usize = 8;

#[derive(Clone, Copy)]
struct Line {
    scale: f32,
    bias: f32,
}

/// Rows of `columns` weights as MLX stores them: codes, scales and biases. `energies` is each column's, or else empty.
pub(super) fn quantize(
    weights: &[f32],
    columns: usize,
    energies: &[f32],
    affine: Affine,
    is_layer: bool,
) -> [Vec<u8>; 3] {
    let [mut codes, mut scales, mut biases] = [const { Vec::new() }; 3];
    let (bits, mut importance) = (usize::from(affine.bits), vec![0.0; affine.group]);
    let top = ((1u32 << bits) - 1) as f32;
    let mean = energies.iter().sum::<f32>() / columns as f32;
    let is_known = energies.len() == columns && mean.is_normal();
    for (index, group) in weights.chunks_exact(affine.group).enumerate() {
        if is_known {
            let energies = &energies[index * affine.group % columns..];
            importance
                .iter_mut()
                .zip(energies)
                .for_each(|(importance, energy)| *importance = energy / mean + ENERGY_FLOOR);
        } else {
            let [squares] = sums(group, group, |x, _| [x * x]);
            let typical = (squares / group.len() as f32).sqrt();
            importance.iter_mut().zip(group).for_each(|(importance, x)| *importance = typical + x.abs());
        }
        let line = choose(group, &importance, top, affine.scales, is_layer && !is_known);
        for eight in group.as_chunks::<8>().0 {
            let word = eight.iter().rfold(0, |word, &weight| word << bits | line.code(weight, top) as u64);
            codes.extend_from_slice(&word.to_le_bytes()[..bits]);
        }
        write_float(affine.scales, line.scale, &mut scales);
        write_float(affine.scales, line.bias, &mut biases);
    }
    [codes, scales, biases]
}

pub(super) fn write_float(float: Float, value: f32, out: &mut Vec<u8>) {
    match float {
        Float::F32 => out.extend(value.to_le_bytes()),
        Float::F16 => out.extend(f16::from_f32(value).to_le_bytes()),
        Float::Bf16 => out.extend(bf16::from_f32(value).to_le_bytes()),
    }
}

fn choose(group: &[f32], importance: &[f32], top: f32, float: Float, keeps_zero: bool) -> Line {
    let (low, high) = group.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let [total, total_x] = sums(group, importance, |x, importance| [importance, importance * x]);
    let (mean, middle) = (total_x / total, top / 2.0);

    let judge = |line: Line| {
        let miss = |x: f32| line.scale * line.code(x, top) + line.bias - x;
        (line, sums(group, importance, |x, importance| [importance * miss(x) * miss(x)])[0])
    };
    let fit_freely = |scale: f32, stretch: f32| {
        let spread = Line { scale, bias: low + scale * stretch / 2.0 };
        let [levels, squares, products] = sums(group, importance, |x, importance| {
            let level = spread.code(x, top) - middle;
            [importance * level, importance * level * level, importance * level * (x - mean)]
        });
        let scale = stored(float, products / (squares - levels * levels / total));
        Line { scale, bias: stored(float, mean - scale * (levels / total + middle)) }
    };
    let fit_through_zero = |scale: f32, stretch: f32| {
        let zero = (-low / scale - stretch / 2.0).round();
        let spread = Line { scale, bias: -zero * scale };
        let [products, squares] = sums(group, importance, |x, importance| {
            let level = spread.code(x, top) - zero;
            [importance * level * x, importance * level * level]
        });
        let scale = stored(float, products / squares);
        Line { scale, bias: stored(float, -zero * scale) }
    };

    let plain = Line { scale: stored(float, (high - low) / top), bias: stored(float, low) };
    let mut best = if keeps_zero { (plain, f32::INFINITY) } else { judge(plain) };
    for stretch in STRETCHES {
        let scale = (high - low) / (top + stretch);
        let candidate = judge(if keeps_zero { fit_through_zero(scale, stretch) } else { fit_freely(scale, stretch) });
        // A group of equal weights has no line, and a NaN never wins.
        if candidate.1 < best.1 {
            best = candidate;
        }
    }
    best.0
}

impl Line {
    /// The nearest code, as a float. It is zero under a scale of zero.
    #[inline(always)]
    fn code(self, weight: f32, top: f32) -> f32 {
        let level = (weight - self.bias) * (1.0 / self.scale);
        let level = if level > 0.0 { level } else { 0.0 };
        (if level < top { level } else { top } + ROUNDER) - ROUNDER
    }
}

fn stored(float: Float, value: f32) -> f32 {
    match float {
        Float::F32 => value,
        Float::F16 => f16::from_f32(value).to_f32(),
        Float::Bf16 => bf16::from_f32(value).to_f32(),
    }
}

/// The sums of `terms` over two slices of one length, in lanes so that they vectorize.
#[inline(always)]
fn sums<const N: usize>(first: &[f32], second: &[f32], terms: impl Fn(f32, f32) -> [f32; N]) -> [f32; N] {
    let mut lanes = [[0.0; LANES]; N];
    for (first, second) in first.as_chunks::<LANES>().0.iter().zip(second.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let terms = terms(first[lane], second[lane]);
            for sum in 0..N {
                lanes[sum][lane] += terms[sum];
            }
        }
    }
    lanes.map(|lanes| lanes.into_iter().sum())
}

#[cfg(test)]
mod tests {
    use dalsegno_plan::{Encoding, Rows};

    use super::*;

    fn round_trip(weights: &[f32], energies: &[f32], bits: u8, keeps_zero: bool) -> Vec<f32> {
        let (affine, mut rows) = (Affine { bits, group: 32, scales: Float::F32 }, Rows::default());
        let [codes, scales, biases] = quantize(weights, 32, energies, affine, keeps_zero);
        affine.unpack_codes(&codes, &mut rows);
        [rows.scales, rows.mins] =
            [scales, biases].map(|bytes| bytes.chunks(4).map(|it| Float::F32.read(it)).collect());
        rows.values(&Encoding::Quantized(affine.scheme()))
    }

    #[test]
    fn a_column_that_is_used_most_comes_back_nearest() {
        let weights: Vec<f32> = (0..2048).map(|index| libm::sinf(index as f32 * 1.7)).collect();
        let error = |energies: &[f32]| -> f32 {
            round_trip(&weights, energies, 3, true).iter().zip(&weights).step_by(32).map(|(a, b)| (a - b).abs()).sum()
        };
        let mut energies = [1.0; 32];
        let even = error(&energies);
        energies[0] = 1000.0;
        assert!(error(&energies) < even / 4.0);
    }

    #[test]
    fn weights_come_back_within_a_step_and_equal_ones_exactly() {
        let weights: Vec<f32> = (0..256).map(|index| libm::sinf(index as f32 * 1.7)).collect();
        for (bits, keeps_zero) in Affine::BITS.into_iter().flat_map(|bits| [(bits, false), (bits, true)]) {
            let step = 2.0 / ((1 << bits) - 1) as f32;
            assert!(
                round_trip(&weights, &[], bits, keeps_zero)
                    .iter()
                    .zip(&weights)
                    .all(|(ours, true_)| (ours - true_).abs() < step)
            );
            for value in [0.0, -0.75] {
                assert_eq!(round_trip(&[value; 32], &[], bits, keeps_zero), [value; 32]);
            }
        }
    }
}

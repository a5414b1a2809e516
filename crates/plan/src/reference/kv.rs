//! Quantized keys and values. Attention multiplies the codes as they are, and then applies their scales.

use half::f16;

use super::saturate;
use crate::math::ROUNDER;

/// Applies the orthonormal Hadamard transform, in blocks of the largest power of two that divides the head's size.
///
/// A few elements of a real key are many times the size of the others, and would set the scale for all. This spreads
/// them over the head. Queries get the same, so scores keep their values.
#[inline(always)]
pub fn spread(head: &mut [f32]) {
    let stages = head.len().trailing_zeros();
    for stage in 0..stages {
        for both in head.chunks_exact_mut(2 << stage) {
            let (lows, highs) = both.split_at_mut(1 << stage);
            for (low, high) in lows.iter_mut().zip(highs) {
                (*low, *high) = (*low + *high, *low - *high);
            }
        }
    }
    let factor = 1.0 / ((1 << stages) as f32).sqrt();
    head.iter_mut().for_each(|value| *value *= factor);
}

/// Fills `codes` with signed numbers of `bits` bits and gives their scale, which is NaN if any value is. The value of the
/// largest magnitude lands half a scale beyond the lowest code.
#[inline(always)]
pub fn encode(head: &[f32], bits: usize, codes: &mut [i8]) -> f16 {
    let (mut highest, mut lowest, mut is_number) = (0.0, 0.0, true);
    for &value in head {
        highest = if value > highest { value } else { highest };
        lowest = if value < lowest { value } else { lowest };
        is_number &= !value.is_nan();
    }
    let (peak, half) = (saturate(if highest > -lowest { highest } else { lowest }), (1 << (bits - 1)) as f32);
    let scale = if is_number { f16::from_f32(peak / -(half + 0.5)) } else { f16::NAN };
    let inverse = if scale == f16::ZERO { 0.0 } else { 1.0 / scale.to_f32() };
    for (code, &value) in codes.iter_mut().zip(head) {
        *code = ((saturate(value) * inverse).clamp(-half, half - 1.0) + ROUNDER).to_bits() as i8;
    }
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreading_multiplies_each_block_by_sylvesters_matrix() {
        for (size, block) in [(8, 8), (24, 8), (80, 16), (128, 128)] {
            let head: Vec<f32> = (0..size).map(|index| (index * index % 23) as f32 - 9.0).collect();
            let mut ours = head.clone();
            spread(&mut ours);
            for (row, ours) in ours.into_iter().enumerate() {
                let sign = |column: usize| (-1f64).powi((row & column).count_ones() as i32);
                let terms = (0..block).map(|column| sign(column) * f64::from(head[row / block * block + column]));
                assert!((f64::from(ours) - terms.sum::<f64>() / (block as f64).sqrt()).abs() < 1e-4, "{size}");
            }
        }
    }

    #[test]
    fn codes_are_the_nearest_multiples_of_the_scale_that_fit() {
        let mut codes = [0; 6];
        assert_eq!(encode(&[17.0, -16.9, 2.9, -3.1, 0.0, 5.0], 4, &mut codes).to_f32(), -2.0);
        assert_eq!(codes, [-8, 7, -1, 2, 0, -2]);
        assert_eq!(encode(&[-257.0, 100.0, 0.9], 8, &mut codes).to_f32(), 2.0);
        assert_eq!(codes[..3], [-128, 50, 0]);
    }

    #[test]
    fn zeros_and_overflows_stay_finite_and_nan_shows_in_the_scale() {
        let mut codes = [1; 2];
        assert_eq!((encode(&[0.0, 1e-12], 8, &mut codes), codes), (f16::ZERO, [0, 0]));
        for bits in [4, 8] {
            let restored = encode(&[f32::INFINITY, 1.0], bits, &mut codes).to_f32() * f32::from(codes[0]);
            assert!((61_000.0..=65_504.0).contains(&restored));
            assert!(encode(&[1.0, f32::NAN], bits, &mut codes).is_nan());
        }
    }
}

//! Our own `exp` and `ln`, made only of operations that IEEE 754 defines exactly, so that every instruction set and
//! device can reproduce their bits. They are always inlined, so that a caller compiled for FMA gets the instruction.

/// Below this, [`exp`] is zero.
pub const EXP_MIN: f32 = -87.0;
/// Above this, [`exp`] stops growing.
pub const EXP_MAX: f32 = 88.0;
/// Adding this to a small number rounds it to an integer, which then sits in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;
/// `ln 2` as a sum of two floats, the first short enough for its multiples to be exact.
pub const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
/// The Taylor series of `exp`, highest power first.
pub const EXP_SERIES: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

/// `e^x`, to about one unit in the last place.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let bounded = x.clamp(EXP_MIN, EXP_MAX);
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2_PARTS[1], power.mul_add(-LN_2_PARTS[0], bounded));
    let mut series = EXP_SERIES[0];
    for &term in &EXP_SERIES[1..] {
        series = series.mul_add(rest, term);
    }
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < EXP_MIN { 0.0 } else { series * scale }
}

/// The natural logarithm of a positive, normal `x`, to a few units in the last place.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let power = (x.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((power << 23) as u32));
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    let mut series = 2.0 / 9.0_f32;
    for term in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(square, term);
    }
    (power as f32).mul_add(std::f32::consts::LN_2, series * ratio)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relative_error(ours: f32, exact: f64) -> f64 {
        ((f64::from(ours) - exact) / exact).abs()
    }

    #[test]
    fn exp_follows_the_double_precision_function() {
        for step in -86_900..88_000 {
            let x = step as f32 / 1000.0;
            assert!(relative_error(exp(x), f64::from(x).exp()) < 2e-7, "exp({x})");
        }
    }

    #[test]
    fn exp_is_exact_at_zero_and_defined_at_the_ends() {
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::INFINITY).is_finite() && exp(f32::NAN).is_nan());
    }

    #[test]
    fn ln_follows_the_double_precision_function() {
        assert_eq!(ln(1.0), 0.0);
        for bits in (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(9973) {
            let x = f32::from_bits(bits);
            assert!(x == 1.0 || relative_error(ln(x), f64::from(x).ln()) < 4e-7, "ln({x})");
        }
    }
}

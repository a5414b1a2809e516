// `exp` and `ln` with the bits of `dalsegno_plan::math`, and what is made of them.
#pragma once
#include "common.cuh"

INLINE float exact_exp(float x) {
  constexpr float ROUNDER = 12582912.0f, LN_2_HIGH = 355.0f / 512.0f, LN_2_LOW = (float)(0.6931471805599453 - 355.0 / 512.0);
  float bounded = fminf(fmaxf(x, -87.0f), 88.0f);
  float rounded = fmaf(bounded, 1.4426950408889634f, ROUNDER), power = rounded - ROUNDER;
  float rest = fmaf(power, -LN_2_LOW, fmaf(power, -LN_2_HIGH, bounded));
  float series = fmaf(1.0f / 5040.0f, rest, 1.0f / 720.0f);
  series = fmaf(fmaf(fmaf(series, rest, 1.0f / 120.0f), rest, 1.0f / 24.0f), rest, 1.0f / 6.0f);
  series = fmaf(fmaf(fmaf(series, rest, 0.5f), rest, 1.0f), rest, 1.0f);
  return x < -87.0f ? 0.0f : series * __uint_as_float((__float_as_uint(rounded) + 127) << 23);
}

INLINE float exact_ln(float x) {
  int power = (__float_as_int(x) - __float_as_int(0.7071067811865476f)) >> 23;
  float mantissa = __uint_as_float(__float_as_uint(x) - ((u32)power << 23));
  float ratio = (mantissa - 1.0f) / (mantissa + 1.0f), square = ratio * ratio;
  float series = fmaf(fmaf(2.0f / 9.0f, square, 2.0f / 7.0f), square, 2.0f / 5.0f);
  series = fmaf(fmaf(series, square, 2.0f / 3.0f), square, 2.0f);
  return fmaf((float)power, 0.6931471805599453f, series * ratio);
}

// `exact_exp` bounds its argument, which would hide a NaN.
INLINE float exp_or_nan(float x) { return x == x ? exact_exp(x) : x; }

INLINE float softplus(float x) {
  float power = exp_or_nan(x), sum = 1.0f + power;
  return x >= 20.0f ? x : sum == 1.0f ? power : exact_ln(sum) * (power / (sum - 1.0f));
}

// Changes plain rows in place, as one of SCALE, SOFT_CAP, NORMALIZE, ADD, SILU and GELU says. A warp takes a run of a
// row's columns, which for NORMALIZE is one head.
//
// Order of arithmetic of NORMALIZE: a lane adds the squares of its columns in order, and the warp adds its lanes by
// butterfly. A value is (x * weight) * (1 / sqrt(sum / run + epsilon)).
#include "math.cuh"
#include "rows.cuh"

struct Adjust {
  Rows output;
  Rows input;  // ADD, SILU and GELU.
  const int* rows;
  const float* weight;  // NORMALIZE.
  int first, end, run;  // The output's columns.
  int input_first;
  float constant;  // The factor, the cap or the epsilon.
  int unused;
};

INLINE float exact_sigmoid(float x) { return 1.0f / (1.0f + exact_exp(-x)); }

extern "C" __global__ void __launch_bounds__(32) adjust(const __grid_constant__ Adjust p) {
  admit_next_kernel();
  int row = blockIdx.y, first = p.first + blockIdx.x * p.run, count = min(p.run, p.end - first);
  if (row >= *p.rows) return;
  await_inputs();
  float* values = p.output.plain(row) + first;
#ifdef NORMALIZE
  float squares = 0.0f;
  for (int at = threadIdx.x; at < count; at += 32) {
    float x = __ldcg(values + at);
    squares = fmaf(x, x, squares);
  }
  float factor = 1.0f / sqrtf(warp_sum(squares) / count + p.constant);
#endif
#pragma unroll 4
  for (int at = threadIdx.x; at < count; at += 32) {
    float x = __ldcg(values + at);
#if defined(SCALE)
    x *= p.constant;
#elif defined(SOFT_CAP)
    // `exact_exp` would turn a NaN into a number.
    if (x == x) x = fmaf(exact_sigmoid(x * (2.0f / p.constant)), 2.0f * p.constant, -p.constant);
#elif defined(NORMALIZE)
    x = x * p.weight[at] * factor;
#else
    float other = __ldcg(p.input.plain(row) + p.input_first + first + at);
#if defined(ADD)
    x += other;
#elif defined(GELU)
    x = x * exact_sigmoid(fmaf(x * x, 0.044715f * 1.59576912f, 1.59576912f) * x) * other;
#else
    x = x * exact_sigmoid(x) * other;
#endif
#endif
    values[at] = x;
  }
}

// A row on its way into any form, through an RMS norm if NORM. A block of THREADS takes it, ITEMS quads a thread.
//
// Order of arithmetic: a thread adds the squares of its columns in order, a warp adds its threads by butterfly, and
// the warps are added by butterfly. A value is (x * weight) * (1 / sqrt(sum / width + epsilon)). An f16 operand is
// then divided by the power of two that brings its row's largest magnitude into [2^14, 2^15).
#pragma once
#include "rows.cuh"

struct Prepare {
  Rows input;
  Rows output;
  const int* rows;           // It takes PER_ROW times as many.
  const int* const* source;  // The input row of each output row, or null if they are the same.
  const float* weight;       // Padded like a row.
  float width;
  float epsilon;
};

INLINE int quad(int item) { return item * THREADS + (int)threadIdx.x; }

// Waits for the input, and turns zeros in `x` into the values to store. Returns what they were multiplied by to fit.
INLINE float prepare_row(const Prepare& p, int row, float4 (&x)[ITEMS]) {
  __shared__ float2 of_warp[32];
  int lane = threadIdx.x % 32;
  const float4* input = (const float4*)p.input.plain(p.source ? (*p.source)[row] : row);
  auto present = [&](int item) { return item + 1 < ITEMS || 4 * quad(item) < p.input.stride; };

  float4 weight[ITEMS] = {};
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (NORM && present(item)) weight[item] = ((const float4*)p.weight)[quad(item)];
  await_inputs();
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (present(item)) x[item] = __ldcg(input + quad(item));

  float squares = 0.0f, largest = 0.0f;
  auto take = [&](float& value, float factor) {
    if (NORM) squares = fmaf(value, value, squares), value *= factor;
    largest = fmaxf(largest, fabsf(value));
  };
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    take(x[item].x, weight[item].x), take(x[item].y, weight[item].y);
    take(x[item].z, weight[item].z), take(x[item].w, weight[item].w);
  }
  float2 both = make_float2(warp_sum(squares), warp_max(largest));
  if (lane == 0) of_warp[threadIdx.x / 32] = both;
  __syncthreads();
  both = lane < THREADS / 32 ? of_warp[lane] : make_float2(0.0f, 0.0f);
  float factor = NORM ? 1.0f / sqrtf(warp_sum(both.x) / p.width + p.epsilon) : 1.0f;

  float inverse = p.output.fit(row, warp_max(both.y) * factor);
  auto finish = [&](float value) { return value * factor * inverse; };
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    x[item] = make_float4(finish(x[item].x), finish(x[item].y), finish(x[item].z), finish(x[item].w));
  return inverse;
}

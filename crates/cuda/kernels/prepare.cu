// Copies rows, through an RMS norm if NORM, into any form. A block of THREADS takes a row, ITEMS quads a thread.
// With ADD they are added to plain rows instead.
//
// Order of arithmetic: a thread adds the squares of its columns in order, a warp adds its threads by butterfly, and
// the warps are added by butterfly. A value is (x * weight) * (1 / sqrt(sum / width + epsilon)). An f16 operand is
// then divided by the power of two that brings its row's largest magnitude into [2^14, 2^15).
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

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Prepare p) {
  __shared__ float2 of_warp[32];
  admit_next_kernel();
  int row = blockIdx.x, lane = threadIdx.x % 32;
  if (row >= __ldcg(p.rows) * PER_ROW) return;
  const float4* input = (const float4*)p.input.plain(p.source ? (*p.source)[row] : row);
  auto quad = [](int item) { return item * THREADS + (int)threadIdx.x; };
  auto present = [&](int item) { return item + 1 < ITEMS || 4 * quad(item) < p.input.stride; };

  float4 x[ITEMS] = {}, weight[ITEMS] = {};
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
    if (present(item)) {
      float4 y = make_float4(finish(x[item].x), finish(x[item].y), finish(x[item].z), finish(x[item].w));
#ifdef ADD
      float4 old = __ldcg((const float4*)p.output.plain(row) + quad(item));
      y = make_float4(old.x + y.x, old.y + y.y, old.z + y.z, old.w + y.w);
#endif
      p.output.store(row, 4 * quad(item), y);
    }
}

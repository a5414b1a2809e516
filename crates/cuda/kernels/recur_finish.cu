// Normalizes and gates what the scan read, into any form. A block takes a row and a warp every WARPS-th head; lane l has
// columns 64j + 2l and the next.
//
// Order of arithmetic: a lane adds the squares of its columns in order, and the warp adds its lanes by butterfly. A
// value is ((x * factor) * weight) * (gate * sigmoid(gate)). An f16 operand is then scaled as in `prepare`.
// MAMBA2 has no norm here: its factor and its weights are one. With SIGMOID_GATES, a gate gives just its sigmoid.
#include "recurrence.cuh"

constexpr int PAIRS = (VALUE_SIZE + 63) / 64, ROUNDS = (VALUE_HEADS + WARPS - 1) / WARPS;

extern "C" __global__ void __launch_bounds__(32 * WARPS) recur_finish(const __grid_constant__ Recurrence p) {
  __shared__ float of_warp[WARPS];
  admit_next_kernel();
  int row = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (row >= *p.rows) return;
  auto head = [&](int round) { return round * WARPS + warp; };
  auto column = [&](int j) { return 64 * j + 2 * lane; };
  auto present = [&](int round, int j) { return head(round) < VALUE_HEADS && column(j) < VALUE_SIZE; };

  float2 weight[PAIRS] = {}, x[ROUNDS][PAIRS] = {}, gate[ROUNDS][PAIRS] = {};
#pragma unroll
  for (int j = 0; j < PAIRS; j++)
    if (column(j) < VALUE_SIZE) weight[j] = MAMBA2 ? make_float2(1.0f, 1.0f) : *(const float2*)(p.norm + column(j));
  await_inputs();
#pragma unroll
  for (int round = 0; round < ROUNDS; round++)
#pragma unroll
    for (int j = 0; j < PAIRS; j++)
      if (present(round, j)) {
        x[round][j] = __ldcg((const float2*)(p.value(row, head(round)) + column(j)));
        gate[round][j] = __ldcg((const float2*)(p.input.plain(row) + CHANNELS + head(round) * VALUE_SIZE + column(j)));
      }

  float largest = 0.0f;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    float squares = 0.0f;
#pragma unroll
    for (int j = 0; j < PAIRS; j++) squares = fmaf(x[round][j].y, x[round][j].y, fmaf(x[round][j].x, x[round][j].x, squares));
    float factor = MAMBA2 ? 1.0f : 1.0f / sqrtf(warp_sum(squares) / VALUE_SIZE + p.epsilon);
    auto finish = [&](float& value, float by, float opening) {
      value = value * factor * by * (SIGMOID_GATES ? sigmoid(opening) : opening * sigmoid(opening));
      largest = fmaxf(largest, fabsf(value));
    };
#pragma unroll
    for (int j = 0; j < PAIRS; j++)
      finish(x[round][j].x, weight[j].x, gate[round][j].x), finish(x[round][j].y, weight[j].y, gate[round][j].y);
  }
  largest = warp_max(largest);
  if (lane == 0) of_warp[warp] = largest;
  __syncthreads();
  float inverse = p.output.fit(row, warp_max(lane < WARPS ? of_warp[lane] : 0.0f));
#pragma unroll
  for (int round = 0; round < ROUNDS; round++)
#pragma unroll
    for (int j = 0; j < PAIRS; j++)
      if (present(round, j))
        p.output.store(row, head(round) * VALUE_SIZE + column(j), x[round][j].x * inverse, x[round][j].y * inverse);
}

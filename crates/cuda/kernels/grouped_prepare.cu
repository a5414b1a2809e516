// A block takes one group of one row: it makes its operands, and copies the columns that pass.
#include "grouped.cuh"

extern "C" __global__ void __launch_bounds__(256) grouped_prepare(const __grid_constant__ Grouped p) {
  __shared__ float of_warp[32];
  admit_next_kernel();
  await_inputs();
  int row = blockIdx.x, group = blockIdx.y, lane = threadIdx.x % 32;
  if (row >= *p.rows) return;
  const float* input = p.input.plain(row) + group * (p.columns + p.passed);
  float largest = 0.0f;
  for (int i = threadIdx.x; i < p.columns; i += blockDim.x) largest = fmaxf(largest, fabsf(input[i]));
  largest = warp_max(largest);
  if (lane == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  float inverse = p.operands.fit(row * p.groups + group, warp_max(lane < blockDim.x / 32 ? of_warp[lane] : 0.0f));
  auto value = [&](int column) { return column < p.columns ? input[column] * inverse : 0.0f; };
  for (int i = 2 * threadIdx.x; i < p.operands.stride; i += 2 * blockDim.x)
    p.operands.store(row * p.groups + group, i, value(i), value(i + 1));
  for (int i = threadIdx.x; i < p.passed; i += blockDim.x)
    p.output.plain(row)[group * (p.outputs + p.passed) + p.outputs + i] = input[p.columns + i];
}

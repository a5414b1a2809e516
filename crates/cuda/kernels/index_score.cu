// For few rows: spreads each row's scores over the chip, ahead of `index_select`.
#include "index.cuh"

extern "C" __global__ void __launch_bounds__(256) index_score(const __grid_constant__ Index p) {
  admit_next_kernel();
  await_inputs();
  if (blockIdx.y >= *p.rows) return;
  Row row = (*p.row)[blockIdx.y];
  int visible = p.visible(row), lane = threadIdx.x % 32, warps = blockDim.x / 32;
  if (visible <= COUNT) return;
  for (int first = 16 * (blockIdx.x * warps + threadIdx.x / 32); first < visible; first += 16 * gridDim.x * warps) {
    float score = p.score(blockIdx.y, row, first, lane);
    if (lane < 16 && first + lane < visible) p.scores[(u64)blockIdx.y * p.capacity + first + lane] = score;
  }
}

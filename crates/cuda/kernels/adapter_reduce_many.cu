// Reduces many rows, ROWS to a block. Neighbours with the same adapter share each load of its weights.
#include "adapter_reduce.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) adapter_reduce_many(const __grid_constant__ Reduce p) {
  __shared__ Update updates[ROWS];
  __shared__ __align__(16) float of_warp[ROWS][RANKS][16];
  admit_next_kernel();
  int first_row = blockIdx.y * ROWS, rows = min(ROWS, __ldcg(p.rows) - first_row), thread = threadIdx.x;
  if (rows <= 0) return;
  if (thread < rows) updates[thread] = p.update(first_row + thread);
  __syncthreads();
  p.prefetch_up(first_row, updates[0], blockIdx.x, gridDim.x);
  int most = 0;
  for (int row = 0; row < rows; row++) most = max(most, MEMBERS * updates[row].rank);

  await_inputs();
  // The first threads each finish one sum.
  int own = thread / RANKS;
  float row_scale = own < rows ? __ldcg(p.input.scale + first_row + own) : 0.0f;
  for (int first = blockIdx.x * RANKS; first < most; first += gridDim.x * RANKS) {
    Down down;
    const u8* loaded = nullptr;
    float own_scale = 0.0f;
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      if (first >= MEMBERS * updates[row].rank) continue;
      uint2 x[ITEMS] = {};
      p.read(x, first_row + row);
      if (updates[row].down != loaded) down.load(p, updates[row], first), loaded = updates[row].down;
      if (row == own) own_scale = down.scale;
      down.multiply(x, of_warp[row]);
    }
    __syncthreads();
    if (own < rows && first < MEMBERS * updates[own].rank)
      p.store(first_row + own, first + thread % RANKS, of_warp[own][thread % RANKS], row_scale * own_scale);
    __syncthreads();
  }
}

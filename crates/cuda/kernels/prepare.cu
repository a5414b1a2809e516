// Copies rows as `prepare.cuh` says. With ADD they are added to plain rows instead.
#include "prepare.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Prepare p) {
  admit_next_kernel();
  int row = blockIdx.x;
  if (row >= __ldcg(p.rows) * PER_ROW) return;
  float4 x[ITEMS] = {};
  prepare_row(p, row, x);
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (item + 1 < ITEMS || 4 * quad(item) < p.input.stride) {
      float4 y = x[item];
#ifdef ADD
      float4 old = __ldcg((const float4*)p.output.plain(row) + quad(item));
      y = make_float4(old.x + y.x, old.y + y.y, old.z + y.z, old.w + y.w);
#endif
      p.output.store(row, 4 * quad(item), y);
    }
}

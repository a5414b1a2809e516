// Copies rows as `prepare.cuh` says.
#include "prepare.cuh"

extern "C" __global__ void SMALL_IF_ABLE(0) prepare(const __grid_constant__ Prepare p) {
  admit_next_kernel();
  if (int row = blockIdx.x; row < __ldcg(p.rows) * PER_ROW) prepare_and_store(p, row);
}

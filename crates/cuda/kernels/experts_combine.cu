// Adds up each row's experts. A thread takes four columns.
//
// Order of arithmetic: from zero, sum = fma(result, weight, sum) for the chosen experts, best first, and then for the
// shared one. With ADD the sum is then added to the output.
#include "experts.cuh"

extern "C" __global__ void __launch_bounds__(128) experts_combine(const __grid_constant__ Experts p) {
  admit_next_kernel();
  int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= *p.rows) return;
  await_inputs();
  if (column >= p.output.stride) return;
  const float* choice = p.assignment.choice.plain(row);
  auto quad = [&](const Rows& rows, int index) { return __ldcg((const float4*)(rows.plain(index) + column)); };
  float4 results[CHOSEN + 1] = {}, old = {}, sum = {};
  float weights[CHOSEN + 1];
#pragma unroll
  for (int rank = 0; rank <= CHOSEN; rank++) {
    int item = row * CHOSEN + rank;
    if (rank < CHOSEN) results[rank] = quad(p.results, SORTED ? __ldcg(p.assignment.slots + item) : item);
    else if (p.shared.data) results[rank] = quad(p.shared, row);
    weights[rank] = __ldcg(choice + CHOSEN + rank);
  }
  if (ADD) old = quad(p.output, row);
  if (int rank = column / 4; rank < CHOSEN) p.record[row * CHOSEN + rank] = __ldcg(choice + rank);
#pragma unroll
  for (int rank = 0; rank <= CHOSEN; rank++) {
    auto [x, y, z, w] = results[rank];
    float weight = weights[rank];
    sum = make_float4(fmaf(x, weight, sum.x), fmaf(y, weight, sum.y), fmaf(z, weight, sum.z), fmaf(w, weight, sum.w));
  }
  // The padding stays zero, even under weights that are not finite.
  auto finish = [&](int at, float before, float added) { return column + at < WIDTH ? before + added : 0.0f; };
  *(float4*)(p.output.plain(row) + column) =
      make_float4(finish(0, old.x, sum.x), finish(1, old.y, sum.y), finish(2, old.z, sum.z), finish(3, old.w, sum.w));
}

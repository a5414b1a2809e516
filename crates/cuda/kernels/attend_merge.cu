// Merges the pieces that `attend_split` left, in order. A warp takes 64 columns of one head, and loads 32 pieces at
// once.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(32) attend_merge(const __grid_constant__ Attention p) {
  admit_next_kernel();
  int lane = threadIdx.x, head = blockIdx.x / (PADDED / 64), column = blockIdx.x % (PADDED / 64) * 64 + 2 * lane;
  for (int item = blockIdx.y, items = p.work->merges; item < items; item += gridDim.y) {
    Merge row = p.work->merge[item];
    if (item == blockIdx.y) await_inputs();
    Softmax softmax;
    float first = 0.0f, second = 0.0f;
    for (int done = 0; done < row.pieces; done += 32) {
      int count = row.pieces - done, at = (row.slot + done) * HEADS + head;
      float2 weight = make_float2(NO_SCORE, 0.0f), sum[32] = {};
      load_now(weight, p.weights + at + lane * HEADS, lane < count);
#pragma unroll
      for (int i = 0; i < 32; i++) load_now(sum[i], p.sums + (u64)at * PADDED + column + i * HEADS * PADDED, i < count);
#pragma unroll
      for (int i = 0; i < 32; i++) {
        if (i % 8 == 0 && i >= count) break;
        softmax.next_piece(__shfl_sync(ALL_LANES, weight.x, i), __shfl_sync(ALL_LANES, weight.y, i));
        softmax.merge(first, sum[i].x), softmax.merge(second, sum[i].y);
      }
    }
    if (column < HEAD_SIZE) softmax.store(p, row.row, head, column, first, second);
  }
}

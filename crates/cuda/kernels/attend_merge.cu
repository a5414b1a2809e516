// Merges the pieces that `attend_split` left, in order. A thread takes two columns of one head.
#include "attention.cuh"

constexpr int AT_ONCE = 16;

extern "C" __global__ void __launch_bounds__(64) attend_merge(const __grid_constant__ Attention p) {
  admit_next_kernel();
  int pair = blockIdx.x * blockDim.x + threadIdx.x, head = pair / (HEAD_SIZE / 2), column = pair % (HEAD_SIZE / 2) * 2;
  if (head >= HEADS) return;
  for (int item = blockIdx.y, items = p.work->merges; item < items; item += gridDim.y) {
    Merge row = p.work->merge[item];
    if (item == blockIdx.y) await_inputs();
    Softmax softmax;
    float first = 0.0f, second = 0.0f;
    for (int from = 0; from < row.pieces; from += AT_ONCE) {
      float2 weight[AT_ONCE], sum[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        int at = (row.slot + min(from + i, row.pieces - 1)) * HEADS + head;
        weight[i] = __ldcg(p.weights + at);
        sum[i] = __ldcg((const float2*)(p.sums + (u64)at * PADDED + column));
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        if (from + i >= row.pieces) break;
        softmax.next_piece(weight[i].x, weight[i].y);
        softmax.merge(first, sum[i].x), softmax.merge(second, sum[i].y);
      }
    }
    softmax.store(p, row.row, head, column, first, second);
  }
}

// Merges the KV splits that `selected_attend` left, in order. A block takes one head of a row, and a thread two columns.
#include "selected.cuh"

extern "C" __global__ void __launch_bounds__(256) selected_merge(const __grid_constant__ SelectedAttention s) {
  const Attention& p = s.attention;
  admit_next_kernel();
  await_inputs();
  int index = blockIdx.y, head = blockIdx.x, column = 2 * threadIdx.x;
  if (index >= *s.rows || column >= HEAD_SIZE) return;
  int kv_splits = (s.count((*s.row)[index]) + KV_SPLIT - 1) / KV_SPLIT;
  Softmax softmax;
  float first = 0.0f, second = 0.0f;
#pragma unroll 8
  for (int kv_split = 0; kv_split < kv_splits; kv_split++) {
    u64 slot = s.slot(index, kv_split, head);
    float2 weight = __ldcg(p.weights + slot), sum = __ldcg((const float2*)(p.sums + slot * PADDED + column));
    softmax.next_kv_split(weight.x, weight.y);
    softmax.merge(first, sum.x), softmax.merge(second, sum.y);
  }
  softmax.store(p, index, head, column, first, second);
}

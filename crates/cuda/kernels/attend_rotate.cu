// Ahead of folded attention: writes each of its rows' queries to scratch, and keys and values to the pages. A block
// takes a row and a warp a head.
#include "head.cuh"

extern "C" __global__ void __launch_bounds__(256) attend_rotate(const __grid_constant__ Attention p) {
  admit_next_kernel();
  if (blockIdx.x >= p.work->fold_rows) return;
  FoldRow place = p.work->fold_row[blockIdx.x];
  int row = place.row, lane = threadIdx.x % 32;
  await_inputs();
#pragma unroll 2
  for (int head = threadIdx.x / 32; head < HEADS + 2 * KV_HEADS; head += 8) {
    int kv = head - HEADS;
    u8* to = kv < 0 ? p.queries + ((u64)row * HEADS + head) * HEAD_SIZE * 2
                    : p.in_page(place.page, kv % KV_HEADS, kv >= KV_HEADS, place.position);
    Head(p, row, head, lane).store(to, lane);
  }
}

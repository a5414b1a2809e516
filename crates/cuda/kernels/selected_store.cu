// Writes each row's queries to scratch, and its keys and values to the pages. A warp takes one head of a row.
#include "head.cuh"
#include "selected.cuh"

extern "C" __global__ void __launch_bounds__(256) selected_store(const __grid_constant__ SelectedAttention s) {
  const Attention& p = s.attention;
  admit_next_kernel();
  await_inputs();
  int index = blockIdx.y, number = blockIdx.x * 8 + threadIdx.x / 32, lane = threadIdx.x % 32, kv = number - HEADS;
  if (index >= *s.rows || kv >= (BORROWS ? 0 : 2 * KV_HEADS)) return;
  Row row = (*s.row)[index];
  Head head(p, index, number, lane);
  if (kv < 0) head.store(p.queries + ((u64)index * HEADS + number) * HEAD_SIZE * 2, lane);
  else head.store_in_page(p, s.page(row, row.position), kv % KV_HEADS, kv >= KV_HEADS, row.position, lane);
}

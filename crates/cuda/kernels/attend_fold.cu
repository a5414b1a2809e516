// Attention for long windows on any card. Values arrive while the scores are computed, and the next keys while the
// values are summed.
#include "fold.cuh"

constexpr int THREADS = 256;

extern __shared__ __align__(1024) u8 shared[];

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_fold(const __grid_constant__ Attention p) {
  u32 keys = shared_address(shared), values = keys + PIECE_BYTES;
  int lane = threadIdx.x % 32;
  admit_next_kernel();
  await_inputs();

  for_each_item(p, [&](const Item& item) {
    item.keys.fetch<THREADS>(p, keys, false, item.first_key());
    Queries queries(p, item, threadIdx.x / 32, lane);
    for (int first_key = item.first_key(); first_key < item.keys.end; first_key += PIECE) {
      await_copies<0>();
      __syncthreads();
      item.keys.fetch<THREADS>(p, values, true, first_key);

      float score[PIECE / 8][4] = {}, total[4] = {};
#pragma unroll
      for (int step = 0; step < PADDED / 16; step++)
#pragma unroll
        for (int key = 0; key < PIECE; key += 16)
          score_step(score[key / 8], score[key / 8 + 1], queries.operand[step], keys, key, step, lane);
      u32 weights[PIECE / 16][4];
      queries.weigh(p, item, first_key, lane, score, weights);
#pragma unroll
      for (int step = 0; step < PIECE / 16; step++) mma<false>(total, weights[step], F16_ONES, F16_ONES);
      queries.next_piece(total);

      await_copies<0>();
      __syncthreads();
      if (first_key + PIECE < item.keys.end) item.keys.fetch<THREADS>(p, keys, false, first_key + PIECE);
#pragma unroll
      for (int panel = 0; panel < PADDED / 64; panel++) {
        float part[8][4] = {};
#pragma unroll
        for (int step = 0; step < PIECE / 16; step++)
#pragma unroll
          for (int i = 0; i < 8; i += 2) value_step(part[i], part[i + 1], weights[step], values, 64 * panel + 8 * i, step, lane);
        queries.merge(panel, part);
      }
    }
    queries.store(p, item, lane);
  });
}

// Attention for long windows, which folds the pieces in registers. A block takes one key head and 128 queries, 16 a
// warp, through all their pieces. `attention.cuh` gives the order of arithmetic.
//
// Values arrive while the scores are computed, and the next keys while the values are summed.
#include "attention.cuh"

constexpr int QUERIES = 128, THREADS = 256;

extern __shared__ __align__(1024) u8 shared[];

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_fold(const __grid_constant__ Attention p) {
  u32 keys = shared_address(shared), values = keys + PIECE_BYTES;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  admit_next_kernel();

  for (int item = blockIdx.x, items = p.work->folds * KV_HEADS; item < items; item += gridDim.x) {
    Span span = p.work->fold[item / KV_HEADS];
    int kv_head = item % KV_HEADS, last_query = min(span.query + QUERIES, span.tokens * GROUP) - 1;
    int lowest = span.start + span.query / GROUP, end = span.start + last_query / GROUP + 1;
    int first_key = max(lowest + 1 - p.window, 0) / PIECE * PIECE;
    if (item == blockIdx.x) await_inputs();
    fetch_piece<THREADS>(p, keys, span.pages, kv_head, false, first_key, lowest, end, end);
    commit_copies();

    // This lane's two queries are g and g + 8 of its warp. Those past the end repeat the last one.
    int query[2], position[2];
    u32 q[PADDED / 16][4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      query[i] = span.query + 16 * warp + g + 8 * i;
      int real = min(query[i], last_query);
      position[i] = span.start + real / GROUP;
      const u32* from = (const u32*)p.queries + ((u64)(span.row + real / GROUP) * HEADS + kv_head * GROUP + real % GROUP) * (HEAD_SIZE / 2);
#pragma unroll
      for (int chunk = 0; chunk < PADDED / 8; chunk++)
        q[chunk / 2][chunk % 2 * 2 + i] = 8 * chunk < HEAD_SIZE ? __ldcg(from + 4 * chunk + t) : 0;
    }

    Softmax softmax[2];
    float sum[PADDED / 8][4] = {};
    for (; first_key < end; first_key += PIECE) {
      await_copies<0>();
      __syncthreads();
      fetch_piece<THREADS>(p, values, span.pages, kv_head, true, first_key, lowest, end, end);
      commit_copies();

      float score[PIECE / 8][4] = {};
#pragma unroll
      for (int step = 0; step < PADDED / 16; step++)
#pragma unroll
        for (int key = 0; key < PIECE; key += 16) score_step(score[key / 8], score[key / 8 + 1], q[step], keys, key, step, lane);

      if (!p.visible(first_key + PIECE - 1, lowest) || !p.visible(first_key, end - 1)) {
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++)
          if (!p.visible(first_key + i / 4 * 8 + 2 * t + i % 2, position[i / 2 % 2])) score[i / 4][i % 4] = MINUS_INFINITY;
      }
      float top[2] = {NO_SCORE, NO_SCORE};
#pragma unroll
      for (int i = 0; i < PIECE / 2; i++) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], score[i / 4][i % 4]);
#pragma unroll
      for (int i = 0; i < 2; i++) top[i] = warp_max<4>(top[i]) * p.scale;
      u32 weights[PIECE / 16][4];
      float total[4] = {};
#pragma unroll
      for (int step = 0; step < PIECE / 16; step++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* two = &score[2 * step + i / 2][i % 2 * 2];
          weights[step][i] = weight_pair(p, two[0], two[1], top[i % 2]);
        }
        mma<false>(total, weights[step], F16_ONES, F16_ONES);
      }
#pragma unroll
      for (int i = 0; i < 2; i++) softmax[i].next_piece(top[i], total[2 * i]);

      await_copies<0>();
      __syncthreads();
      if (first_key + PIECE < end) fetch_piece<THREADS>(p, keys, span.pages, kv_head, false, first_key + PIECE, lowest, end, end);
      commit_copies();

#pragma unroll
      for (int panel = 0; panel < PADDED / 64; panel++) {
        float part[8][4] = {};
#pragma unroll
        for (int step = 0; step < PIECE / 16; step++)
#pragma unroll
          for (int i = 0; i < 8; i += 2) value_step(part[i], part[i + 1], weights[step], values, 64 * panel + 8 * i, step, lane);
#pragma unroll
        for (int i = 0; i < 32; i++) softmax[i / 2 % 2].merge(sum[8 * panel + i / 4][i % 4], part[i / 4][i % 4]);
      }
    }

#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (query[i] > last_query) continue;
#pragma unroll
      for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk++)
        softmax[i].store(p, span.row + query[i] / GROUP, kv_head * GROUP + query[i] % GROUP, 8 * chunk + 2 * t,
                         sum[chunk][2 * i], sum[chunk][2 * i + 1]);
    }
  }
}

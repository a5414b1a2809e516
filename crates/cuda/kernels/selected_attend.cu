// A block takes up to 16 of a row's queries that share a key head: one KV split of its keys if SPLIT, and otherwise all in
// turn. As in `attend_split`, warps share the scores by keys and the sums by columns.
#include "selected.cuh"

constexpr int QUERIES = 16, WARPS = 8, THREADS = 32 * WARPS;
constexpr int TILES = (GROUP + QUERIES - 1) / QUERIES;
constexpr int CHUNKS = PADDED / 8;  // Of 16 bytes, in a head.
constexpr int RUNS = (PADDED + 16 * WARPS - 1) / (16 * WARPS);

extern __shared__ __align__(128) u8 shared[];

// Starts to bring the KV split from rank `first` into shared memory, with zeros past the row's last key.
INLINE void fetch(const SelectedAttention& s, const Row& row, int index, int kv_head, int first, u32 keys, u32 values) {
  constexpr int ROUNDS = KV_SPLIT * CHUNKS / THREADS;
  static_assert(ROUNDS * THREADS == KV_SPLIT * CHUNKS);
  const Attention& p = s.attention;
  int count = s.count(row), positions[ROUNDS];
  u8* pages[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++)
    positions[round] = s.position(row, index, min(first + (round * THREADS + (int)threadIdx.x) / CHUNKS, count - 1));
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) pages[round] = s.page(row, positions[round]);
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    int at = round * THREADS + threadIdx.x, key = at / CHUNKS, chunk = at % CHUNKS;
    bool present = first + key < count && chunk * 8 < HEAD_SIZE;
#pragma unroll
    for (int value = 0; value < 2; value++) {
      u32 to = (value ? values : keys) + swizzled<KV_SPLIT>(key, chunk);
      const u8* from = p.in_page(pages[round], kv_head, value, positions[round]);
#ifdef KV_BITS
      Chunk codes;
      if (present) codes.load(from, p.scale_in_page(pages[round], kv_head, value, positions[round]), chunk);
      codes.widen(to);
#else
      copy_async_or_zero(to, from + (present ? chunk * 16 : 0), present);
#endif
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) selected_attend(const __grid_constant__ SelectedAttention s) {
  const Attention& p = s.attention;
  u8 *keys = shared, *values = keys + KV_SPLIT_BYTES, *queries = values + KV_SPLIT_BYTES;
  u8* weights = queries + QUERIES * PADDED * 2;
  float* tops = (float*)(weights + QUERIES * (KV_SPLIT < 64 ? 64 : KV_SPLIT) * 2);
  admit_next_kernel();
  await_inputs();
  int index = blockIdx.y, lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  if (index >= *s.rows) return;
  Row row = (*s.row)[index];
  int kv_head = blockIdx.x % KV_HEADS, first_query = blockIdx.x / KV_HEADS % TILES * QUERIES;
  int first_head = kv_head * GROUP + first_query, heads = min(QUERIES, GROUP - first_query), count = s.count(row);
  int first = blockIdx.x / (KV_HEADS * TILES), kv_splits = (count + KV_SPLIT - 1) / KV_SPLIT;
  if (first >= kv_splits) return;

  for (int at = threadIdx.x; at < QUERIES * CHUNKS; at += THREADS) {
    int query = at / CHUNKS, chunk = at % CHUNKS;
    bool present = query < heads && chunk * 8 < HEAD_SIZE;
    u64 offset = present ? ((u64)index * HEADS + first_head + query) * HEAD_SIZE * 2 + chunk * 16 : 0;
    copy_async_or_zero(shared_address(queries) + swizzled<QUERIES>(query, chunk), p.queries + offset, present);
  }

  // This lane's two queries are g and g + 8. It visits those of their pairs of columns that the output has.
  auto each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * RUNS; i++) {
      int run = i / 4, side = i / 2 % 2, q = i % 2, column = 16 * (run * WARPS + warp) + 8 * side + 2 * t;
      if (g + 8 * q < heads && column < HEAD_SIZE) visit(first_head + g + 8 * q, column, run, side, q);
    }
  };
  Softmax softmax[2];
  float merged[RUNS][2][4] = {};
  for (int kv_split = first; kv_split < (SPLIT ? first + 1 : kv_splits); kv_split++) {
    fetch(s, row, index, kv_head, kv_split * KV_SPLIT, shared_address(keys), shared_address(values));
    commit_copies();
    await_copies<0>();
    __syncthreads();

    float score[2][4] = {};
    bool scoring = 16 * warp < KV_SPLIT;
    if (scoring) {
#pragma unroll
      for (int step = 0; step < PADDED / 16; step++) {
        u32 a[4];
        load_matrices<false>(a, shared_address(queries) + swizzled<QUERIES>(lane % 16, 2 * step + lane / 16));
        score_step(score[0], score[1], a, shared_address(keys), 16 * warp, step, lane);
      }
#pragma unroll
      for (int q = 0; q < 2; q++) {
        float highest = NO_SCORE;
#pragma unroll
        for (int i = 0; i < 4; i++) {
          float& own = score[i / 2][2 * q + i % 2];
          if (kv_split * KV_SPLIT + 16 * warp + i / 2 * 8 + 2 * t + i % 2 >= count) own = MINUS_INFINITY;
          highest = fmaxf(highest, own);
        }
        highest = warp_max<4>(highest);
        if (t == 0) tops[warp * QUERIES + g + 8 * q] = highest;
      }
    }
    __syncthreads();

    float top[2] = {NO_SCORE, NO_SCORE};
#pragma unroll
    for (int q = 0; q < 2; q++) {
#pragma unroll
      for (int other = 0; other < KV_SPLIT / 16; other++) top[q] = fmaxf(top[q], tops[other * QUERIES + g + 8 * q]);
      top[q] *= p.scale;
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (scoring)
          *(u32*)(weights + swizzled<QUERIES>(g + 8 * q, 2 * warp + half) + 4 * t) =
              weight_pair(p, score[half][2 * q], score[half][2 * q + 1], top[q]);
    }
    __syncthreads();

    float sum[RUNS][2][4] = {}, total[4] = {};
#pragma unroll
    for (int step = 0; step < KV_SPLIT / 16; step++) {
      u32 a[4];
      load_matrices<false>(a, shared_address(weights) + swizzled<QUERIES>(lane % 16, 2 * step + lane / 16));
      mma<false>(total, a, F16_ONES, F16_ONES);
#pragma unroll
      for (int run = 0; run < RUNS; run++)
        if (int column = 16 * (run * WARPS + warp); column < PADDED)
          value_step(sum[run][0], sum[run][1], a, shared_address(values), column, step, lane);
    }
#pragma unroll
    for (int q = 0; q < 2; q++) softmax[q].next_kv_split(top[q], total[2 * q]);
    each_pair([&](int head, int column, int run, int side, int q) {
      float2 pair = make_float2(sum[run][side][2 * q], sum[run][side][2 * q + 1]);
      if constexpr (SPLIT) {
        *(float2*)(p.sums + s.slot(index, kv_split, head) * PADDED + column) = pair;
        if (column == 0) p.weights[s.slot(index, kv_split, head)] = make_float2(top[q], total[2 * q]);
      } else {
        softmax[q].merge(merged[run][side][2 * q], pair.x), softmax[q].merge(merged[run][side][2 * q + 1], pair.y);
      }
    });
    __syncthreads();
  }
  if constexpr (!SPLIT)
    each_pair([&](int head, int column, int run, int side, int q) {
      softmax[q].store(p, index, head, column, merged[run][side][2 * q], merged[run][side][2 * q + 1]);
    });
}

// Attention in f32 in which a row sees the rows of its segment within a radius, with no KV cache. A block takes one of the
// HEADS query heads of consecutive rows, QUERIES for each of its WARPS warps, and goes through their segments one by one.
// Keys and then values pass through shared memory in tiles of 32, counted from the segment's first. A lane scores one key
// of a tile, and then sums the elements l, l + 32 and so on of the HEAD_SIZE.
//
// Order of arithmetic: the query is multiplied by the scale. A score is one chain of `fma` over the elements, and the bias
// is added. Each tile rescales the sums so far to the highest score yet, and then adds its weighted values by `fma` in
// order. A lane totals the weights of its own keys, and at the end the warp adds its lanes by butterfly. A key that a query
// does not see has the weight zero, so the tiles that only its neighbours need change none of its sums.
#include "batch.cuh"
#include "math.cuh"
#include "rows.cuh"

constexpr int QUERIES = 8, KEYS = 32, ROWS = WARPS * QUERIES;
// Rows in shared memory are an odd number of quads apart, so that the lanes' keys lie in different banks.
constexpr int PADDED = (HEAD_SIZE + 7) / 8 * 8, PITCH = PADDED + 4, ITEMS = (PADDED + 31) / 32;

// The queries as [ROWS][PADDED], a tile as [KEYS][PITCH], and its weights as [ROWS][KEYS].
extern __shared__ __align__(16) u8 shared[];

struct BidirectionalAttention {
  Rows input;  // The query heads, the KV_HEADS key heads and the value heads.
  Rows output;
  const Row* const* row;
  const int* rows;
  const float* bias;  // Null, or for each head 2 * reach + 1 values: that for a key `d` after the query is at reach + d.
  int reach;
  float scale;
  int radius;
  int unused;
};

// Copies one of the input's heads of COUNT rows from `first` on, times a factor. Padding and rows from `end` on are zeros.
template <int COUNT>
INLINE void stage(float* to, int pitch, const Rows& input, int head, int first, int end, float factor) {
#pragma unroll 4
  for (int index = threadIdx.x / 32; index < COUNT; index += WARPS)
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
      int at = 32 * item + threadIdx.x % 32;
      bool is_present = first + index < end && at < HEAD_SIZE;
      float value = is_present ? __ldcg(input.plain(first + index) + head * HEAD_SIZE + at) * factor : 0.0f;
      if (at < PADDED) to[index * pitch + at] = value;
    }
}

INLINE float add_products(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_bidirectional(const __grid_constant__ BidirectionalAttention p) {
  admit_next_kernel();
  int head = blockIdx.y, key_head = HEADS + head / (HEADS / KV_HEADS), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  await_inputs();
  int block_first = blockIdx.x * ROWS, block_end = min(block_first + ROWS, *p.rows), warp_first = block_first + warp * QUERIES;
  if (block_first >= block_end) return;
  float* tile = (float*)shared + ROWS * PADDED;
  float* weights = tile + KEYS * PITCH + warp * QUERIES * KEYS;
  const float* queries = (float*)shared + warp * QUERIES * PADDED;
  stage<ROWS>((float*)shared, PADDED, p.input, head, block_first, block_end, p.scale);

  // The block's rows from `from` to `to` are of one segment. No other's keys meet their sums, so a NaN stays in its text.
  for (int from = block_first, to; from < block_end; from = to) {
    int start = (*p.row)[from].segment_start, end = (*p.row)[from].segment_end;
    to = min(end, block_end);
    bool has_rows = warp_first < to && warp_first + QUERIES > from;
    float top[QUERIES], total[QUERIES] = {}, sums[QUERIES][ITEMS] = {};
#pragma unroll
    for (int i = 0; i < QUERIES; i++) top[i] = MINUS_INFINITY;

    for (int first = start + max(from - start - p.radius, 0) / KEYS * KEYS; first < min(end, to + p.radius); first += KEYS) {
      stage<KEYS>(tile, PITCH, p.input, key_head, first, end, 1.0f);
      __syncthreads();
      if (has_rows) {
        float scores[QUERIES] = {};
#pragma unroll 4
        for (int at = 0; at < PADDED; at += 4) {
          float4 key = *(const float4*)(tile + lane * PITCH + at);
#pragma unroll
          for (int i = 0; i < QUERIES; i++) scores[i] = add_products(key, *(const float4*)(queries + i * PADDED + at), scores[i]);
        }
#pragma unroll
        for (int i = 0; i < QUERIES; i++) {
          int row = warp_first + i, distance = first + lane - row;
          bool sees = row >= from && row < to && first + lane < end && distance <= p.radius && -distance <= p.radius;
          float score = sees ? scores[i] : MINUS_INFINITY;
          if (sees && p.bias) score += p.bias[head * (2 * p.reach + 1) + p.reach + distance];
          float highest = fmaxf(top[i], warp_max(score));
          float kept = highest == top[i] ? 1.0f : exact_exp(top[i] - highest), weight = sees ? exp_or_nan(score - highest) : 0.0f;
          top[i] = highest;
          total[i] = fmaf(total[i], kept, weight);
          weights[i * KEYS + lane] = weight;
#pragma unroll
          for (int item = 0; item < ITEMS; item++) sums[i][item] *= kept;
        }
      }
      __syncthreads();
      stage<KEYS>(tile, PITCH, p.input, key_head + KV_HEADS, first, end, 1.0f);
      __syncthreads();
      if (has_rows) {
#pragma unroll 2
        for (int key = 0; key < KEYS; key += 4) {
          float4 quads[QUERIES];
#pragma unroll
          for (int i = 0; i < QUERIES; i++) quads[i] = *(const float4*)(weights + i * KEYS + key);
#pragma unroll
          for (int item = 0; item < ITEMS; item++) {
            // A lane past the head sums its last column again, and does not write it.
            const float* column = tile + key * PITCH + min(32 * item + lane, PADDED - 1);
            float4 values = make_float4(column[0], column[PITCH], column[2 * PITCH], column[3 * PITCH]);
#pragma unroll
            for (int i = 0; i < QUERIES; i++) sums[i][item] = add_products(values, quads[i], sums[i][item]);
          }
        }
      }
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
      float divisor = warp_sum(total[i]);
      int row = warp_first + i;
#pragma unroll
      for (int item = 0; item < ITEMS; item++) {
        // A weight of zero can change the sign of a sum of zero. Adding zero drops that sign.
        int at = 32 * item + lane;
        if (row >= from && row < to && at < HEAD_SIZE) p.output.plain(row)[head * HEAD_SIZE + at] = sums[i][item] / divisor + 0.0f;
      }
    }
  }
}

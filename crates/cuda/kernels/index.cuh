// The indexer's scores, for HEADS heads and latents of WIDTH values. It selects COUNT latents.
//
// Order of arithmetic: a product is the tensor core's sum over the latent, two steps for each 32 values. Lane t of a
// quad adds weight * max(product, 0) by `fma` for heads 2t and 2t + 1 of every eight in order, and the quad is added by
// butterfly.
#pragma once
#include "latent.cuh"

struct Index {
  Rows weights;  // Without data if each is one.
  Rows output;
  const Row* const* row;
  const int* rows;
  Latents latents;
  const u16* queries;
  float* scores;  // Few rows: as [row][latent].
  int capacity;   // Latents in a row of them.
  int start;      // The first column of the weights.

  INLINE int visible(const Row& of) const { return min(latents.visible(of), capacity); }

  // A warp scores 16 latents. Lanes i and i + 16 get the score of latent `first + i`, or of the last visible one.
  INLINE float score(int index, const Row& of, int first, int lane) const {
    constexpr int CHUNKS = query_stride(WIDTH) / 32;
    int g = lane / 4, t = lane % 4;
    uint4 keys[2][CHUNKS] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4* latent = (const uint4*)latents.at(of, min(first + g + 8 * half, visible(of) - 1));
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        if (32 * chunk + 8 * t < WIDTH) keys[half][chunk] = latent[4 * chunk + t];
    }
    float sums[2] = {};
#pragma unroll 2
    for (int head = 0; head < HEADS; head += 8) {
      const uint4* query = (const uint4*)(queries + ((u64)index * HEADS + min(head + g, HEADS - 1)) * query_stride(WIDTH));
      float products[4] = {};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++) {
        uint4 upper = keys[0][chunk], lower = keys[1][chunk], b = query[4 * chunk + t];
        u32 even[4] = {upper.x, lower.x, upper.y, lower.y}, odd[4] = {upper.z, lower.z, upper.w, lower.w};
        mma<false>(products, even, b.x, b.y), mma<false>(products, odd, b.z, b.w);
      }
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (int own = head + 2 * t + i % 2; own < HEADS)
          sums[i / 2] = fmaf(weights.data ? weights.plain(index)[start + own] : 1.0f, fmaxf(products[i], 0.0f), sums[i / 2]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int step = 2; step; step /= 2) sums[half] += __shfl_xor_sync(ALL_LANES, sums[half], step);
      sums[half] = __shfl_sync(ALL_LANES, sums[half], lane % 8 * 4);
    }
    return lane % 16 < 8 ? sums[0] : sums[1];
  }
};

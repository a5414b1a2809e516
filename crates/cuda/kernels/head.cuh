// A warp turns one head of a row into f16: queries and keys through their norm and rotation, values as they are.
//
// Order of arithmetic: a lane adds the squares of its columns in order, and the warp adds its lanes by butterfly. A
// value is (x * weight) * factor; a rotated one is fma(partner, ±sine, value * cosine); then it saturates.
// Where keys are quantized, they and the queries are then spread, and a key or value is what its codes widen to.
#pragma once
#include "attention.cuh"

// Lane l holds columns 64j + 2l and the next in pair j; zeros past the head's size.
struct Head {
  u32 pair[PADDED / 64];
#ifdef KV_BITS
  Coded<PADDED / 64> coded;
#endif

  // Heads are counted through the queries, keys and values of the input.
  INLINE Head(const Attention& p, int row, int head, int lane) {
    constexpr int VALUES = PADDED / 32;
    bool query = head < HEADS, rotated = head < HEADS + KV_HEADS;
    const float* input = p.input.plain(row) + GATES + head * HEAD_SIZE;
    const float* norm = query ? p.query_norm : rotated ? p.key_norm : nullptr;
    float x[VALUES], partner[VALUES], squares = 0.0f;
    float2 cos_sin[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      int column = i / 2 * 64 + 2 * lane + i % 2;
      bool inside = column < HEAD_SIZE, turned = rotated && column < 2 * p.pairs, leading = column < p.pairs;
      int other = leading ? column + p.pairs : column - p.pairs;
      x[i] = inside ? input[column] : 0.0f;
      partner[i] = turned ? input[other] : 0.0f;
      cos_sin[i] = turned ? p.rope_table[row * p.pairs + min(column, other)] : make_float2(1.0f, 0.0f);
      float weight = norm && inside ? norm[column] : 1.0f, partner_weight = norm && turned ? norm[other] : 1.0f;
      squares = fmaf(x[i], x[i], squares);
      x[i] *= weight;
      partner[i] *= leading ? -partner_weight : partner_weight;
    }
    float root = rsqrtf(fmaf(warp_sum(squares), 1.0f / HEAD_SIZE, query ? p.query_epsilon : p.key_epsilon));
    float factor = norm ? root : 1.0f;
#pragma unroll
    for (int i = 0; i < VALUES; i++) x[i] = saturate_f16(fmaf(partner[i] * factor, cos_sin[i].y, x[i] * factor * cos_sin[i].x));
#ifdef KV_BITS
    if (rotated) coded.spread(x, lane);
    if (!query) {
      coded.encode(x);
#pragma unroll
      for (int j = 0; j < PADDED / 64; j++) pair[j] = widen_codes(coded.codes[j], coded.scales);
      return;
    }
#endif
#pragma unroll
    for (int j = 0; j < PADDED / 64; j++) pair[j] = f16_pair(x[2 * j], x[2 * j + 1]);
  }

  // Starts to bring a head's inputs into the nearest cache, for a warp that has several to turn.
  static INLINE void expect(const Attention& p, int row, int head, int lane, u32 scratch) {
    const float* input = p.input.plain(row) + GATES + head * HEAD_SIZE;
    auto touch = [&](const void* from) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(scratch + 4 * lane), "l"(from) : "memory");
    };
    if (8 * lane < HEAD_SIZE) touch(input + 8 * lane);
    if (4 * lane < p.pairs) touch(p.rope_table + row * p.pairs + 4 * lane);
  }

  INLINE void store(u8* to, int lane) const {
#pragma unroll
    for (int j = 0; j < PADDED / 64; j++)
      if (64 * j + 2 * lane < HEAD_SIZE) ((u32*)to)[32 * j + lane] = pair[j];
  }

  INLINE void store_in_page(const Attention& p, u8* page, int kv_head, bool value, int position, int lane) const {
#ifdef KV_BITS
    coded.store(p.in_page(page, kv_head, value, position), p.scale_in_page(page, kv_head, value, position), lane);
#else
    store(p.in_page(page, kv_head, value, position), lane);
#endif
  }

  template <int ROWS>
  INLINE void store_swizzled(u8* matrix, int row, int lane) const {
#pragma unroll
    for (int j = 0; j < PADDED / 64; j++) *(u32*)(matrix + swizzled<ROWS>(row, 8 * j + lane / 4) + lane % 4 * 4) = pair[j];
  }
};

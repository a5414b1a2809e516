// What adapters add to a product. `adapter_reduce` runs ahead of it and leaves each row's reduced values; the product
// then adds their way back up to its bias. Only batches that have an adapter run either.
//
// Order of arithmetic: an output's addend is one chain of fma from zero, by ascending rank.
#pragma once
#include "common.cuh"

// One adapter's weights for one product, in f16. Its matrices are the product's members, and all have one rank.
struct Update {
  const u8* down;       // By member and rank, each padded like an operand.
  const u8* up;         // By packed row and rank.
  const float* scales;  // By member.
  int rank;             // A multiple of 8, or zero if the adapter leaves this product alone.
  int up_bytes;
};

// The part of a row's update that the product needs.
struct alignas(16) Lift {
  const u8* up;
  int rank;
  int unused;
};

struct Addend {
  Lift* lifts;           // By row.
  float* reduced;        // By row, member and rank.
  const float* members;  // By packed row.
  int stride;            // From one row's reduced values to the next.
  int unused;

  // Adds to the values of one row for a packed row and the one 8 further. It loads TOGETHER times 8 ranks at once.
  template <int TOGETHER>
  INLINE void add(float& low, float& high, int row, int packed) const {
    int member[2] = {(int)__ldg(members + packed), (int)__ldg(members + packed + 8)};
    Lift lift = lifts[row];
    if (lift.rank == 0) return;
    float sum[2] = {};
#pragma unroll(TOGETHER)
    for (int first = 0; first < lift.rank; first += 8) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        uint4 eight = __ldg((const uint4*)(lift.up + ((u64)(packed + 8 * i) * lift.rank + first) * 2));
        const float4* from = (const float4*)(reduced + row * stride + member[i] * lift.rank + first);
        float4 a = from[0], b = from[1];
        auto take = [&](u32 pair, float x, float y) {
          float2 weights = widen_pair<false>(pair);
          sum[i] = fmaf(weights.y, y, fmaf(weights.x, x, sum[i]));
        };
        take(eight.x, a.x, a.y), take(eight.y, a.z, a.w), take(eight.z, b.x, b.y), take(eight.w, b.z, b.w);
      }
    }
    low += sum[0], high += sum[1];
  }
};

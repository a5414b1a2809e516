// What attention over keys and over entries share.
#pragma once
#include "common.cuh"

constexpr u32 F16_ONES = 0x3c003c00u;
constexpr float NO_SCORE = -1e30f;  // Stands for the highest of no scores; unlike infinity it subtracts from itself.

// Four 8 x 8 matrices, whose rows the lanes address eight at a time.
template <bool TRANSPOSE>
INLINE void load_matrices(u32 (&m)[4], u32 address) {
#define LDMATRIX(HOW)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                       \
               : "r"(address)                                                         \
               : "memory")
  if constexpr (TRANSPOSE) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

// A query's softmax over the pieces so far. A piece with no visible key changes nothing.
struct Running {
  float top = NO_SCORE, total = 0.0f, keep, take;

  INLINE void next_piece(float piece_top, float piece_total) {
    float highest = fmaxf(top, piece_top);
    keep = hardware_exp2(top - highest), take = hardware_exp2(piece_top - highest);
    top = highest;
    merge(total, piece_total);
  }

  INLINE void merge(float& sum, float piece_sum) const { sum = fmaf(piece_sum, take, sum * keep); }
};

// Rows of activations: f32 in a plan's buffers, or 16-bit operands laid out for the product that reads them.
//
// Every row is padded with zeros to a whole number of units.
#pragma once
#include "common.cuh"

enum Form : int {
  // f32, row by row.
  PLAIN,
  // Row by row. Each 32 columns are four runs of 16 bytes: what `mma` lanes t = 0 to 3 hold over two steps.
  FRAGMENTS,
  // Blocks of 128 rows by 64 columns, row-major, each as `wgmma` reads it from shared memory (128-byte swizzle).
  BLOCKS,
};

constexpr int BLOCK_ROWS = 128;
constexpr int BLOCK_BYTES = BLOCK_ROWS * 128;

struct Rows {
  u8* data;
  float* scale;  // Operands: for each row, the power of two that restores its values.
  int stride;    // Columns in a padded row.
  Form form;
  int bf16;
  int unused;

  INLINE float* plain(int row) const { return (float*)data + (u64)row * stride; }

  // Sets a row's scale from its largest magnitude, which an f16 operand brings into [2^14, 2^15). Returns what to
  // multiply the row by. Every thread of the row's block calls it.
  INLINE float fit(int row, float largest) const {
    int exponent = form == PLAIN || bf16 ? 127 : max((__float_as_int(largest) >> 23 & 255) - 14, 1);
    if (form != PLAIN && threadIdx.x == 0) scale[row] = __int_as_float(exponent << 23);
    return __int_as_float((254 - exponent) << 23);
  }

  // Stores the values of an even column and the next.
  INLINE void store(int row, int column, float first, float second) const {
    if (form == PLAIN) *(float2*)(plain(row) + column) = make_float2(first, second);
    else *(u32*)operand(row, column) = pair(first, second);
  }

  // Stores four columns, from a multiple of four.
  INLINE void store(int row, int column, float4 values) const {
    if (form == BLOCKS) {
      *(uint2*)operand(row, column) = make_uint2(pair(values.x, values.y), pair(values.z, values.w));
    } else {
      store(row, column, values.x, values.y);
      store(row, column + 2, values.z, values.w);
    }
  }

  INLINE u8* operand(u32 row, u32 column) const {
    if (form == FRAGMENTS) return data + ((u64)row * stride + column / 32 * 32) * 2 + column % 8 * 8 + column % 32 / 8 * 4;
    u64 block = (u64)(row / BLOCK_ROWS) * (stride / 64) + column / 64;
    return data + block * BLOCK_BYTES + row % BLOCK_ROWS * 128 + (column % 64 / 8 ^ row % 8) * 16 + column % 8 * 2;
  }

 private:
  INLINE u32 pair(float first, float second) const { return bf16 ? bf16_pair(first, second) : f16_pair(first, second); }
};

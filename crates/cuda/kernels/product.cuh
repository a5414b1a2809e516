// What the two matrix-product kernels share: their parameters, the cut of K, and the last steps of each value.
//
// Order of arithmetic: K is cut into SEGMENTS of whole units by the matrix's shape. Within a segment the tensor core
// adds steps of 16 columns in order, from zero. The segments are added in order, from zero. Then the sum is
// multiplied by its row's scale and the bias is added.
//
// Weights are the tensor core's A operand and activations its B operand, so a lane's c[0] and c[1] are one output
// column of two rows, and c[2] and c[3] the column 8 further.
#pragma once
#include "format.cuh"
#include "rows.cuh"

enum Finish : int {
  STORE,
  ADD,
  // A tile holds 8 gate rows, then the same 8 rows of the up matrix: store activate(gate) * up.
  GATE,
  // The output holds the gate's product already: store activate(output) * this.
  GATE_OUTPUT,
};

// Matrices of one format. A product has two parts, so that a stack of mixed formats is still one launch.
struct Part {
  const u8* weights;  // Tile after tile, each unit after unit; padded with zeros to a multiple of 8 tiles.
  const float* bias;  // One for each row of each tile, or null.
  int tiles;
  int column;  // The first output column,
  int end;     // and the one past the last.
  int unused;
};

struct Product {
  Part parts[2];
  Rows input;
  Rows output;
  const int* rows;

  INLINE int units() const { return input.stride / UNIT_COLUMNS; }
  INLINE int segment_start(int segment) const { return (u32)(segment * units()) / SEGMENTS; }
};

// SiLU, or GELU: half of one plus a tanh is the sigmoid of twice its argument.
INLINE float activate(float x) {
#ifdef GELU
  return x * sigmoid(fmaf(x * x, 0.044715f * 1.59576912f, 1.59576912f) * x);
#else
  return x * sigmoid(x);
#endif
}

// A lane's four values of one tile and 8 rows. Loading is apart from storing so that its latency can be hidden.
struct Outputs {
  float* at;
  bool present[4];
  float scale[2], bias[2], old[4];

  INLINE void load(const Product& p, const Part& part, int tile, int first_row, int rows, int lane) {
    int row = first_row + lane % 4 * 2;
    int column = part.column + tile * (FINISH == GATE ? 8 : 16) + lane / 4;
    at = p.output.plain(row) + column;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      scale[i] = row + i < rows ? p.input.scale[row + i] : 0.0f;
      bias[i] = part.bias ? part.bias[tile * 16 + lane / 4 + 8 * i] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      present[i] = row + i % 2 < rows && column + i / 2 * 8 < part.end;
      if (FINISH == ADD || FINISH == GATE_OUTPUT) old[i] = present[i] ? __ldcg(place(p, i)) : 0.0f;
    }
  }

  INLINE void store(const Product& p, const float (&sum)[4]) const {
#pragma unroll
    for (int i = 0; i < (FINISH == GATE ? 2 : 4); i++) {
      float value = fmaf(sum[i], scale[i % 2], bias[i / 2]);
      if (FINISH == ADD) value = old[i] + value;
      if (FINISH == GATE) value = activate(value) * fmaf(sum[i % 2 + 2], scale[i % 2], bias[1]);
      if (FINISH == GATE_OUTPUT) value = activate(old[i]) * value;
      if (present[i]) *place(p, i) = value;
    }
  }

 private:
  INLINE float* place(const Product& p, int i) const { return at + i % 2 * p.output.stride + i / 2 * 8; }
};

// Attention of HEADS heads over entries of WIDTH values, of which the first SIZE are read out.
//
// Order of arithmetic: a row's entries, memory after memory, are cut by rank into pieces of PIECE, and the pieces into
// at most SEGMENTS equal runs. A score is the tensor core's sum over the entry in steps of 16, times scale * log2(e).
// Within a segment, each piece raises the top, scales the sums so far by 2^(old top - top), and has the tensor core add
// weight * entry and weight * 1, where a weight is 2^(score - top) rounded to f16. `Merged` then takes the segments in
// order, and a sink as one more.
#pragma once
#include "latent.cuh"
#include "softmax.cuh"

struct Memory {
  Entries entries;  // A second memory that is absent has a stride of zero.
  const float* selection;  // Null if all visible entries count.
  int selection_stride;
  int most;  // Entries that are attended to.

  INLINE int count(const Row& row) const { return entries.stride ? min(entries.visible(row), most) : 0; }

  INLINE const u16* at(const Row& row, int index, int rank) const {
    return entries.at(row, selection ? (int)selection[(u64)index * selection_stride + rank] : entries.first(row) + rank);
  }
};

struct LatentAttention {
  Rows output;
  const Row* const* row;
  const int* rows;
  Memory memories[2];
  const u16* queries;
  const float* sinks;  // Times log2(e), or null.
  float* sums;         // Few rows: each segment's weighted entries, as [row][segment][head][column],
  float2* weights;     // and its top and total weight.
  Rotation rotation;
  float scale;  // Includes log2(e).
  int unused;
};

// How a row's entries are cut.
struct Cut {
  int first_count, count, length;

  INLINE Cut(const LatentAttention& p, const Row& row) {
    first_count = p.memories[0].count(row), count = first_count + p.memories[1].count(row);
    length = (count + PIECE * SEGMENTS - 1) / (PIECE * SEGMENTS) * PIECE;
  }

  INLINE int segments() const { return (count + length - 1) / length; }
};

INLINE u64 slot(int row, int segment, int head) { return ((u64)row * SEGMENTS + segment) * HEADS + head; }

// A head's softmax over the segments so far.
struct Merged : Running {
  INLINE void store(const LatentAttention& p, int row, int position, int head, int column, float first, float second) const {
    Running last = *this;
    last.keep = 1.0f;
    if (p.sinks) last.next_piece(p.sinks[head], 1.0f);
    float inverse = last.keep / last.total;
    float2 pair = p.rotation.turn(make_float2(first * inverse, second * inverse), column, -position);
    p.output.store(row, head * SIZE + column, pair.x, pair.y);
  }
};

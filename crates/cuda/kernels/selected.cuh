// Attention over selected blocks of keys. `selected_store` writes the batch's queries, keys and values, `selected_attend`
// reads each row's own list of keys, and for few rows `selected_merge` joins what that left.
//
// Order of arithmetic: that of `attention.cuh`, with KV splits cut by rank in the row's list.
#pragma once
#include "attention.cuh"

struct SelectedAttention {
  Attention attention;  // Its `sums` and `weights` go by `slot`.
  Rows selection;
  const Row* const* row;
  const int* rows;
  int pool;
  int most;       // Blocks that are attended to, beside an unfinished one.
  int block;      // Tokens in each.
  int kv_splits;  // The most that a row has.

  // The keys that a row sees.
  INLINE int count(const Row& of) const { return min((of.position + 1) / block, most) * block + (of.position + 1) % block; }

  // The position of one of them.
  INLINE int position(const Row& of, int index, int rank) const {
    int finished = (of.position + 1) / block;
    int number = rank / block < min(finished, most) ? (int)__ldcg(selection.plain(index) + rank / block) : finished;
    return number * block + rank % block;
  }

  INLINE u8* page(const Row& of, int position) const { return of.pages[pool][position / PAGE_TOKENS]; }

  INLINE u64 slot(int index, int kv_split, int head) const { return ((u64)index * kv_splits + kv_split) * HEADS + head; }
};

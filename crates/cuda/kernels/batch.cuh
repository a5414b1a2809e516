// The tables that describe a batch, as `batch.rs` writes them. Launches hold only their address, so one graph serves
// every batch of its bucket.
#pragma once
#include "common.cuh"

struct Row {
  int token;
  int position;
  u8* const* const* pages;  // By pool, then as in a `Span`.
};

// A row of a window that takes folded attention.
struct FoldRow {
  int row;
  int position;
  u8* page;  // The page that holds this position.
};

// Consecutive queries of one window, numbered token by token and then by head within a key head's group.
struct Span {
  u8* const* pages;  // By position. Only those that the window sees may be looked up.
  int row;     // The window's first row in the batch,
  int start;   // its first position
  int tokens;  // and its length.
  int query;   // The first query of this span.
  int piece;   // Split attention: the piece of the keys that this span reads,
  int slot;    // the slot of the window's first row for that piece,
  int stride;  // and the slots from one row to the next.
  int unused;
};

// A row whose pieces were computed apart and lie in consecutive slots.
struct Merge {
  int row;
  int slot;
  int pieces;
  int unused;
};

// The work of all layers that share one attention geometry.
struct AttentionWork {
  const Span* split;
  const Merge* merge;
  const Span* fold;
  const FoldRow* fold_row;
  int splits;
  int merges;
  int folds;
  int fold_rows;
};

// A window of a model with recurrent layers, or a few consecutive tokens of it.
struct Stretch {
  float* state;
  int row;     // The window's first row in the batch,
  int start;   // its first position
  int tokens;  // and its length.
  int first;   // The first token of this stretch, counted within the window.
  int saved;   // A tentative window's first row in the journal, or -1. Its state is then only read.
  int unused;
};

// The work of every recurrent layer.
struct RecurrentWork {
  const Stretch* window;
  const Stretch* stretch;
  int windows;
  int stretches;
};

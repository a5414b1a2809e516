// The portion of a matmul that one block takes: TILES_PER_BLOCK tiles of one part, by ROWS_PER_BLOCK rows.
#pragma once
#include "matmul.cuh"

constexpr int PANEL_BYTES = ROWS_PER_BLOCK * 128;  // 64 columns of a block tile's activations.

// Block tiles that run together share weights along this many M tiles of rows, and activations across them.
constexpr int M_TILES_TOGETHER = 8;

struct BlockTile {
  int part, tile;
  Share share;

  INLINE BlockTile(const Matmul& p, int n_tile, int m_tile) : tile(n_tile * TILES_PER_BLOCK), share(p, m_tile, ROWS_PER_BLOCK) {
    part = tile >= p.parts[0].tiles;
    if (part) tile -= p.parts[0].tiles;
  }

  // Where its first panel of activations (BLOCKS) lies. The next is BLOCK_BYTES further.
  INLINE const u8* activations(const Matmul& p) const {
    return p.input.data + (u64)(share.first / BLOCK_ROWS) * 2 * p.units() * BLOCK_BYTES + share.first % BLOCK_ROWS * 128;
  }

  // Calls `visit` with a value of the block tile's format.
  template <class Visit>
  INLINE void with_format(Visit visit) const {
#ifdef SECOND_FORMAT
    if (part) return visit(SECOND_FORMAT{});
#endif
    visit(FORMAT{});
  }
};

// The block tiles of a batch, numbered in the order that suits the L2 cache. The input must be ready.
struct BlockTiles {
  int n_tiles, m_tiles;

  INLINE BlockTiles(const Matmul& p) : n_tiles((p.parts[0].tiles + p.parts[1].tiles) / TILES_PER_BLOCK) {
#ifdef EXPERTS
    int rows = __ldcg(p.assignment.used);
#elif ONE_M_TILE
    int rows = 1;  // The first copies need not wait to learn how many.
#else
    int rows = *p.rows;
#endif
    m_tiles = (rows + ROWS_PER_BLOCK - 1) / ROWS_PER_BLOCK;
  }

  INLINE int count() const { return n_tiles * m_tiles; }

  INLINE BlockTile at(const Matmul& p, int index) const {
    int first_m_tile = index / (n_tiles * M_TILES_TOGETHER) * M_TILES_TOGETHER;
    int together = min(M_TILES_TOGETHER, m_tiles - first_m_tile), within = index - first_m_tile * n_tiles;
    return BlockTile(p, within / together, first_m_tile + within % together);
  }
};

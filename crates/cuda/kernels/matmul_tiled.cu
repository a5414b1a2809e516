// The matmul for many rows on cards without `wgmma`. A block takes one block tile after another, and its warps, ACROSS
// by DOWN, each take TILES tiles by 8 * OCTETS rows of it. Weights and activations (BLOCKS) pass through a ring of stages
// in SHARED bytes. A warp unpacks its next step's operands while the tensor core multiplies those of this one, and the
// next block tile's first stages arrive while this one's results are stored.
//
// A block adds the K splits in registers. With SPLIT_K it takes one K split of one block tile and leaves the sums in
// memory, and the warp that finishes last adds them up. `matmul.cuh` gives the order of arithmetic, which is the same.
constexpr int TILES_PER_BLOCK = TILES * ACROSS;
constexpr int ROWS_PER_BLOCK = 8 * OCTETS * DOWN;
#include "block_tile.cuh"

constexpr int WARPS = ACROSS * DOWN, THREADS = 32 * WARPS;
constexpr int FRAGMENTS_PER_WARP = TILES * OCTETS;

extern __shared__ __align__(128) u8 shared[];

// What a stage holds of a tile: a unit of quantized weights, which go to registers at once,
template <class Format>
struct Slice : Format {
  static constexpr int STEPS = UNIT_STEPS;
};

// or half a unit of floats, which are read step by step.
template <bool IS_BF16>
struct Slice<Dense<IS_BF16>> {
  static constexpr int STEPS = UNIT_STEPS / 2, BYTES = Dense<IS_BF16>::BYTES / 2;
  const uint4* words;

  INLINE void load(const u8* slice, int lane) { words = (const uint4*)slice + lane; }

  INLINE void operand(u32 (&a)[4], int step) const {
    uint4 four = words[32 * step];
    a[0] = four.x, a[1] = four.y, a[2] = four.z, a[3] = four.w;
  }
};

// How far a thread has come in copying a block tile.
struct Cursor {
  const u8 *activations, *weights;  // Its first bytes of the next stage.
  int unfetched;                    // Stages.
  int writing, reading;             // Offsets of stages in the ring.
};

// The ring. A stage is its panels of activations, then a slice of each tile.
template <class Format>
struct Pipeline {
  using Weights = Slice<Format>;
  static constexpr int STEPS = Weights::STEPS, PANELS = STEPS / 4, STAGES_PER_UNIT = UNIT_STEPS / STEPS;
  static constexpr int STAGE_BYTES = (PANELS * PANEL_BYTES + TILES_PER_BLOCK * Weights::BYTES + 127) / 128 * 128;
  static constexpr int STAGES = SHARED / STAGE_BYTES;
  static_assert(STAGES >= 2);
  // A single M tile reads all its weights from memory, and a ring of two stages has too few of them on their way.
  static constexpr int PREFETCHED = ONE_M_TILE && STAGES == 2 ? 2 : 0;
  // A thread copies 16 bytes at a time: of one tile's slice, and then of the panels.
  static constexpr int THREADS_PER_TILE = THREADS / TILES_PER_BLOCK;
  static constexpr int TILE_COPIES = (Weights::BYTES / 16 + THREADS_PER_TILE - 1) / THREADS_PER_TILE;
  static constexpr int PANEL_COPIES = PANEL_BYTES / 16 / THREADS;
  static constexpr int COPIES = TILE_COPIES + PANELS * PANEL_COPIES;
  static_assert(PANEL_COPIES * THREADS * 16 == PANEL_BYTES);

  Cursor& at;

  // Starts on the units from `first` to `end` of a block tile, in all stages but one. No warp may be reading the ring.
  INLINE void start(const Matmul& p, const BlockTile& block_tile, int first, int end) {
    const u8* tile = p.weights<Format>(block_tile.part, block_tile.share.expert, block_tile.tile + threadIdx.x / THREADS_PER_TILE);
    at.activations = block_tile.activations(p) + first * 2 * BLOCK_BYTES + threadIdx.x * 16;
    at.weights = tile + first * Format::BYTES + threadIdx.x % THREADS_PER_TILE * 16;
    at.unfetched = (end - first) * STAGES_PER_UNIT, at.writing = 0, at.reading = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) fetch<1>(0);
#pragma unroll
    for (int stage = 0; stage < PREFETCHED - 1; stage++) expect(stage);
  }

  // Starts to bring a stage's weights into the L2 cache, counted from the next to fetch.
  INLINE void expect(int stage) const {
    int line = threadIdx.x % THREADS_PER_TILE;
    if (stage < at.unfetched && line * 128 < Weights::BYTES) prefetch_line(at.weights + stage * Weights::BYTES + line * (128 - 16));
  }

  // Starts one of PORTIONS parts of the next stage's copies.
  template <int PORTIONS>
  INLINE void fetch(int portion) {
    u32 stage = shared_address(shared) + at.writing, within = threadIdx.x % THREADS_PER_TILE * 16;
    u32 slice = stage + PANELS * PANEL_BYTES + threadIdx.x / THREADS_PER_TILE * Weights::BYTES + within;
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      if (copy * PORTIONS / COPIES != portion) continue;
      if (int offset = copy * THREADS_PER_TILE * 16; copy < TILE_COPIES) {
        bool inside = offset + THREADS_PER_TILE * 16 <= Weights::BYTES || offset + within < Weights::BYTES;
        copy_async_if(slice + offset, at.weights + offset, at.unfetched > 0 && inside);
      } else {
        int panel = (copy - TILE_COPIES) / PANEL_COPIES, round = (copy - TILE_COPIES) % PANEL_COPIES * THREADS * 16;
        copy_async_if(stage + panel * PANEL_BYTES + round + threadIdx.x * 16, at.activations + panel * BLOCK_BYTES + round, at.unfetched > 0);
      }
    }
    if (portion < PORTIONS - 1) return;
    commit_copies();
    if (PREFETCHED) expect(PREFETCHED);
    at.activations += PANELS * BLOCK_BYTES, at.weights += Weights::BYTES, at.unfetched--, at.writing = after(at.writing);
  }

  // Waits for the stage after the one that is being read. All warps have then read that one, so it may be written.
  INLINE void advance() {
    await_copies<STAGES - 2>();
    asm volatile("barrier.sync 0;" ::: "memory");
    at.reading = after(at.reading);
  }

  static INLINE int after(int stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};

using Sums = float[FRAGMENTS_PER_WARP][4];

// Starts to bring the values that a block tile is added to into the L2 cache.
INLINE void expect_outputs(const Matmul& p, const BlockTile& block_tile) {
  constexpr int LINES = TILES_PER_BLOCK * TILE_ROWS / 32;
  const Part& part = p.parts[block_tile.part];
  for (int at = threadIdx.x; at < ROWS_PER_BLOCK * LINES; at += THREADS) {
    int row = block_tile.share.first + at / LINES, column = part.column + block_tile.tile * TILE_ROWS + at % LINES * 32;
    if (row < block_tile.share.end && column < part.end) prefetch_line(p.output.plain(row) + column);
  }
}

// Adds the K splits from `first` to `end` of a started block tile to `total`.
template <class Format>
INLINE void multiply(const Matmul& p, const BlockTile& block_tile, Cursor& cursor, int first, int end, int warp, int lane, Sums& total) {
  using Ring = Pipeline<Format>;
  using Weights = typename Ring::Weights;
  // Many rows keep shared memory busy, so their copies are spread over the first steps.
  constexpr int STEPS = Ring::STEPS, PORTIONS = ONE_M_TILE ? 1 : STEPS / 4;
  Ring ring{cursor};
  Weights packed[TILES];
  u32 a[2][TILES][4], b[2][OCTETS / 2][4];
  const u8* tiles = shared + Ring::PANELS * PANEL_BYTES + warp % ACROSS * TILES * Weights::BYTES;
  u32 rows = shared_address(shared) + (warp / ACROSS * 8 * OCTETS + lane / 16 * 8 + lane % 8) * 128;
  auto read = [&](int step) {
#pragma unroll
    for (int i = 0; i < TILES; i++)
      if (step == 0) packed[i].load(tiles + cursor.reading + i * Weights::BYTES, lane);
    u32 chunk = rows + cursor.reading + step / 4 * PANEL_BYTES + ((step % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
    for (int i = 0; i < OCTETS / 2; i++) load_matrices<false>(b[step % 2][i], chunk + i * 16 * 128);
#pragma unroll
    for (int i = 0; i < TILES; i++) packed[i].operand(a[step % 2][i], step);
  };
  ring.advance();
  read(0);
#pragma unroll 1
  for (int k_split = first; k_split < end; k_split++) {
    if (FINISH == ADD && !ONE_M_TILE && k_split == K_SPLITS - 1) expect_outputs(p, block_tile);
    Sums sum = {};
#pragma unroll 1
    for (int left = (p.k_split_start(k_split + 1) - p.k_split_start(k_split)) * Ring::STAGES_PER_UNIT; left > 0; left--) {
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        if (step == STEPS - 1) ring.advance();
        read((step + 1) % STEPS);
        if (step < PORTIONS) ring.template fetch<PORTIONS>(step);
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_WARP; i++) {
          const u32* two = b[step % 2][i % OCTETS / 2] + i % 2 * 2;
          mma<Format::BF16>(sum[i], a[step % 2][i / OCTETS], two[0], two[1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS_PER_WARP; i++) total[i / 4][i % 4] += sum[i / 4][i % 4];
  }
}

// What a warp does in its place if all of its rows are absent.
template <class Format>
INLINE void only_copy(Cursor& cursor, int units) {
  Pipeline<Format> ring{cursor};
  ring.advance();
#pragma unroll 1
  for (int left = units * ring.STAGES_PER_UNIT; left > 0; left--) ring.template fetch<1>(0), ring.advance();
}

// Where the warps that share one portion of the output, each with a K split, leave their sums.
struct Meeting {
  float4* sums;
  u32* arrivals;

  INLINE Meeting(const Matmul& p, int index, int lane)
      : sums(p.split.sums + (u64)index * K_SPLITS * FRAGMENTS_PER_WARP * 32 + lane), arrivals(p.split.arrivals + index) {}

  // Whether this warp is the last.
  INLINE bool arrive(int k_split, const Sums& sum, int lane) const {
#pragma unroll
    for (int i = 0; i < FRAGMENTS_PER_WARP; i++) __stcg(place(k_split, i), make_float4(sum[i][0], sum[i][1], sum[i][2], sum[i][3]));
    __syncwarp();
    u32 before = 0;
    if (lane == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrivals), "n"(K_SPLITS - 1) : "memory");
    __syncwarp();
    return __shfl_sync(ALL_LANES, before, 0) == K_SPLITS - 1;
  }

  INLINE void add_up(int fragment, float (&total)[4]) const {
    total[0] = total[1] = total[2] = total[3] = 0.0f;
#pragma unroll
    for (int k_split = 0; k_split < K_SPLITS; k_split++) {
      float4 c = __ldcg(place(k_split, fragment));
      total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
    }
  }

 private:
  INLINE float4* place(int k_split, int fragment) const { return sums + (k_split * FRAGMENTS_PER_WARP + fragment) * 32; }
};

// Warps with few sums keep to few registers, so that more of them share a multiprocessor.
constexpr int RESIDENT_WARPS = FRAGMENTS_PER_WARP <= 4 ? 16 : FRAGMENTS_PER_WARP <= 8 ? 12 : 8;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_WARPS / WARPS) matmul_tiled(const __grid_constant__ Matmul p) {
  int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  int index = SPLIT_K ? blockIdx.x / K_SPLITS : blockIdx.x;
  int first = SPLIT_K ? blockIdx.x % K_SPLITS : 0, end = SPLIT_K ? first + 1 : K_SPLITS;
  stage_codebooks();
  await_inputs();
  admit_next_kernel();
  BlockTiles block_tiles(p);
  if (index >= block_tiles.count()) return;
  Cursor cursor;
  auto start = [&](const BlockTile& block_tile) {
    block_tile.with_format([&](auto format) { Pipeline<decltype(format)>{cursor}.start(p, block_tile, p.k_split_start(first), p.k_split_start(end)); });
  };
  BlockTile block_tile = block_tiles.at(p, index);
  start(block_tile);

  for (;; index += gridDim.x) {
    bool has_next = !SPLIT_K && index + gridDim.x < block_tiles.count();
    BlockTile next = has_next ? block_tiles.at(p, index + gridDim.x) : block_tile;
    bool has_rows = DOWN == 1 || block_tile.share.first + warp / ACROSS * 8 * OCTETS < block_tile.share.end;
    Sums total = {};
    block_tile.with_format([&](auto format) {
      if (has_rows) multiply<decltype(format)>(p, block_tile, cursor, first, end, warp, lane, total);
      else only_copy<decltype(format)>(cursor, p.k_split_start(end) - p.k_split_start(first));
    });
    if (has_next) {
      __syncthreads();
      start(next);
    }

    Meeting meeting(p, index * WARPS + warp, lane);
    if (has_rows && (!SPLIT_K || meeting.arrive(first, total, lane))) {
      // Loads go ahead of stores, so that their latencies overlap.
      constexpr int MOST = !SPLIT_K ? 8 : FRAGMENTS_PER_WARP <= 4 || K_SPLITS <= 4 ? 4 : 2;
      constexpr int TOGETHER = FRAGMENTS_PER_WARP < MOST ? FRAGMENTS_PER_WARP : MOST;
#pragma unroll
      for (int some = 0; some < FRAGMENTS_PER_WARP; some += TOGETHER) {
        Outputs outputs[TOGETHER];
#pragma unroll
        for (int i = some; i < some + TOGETHER; i++) {
          if (SPLIT_K) meeting.add_up(i, total[i]);
          int tile = block_tile.tile + warp % ACROSS * TILES + i / OCTETS;
          outputs[i - some].load(p, block_tile.part, tile, block_tile.share, warp / ACROSS * OCTETS + i % OCTETS, lane);
        }
#pragma unroll
        for (int i = some; i < some + TOGETHER; i++) outputs[i - some].store(p, total[i]);
      }
    }
    if (!has_next) return;
    block_tile = next;
  }
}

// Hopper's matmul for many rows. A block takes one block tile after another, and adds the K splits in registers.
#include "warpgroup.cuh"

template <class Visit>
INLINE void for_each_block_tile(const Matmul& p, const BlockTiles& block_tiles, Visit visit) {
  for (int index = blockIdx.x; index < block_tiles.count(); index += gridDim.x) visit(block_tiles.at(p, index));
}

INLINE void produce(const Matmul& p, const BlockTiles& block_tiles, int lane) {
  Units ring;
  for_each_block_tile(p, block_tiles, [&](const BlockTile& block_tile) {
    block_tile.with_format([&](auto format) {
      Copier<decltype(format)> copier(p, block_tile, lane);
      for (int unit = 0; unit < p.units(); unit++, ring.advance()) copier.weights(ring, unit), copier.activations(ring, unit);
    });
  });
}

INLINE void consume(const Matmul& p, const BlockTiles& block_tiles, int warp, int lane) {
  Units ring;
  for_each_block_tile(p, block_tiles, [&](const BlockTile& block_tile) {
    float total[OCTETS][4] = {}, sum[OCTETS][4] = {};
#pragma unroll 1
    for (int k_split = 0, start = 0; k_split < K_SPLITS; k_split++) {
      int end = p.k_split_start(k_split + 1);
      block_tile.with_format([&](auto format) { sum_k_split<decltype(format), UNIT_STEPS>(sum, end - start, ring, warp, lane); });
#pragma unroll
      for (int i = 0; i < 4 * OCTETS; i++) total[i / 4][i % 4] += sum[i / 4][i % 4];
      start = end;
    }

    constexpr int TOGETHER = 8;
#pragma unroll
    for (int first = 0; first < OCTETS; first += TOGETHER) {
      Outputs outputs[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; i++)
        outputs[i].load(p, block_tile.part, block_tile.tile + warp, block_tile.share, first + i, lane);
#pragma unroll
      for (int i = 0; i < TOGETHER; i++) outputs[i].store(p, total[first + i]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(384, 1) matmul_many(const __grid_constant__ Matmul p) {
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  stage_codebooks();
  Units::start(1, TILES_PER_BLOCK);
  await_inputs();
  admit_next_kernel();
  BlockTiles block_tiles(p);
  if (warp < 4) {
    keep_few_registers();
    if (warp == 0) produce(p, block_tiles, lane);
  } else {
    take_many_registers();
    consume(p, block_tiles, warp - 4, lane);
  }
}

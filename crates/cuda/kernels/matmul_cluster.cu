// Hopper's matmul for some dozens of rows. A cluster takes one block tile, with a block for each of the K splits,
// and the blocks then add each other's sums out of shared memory.
#include "warpgroup.cuh"

constexpr int FRAGMENTS_PER_BLOCK = TILES_PER_BLOCK * OCTETS;

template <class Format>
INLINE void produce(const Matmul& p, const BlockTile& block_tile, int first, int units, int lane) {
  Copier<Format> copier(p, block_tile, lane);
  for (int stage = 0; stage < min(STAGES, units); stage++) copier.weights(Units{stage}, first + stage);
  await_inputs();
  admit_next_kernel();
  Units ring;
  for (int unit = 0; unit < units; unit++, ring.advance()) {
    if (unit >= STAGES) copier.weights(ring, first + unit);
    copier.activations(ring, first + unit);
  }
}

extern "C" __global__ void __cluster_dims__(K_SPLITS, 1, 1) __launch_bounds__(288, RESIDENT)
    matmul_cluster(const __grid_constant__ Matmul p) {
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  int k_split = blockIdx.x % K_SPLITS, first = p.k_split_start(k_split), units = p.k_split_start(k_split + 1) - first;
  BlockTile block_tile(p, blockIdx.x / K_SPLITS, blockIdx.y);
  if (block_tile.share.empty()) return;
  stage_codebooks();
  Units::start(1, TILES_PER_BLOCK);

  float sum[OCTETS][4] = {};
  block_tile.with_format([&](auto format) {
    using Format = decltype(format);
    if (warp == TILES_PER_BLOCK) return produce<Format>(p, block_tile, first, units, lane);
    await_inputs();
    admit_next_kernel();
    Units ring;
    sum_k_split<Format, RESIDENT < 3 ? 8 : OCTETS < 4 ? 4 : 2>(sum, units, ring, warp, lane);
  });

  // The ring is drained, and now carries the K split's sums.
  __syncthreads();
  int fragment = warp < TILES_PER_BLOCK ? warp * K_SPLITS + k_split : FRAGMENTS_PER_BLOCK;
  Outputs outputs;
  auto load_outputs = [&] {
    outputs.load(p, block_tile.part, block_tile.tile + fragment / OCTETS, block_tile.share, fragment % OCTETS, lane);
  };
  if (fragment < FRAGMENTS_PER_BLOCK) load_outputs();
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++)
    if (warp < TILES_PER_BLOCK)
      ((float4*)shared)[(warp * OCTETS + octet) * 32 + lane] = make_float4(sum[octet][0], sum[octet][1], sum[octet][2], sum[octet][3]);
  sync_cluster();
  while (fragment < FRAGMENTS_PER_BLOCK) {
    float total[4] = {};
#pragma unroll
    for (int other = 0; other < K_SPLITS; other++) {
      float4 c = load_from_block(other, shared_address(shared) + (fragment * 32 + lane) * 16);
      total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
    }
    outputs.store(p, total);
    if ((fragment += K_SPLITS * TILES_PER_BLOCK) < FRAGMENTS_PER_BLOCK) load_outputs();
  }
  // No block may leave while another still reads it.
  meet_cluster();
}

// What Hopper's two matmul kernels share. A block tile is 8 tiles by 8 * OCTETS rows. One warp copies each unit's weights
// and activations (BLOCKS) into a ring of STAGES stages. Two warpgroups take a tile for each warp, and one unpacks its
// weights while the other multiplies. `matmul.cuh` gives the order of arithmetic.
#pragma once
constexpr int TILES_PER_BLOCK = 8;
constexpr int ROWS_PER_BLOCK = 8 * OCTETS;
#include "hopper.cuh"
#include "block_tile.cuh"

// A stage is two panels of activations, then the weights.
using Units = Ring<0, STAGES, STAGE_BYTES>;

// A lane's share of the copies: lanes 0 to 7 each take a tile's unit, and the next two a panel of the activations.
template <class Format>
struct Copier {
  const u8* from;
  int lane;

  INLINE Copier(const Matmul& p, const BlockTile& block_tile, int lane) : lane(lane) {
    from = lane < TILES_PER_BLOCK ? p.weights<Format>(block_tile.part, block_tile.share.expert, block_tile.tile + lane)
                              : block_tile.activations(p) + (lane - TILES_PER_BLOCK) * BLOCK_BYTES;
  }

  // Waits for the stage to be free, and starts on its weights.
  INLINE void weights(const Units& ring, int unit) const {
    barrier_wait(ring.empty(), ring.parity ^ 1);
    if (lane == 0) barrier_expect(ring.full(), 2 * PANEL_BYTES + TILES_PER_BLOCK * Format::BYTES);
    __syncwarp();
    if (lane < TILES_PER_BLOCK)
      copy_bulk(ring.address() + 2 * PANEL_BYTES + lane * Format::BYTES, from + unit * Format::BYTES, Format::BYTES, ring.full());
  }

  INLINE void activations(const Units& ring, int unit) const {
    if (u32 panel = lane - TILES_PER_BLOCK; panel < 2)
      copy_bulk(ring.address() + panel * PANEL_BYTES, from + unit * 2 * BLOCK_BYTES, PANEL_BYTES, ring.full());
  }
};

// Sums a K split of `units` units for this warp's tile, STEPS steps at a time.
template <class Format, int STEPS>
INLINE void sum_k_split(float (&sum)[OCTETS][4], int units, Units& ring, int warp, int lane) {
#pragma unroll 1
  for (int unit = 0; unit < units; unit++, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    Format packed;
    packed.load(ring.data() + 2 * PANEL_BYTES + warp * Format::BYTES, lane);
    u64 b = swizzled_operand(ring.address());
#pragma unroll
    for (int first = 0; first < UNIT_STEPS; first += STEPS) {
      u32 a[STEPS][4];
#pragma unroll
      for (int i = 0; i < STEPS; i++) packed.operand(a[i], first + i);
      pin(a), pin(sum);
      wgmma_begin();
#pragma unroll
      for (int step = first; step < first + STEPS; step++)
        wgmma<Format::BF16>(sum, a[step - first], b + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16, step > 0 || unit > 0);
      wgmma_commit();
      wgmma_await<0>();
      pin(a), pin(sum);
    }
    if (lane == 0) barrier_arrive(ring.empty());
  }
}

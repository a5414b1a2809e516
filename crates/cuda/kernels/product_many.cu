// Hopper's matrix product for many rows, which folds the segments of K in registers.
//
// A block takes patches of 8 tiles by 8 * OCTETS rows, one after another. Its first warp copies each unit's weights
// and activations (BLOCKS) into a ring of STAGES stages. Two warpgroups take a tile for each warp, and one unpacks its
// weights while the other multiplies. `product.cuh` gives the order of arithmetic.
#include "hopper.cuh"
#include "product.cuh"

extern __shared__ __align__(1024) u8 shared[];

constexpr int PATCH_TILES = 8;
constexpr int PATCH_ROWS = 8 * OCTETS;
constexpr int HALF_BYTES = PATCH_ROWS * 128;  // 64 columns of a patch's activations.
// Patches that run together share weights along this many bands of rows, and activations across them.
constexpr int BANDS_TOGETHER = 8;

struct Patch {
  int part, tile, row;

  INLINE Patch(const Product& p, int index, int bands) {
    int strips = (p.parts[0].tiles + p.parts[1].tiles) / PATCH_TILES;
    int first_band = index / (strips * BANDS_TOGETHER) * BANDS_TOGETHER;
    int together = min(BANDS_TOGETHER, bands - first_band), within = index - first_band * strips;
    row = (first_band + within % together) * PATCH_ROWS;
    tile = within / together * PATCH_TILES;
    part = tile >= p.parts[0].tiles;
    if (part) tile -= p.parts[0].tiles;
  }
};

// A stage is two halves of activations, then the weights. The barriers follow the last stage.
struct Ring {
  int stage = 0, parity = 0;

  INLINE u8* data() const { return shared + stage * STAGE_BYTES; }
  INLINE u32 full() const { return shared_address(shared) + STAGES * STAGE_BYTES + stage * 16; }
  INLINE u32 empty() const { return full() + 8; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

template <class Format>
INLINE void produce(const Product& p, const Patch& patch, Ring& ring, int lane) {
  // Lanes 0 to 7 each copy a tile's unit, and the next two a half of the activations.
  bool weights = lane < PATCH_TILES;
  int half = lane - PATCH_TILES, units = p.units();
  const u8* from = weights ? p.parts[patch.part].weights + (u64)(patch.tile + lane) * units * Format::BYTES
                           : p.input.data + ((u64)(patch.row / BLOCK_ROWS) * 2 * units + half) * BLOCK_BYTES +
                                 patch.row % BLOCK_ROWS * 128;
  int to = weights ? 2 * HALF_BYTES + lane * Format::BYTES : half * HALF_BYTES;
  for (int unit = 0; unit < units; unit++, ring.advance()) {
    barrier_wait(ring.empty(), ring.parity ^ 1);
    if (lane == 0) barrier_expect(ring.full(), 2 * HALF_BYTES + PATCH_TILES * Format::BYTES);
    __syncwarp();
    if (half < 2) copy_bulk(shared_address(ring.data()) + to, from, weights ? Format::BYTES : HALF_BYTES, ring.full());
    from += weights ? Format::BYTES : 2 * BLOCK_BYTES;
  }
}

template <class Format>
INLINE void consume(const Product& p, const Patch& patch, Ring& ring, int rows, int warp, int lane) {
  float total[OCTETS][4] = {}, sum[OCTETS][4] = {};
  int segment = 0, start = 0, end = p.segment_start(1);
  for (int unit = 0; unit < p.units(); unit++, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    Format packed;
    packed.load(ring.data() + 2 * HALF_BYTES + warp * Format::BYTES, lane);
    u32 a[UNIT_STEPS][4];
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step++) packed.operand(a[step], step);
    u64 b = swizzled_operand(shared_address(ring.data()));
    pin(a), pin(sum);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step++)
      wgmma<Format::BF16>(sum, a[step], b + (step / 4 * HALF_BYTES + step % 4 * 32) / 16, step > 0 || unit > start);
    wgmma_commit();
    wgmma_await<0>();
    pin(a), pin(sum);
    if (lane == 0) barrier_arrive(ring.empty());
    if (unit + 1 == end) {
#pragma unroll
      for (int i = 0; i < 4 * OCTETS; i++) total[i / 4][i % 4] += sum[i / 4][i % 4];
      start = end, end = p.segment_start(++segment + 1);
    }
  }

  constexpr int TOGETHER = 8;
#pragma unroll
  for (int first = 0; first < OCTETS; first += TOGETHER) {
    Outputs outputs[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; i++)
      outputs[i].load(p, p.parts[patch.part], patch.tile + warp, patch.row + 8 * (first + i), rows, lane);
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) outputs[i].store(p, total[first + i]);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) product_many(const __grid_constant__ Product p) {
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  int rows = *p.rows, bands = (rows + PATCH_ROWS - 1) / PATCH_ROWS;
  int patches = (p.parts[0].tiles + p.parts[1].tiles) / PATCH_TILES * bands;
  if (threadIdx.x < STAGES) {
    Ring ring{(int)threadIdx.x};
    barrier_init(ring.full(), 1);
    barrier_init(ring.empty(), PATCH_TILES);
    fence_async();
  }
  __syncthreads();
  await_inputs();
  admit_next_kernel();

  Ring ring;
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int index = blockIdx.x; warp == 0 && index < patches; index += gridDim.x) {
      Patch patch(p, index, bands);
#ifdef SECOND_FORMAT
      if (patch.part) produce<SECOND_FORMAT>(p, patch, ring, lane);
      else
#endif
        produce<FORMAT>(p, patch, ring, lane);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for (int index = blockIdx.x; index < patches; index += gridDim.x) {
      Patch patch(p, index, bands);
#ifdef SECOND_FORMAT
      if (patch.part) consume<SECOND_FORMAT>(p, patch, ring, rows, warp - 4, lane);
      else
#endif
        consume<FORMAT>(p, patch, ring, rows, warp - 4, lane);
    }
  }
}

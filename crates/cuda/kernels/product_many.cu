// Hopper's matrix product for many rows. A block takes one patch after another, and folds the segments of K in
// registers.
#include "warpgroup.cuh"

// Patches that run together share weights along this many bands of rows, and activations across them.
constexpr int BANDS_TOGETHER = 8;

template <class Visit>
INLINE void for_each_patch(const Product& p, int rows, Visit visit) {
  int strips = (p.parts[0].tiles + p.parts[1].tiles) / PATCH_TILES, bands = (rows + PATCH_ROWS - 1) / PATCH_ROWS;
  for (int index = blockIdx.x; index < strips * bands; index += gridDim.x) {
    int first_band = index / (strips * BANDS_TOGETHER) * BANDS_TOGETHER;
    int together = min(BANDS_TOGETHER, bands - first_band), within = index - first_band * strips;
    visit(Patch(p, within / together, first_band + within % together));
  }
}

INLINE void produce(const Product& p, int rows, int lane) {
  Units ring;
  for_each_patch(p, rows, [&](const Patch& patch) {
    patch.with_format([&](auto format) {
      Copier<decltype(format)> copier(p, patch, lane);
      for (int unit = 0; unit < p.units(); unit++, ring.advance()) copier.weights(ring, unit), copier.activations(ring, unit);
    });
  });
}

INLINE void consume(const Product& p, int rows, int warp, int lane) {
  Units ring;
  for_each_patch(p, rows, [&](const Patch& patch) {
    float total[OCTETS][4] = {}, sum[OCTETS][4] = {};
#pragma unroll 1
    for (int segment = 0, start = 0; segment < SEGMENTS; segment++) {
      int end = p.segment_start(segment + 1);
      patch.with_format([&](auto format) { sum_segment<decltype(format), UNIT_STEPS>(sum, end - start, ring, warp, lane); });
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
        outputs[i].load(p, patch.part, patch.tile + warp, patch.share, first + i, lane);
#pragma unroll
      for (int i = 0; i < TOGETHER; i++) outputs[i].store(p, total[first + i]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(384, 1) product_many(const __grid_constant__ Product p) {
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  Units::start(1, PATCH_TILES);
  await_inputs();
  admit_next_kernel();
#ifdef EXPERTS
  int rows = __ldcg(p.assignment.used);
#else
  int rows = *p.rows;
#endif
  if (warp < 4) {
    keep_few_registers();
    if (warp == 0) produce(p, rows, lane);
  } else {
    take_many_registers();
    consume(p, rows, warp - 4, lane);
  }
}

// Hopper's matmul for many rows. A block takes one patch after another, and adds the K splits in registers.
#include "warpgroup.cuh"

template <class Visit>
INLINE void for_each_patch(const Matmul& p, const Patches& patches, Visit visit) {
  for (int index = blockIdx.x; index < patches.count(); index += gridDim.x) visit(patches.at(p, index));
}

INLINE void produce(const Matmul& p, const Patches& patches, int lane) {
  Units ring;
  for_each_patch(p, patches, [&](const Patch& patch) {
    patch.with_format([&](auto format) {
      Copier<decltype(format)> copier(p, patch, lane);
      for (int unit = 0; unit < p.units(); unit++, ring.advance()) copier.weights(ring, unit), copier.activations(ring, unit);
    });
  });
}

INLINE void consume(const Matmul& p, const Patches& patches, int warp, int lane) {
  Units ring;
  for_each_patch(p, patches, [&](const Patch& patch) {
    float total[OCTETS][4] = {}, sum[OCTETS][4] = {};
#pragma unroll 1
    for (int k_split = 0, start = 0; k_split < K_SPLITS; k_split++) {
      int end = p.k_split_start(k_split + 1);
      patch.with_format([&](auto format) { sum_k_split<decltype(format), UNIT_STEPS>(sum, end - start, ring, warp, lane); });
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

extern "C" __global__ void __launch_bounds__(384, 1) matmul_many(const __grid_constant__ Matmul p) {
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  stage_codebooks();
  Units::start(1, PATCH_TILES);
  await_inputs();
  admit_next_kernel();
  Patches patches(p);
  if (warp < 4) {
    keep_few_registers();
    if (warp == 0) produce(p, patches, lane);
  } else {
    take_many_registers();
    consume(p, patches, warp - 4, lane);
  }
}

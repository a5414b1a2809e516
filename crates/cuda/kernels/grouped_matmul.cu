// A block takes one tile of one group, and 8 * OCTETS rows. It has a warp for each of the K splits.
#include "grouped.cuh"

extern "C" __global__ void __launch_bounds__(32 * K_SPLITS) grouped_matmul(const __grid_constant__ Grouped p) {
  using Format = FORMAT;
  __shared__ float4 of_k_split[K_SPLITS][OCTETS][32];
  admit_next_kernel();
  stage_codebook<Format>();
  await_inputs();
  int lane = threadIdx.x % 32, k_split = threadIdx.x / 32, rows = *p.rows, first_row = blockIdx.y * 8 * OCTETS;
  int tiles = gridDim.x / p.groups, group = blockIdx.x / tiles, tile = group * p.outputs / TILE_ROWS + blockIdx.x % tiles;
  int first_output = tile * TILE_ROWS - group * p.outputs, units = p.operands.stride / UNIT_COLUMNS;
  if (first_row >= rows || first_output >= p.outputs) return;

  float sums[OCTETS][4] = {};
#pragma unroll 2
  for (int unit = k_split * units / K_SPLITS; unit < (k_split + 1) * units / K_SPLITS; unit++) {
    Format packed;
    packed.load(p.weights + ((u64)tile * units + unit) * Format::BYTES, lane);
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step += 2) {
      u32 even[4], odd[4];
      packed.operand(even, step), packed.operand(odd, step + 1);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        int row = min(first_row + 8 * octet + lane / 4, rows - 1);
        uint4 b = *(const uint4*)p.operands.operand(row * p.groups + group, unit * UNIT_COLUMNS + 16 * step + lane % 4 * 2);
        mma<Format::BF16>(sums[octet], even, b.x, b.y), mma<Format::BF16>(sums[octet], odd, b.z, b.w);
      }
    }
  }
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++)
    of_k_split[k_split][octet][lane] = make_float4(sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]);
  __syncthreads();

  for (int octet = k_split; octet < OCTETS; octet += K_SPLITS) {
    float total[4] = {};
    for (int other = 0; other < K_SPLITS; other++) {
      float4 c = of_k_split[other][octet][lane];
      total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int row = first_row + 8 * octet + lane % 4 * 2 + i % 2, output = first_output + lane / 4 + i / 2 * 8;
      if (row < rows && output >= 0 && output < p.outputs)
        p.output.plain(row)[group * (p.outputs + p.passed) + output] = total[i] * p.operands.scale[row * p.groups + group];
    }
  }
}

// A matrix product that spreads the segments of K over warps: for few rows, and for every row count before Hopper.
//
// A team of SEGMENTS warps takes TILES tiles and 8 * OCTETS rows, and a block is TEAMS teams. A warp streams its
// weights through its own ring of STAGES units, which it starts to fill before the previous kernel has ended.
// Activations (FRAGMENTS) go straight into registers, one unit ahead. `product.cuh` gives the order of arithmetic.
#include "product.cuh"

extern __shared__ __align__(16) u8 shared[];

constexpr int FRAGMENTS_PER_WARP = TILES * OCTETS;
constexpr int COUPLES = UNIT_STEPS / 2;  // A lane reads its activations two steps at a time.

template <class Format>
INLINE void multiply(const Product& p, int part, int first_tile, int team, int segment) {
  constexpr int STAGE_BYTES = TILES * Format::BYTES;
  int lane = threadIdx.x % 32;
  int first_unit = p.segment_start(segment), units = p.segment_start(segment + 1) - first_unit;
#if defined(EXPERTS) && !SETTLED
  await_inputs();
#endif
  Share share(p, blockIdx.y, 8 * OCTETS);
  if (share.empty()) return;

  u8 *rings = shared + team * SEGMENTS * WARP_BYTES, *ring = rings + segment * WARP_BYTES;
  u64 tile_bytes = (u64)p.units() * Format::BYTES;
  const u8* weights = p.weights<Format>(part, share.expert, first_tile) + first_unit * Format::BYTES + lane * 16;
  const u8* input = p.input.data + ((u64)(share.first + share.shift) * p.input.stride + first_unit * UNIT_COLUMNS) * 2;
  auto fetch_weights = [&](int unit, int stage) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int at = 0; at < Format::BYTES; at += 512)
        if (at + 512 <= Format::BYTES || at + lane * 16 < Format::BYTES)
          copy_async(shared_address(ring) + stage * STAGE_BYTES + tile * Format::BYTES + at + lane * 16,
                     weights + tile * tile_bytes + unit * Format::BYTES + at);
  };
  auto read_rows = [&](uint4(&b)[OCTETS][COUPLES], int unit) {
#pragma unroll
    for (int i = 0; i < OCTETS * COUPLES; i++)
      if (int row = i % OCTETS * 8 + lane / 4; unit < units && share.first + row < share.end)
        b[i % OCTETS][i / OCTETS] = *(const uint4*)(input + row * 2 * p.input.stride + unit * 256 + i / OCTETS * 64 + lane % 4 * 16);
  };

  for (int stage = 0; stage < STAGES; stage++) {
    if (stage < units) fetch_weights(stage, stage);
    commit_copies();
  }
  await_inputs();
  admit_next_kernel();
  uint4 even[OCTETS][COUPLES] = {}, odd[OCTETS][COUPLES] = {};
  read_rows(even, 0);

  Outputs outputs;
  auto load_outputs = [&](int fragment) {
    outputs.load(p, p.parts[part], first_tile + fragment / OCTETS, share, fragment % OCTETS, lane);
  };
  if (OCTETS == 1 && segment < FRAGMENTS_PER_WARP) load_outputs(segment);

  float sum[TILES][OCTETS][4] = {};
  int stage = 0;
  auto add_unit = [&](int unit, uint4(&b)[OCTETS][COUPLES], uint4(&next)[OCTETS][COUPLES]) {
    read_rows(next, unit + 1);
    await_copies<STAGES - 1>();
    __syncwarp();
    const u8* data = ring + stage * STAGE_BYTES;
    Format packed[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) packed[tile].load(data + tile * Format::BYTES, lane);
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step++) {
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        u32 a[4];
        packed[tile].operand(a, step);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          const uint4& two = b[octet][step / 2];
          mma<Format::BF16>(sum[tile][octet], a, step % 2 ? two.z : two.x, step % 2 ? two.w : two.y);
        }
      }
    }
    __syncwarp();
    if (unit + STAGES < units) fetch_weights(unit + STAGES, stage);
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  };
#pragma unroll 1
  for (int unit = 0; unit < units; unit++) {
    add_unit(unit, even, odd);
    if (++unit < units) add_unit(unit, odd, even);
  }

  // The rings are drained, and now carry the segments' sums.
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS_PER_WARP; fragment++) {
    const float(&c)[4] = sum[fragment / OCTETS][fragment % OCTETS];
    ((float4*)ring)[fragment * 32 + lane] = make_float4(c[0], c[1], c[2], c[3]);
  }
  if (OCTETS > 1 && segment < FRAGMENTS_PER_WARP) load_outputs(segment);
  asm volatile("bar.sync %0, %1;" ::"r"(team), "n"(32 * SEGMENTS) : "memory");
  for (int fragment = segment; fragment < FRAGMENTS_PER_WARP; fragment += SEGMENTS) {
    if (fragment != segment) load_outputs(fragment);
    float total[4] = {};
    for (int other = 0; other < SEGMENTS; other++) {
      float4 c = ((const float4*)(rings + other * WARP_BYTES))[fragment * 32 + lane];
      total[0] += c.x, total[1] += c.y, total[2] += c.z, total[3] += c.w;
    }
    outputs.store(p, total);
  }
}

extern "C" __global__ void __launch_bounds__(32 * SEGMENTS * TEAMS, 1) product_few(const __grid_constant__ Product p) {
  int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), team = TEAMS == 1 ? 0 : warp / SEGMENTS, segment = warp % SEGMENTS;
  int tile = (blockIdx.x * TEAMS + team) * TILES;
  if (tile < p.parts[0].tiles) return multiply<FORMAT>(p, 0, tile, team, segment);
#ifdef SECOND_FORMAT
  if ((tile -= p.parts[0].tiles) < p.parts[1].tiles) multiply<SECOND_FORMAT>(p, 1, tile, team, segment);
#endif
}

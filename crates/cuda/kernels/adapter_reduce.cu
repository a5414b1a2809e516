// Reduces a product's operands to the rank of each row's adapter. A block takes ROWS rows, and RANKS ranks at a time
// of those of all MEMBERS. It fetches its first weights while the previous kernel still runs.
//
// With PREPARES it stands in for the `prepare` ahead of the product, which saves a few rows a wait between kernels:
// every block works out the operands of its one row, and the first stores them.
//
// Order of arithmetic: threads share the columns as in `prepare.cuh`, and each runs one chain of fma. A warp adds its
// threads by butterfly, and the warps are added in order. The sum is multiplied by (row's scale * member's scale).
#include "adapter.cuh"
#include "prepare.cuh"

constexpr int WARPS = THREADS / 32;

struct Reduce {
  Prepare prepare;  // If PREPARES.
  Rows input;
  const int* rows;
  const Update* const* adapters;  // By row: its updates, by site. Null if it has none.
  Addend addend;
  int site;
  int unused;

  INLINE bool has(int item) const { return item + 1 < ITEMS || 4 * quad(item) < input.stride; }

  INLINE uint2 operands(int row, int item) const {
    auto pair = [&](int offset) { return __ldcg((const u32*)input.operand(row, 4 * quad(item) + offset)); };
    return make_uint2(pair(0), pair(2));
  }

  // The blocks of the first row that has an adapter bring its way up into the L2 cache, where the card can.
  INLINE void prefetch_up(int row, const Update& update) const {
#if __CUDA_ARCH__ >= 900
    int share = update.up_bytes / gridDim.x / 16 * 16;
    if (share > 0 && (row == 0 || adapters[row - 1] != adapters[row]))
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(update.up + blockIdx.x * share), "r"(min(share, 64 << 10)));
#endif
  }
};

INLINE void add_pair(float& sum, u32 weights, u32 operands) {
  float2 w = widen_pair<false>(weights), x = widen_pair<BF16_OPERANDS>(operands);
  sum = fmaf(w.y, x.y, fmaf(w.x, x.x, sum));
}

extern "C" __global__ void __launch_bounds__(THREADS) adapter_reduce(const __grid_constant__ Reduce p) {
  __shared__ Update updates[ROWS];
  __shared__ float of_warp[ROWS * RANKS][WARPS];
  admit_next_kernel();
  int first_row = blockIdx.y * ROWS, rows = min(ROWS, __ldcg(p.rows) - first_row), thread = threadIdx.x;
  if (rows <= 0) return;
  if (thread < rows) {
    const Update* sites = p.adapters[first_row + thread];
    updates[thread] = sites ? sites[p.site] : Update{};
  }
  __syncthreads();

  uint2 weights[RANKS][ITEMS] = {}, x[ITEMS] = {};
  const u8* loaded = nullptr;
  float scale = 0.0f;
  // Whether the update has these ranks. If so, `weights` and `scale` are theirs.
  auto load = [&](const Update& update, int first) {
    if (first >= MEMBERS * update.rank) return false;
    const u8* from = update.down + (u64)first * p.input.stride * 2;
    if (from == loaded) return true;
#pragma unroll
    for (int i = 0; i < RANKS * ITEMS; i++)
      if (p.has(i % ITEMS)) weights[i / ITEMS][i % ITEMS] = __ldcg((const uint2*)(from + i / ITEMS * p.input.stride * 2) + quad(i % ITEMS));
    loaded = from, scale = __ldcg(update.scales + first / update.rank);
    return true;
  };
  load(updates[0], blockIdx.x * RANKS);
  if (thread == 0) p.prefetch_up(first_row, updates[0]);
  int most = 0;
  for (int row = 0; row < rows; row++) most = max(most, MEMBERS * updates[row].rank);

#ifdef PREPARES
  float4 values[ITEMS] = {};
  float row_scale = 1.0f / prepare_row(p.prepare, first_row, values);
#pragma unroll
  for (int item = 0; item < ITEMS; item++) {
    if (!p.has(item)) continue;
    const float4& y = values[item];
    x[item] = BF16_OPERANDS ? make_uint2(bf16_pair(y.x, y.y), bf16_pair(y.z, y.w)) : make_uint2(f16_pair(y.x, y.y), f16_pair(y.z, y.w));
    if (blockIdx.x == 0) p.input.store(first_row, 4 * quad(item), y);
  }
#else
  await_inputs();
  // The first threads each finish one sum.
  float row_scale = thread < rows * RANKS ? __ldcg(p.input.scale + first_row + thread / RANKS) : 0.0f;
#endif
  if (blockIdx.x == 0 && thread < rows) p.addend.lifts[first_row + thread] = Lift{updates[thread].up, updates[thread].rank, 0};

  for (int first = blockIdx.x * RANKS; first < most; first += gridDim.x * RANKS) {
    bool finishes = false;
    float own_scale = 0.0f;
#pragma unroll 1
    for (int row = 0; row < rows; row++) {
      if (!load(updates[row], first)) continue;
      if (row == thread / RANKS) finishes = true, own_scale = scale;
#ifndef PREPARES
#pragma unroll
      for (int item = 0; item < ITEMS; item++)
        if (p.has(item)) x[item] = p.operands(first_row + row, item);
#endif
#pragma unroll
      for (int rank = 0; rank < RANKS; rank++) {
        float sum = 0.0f;
#pragma unroll
        for (int item = 0; item < ITEMS; item++)
          add_pair(sum, weights[rank][item].x, x[item].x), add_pair(sum, weights[rank][item].y, x[item].y);
        sum = warp_sum(sum);
        if (thread % 32 == 0) of_warp[row * RANKS + rank][thread / 32] = sum;
      }
    }
    __syncthreads();
    if (finishes) {
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) sum += of_warp[thread][warp];
      p.addend.reduced[(first_row + thread / RANKS) * p.addend.stride + first + thread % RANKS] = sum * (row_scale * own_scale);
    }
    __syncthreads();
  }
}

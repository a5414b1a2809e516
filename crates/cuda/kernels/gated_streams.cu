// One STEP over STREAMS gated residual streams. A block takes one residual stream of a row, or for BLEND some columns of all.
//
// Order of arithmetic: in a norm or a match, each thread runs one chain of `fma` over its columns, a warp adds its threads
// by butterfly, and the warps are added by butterfly. The rest is as in `dalsegno_plan::reference::hyper`.
#include "math.cuh"
#include "rows.cuh"

enum Step : int { NORMALIZE, BLEND, INJECT, RECALL };

constexpr int THREADS = 256;

struct GatedStreams {
  Rows input;
  Rows gates;   // For RECALL, the keys.
  Rows result;  // For RECALL, the value.
  Rows output;
  const int* rows;
  const int* const* source;  // The input row of each output row, or null if they are the same.
  const float* weight;
  int width;  // Of a residual stream.
  int start;  // The first column of the gates.
  float epsilon;  // For RECALL, the least match.
  int unused;
};

INLINE float opening(float gate) { return 1.0f / (1.0f + exp_or_nan(-gate)); }

// Every thread of the block calls it, once.
INLINE float block_dot(const float* left, const float* right, int width) {
  __shared__ float of_warp[THREADS / 32];
  int lane = threadIdx.x % 32;
  float sum = 0.0f;
  for (int column = threadIdx.x; column < width; column += THREADS) sum = fmaf(__ldcg(left + column), __ldcg(right + column), sum);
  sum = warp_sum(sum);
  if (lane == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return warp_sum(lane < THREADS / 32 ? of_warp[lane] : 0.0f);
}

extern "C" __global__ void __launch_bounds__(THREADS) gated_streams(const __grid_constant__ GatedStreams p) {
  admit_next_kernel();
  await_inputs();
  int row = blockIdx.x, first = STEP == BLEND ? 0 : blockIdx.y * p.width;
  if (row >= *p.rows) return;
  const float* input = p.input.plain(p.source ? (*p.source)[row] : row) + first;
  float* output = p.output.plain(row) + first;

  if constexpr (STEP == NORMALIZE) {
    float mean = block_dot(input, input, p.width) / p.width;
    // Dividing by an infinite root would turn an overflow into plausible zeros.
    float factor = isfinite(mean) ? 1.0f / sqrtf(mean + p.epsilon) : __int_as_float(0x7fc00000);
    for (int column = threadIdx.x; column < p.width; column += THREADS)
      output[column] = __ldcg(input + column) * factor * p.weight[first + column];
  } else if constexpr (STEP == BLEND) {
    for (int column = blockIdx.y * THREADS + threadIdx.x; column < p.width; column += gridDim.y * THREADS) {
      float sum = 0.0f;
#pragma unroll
      for (int stream = 0; stream < STREAMS; stream++) {
        int at = stream * p.width + column;
        sum = fmaf(__ldcg(input + at), opening(__ldcg(p.gates.plain(row) + at)), sum);
      }
      output[column] = sum;
    }
  } else {
    float weight;
    if constexpr (STEP == INJECT) {
      weight = 2.0f * opening(__ldcg(p.gates.plain(row) + p.start + blockIdx.y));
    } else {
      float match = block_dot(input, p.gates.plain(row) + first, p.width) / sqrtf((float)p.width);
      weight = opening(fabsf(match) > 0.0f ? copysignf(sqrtf(fmaxf(fabsf(match), p.epsilon)), match) : match);
    }
    for (int column = threadIdx.x; column < p.width; column += THREADS)
      output[column] = fmaf(__ldcg(p.result.plain(row) + column), weight, STEP == INJECT ? __ldcg(input + column) : 0.0f);
  }
}

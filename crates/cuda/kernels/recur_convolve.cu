// A gated short convolution, into plain rows. A thread takes one channel through a chunk of up to CHUNK_TOKENS tokens. Only
// a segment's first chunk reads the convolution's history, and it also replaces it.
//
// Order of arithmetic: a channel is the product of the input's first and last parts. Its sum is one chain of fused
// multiply-adds from its bias, oldest tap first, which the input's second part then multiplies.
#include "recurrence.cuh"

constexpr int KEPT = TAPS - 1;
static_assert(KEPT <= CHUNK_TOKENS);

extern "C" __global__ void __launch_bounds__(32 * WARPS) recur_convolve(const __grid_constant__ Recurrence p) {
  admit_next_kernel();
  int channel = blockIdx.x * 32 * WARPS + threadIdx.x, chunks = p.work->chunks;
  if (channel >= CHANNELS || blockIdx.y >= chunks) return;
  float weight[TAPS], bias = p.convolution_bias ? p.convolution_bias[channel] : 0.0f;
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) weight[tap] = p.convolution[tap * CHANNELS + channel];
  await_inputs();

  for (int item = blockIdx.y; item < chunks; item += gridDim.y) {
    TokenChunk s = p.work->chunk[item];
    float* history = s.state + p.layer + channel;
    auto part = [&](int token, int which) { return __ldcg(p.input.plain(s.row + token) + which * CHANNELS + channel); };
    // The channel at a token of the segment, or before it.
    auto input = [&](int token) {
      if (token >= s.tokens || (token < 0 && s.start == 0)) return 0.0f;
      return token < 0 ? __ldcg(history + (token + KEPT) * CHANNELS) : part(token, 0) * part(token, 2);
    };

    float x[KEPT + CHUNK_TOKENS], last[KEPT];
#pragma unroll
    for (int i = 0; i < KEPT + CHUNK_TOKENS; i++) x[i] = input(s.first + i - KEPT);
    if (s.saved < 0 && s.first == 0) {
#pragma unroll
      for (int i = 0; i < KEPT; i++) last[i] = input(s.tokens - KEPT + i);
      __syncwarp(__activemask());  // Keeps the compiler from moving a store above the loads.
#pragma unroll
      for (int i = 0; i < KEPT; i++) history[i * CHANNELS] = last[i];
    }

#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i++) {
      int token = s.first + i;
      if (token >= s.tokens) break;
      float sum = bias;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) sum = fmaf(weight[tap], x[i + tap], sum);
      p.output.plain(s.row + token)[channel] = sum * part(token, 1);
      for (int which = 0; which < 3 && s.saved >= 0; which++)
        p.saved(s.saved + token)[which * CHANNELS + channel] = part(token, which);
    }
  }
}

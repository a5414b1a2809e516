// The SiLU of a convolution whose taps are DILATION tokens apart, into plain rows. A thread takes one channel through a
// chunk of up to CHUNK_TOKENS tokens. A segment's first chunk also takes the others that read the convolution's history,
// since it replaces that.
//
// Order of arithmetic: a sum is one chain of fused multiply-adds from its bias, oldest tap first. The result is
// sum / (1 + exp(-sum)).
#include "recurrence.cuh"

constexpr int KEPT = (TAPS - 1) * DILATION;
constexpr int LEAD = (KEPT + CHUNK_TOKENS - 1) / CHUNK_TOKENS * CHUNK_TOKENS;  // The tokens that the first chunk takes.

extern "C" __global__ void __launch_bounds__(32 * WARPS) recur_dilated(const __grid_constant__ Recurrence p) {
  admit_next_kernel();
  await_inputs();
  int channel = blockIdx.x * 32 * WARPS + threadIdx.x, chunks = p.work->chunks;
  if (channel >= CHANNELS) return;
  float weight[TAPS], bias = p.convolution_bias ? p.convolution_bias[channel] : 0.0f;
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) weight[tap] = p.convolution[tap * CHANNELS + channel];

  for (int item = blockIdx.y; item < chunks; item += gridDim.y) {
    TokenChunk s = p.work->chunk[item];
    if (s.first > 0 && s.first < LEAD) continue;
    // Its reads and writes must stay in order.
    volatile float* history = s.state + p.layer + channel;
    // The channel at a token of the segment, or before it.
    auto input = [&](int token) -> float {
      if (token >= 0) return __ldcg(p.input.plain(s.row + token) + channel);
      if (s.start == 0) return 0.0f;
      return history[(token + KEPT) * CHANNELS];
    };

    int end = min(s.tokens, s.first ? s.first + CHUNK_TOKENS : LEAD);
    for (int token = s.first; token < end; token++) {
      float sum = bias;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) sum = fmaf(weight[tap], input(token + tap * DILATION - KEPT), sum);
      p.output.plain(s.row + token)[channel] = sum / (1.0f + exp_or_nan(-sum));
      if (s.saved >= 0) p.saved(s.saved + token)[channel] = input(token);
    }
    // An entry moves towards the start, so none is overwritten before it is read.
    if (s.saved < 0 && s.first == 0)
      for (int i = 0; i < KEPT; i++) history[i * CHANNELS] = input(s.tokens - KEPT + i);
  }
}

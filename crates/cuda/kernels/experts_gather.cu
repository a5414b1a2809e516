// Copies each row's operands to its slots. A block takes a row.
#include "experts.cuh"

template <class Word>
INLINE void copy(const Experts& p, int row, const int (&slots)[CHOSEN]) {
  constexpr int COLUMNS = sizeof(Word) / 2;
  for (int column = threadIdx.x * COLUMNS; column < p.input.stride; column += blockDim.x * COLUMNS) {
    Word word = __ldcg((const Word*)p.input.operand(row, column));
#pragma unroll
    for (int slot : slots) *(Word*)p.gathered.operand(slot, column) = word;
  }
}

extern "C" __global__ void __launch_bounds__(256) experts_gather(const __grid_constant__ Experts p) {
  admit_next_kernel();
  int row = blockIdx.x, slots[CHOSEN];
  if (row >= *p.rows) return;
  await_inputs();
#pragma unroll
  for (int rank = 0; rank < CHOSEN; rank++) slots[rank] = __ldcg(p.assignment.slots + row * CHOSEN + rank);
  float scale = __ldcg(p.input.scale + row);
  if (p.input.form == BLOCKS && p.gathered.form == BLOCKS) copy<uint4>(p, row, slots);
  else copy<u32>(p, row, slots);
  if (threadIdx.x == 0)
#pragma unroll
    for (int slot : slots) p.gathered.scale[slot] = scale;
}

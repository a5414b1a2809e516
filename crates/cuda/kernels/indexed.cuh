// Weights that index a codebook, as `indexed.rs` packs them. Tiles and units are those of `format.cuh`.
//
// At each step, an operand register of four neighbouring lanes is one octet: eight consecutive weights of a row. Lane t
// of the four looks up the octet of register t. If entries are quads, it looks up quad t / 2 of two registers instead:
// the first two if t is even. The lanes then trade bytes until each has its own two weights of all four registers.
//
// A unit holds the whole words of each lane's indices, which are one stream of bits; two words of signs for each lane;
// the last bytes of each stream; and eight records of scales, one for rows g and g + 8. A word of signs has a bit of each
// byte for two registers, from the highest. A record is the pair of scales, then a nibble for each group, 16 bits apart
// for the two rows: half of its odd multiplier.
//
// A weight becomes ±level * (scale * multiplier) in f16, where both products are rounded.
#pragma once
#include "format.cuh"

// `__byte_perm`, without an instruction to clear the top bit of each selector. It must be clear.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// A code's level is the f16 whose halves are that byte of LOW_BYTES and of HIGH_BYTES.
template <const u32* ENTRIES, int WIDTH, int INDEX_BITS, bool SIGNED, int GROUP, u64 LOW_BYTES, u64 HIGH_BYTES>
struct Indexed {
  static constexpr bool BF16 = false;
  static constexpr int INDICES = 8 / WIDTH;  // Of an octet.
  static constexpr int WORDS = INDICES * INDEX_BITS / 4, TAIL_BYTES = INDICES * INDEX_BITS % 4;
  static constexpr bool MULTIPLIERS = GROUP < UNIT_COLUMNS;
  static constexpr int RECORD_WORDS = 1 + (MULTIPLIERS ? UNIT_COLUMNS / GROUP / 4 : 0);
  static constexpr int SIGNS = WORDS * 128, TAILS = SIGNS + (SIGNED ? 256 : 0), RECORDS = TAILS + TAIL_BYTES * 32;
  static constexpr int BYTES = RECORDS + RECORD_WORDS * 32;
  static_assert(TAIL_BYTES < 3);

  u32 codes[UNIT_STEPS];  // A byte for each register.
  alignas(16) u32 signs[2];
  alignas(16) u32 record[RECORD_WORDS];

  // Scattered reads are far quicker from shared memory than through L1.
  static constexpr bool HAS_CODEBOOK = INDEX_BITS > 0;
  static INLINE u32* codebook() {
    __shared__ __align__(16) u32 entries[1 << INDEX_BITS];
    return entries;
  }

  static INLINE void copy_codebook() {
    for (int first = 4 * threadIdx.x; first < 1 << INDEX_BITS; first += 4 * blockDim.x)
      *(uint4*)(codebook() + first) = __ldg((const uint4*)(ENTRIES + first));
  }

  // All lanes that have not exited must call this together, and so whole fours of them.
  INLINE void load(const u8* unit, int lane) {
    if constexpr (HAS_CODEBOOK) look_up(unit, lane);
    if constexpr (SIGNED) load_words(signs, unit + SIGNS, lane, 32);
    load_words(record, unit + RECORDS, lane / 4, 8);
  }

  INLINE void operand(u32 (&a)[4], int step) const {
    u32 scale = factor(step * 16 / GROUP);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 four = HAS_CODEBOOK ? codes[step] >> 16 * half : 0;
      u32 low = pick_bytes((u32)LOW_BYTES, (u32)(LOW_BYTES >> 32), four);
      u32 high = pick_bytes((u32)HIGH_BYTES, (u32)(HIGH_BYTES >> 32), four);
      if constexpr (SIGNED) high = mask_or(signs[step / 4] << (step % 4 * 2 + half), 0x80808080u, high);
      a[2 * half] = pair_mul(__byte_perm(low, high, 0x5140), pair_spread(scale, 0));
      a[2 * half + 1] = pair_mul(__byte_perm(low, high, 0x7362), pair_spread(scale, 1));
    }
  }

 private:
  INLINE void look_up(const u8* unit, int lane) {
    alignas(16) u32 words[WORDS];
    load_words(words, unit, lane, 32);
    u32 tail = TAIL_BYTES == 2 ? ((const u16*)(unit + TAILS))[lane] : TAIL_BYTES == 1 ? unit[TAILS + lane] : 0;
    auto word = [&](int at) { return at < WORDS ? words[at] : tail; };
#pragma unroll
    for (int step = 0; step < UNIT_STEPS; step++) {
      u32 found = 0;
#pragma unroll
      for (int i = 0; i < INDICES; i++) {
        // Two bits too few are shifted out, which leaves the entry's offset in bytes.
        int bit = (step * INDICES + i) * INDEX_BITS - 2;
        u32 moved = bit < 0 ? words[0] << 2 : __funnelshift_r(word(bit / 32), word(bit / 32 + 1), bit % 32);
        found += *(const u32*)((const u8*)codebook() + (moved & ((1u << INDEX_BITS) - 1) << 2)) << 16 * i;
      }
      if constexpr (WIDTH == 4) {
        codes[step] = trade(found, 1, lane & 1 ? 0x3175 : 0x6420);
      } else {
        codes[step] = trade(trade(found, 1, lane & 1 ? 0x3715 : 0x6240), 2, lane & 2 ? 0x3276 : 0x5410);
      }
    }
  }

  // Picks from this lane's bytes and those of the lane at a distance.
  static INLINE u32 trade(u32 bytes, int distance, u32 selectors) {
    return pick_bytes(bytes, __shfl_xor_sync(ALL_LANES, bytes, distance), selectors);
  }

  // The scales of a group, for rows g and g + 8.
  INLINE u32 factor(int group) const {
    if constexpr (!MULTIPLIERS) {
      return record[0];
    } else {
      u32 word = record[1 + group / 4], doubled = group % 4 ? word >> (group % 4 * 4 - 1) : word << 1;
      return pair_mul(pair_sub(mask_or(doubled, 0x001e001eu, 0x64016401u), 0x64006400u), record[0]);
    }
  }
};

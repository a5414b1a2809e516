// Hopper's asynchronous instructions: barriers in shared memory, bulk copies and warpgroup products.
#pragma once
#include "common.cuh"

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to bulk copies and warpgroup products.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until copies have delivered `bytes`.
INLINE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
INLINE void barrier_wait(u32 barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               ::"r"(barrier), "r"(parity)
               : "memory");
}

INLINE void copy_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Describes rows of 128 bytes with the 128-byte swizzle, whose groups of 8 start at multiples of 1024.
INLINE u64 swizzled_operand(u32 address) { return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across the asynchronous product that owns them.
template <int N>
INLINE void pin(float (&c)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

template <int N>
INLINE void pin(u32 (&a)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

#define WGMMA_C(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define WGMMA_C4(i) WGMMA_C(i), WGMMA_C(i + 1), WGMMA_C(i + 2), WGMMA_C(i + 3)
#define WGMMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate), "n"((int)TRANSPOSED)
#define WGMMA_FIRST_32                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_64(TYPE)                                                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; "                                            \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" WGMMA_FIRST_32 "}, " \
               "{%32, %33, %34, %35}, %36, p, 1, 1, %38; }"                                         \
               : WGMMA_C4(0), WGMMA_C4(4)                                                           \
               : WGMMA_INPUTS)
#define WGMMA_128(TYPE)                                                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %69, 0; "                                             \
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE " {" WGMMA_FIRST_32 ", " \
               "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "    \
               "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "   \
               "{%64, %65, %66, %67}, %68, p, 1, 1, %70; }"                                          \
               : WGMMA_C4(0), WGMMA_C4(4), WGMMA_C4(8), WGMMA_C4(12)                                 \
               : WGMMA_INPUTS)

// What `mma` does for each of the N octets of columns in `b`, in each of four warps, and with the same bits. A row of
// `b` in shared memory is one column's K or, if TRANSPOSED, all columns at one k.
template <bool BF16, bool TRANSPOSED = false, int N>
INLINE void wgmma(float (&c)[N][4], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(N == 8 || N == 16);
  if constexpr (N == 8 && BF16) WGMMA_64("bf16");
  else if constexpr (N == 8) WGMMA_64("f16");
  else if constexpr (BF16) WGMMA_128("bf16");
  else WGMMA_128("f16");
}

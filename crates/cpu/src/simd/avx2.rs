//! AVX2 with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, QUAD, Simd};

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

/// Defines methods whose only unsafe steps are this set's intrinsics, none of which touches memory.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only if the processor has the instructions.
            unsafe { $body }
        }
    )*};
}

/// A loop of at most eight turns, written out. The compiler would leave it rolled, and a tenth slower.
macro_rules! unrolled {
    (for $index:ident below $count:ident $body:block) => { unrolled!($index $count $body 0 1 2 3 4 5 6 7) };
    ($index:ident $count:ident $body:block $($turn:literal)*) => {$(
        let $index: usize = $turn;
        if $index < $count $body
    )*};
}

impl Simd for Avx2 {
    const NAME: &str = "AVX2";
    type Floats = __m256;
    type Bytes = __m256i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only if the processor has the instructions.
        unsafe { enabled(work) }
    }

    methods! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }

        fn widen_f16(bits: [u16; LANES]) -> __m256 { _mm256_cvtph_ps(cast(bits)) }
        fn widen_bf16(bits: [u16; LANES]) -> __m256 { cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(bits)))) }
        fn widen_i8(values: [i8; LANES]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast(values))))
        }
        fn narrow_f16(values: __m256) -> [u16; LANES] { cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)) }

        fn field(bytes: __m256i, width: usize, from: usize, to: usize) -> __m256i {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from > to { _mm256_srl_epi16(bytes, distance) } else { _mm256_sll_epi16(bytes, distance) };
            _mm256_and_si256(moved, _mm256_set1_epi8((((1 << width) - 1) << to) as i8))
        }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn look_up(table: [u8; 16], codes: __m256i) -> __m256i { _mm256_shuffle_epi8(cast([table; 2]), codes) }

        fn settle(value: __m256) -> __m256 { cast(settle(cast(value))) }
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(
        self,
        codes: [&[__m256i]; 2],
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[__m256; 2]; ROWS] {
        // One `maddubs` leaves two products in each 16-bit half of a lane, together at most 2 · 127 · (2^bits - 1).
        // So 2^(7 - bits) of them stay below 2 · 127 · 128 = 32,512.
        let (depth, steps) = (1 << (7 - bits), codes[0].len());
        // SAFETY: `self` exists only if the processor has the instructions.
        unsafe {
            let zero = _mm256_setzero_si256();
            let (mut halves, mut sums) = ([[zero; 2]; ROWS], [[zero; 2]; ROWS]);
            unrolled!(for step below steps {
                let weights = [codes[0][step], codes[1][step]];
                for row in 0..ROWS {
                    let quad = _mm256_set1_epi32(cast(rows[row][step]));
                    let first = settle(_mm256_maddubs_epi16(weights[0], quad));
                    let products = [first, settle(_mm256_maddubs_epi16(weights[1], quad))];
                    for ((half, sum), product) in halves[row].iter_mut().zip(&mut sums[row]).zip(products) {
                        *half = if step % depth == 0 { product } else { settle(_mm256_add_epi16(*half, product)) };
                        if (step + 1) % depth == 0 || step + 1 == steps {
                            *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(*half, _mm256_set1_epi16(1)));
                        }
                    }
                }
            });
            let mut dots = [[_mm256_setzero_ps(); 2]; ROWS];
            for (dot, &sum) in dots.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *dot = _mm256_cvtepi32_ps(sum);
            }
            dots
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags, readonly)) };
    value
}

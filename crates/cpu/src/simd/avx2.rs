//! AVX2 with FMA and F16C.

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
        fn look_up(table: [i8; 16], codes: __m256i) -> __m256i { _mm256_shuffle_epi8(cast([table; 2]), codes) }

        fn dot_unsigned(codes: &[__m256i], bits: usize, quads: &[[i8; QUAD]]) -> __m256 {
            // One `maddubs` leaves two products in each 16-bit half of a lane, together at most 2 · 127 · (2^bits - 1).
            // So 2^(7 - bits) of them stay below 2 · 127 · 128 = 32,512.
            let depth = 1 << (7 - bits);
            let (mut halves, mut sums) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for index in 0..codes.len() {
                let quad = _mm256_set1_epi32(cast(quads[index]));
                halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(codes[index], quad));
                if (index + 1) % depth == 0 || index + 1 == codes.len() {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
                    halves = _mm256_setzero_si256();
                }
            }
            _mm256_cvtepi32_ps(sums)
        }

        fn dot_signed(levels: &[__m256i], quads: &[[i8; QUAD]]) -> __m256 {
            // The sign moves to the activation, which is never -128. Two products are at most 2 · 128 · 127 = 32,512,
            // so `maddubs` does not saturate.
            let mut sums = _mm256_setzero_si256();
            for index in 0..levels.len() {
                let signed = _mm256_sign_epi8(_mm256_set1_epi32(cast(quads[index])), levels[index]);
                let halves = _mm256_maddubs_epi16(_mm256_abs_epi8(levels[index]), signed);
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
            }
            _mm256_cvtepi32_ps(sums)
        }
    }
}

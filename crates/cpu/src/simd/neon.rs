//! NEON with the dot-product extension. Eight lanes are two registers.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Zeroable, cast};

use super::wide::{Half, Pair};
use super::{Instructions, Kernel, LANES, QUAD, Simd};

type Floats = [float32x4_t; 2];
type Bytes = [uint8x16_t; 2];

/// Proof that the processor has the dot-product extension.
#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect(set: Instructions) -> Option<Self> {
        (set == Instructions::Neon && set.is_available()).then_some(Self(()))
    }
}

/// An expression for each of the two registers.
macro_rules! both {
    (|$index:ident| $value:expr) => {
        [
            {
                let $index = 0;
                $value
            },
            {
                let $index = 1;
                $value
            },
        ]
    };
}

impl Simd for Neon {
    type Floats = Floats;

    enter!(enter, neon);

    fn instructions(self) -> Instructions {
        Instructions::Neon
    }

    fn launch(self, kernel: impl Kernel) {
        kernel.run(Pair(self));
    }

    methods! {
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, preserves_flags, readonly));
        }

        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn mul(a: Floats, b: Floats) -> Floats { both!(|i| vmulq_f32(a[i], b[i])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(|i| vfmaq_f32(c[i], a[i], b[i])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(|i| vbslq_f32(vcgtq_f32(a[i], b[i]), a[i], b[i])) }

        fn widen_f16(bits: [u16; LANES]) -> Floats {
            let halves = vreinterpretq_f16_u16(cast(bits));
            [vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)]
        }
        fn widen_bf16(bits: [u16; LANES]) -> Floats {
            cast([vshll_n_u16::<16>(vget_low_u16(cast(bits))), vshll_high_n_u16::<16>(cast(bits))])
        }
        fn widen_i8(values: [i8; LANES]) -> Floats {
            let halves = vmovl_s8(cast(values));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves))), vcvtq_f32_s32(vmovl_high_s16(halves))]
        }
        fn narrow_f16(values: Floats) -> [u16; LANES] {
            cast(both!(|i| vreinterpret_u16_f16(vcvt_f16_f32(values[i]))))
        }
    }
}

impl Half for Neon {
    const BYTE_DOTS: bool = true;
    type Simd = Self;
    type Bytes = Bytes;

    enter!(enable, neon);

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    methods! {
        fn field(bytes: Bytes, width: usize, from: usize, to: usize) -> Bytes {
            let (by, mask) = (vdupq_n_s8(to as i8 - from as i8), vdupq_n_u8((((1 << width) - 1) << to) as u8));
            both!(|i| vandq_u8(vshlq_u8(bytes[i], by), mask))
        }
        fn or(a: Bytes, b: Bytes) -> Bytes { both!(|i| vorrq_u8(a[i], b[i])) }
        fn look_up(table: [u8; 16], codes: Bytes) -> Bytes { both!(|i| vqtbl1q_u8(cast(table), codes[i])) }
    }

    /// `sdot` takes signed bytes only, so codes of eight bits are lowered by 128 and the sums start with the rest.
    #[inline(always)]
    fn dots<const ROWS: usize>(
        self,
        codes: impl Fn(usize) -> [Bytes; 2],
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[Floats; 2]; ROWS] {
        let (mut sums, steps) = ([[int32x4_t::zeroed(); 4]; ROWS], rows[0].len());
        let mut floats = [[float32x4_t::zeroed(); 4]; ROWS];
        // SAFETY: `self` exists only if the processor has the instructions.
        unsafe {
            let fours = rows.map(|row| row.as_chunks::<4>().0);
            for (sums, fours) in sums.iter_mut().zip(fours).filter(|_| bits == 8) {
                let mut totals = vdupq_n_s32(0);
                for four in fours {
                    totals = dot(totals, cast(*four), vdupq_n_s8(1), 0);
                }
                *sums = [vdupq_n_s32(128 * vaddvq_s32(totals)); 4];
            }
            let lowering = vdupq_n_s8(if bits == 8 { i8::MIN } else { 0 });
            unrolled!(for step below steps {
                let weights: [int8x16_t; 4] = cast(codes(step));
                for (sums, fours) in sums.iter_mut().zip(fours) {
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = dot(*sum, veorq_s8(weights, lowering), cast(fours[step / 4]), step % 4);
                    }
                }
            });
            for (float, &sum) in floats.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *float = vcvtq_f32_s32(sum);
            }
        }
        floats.map(cast)
    }
}

/// Adds to each lane the product of its four weights with one of four quads. The intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn dot(mut sum: int32x4_t, weights: int8x16_t, quads: int8x16_t, quad: usize) -> int32x4_t {
    macro_rules! sdot {
        ($quad:literal) => {
            // SAFETY: the instruction touches only these registers.
            unsafe {
                asm!(
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
                    inout(vreg) sum, in(vreg) weights, in(vreg) quads, const $quad,
                    options(pure, nomem, nostack, preserves_flags),
                )
            }
        };
    }
    match quad {
        0 => sdot!(0),
        1 => sdot!(1),
        2 => sdot!(2),
        _ => sdot!(3),
    }
    sum
}

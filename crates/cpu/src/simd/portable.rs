//! Vectors as plain arrays, for any processor.

use std::array::from_fn;

use half::{bf16, f16};

use super::wide::{Half, Pair};
use super::{Instructions, Kernel, LANES, QUAD, Simd};

type Floats = [f32; LANES];
type Bytes = [u8; LANES * QUAD];

/// Needs nothing beyond the target's baseline.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Floats = Floats;

    fn instructions(self) -> Instructions {
        Instructions::Portable
    }

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn launch(self, kernel: impl Kernel) {
        kernel.run(Pair(self));
    }

    fn prefetch(self, _: *const u8) {}

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    // On baseline x86 each lane is a library call, so inlining would only make the kernels huge.
    #[cfg_attr(target_arch = "x86_64", inline(never))]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[cfg_attr(target_arch = "x86_64", inline(never))]
    fn widen_f16(self, bits: [u16; LANES]) -> Floats {
        bits.map(|bits| f16::from_bits(bits).to_f32())
    }

    fn widen_bf16(self, bits: [u16; LANES]) -> Floats {
        bits.map(|bits| bf16::from_bits(bits).to_f32())
    }

    fn widen_i8(self, values: [i8; LANES]) -> Floats {
        values.map(f32::from)
    }

    fn narrow_f16(self, values: Floats) -> [u16; LANES] {
        values.map(|value| f16::from_f32(value).to_bits())
    }
}

impl Half for Portable {
    const BYTE_DOTS: bool = true;
    const PLAIN: bool = true;
    type Simd = Self;
    type Bytes = Bytes;

    fn simd(self) -> Self {
        self
    }

    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(never)]
    fn field(self, bytes: Bytes, width: usize, from: usize, to: usize) -> Bytes {
        let mask = u64::from_ne_bytes([(1 << width) - 1; 8]);
        bytemuck::cast(bytemuck::cast::<_, [u64; 4]>(bytes).map(|word| (word >> from & mask) << to))
    }

    #[inline(never)]
    fn or(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|index| a[index] | b[index])
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], codes: Bytes) -> Bytes {
        codes.map(|code| table[usize::from(code & 15)])
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(
        self,
        codes: impl Fn(usize) -> [Bytes; 2],
        _: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[Floats; 2]; ROWS] {
        let mut dots = [[[0.0; LANES]; 2]; ROWS];
        add_dots(&codes, &rows, &mut dots);
        dots
    }
}

/// The sums are whole numbers below 2^24, and so exact.
#[inline(never)]
fn add_dots(codes: &dyn Fn(usize) -> [Bytes; 2], rows: &[&[[i8; QUAD]]], sums: &mut [[Floats; 2]]) {
    for step in 0..rows[0].len() {
        let codes = codes(step);
        for (row, sums) in rows.iter().zip(&mut *sums) {
            for (sum, codes) in sums.as_flattened_mut().iter_mut().zip(codes.as_flattened().as_chunks::<QUAD>().0) {
                let products = codes.iter().zip(row[step]).map(|(&code, level)| i32::from(code) * i32::from(level));
                *sum += products.sum::<i32>() as f32;
            }
        }
    }
}

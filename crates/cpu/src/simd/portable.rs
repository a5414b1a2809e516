//! Vectors as plain arrays, for any processor.

use std::array::from_fn;

use half::{bf16, f16};

use super::{LANES, QUAD, Simd};

type Floats = [f32; LANES];
type Bytes = [u8; LANES * QUAD];

/// Needs nothing beyond the target's baseline.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    const NAME: &str = "portable";
    type Floats = Floats;
    type Bytes = Bytes;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn prefetch(self, _: *const u8) {}

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] + b[lane])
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

    fn field(self, bytes: Bytes, width: usize, from: usize, to: usize) -> Bytes {
        let mask = u64::from_ne_bytes([(1 << width) - 1; 8]);
        bytemuck::cast(bytemuck::cast::<_, [u64; 4]>(bytes).map(|word| (word >> from & mask) << to))
    }

    fn or(self, a: Bytes, b: Bytes) -> Bytes {
        from_fn(|index| a[index] | b[index])
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], codes: Bytes) -> Bytes {
        codes.map(|code| table[usize::from(code & 15)])
    }

    fn dots<const ROWS: usize>(
        self,
        codes: [&[Bytes]; 2],
        _: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[Floats; 2]; ROWS] {
        rows.map(|row| codes.map(|codes| dot(codes, row)))
    }
}

#[inline(never)]
fn dot(codes: &[Bytes], row: &[[i8; QUAD]]) -> Floats {
    let mut sums = [0; LANES * QUAD];
    for (codes, quad) in codes.iter().zip(row) {
        let repeated = [*quad; LANES];
        for ((sum, &code), &level) in sums.iter_mut().zip(codes).zip(repeated.as_flattened()) {
            *sum += i32::from(i16::from(code) * i16::from(level));
        }
    }
    from_fn(|lane| sums[lane * QUAD..][..QUAD].iter().sum::<i32>() as f32)
}

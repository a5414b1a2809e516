//! Vectors of sixteen lanes. In memory one is two halves of [`LANES`] lanes, which need not be neighbours.

use bytemuck::{Pod, cast};
use dalsegno_plan::Float;

use super::{LANES, QUAD, Simd, read};

/// Lanes in a wide vector.
pub const WIDE: usize = 2 * LANES;

/// Work that can run on any [`Wide`].
pub trait Kernel {
    fn run<W: Wide>(self, wide: W);
}

/// An instruction set, sixteen lanes at a time. Methods that [`Simd`] has too mean the same.
pub trait Wide: Copy {
    /// Whether one instruction adds products of bytes into 32 bits. Otherwise sums pass through 16 bits, which takes
    /// more registers for codes of over four bits, and cannot take codes of eight.
    const BYTE_DOTS: bool;
    /// Whether the registers hold twelve vectors of sums with their operands, and not just six.
    const ROOMY: bool;
    /// Whether there are no vector instructions behind it, so that more code would cost build time and gain nothing.
    const PLAIN: bool = false;
    /// One f32 in each lane.
    type Floats: Copy;
    /// [`QUAD`] bytes in each lane.
    type Bytes: Copy;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R;
    fn prefetch(self, address: *const u8);

    fn load(self, values: [f32; WIDE]) -> Self::Floats;
    fn values(self, floats: Self::Floats) -> [f32; WIDE];
    fn splat(self, value: f32) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;

    /// # Safety
    /// [`LANES`] values of type `float` must be readable at each address.
    unsafe fn read_floats(self, float: Float, halves: [*const u8; 2]) -> Self::Floats;
    /// For each row, the floats that [`Self::read_floats`] reads times its factor, plus its sum, rounded once.
    ///
    /// # Safety
    /// As for [`Self::read_floats`].
    #[inline(always)]
    unsafe fn add_multiples<const ROWS: usize>(
        self,
        float: Float,
        halves: [*const u8; 2],
        factors: [Self::Floats; ROWS],
        mut sums: [Self::Floats; ROWS],
    ) -> [Self::Floats; ROWS] {
        // SAFETY: passed on from the caller.
        let floats = unsafe { self.read_floats(float, halves) };
        for (sum, factor) in sums.iter_mut().zip(factors) {
            *sum = self.mul_add(floats, factor, *sum);
        }
        sums
    }
    /// # Safety
    /// [`LANES`] bytes must be readable at each address.
    unsafe fn read_i8(self, halves: [*const u8; 2]) -> Self::Floats;
    /// # Safety
    /// [`LANES`] quads must be readable at each address.
    unsafe fn read_bytes(self, halves: [*const u8; 2]) -> Self::Bytes;

    /// In each byte, moves the `width` bits at bit `from` to bit `to` and clears the others.
    fn field(self, bytes: Self::Bytes, width: usize, from: usize, to: usize) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// The table's entry for each byte, which is below 16.
    fn look_up(self, table: [u8; 16], codes: Self::Bytes) -> Self::Bytes;

    /// For each row, in each lane, the exact sum of `codes(i) · row[i]`. The rows all have four quads or all have
    /// eight, and no entry is -128. Codes are unsigned and have `bits` bits.
    fn dots<const ROWS: usize>(
        self,
        codes: impl Fn(usize) -> Self::Bytes,
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [Self::Floats; ROWS];
}

/// What an instruction set of eight lanes must add to [`Simd`] for a [`Pair`]. The methods are those of [`Wide`].
pub trait Half: Copy {
    const BYTE_DOTS: bool;
    const PLAIN: bool = false;
    type Simd: Simd;
    type Bytes: Pod;

    fn simd(self) -> Self::Simd;
    /// Like [`Simd::enter`], with any further instructions that [`Self::dots`] uses.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;
    fn field(self, bytes: Self::Bytes, width: usize, from: usize, to: usize) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn look_up(self, table: [u8; 16], codes: Self::Bytes) -> Self::Bytes;
    fn dots<const ROWS: usize>(
        self,
        codes: impl Fn(usize) -> [Self::Bytes; 2],
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[<Self::Simd as Simd>::Floats; 2]; ROWS];
}

/// Sixteen lanes as two vectors of eight.
#[derive(Clone, Copy)]
pub struct Pair<H>(pub H);

/// Defines methods that apply [`Simd`]'s to each half.
macro_rules! by_halves {
    ($($name:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::Floats),*) -> Self::Floats {
            [self.0.simd().$name($($argument[0]),*), self.0.simd().$name($($argument[1]),*)]
        }
    )*};
}

impl<H: Half> Wide for Pair<H> {
    const BYTE_DOTS: bool = H::BYTE_DOTS;
    const ROOMY: bool = false;
    const PLAIN: bool = H::PLAIN;
    type Floats = [<H::Simd as Simd>::Floats; 2];
    type Bytes = [H::Bytes; 2];

    by_halves! {
        mul(a, b);
        mul_add(a, b, c);
        max(a, b);
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enable(work)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.simd().prefetch(address);
    }

    #[inline(always)]
    fn load(self, values: [f32; WIDE]) -> Self::Floats {
        cast(values)
    }

    #[inline(always)]
    fn values(self, floats: Self::Floats) -> [f32; WIDE] {
        cast(floats)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [self.0.simd().splat(value); 2]
    }

    #[inline(always)]
    unsafe fn read_floats(self, float: Float, [low, high]: [*const u8; 2]) -> Self::Floats {
        let simd = self.0.simd();
        // SAFETY: the caller vouches for both addresses.
        unsafe { [simd.read_floats(float, low), simd.read_floats(float, high)] }
    }

    /// Finishes one half before it reads the other, for which a full tile leaves AVX2 no register.
    #[inline(always)]
    unsafe fn add_multiples<const ROWS: usize>(
        self,
        float: Float,
        halves: [*const u8; 2],
        factors: [Self::Floats; ROWS],
        mut sums: [Self::Floats; ROWS],
    ) -> [Self::Floats; ROWS] {
        let simd = self.0.simd();
        for (half, address) in halves.into_iter().enumerate() {
            // SAFETY: the caller vouches for both addresses.
            let floats = unsafe { simd.read_floats(float, address) };
            for (sum, factor) in sums.iter_mut().zip(factors) {
                sum[half] = simd.settle(simd.mul_add(floats, factor[half], sum[half]));
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn read_i8(self, [low, high]: [*const u8; 2]) -> Self::Floats {
        let simd = self.0.simd();
        // SAFETY: the caller vouches for both addresses.
        unsafe { [simd.widen_i8(read(low)), simd.widen_i8(read(high))] }
    }

    #[inline(always)]
    unsafe fn read_bytes(self, [low, high]: [*const u8; 2]) -> Self::Bytes {
        // SAFETY: the caller vouches for both addresses.
        unsafe { [read(low), read(high)] }
    }

    #[inline(always)]
    fn field(self, [low, high]: Self::Bytes, width: usize, from: usize, to: usize) -> Self::Bytes {
        [self.0.field(low, width, from, to), self.0.field(high, width, from, to)]
    }

    #[inline(always)]
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        [self.0.or(a[0], b[0]), self.0.or(a[1], b[1])]
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], [low, high]: Self::Bytes) -> Self::Bytes {
        [self.0.look_up(table, low), self.0.look_up(table, high)]
    }

    #[inline(always)]
    fn dots<const ROWS: usize>(
        self,
        codes: impl Fn(usize) -> Self::Bytes,
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [Self::Floats; ROWS] {
        self.0.dots(codes, bits, rows)
    }
}

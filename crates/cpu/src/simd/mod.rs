//! The few vector operations that kernels are written in. An instruction set is one implementation of [`Simd`].
//!
//! Every operation is either exact or one IEEE rounding in each lane, so all implementations give the same bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
use bytemuck::Pod;
use dalsegno_plan::Float;
pub use dalsegno_plan::scalar::LANES;
pub use portable::Portable;

/// Bytes that one lane holds of a [`Simd::Bytes`].
pub const QUAD: usize = 4;
/// Bytes in a cache line.
pub const LINE: usize = 64;

/// An instruction set. Holding a value proves that this processor has it.
pub trait Simd: Copy + Send + Sync + 'static {
    /// For people.
    const NAME: &str;
    /// One f32 in each lane.
    type Floats: Pod;
    /// [`QUAD`] bytes in each lane.
    type Bytes: Pod;

    /// Runs `work` compiled for these instructions. Mark it, and what it calls, `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    /// Hints that `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `a` where it is greater, otherwise `b`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;

    fn widen_f16(self, bits: [u16; LANES]) -> Self::Floats;
    fn widen_bf16(self, bits: [u16; LANES]) -> Self::Floats;
    fn widen_i8(self, values: [i8; LANES]) -> Self::Floats;
    /// Rounds to the nearest f16, ties to even.
    fn narrow_f16(self, values: Self::Floats) -> [u16; LANES];

    /// In each byte, moves the `width` bits at bit `from` to bit `to` and clears the others.
    fn field(self, bytes: Self::Bytes, width: usize, from: usize, to: usize) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// The table's entry for each byte, which is below 16.
    fn look_up(self, table: [u8; 16], codes: Self::Bytes) -> Self::Bytes;

    /// For each row and each of the two `codes`: in each lane, the exact sum over at most eight `i` of
    /// `codes[i] · row[i]`. Codes are unsigned and have `bits` bits, at most 7. No entry of a row is -128.
    fn dots<const ROWS: usize>(
        self,
        codes: [&[Self::Bytes]; 2],
        bits: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [[Self::Floats; 2]; ROWS];

    /// Returns `value`, but makes the compiler finish it before going on. Left alone, it would start later work
    /// early and spill a tile that needs every register.
    fn settle(self, value: Self::Floats) -> Self::Floats {
        value
    }

    /// Reads a vector of floats.
    ///
    /// # Safety
    /// [`LANES`] values of type `float` must be readable at `address`.
    #[inline(always)]
    unsafe fn read_floats(self, float: Float, address: *const u8) -> Self::Floats {
        // SAFETY: each arm reads `LANES` values of its type.
        unsafe {
            match float {
                Float::F32 => read(address),
                Float::F16 => self.widen_f16(read(address)),
                Float::Bf16 => self.widen_bf16(read(address)),
            }
        }
    }
}

/// Reads a value at any alignment.
///
/// # Safety
/// `size_of::<T>()` bytes must be readable at `address`.
#[inline(always)]
pub unsafe fn read<T: Pod>(address: *const u8) -> T {
    // SAFETY: the bytes are readable, and any bytes are a valid `T`.
    unsafe { address.cast::<T>().read_unaligned() }
}

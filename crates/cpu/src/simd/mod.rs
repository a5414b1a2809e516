//! The few vector operations that kernels are written in.
//!
//! Most operations run on the eight lanes of [`Simd`]. Matmuls and attention, where the time goes, run on the sixteen
//! of [`Wide`]: one register with AVX-512, and a pair of [`Simd`] vectors elsewhere.
//!
//! Every operation is either exact or one IEEE rounding in each lane, so all instruction sets give the same bits.

/// Defines methods whose only unsafe steps are one set's intrinsics, none of which touches memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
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
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! unrolled {
    (for $index:ident below $count:ident $body:block) => { unrolled!($index $count $body 0 1 2 3 4 5 6 7) };
    ($index:ident $count:ident $body:block $($turn:literal)*) => {$(
        let $index: usize = $turn;
        if $index < $count $body
    )*};
}

/// Defines a method that runs its argument through one of the functions of [`entry`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enter {
    ($name:ident, $entry:ident) => {
        #[inline(always)]
        fn $name<R>(self, work: impl FnOnce() -> R) -> R {
            // SAFETY: `self` exists only if the processor has the instructions.
            unsafe { super::entry::$entry::run(work) }
        }
    };
}

/// Evaluates an expression with the fastest [`Simd`] that this processor has.
macro_rules! with_best {
    (|$simd:ident| $work:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let best = $crate::simd::Avx2::detect($crate::Instructions::available()[0]);
        #[cfg(target_arch = "aarch64")]
        let best = $crate::simd::Neon::detect($crate::Instructions::available()[0]);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let best = None::<$crate::simd::Portable>;
        match (best, $crate::simd::Portable) {
            (Some($simd), _) => $work,
            (None, $simd) => $work,
        }
    }};
}
pub(crate) use with_best;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod entry;
mod instructions;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod wide;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
use bytemuck::Pod;
use dalsegno_plan::Float;
pub use dalsegno_plan::reference::LANES;
pub use instructions::Instructions;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use wide::{Kernel, WIDE, Wide};

/// Bytes that one lane holds of a [`Wide::Bytes`].
pub const QUAD: usize = 4;
/// Indices that [`Simd::permute_shorts`] takes.
pub const PERMUTED: usize = 256;
/// Bytes in a cache line.
pub const LINE: usize = 64;

/// An instruction set. Holding a value proves that this processor has it.
pub trait Simd: Copy + Send + Sync + 'static {
    /// One f32 in each lane.
    type Floats: Pod;

    fn instructions(self) -> Instructions;

    /// Runs `work` compiled for these instructions. Mark it, and what it calls, `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    /// Runs a kernel on sixteen lanes.
    fn launch(self, kernel: impl Kernel);

    /// Hints that `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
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

    /// Returns `value`, but makes the compiler finish it before going on. Left alone, it would start later work
    /// early and spill a tile that needs every register.
    fn settle(self, value: Self::Floats) -> Self::Floats {
        value
    }

    /// Replaces each index with its entry of `table`, if the processor can do that in registers, and says whether it
    /// did. The table's length is a multiple of 64.
    fn permute_shorts(self, _table: &[u16], _indices: &mut [u16; PERMUTED]) -> bool {
        false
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

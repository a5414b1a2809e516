//! One block of two panels, as matmuls read it: straight from its bit planes, or unpacked beforehand.

use std::array::from_fn;
use std::mem::MaybeUninit;

use dalsegno_plan::reference::{BLOCK, zero_code};
use dalsegno_plan::{Float, Scheme};

use crate::simd::{LANES, QUAD, Wide};
use crate::weights::{Layout, place, planes};

/// Quads in a block.
pub const QUADS: usize = BLOCK / QUAD;
/// Without [`Wide::BYTE_DOTS`], a code of eight bits is multiplied as two digits of this many.
pub const DIGIT: usize = 4;

pub trait Codes<W: Wide> {
    /// Bits in a code.
    const BITS: usize;
    const HAS_DIGITS: bool = Self::BITS == 8 && !W::BYTE_DOTS;

    /// A handle for one pass over the codes. It hides their address from the compiler, which would otherwise read
    /// them once for several passes and then have to spill them.
    fn start(&self) -> *const u8;

    /// One quad of the codes, or of their low or high digits.
    ///
    /// # Safety
    /// `start` must come from [`Self::start`], `quad` be below [`QUADS`], and `digit` be zero unless there are digits.
    unsafe fn quad(&self, start: *const u8, quad: usize, digit: usize) -> W::Bytes;

    /// A run's scale, and the value of its code zero.
    fn factors(&self, run: usize) -> [W::Floats; 2];

    /// The products of the rows with the quads from `first`.
    #[inline(always)]
    fn dots<const ROWS: usize>(
        &self,
        wide: W,
        digit: usize,
        first: usize,
        rows: [&[[i8; QUAD]]; ROWS],
    ) -> [W::Floats; ROWS] {
        assert!(first + rows[0].len() <= QUADS && digit <= usize::from(Self::HAS_DIGITS));
        let start = self.start();
        wide.dots(
            #[inline(always)]
            // SAFETY: both numbers have just been checked.
            |step| unsafe { self.quad(start, first + step, digit) },
            if Self::HAS_DIGITS { DIGIT } else { Self::BITS },
            rows,
        )
    }
}

/// Codes are stored in `STORED` bits and unpack to `BITS`, which is more if they index a table. A block has `RUNS`
/// scales.
#[derive(Clone, Copy)]
pub struct Format<W, const STORED: usize, const BITS: usize, const RUNS: usize> {
    pub wide: W,
    pub layout: Layout,
    mins: bool,
    minus_zero: f32,
    /// The table's entries, or else the low and the high digit of each.
    tables: [[u8; 16]; 2],
}

/// A block where it lies in the weights.
pub struct Packed<'a, W: Wide, const STORED: usize, const BITS: usize, const RUNS: usize> {
    format: &'a Format<W, STORED, BITS, RUNS>,
    /// The first panel's bit planes, and how far on the second's are.
    codes: *const u8,
    stride: usize,
    factors: [[W::Floats; 2]; RUNS],
}

/// A block with one code or digit in each byte.
pub struct Unpacked<W: Wide, const BITS: usize, const RUNS: usize> {
    /// `[digit][quad]`. The second half is set only if there are digits.
    quads: [MaybeUninit<W::Bytes>; 2 * QUADS],
    factors: [[W::Floats; 2]; RUNS],
}

impl<W: Wide, const STORED: usize, const BITS: usize, const RUNS: usize> Format<W, STORED, BITS, RUNS> {
    #[inline(always)]
    pub fn new(wide: W, scheme: &Scheme) -> Self {
        let (layout, zero) = (Layout::new(scheme), zero_code(&scheme.levels));
        assert!(usize::from(scheme.bits) == STORED && layout.runs == RUNS);
        let entry = |code: usize| zero.wrapping_add(scheme.levels.of(code as u8) as u8);
        let table: [u8; 16] = if STORED < BITS { from_fn(entry) } else { [0; 16] };
        let has_digits = BITS == 8 && !W::BYTE_DOTS;
        let tables = if has_digits { [0, DIGIT].map(|bit| table.map(|code| code >> bit & 15)) } else { [table; 2] };
        Self { wide, layout, mins: scheme.mins, minus_zero: -f32::from(zero), tables }
    }

    /// Reads a block's scales.
    ///
    /// # Safety
    /// `header` must point to a unit of this format and `codes` to one of its blocks, and so must both `stride` bytes
    /// further on, for as long as the result lives.
    #[inline(always)]
    pub unsafe fn block(
        &self,
        header: *const u8,
        codes: *const u8,
        stride: usize,
    ) -> Packed<'_, W, STORED, BITS, RUNS> {
        let wide = self.wide;
        let mut factors = [[wide.splat(0.0); 2]; RUNS];
        for (run, [scale, floor]) in factors.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                *scale = self.factor(header, codes, stride, 0, run);
                if self.mins {
                    *floor = self.factor(header, codes, stride, 1, run);
                }
            }
            *floor = wide.mul_add(*scale, wide.splat(self.minus_zero), *floor);
        }
        Packed { format: self, codes, stride, factors }
    }

    /// A run's scale (`kind` 0) or minimum (`kind` 1).
    ///
    /// # Safety
    /// As for [`Self::block`], and the format must have this kind.
    #[inline(always)]
    unsafe fn factor(&self, header: *const u8, codes: *const u8, stride: usize, kind: usize, run: usize) -> W::Floats {
        let Self { wide, layout, .. } = self;
        let halves = |low: *const u8| [low, low.wrapping_add(stride)];
        // SAFETY: these are the places that `Layout` gives.
        unsafe {
            let stored = header.add(kind * layout.to_min);
            if layout.nested {
                let multipliers = wide.read_i8(halves(codes.add((STORED * QUAD + kind * RUNS + run) * LANES)));
                wide.mul(wide.read_floats(Float::F16, halves(stored)), multipliers)
            } else {
                wide.read_floats(layout.float, halves(stored.add(run * layout.scale_bytes)))
            }
        }
    }
}

impl<W: Wide, const STORED: usize, const BITS: usize, const RUNS: usize> Packed<'_, W, STORED, BITS, RUNS> {
    /// # Safety
    /// `start` must come from [`Codes::start`], and `index` be below `STORED`.
    #[inline(always)]
    unsafe fn vector(&self, start: *const u8, index: usize) -> W::Bytes {
        // SAFETY: a block starts with that many vectors of bit planes.
        unsafe {
            let low = start.add(index * LANES * QUAD);
            self.format.wide.read_bytes([low, low.add(self.stride)])
        }
    }
}

impl<W: Wide, const STORED: usize, const BITS: usize, const RUNS: usize> Codes<W>
    for Packed<'_, W, STORED, BITS, RUNS>
{
    const BITS: usize = BITS;

    #[inline(always)]
    fn start(&self) -> *const u8 {
        opaque(self.codes)
    }

    #[inline(always)]
    unsafe fn quad(&self, start: *const u8, quad: usize, digit: usize) -> W::Bytes {
        let (wide, (low, high)) = (self.format.wide, const { planes(STORED) });
        let (vector, bit) = place(quad, low);
        // SAFETY: the low plane has this vector.
        let bytes = unsafe { self.vector(start, vector) };
        if const { STORED == 8 } {
            return if Self::HAS_DIGITS { wide.field(bytes, DIGIT, digit * DIGIT, 0) } else { bytes };
        }
        let codes = wide.field(bytes, low, bit, 0);
        if const { STORED < BITS } {
            wide.look_up(self.format.tables[digit], codes)
        } else if const { planes(STORED).1 > 0 } {
            let (vector, bit) = place(quad, high);
            // SAFETY: the high plane follows the low one.
            wide.or(codes, wide.field(unsafe { self.vector(start, low + vector) }, high, bit, low))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn factors(&self, run: usize) -> [W::Floats; 2] {
        self.factors[run]
    }
}

impl<W: Wide, const BITS: usize, const RUNS: usize> Unpacked<W, BITS, RUNS> {
    #[inline(always)]
    pub fn new<const STORED: usize>(packed: &Packed<'_, W, STORED, BITS, RUNS>) -> Self {
        let (mut quads, start) = ([MaybeUninit::uninit(); 2 * QUADS], packed.start());
        for quad in 0..QUADS {
            for digit in 0..=usize::from(Self::HAS_DIGITS) {
                // SAFETY: both numbers are within their bounds.
                quads[digit * QUADS + quad].write(unsafe { packed.quad(start, quad, digit) });
            }
        }
        Self { quads, factors: packed.factors }
    }
}

impl<W: Wide, const BITS: usize, const RUNS: usize> Codes<W> for Unpacked<W, BITS, RUNS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn start(&self) -> *const u8 {
        // AVX-512 has the registers to keep a whole block.
        if W::ROOMY { self.quads.as_ptr().cast() } else { opaque(self.quads.as_ptr().cast()) }
    }

    #[inline(always)]
    unsafe fn quad(&self, start: *const u8, quad: usize, digit: usize) -> W::Bytes {
        // SAFETY: `new` set every quad that the caller may ask for.
        unsafe { start.cast::<W::Bytes>().add(digit * QUADS + quad).read() }
    }

    #[inline(always)]
    fn factors(&self, run: usize) -> [W::Floats; 2] {
        self.factors[run]
    }
}

/// `address`, without the compiler knowing it.
#[inline(always)]
fn opaque(mut address: *const u8) -> *const u8 {
    // SAFETY: the assembly is empty.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) address, options(nostack, preserves_flags, readonly));
    }
    address
}

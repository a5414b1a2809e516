//! MXFP4 and NVFP4: four-bit floats (E2M1) in groups, each with a scale of one byte.
//!
//! Twice such a float is a small integer, so the codes index a table of levels and the scales are halved.

use dalsegno_plan::{Float, Levels, Rows, Scales, Scheme};

use super::reset;

const LEVELS: Levels = Levels::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fp4 {
    /// Groups of 32. A scale is a power of two (E8M0).
    Mx,
    /// Groups of 16. A scale is an eight-bit float (E4M3).
    Nv,
}

impl Fp4 {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Mx => "MXFP4",
            Self::Nv => "NVFP4",
        }
    }

    /// Its scale type holds every halved scale exactly.
    pub const fn scheme(self) -> Scheme {
        let (group, float) = match self {
            Self::Mx => (32, Float::Bf16),
            Self::Nv => (16, Float::F16),
        };
        Scheme { bits: 4, group, levels: LEVELS, scales: Scales::Direct(float), mins: false }
    }

    /// Half of the scale that `byte` stands for.
    #[inline]
    pub fn scale(self, byte: u8) -> f32 {
        let bits = u32::from(byte);
        match (self, bits & 0x7f) {
            (Self::Mx, _) if byte == u8::MAX => f32::NAN,
            (Self::Mx, _) => f32::from_bits(if byte < 2 { 0x20_0000 << bits } else { (bits - 1) << 23 }),
            (Self::Nv, 0x7f) => f32::NAN,
            (Self::Nv, size) => {
                let size = if size < 8 { size as f32 / 1024.0 } else { f32::from_bits((size + (119 << 3)) << 20) };
                if byte < 0x80 { size } else { -size }
            }
        }
    }

    /// Leaves `out` with no scales and with these codes, of which each byte holds two, the first in its low bits.
    pub fn unpack_codes(packed: &[u8], out: &mut Rows) {
        reset(out, 2 * packed.len());
        out.data.as_chunks_mut().0.iter_mut().zip(packed).for_each(|(codes, byte)| *codes = [byte & 15, byte >> 4]);
    }
}

//! MLX's affine quantization: `weight = scale * code + bias`. A row's codes are one little-endian stream of bits, and
//! the scales and biases are tensors of their own.

use dalsegno_plan::{Float, Levels, Rows, Scales, Scheme};

use super::reset;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Affine {
    pub bits: u8,
    pub group: usize,
    pub scales: Float,
}

impl Affine {
    pub const BITS: [u8; 6] = [2, 3, 4, 5, 6, 8];
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    pub fn scheme(&self) -> Scheme {
        let Self { bits, group, scales } = *self;
        Scheme { bits, group, levels: Levels::Offset(0), scales: Scales::Direct(scales), mins: true }
    }

    /// Leaves `out` with these codes and no scales.
    pub fn unpack_codes(&self, packed: &[u8], out: &mut Rows) {
        reset(out, packed.len() * 8 / usize::from(self.bits));
        match self.bits {
            2 => widen::<2>(packed, &mut out.data),
            3 => widen::<3>(packed, &mut out.data),
            4 => widen::<4>(packed, &mut out.data),
            5 => widen::<5>(packed, &mut out.data),
            6 => widen::<6>(packed, &mut out.data),
            _ => out.data.copy_from_slice(packed),
        }
    }
}

/// Each `BITS` bytes hold eight codes. Halving them three times moves every code into a byte of its own.
fn widen<const BITS: usize>(packed: &[u8], codes: &mut [u8]) {
    for (bytes, codes) in packed.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut::<8>().0) {
        let mut word = [0; 8];
        word[..BITS].copy_from_slice(bytes);
        let mut word = u64::from_le_bytes(word);
        for (kept, lanes) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
            let mask = ((1u64 << (kept * BITS)) - 1) * lanes;
            word = word & mask | (word >> (kept * BITS) & mask) << (kept * 8);
        }
        *codes = word.to_le_bytes();
    }
}

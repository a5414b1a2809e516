//! Vector quantization: weights that are stored four or eight at a time, as an index into a fixed codebook.
//!
//! An entry has a code of three bits for each of its weights. With the weight's sign above it, that is an ordinary
//! code of [`Levels::Signed`], and [`Codebook::expand`] defines the weights and their arithmetic by way of that.
//! The entries are part of the GGUF format, and `tools/codebooks.py` writes their files.

use std::sync::OnceLock;

use bytemuck::pod_read_unaligned;

use crate::{Float, Levels, Rows, Scales, Scheme};

/// A codebook with its scales, named after the GGUF type that it holds.
#[allow(missing_docs, reason = "the names say it all")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codebook {
    Q1,
    Tq1,
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// Along a row, `weight = scale * multiplier * unit * ±level`. Each product is exact in f32.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Weights in an entry: 4 or 8.
    pub width: usize,
    /// Bits in an index.
    pub index_bits: usize,
    /// Whether each weight has a sign of its own.
    pub signed: bool,
    /// What an entry's codes stand for.
    pub levels: [i8; 8],
    /// A power of two.
    pub unit: f32,
    /// Weights that share an f16 of [`Rows::scales`]: 128 or 256. A row is a whole number of these.
    pub block: usize,
    /// Weights that share one of [`Rows::sub_scales`], which are odd and from 1 to 31. If that is a whole block, there
    /// are none.
    pub group: usize,
}

impl Geometry {
    /// The sub-scales of a block.
    #[inline(always)]
    pub const fn sub_scales(&self) -> usize {
        if self.group < self.block { self.block / self.group } else { 0 }
    }

    /// The bits of an [`Octet`] that are in use.
    #[inline(always)]
    pub const fn octet_bits(&self) -> usize {
        Octet::WEIGHTS / self.width * self.index_bits + if self.signed { Octet::WEIGHTS } else { 0 }
    }

    /// The bytes of a block's octets, sub-scales and scale, with no bit between them.
    #[inline(always)]
    pub const fn block_bytes(&self) -> usize {
        self.block / Octet::WEIGHTS * self.octet_bits() / 8 + self.sub_scales() + Float::F16.size()
    }
}

/// Eight consecutive weights. What a codebook has no use for is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Octet {
    /// One for each entry.
    pub indices: [u16; 2],
    /// A bit for each weight, from the lowest, which is set if it is negated.
    pub signs: u8,
}

impl Octet {
    /// Weights in one.
    pub const WEIGHTS: usize = 8;
    /// Bytes that one takes in [`Rows::data`].
    pub const BYTES: usize = 4;

    /// As [`Rows::data`] holds it.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (u32::from(self.indices[0]) | u32::from(self.indices[1]) << 12 | u32::from(self.signs) << 24).to_le_bytes()
    }

    /// The octets in some of [`Rows::data`].
    #[inline]
    pub fn all(data: &[u8]) -> impl Iterator<Item = Self> {
        data.as_chunks::<{ Self::BYTES }>().0.iter().map(|&bytes| {
            let word = u32::from_le_bytes(bytes);
            Self { indices: [word as u16 & 0xfff, (word >> 12) as u16 & 0xfff], signs: bytes[3] }
        })
    }
}

impl Codebook {
    /// Each of them, at the place of its number.
    pub const ALL: [Self; 9] = {
        use Codebook::*;
        [Q1, Tq1, Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S]
    };

    /// Its sizes and levels.
    #[inline(always)]
    pub const fn geometry(self) -> Geometry {
        const IQ2: Geometry = Geometry {
            width: 8,
            index_bits: 8,
            signed: true,
            levels: [8, 25, 43, 0, 0, 0, 0, 0],
            unit: 0.125,
            block: 256,
            group: 32,
        };
        const IQ1: Geometry = Geometry { index_bits: 12, signed: false, levels: [-7, 1, 9, 0, -9, -1, 7, 0], ..IQ2 };
        match self {
            Self::Q1 => Geometry { index_bits: 0, levels: [1; 8], unit: 1.0, block: 128, group: 128, ..IQ2 },
            Self::Tq1 => {
                Geometry { width: 4, index_bits: 7, levels: [-1, 0, 1, 0, 0, 0, 0, 0], unit: 1.0, group: 256, ..IQ1 }
            }
            Self::Iq1S => IQ1,
            Self::Iq1M => Geometry { group: 16, ..IQ1 },
            Self::Iq2Xxs => IQ2,
            Self::Iq2Xs => Geometry { index_bits: 9, group: 16, ..IQ2 },
            Self::Iq2S => Geometry { index_bits: 10, group: 16, ..IQ2 },
            Self::Iq3Xxs => Geometry { width: 4, levels: [4, 12, 20, 28, 36, 44, 52, 62], unit: 0.25, ..IQ2 },
            Self::Iq3S => Geometry { width: 4, index_bits: 9, levels: [1, 3, 5, 7, 9, 11, 13, 15], unit: 1.0, ..IQ2 },
        }
    }

    /// An entry for every index, with a nibble for each weight, from the lowest.
    pub fn entries(self) -> &'static [u32] {
        static ENTRIES: [OnceLock<Vec<u32>>; Codebook::ALL.len()] = [const { OnceLock::new() }; _];
        let words =
            |file: &[u8]| file.chunks_exact(size_of::<u32>()).map(pod_read_unaligned).map(u32::from_le).collect();
        ENTRIES[self as usize].get_or_init(|| match self {
            Self::Q1 => vec![0],
            // An index is four digits to the base of three.
            Self::Tq1 => (0..128).map(|index| (0..4).map(|at| (index / 3u32.pow(at) % 3) << (4 * at)).sum()).collect(),
            // The grid raised by an eighth, and then lowered by one.
            Self::Iq1S | Self::Iq1M => {
                let raised: Vec<u32> = words(include_bytes!("iq1_s.bin"));
                raised.iter().copied().chain(raised.iter().map(|entry| entry | 0x4444_4444)).collect()
            }
            Self::Iq2Xxs => words(include_bytes!("iq2_xxs.bin")),
            Self::Iq2Xs => words(include_bytes!("iq2_xs.bin")),
            Self::Iq2S => words(include_bytes!("iq2_s.bin")),
            Self::Iq3Xxs => words(include_bytes!("iq3_xxs.bin")),
            Self::Iq3S => words(include_bytes!("iq3_s.bin")),
        })
    }

    /// The scheme of [`Self::expand`].
    pub fn expanded(self) -> Scheme {
        let Geometry { levels, group, .. } = self.geometry();
        let levels = Levels::Signed(levels);
        Scheme { bits: 4, group: group.min(32), levels, scales: Scales::Direct(Float::F32), mins: false }
    }

    /// The same weights with a code for each.
    pub fn expand(self, rows: &Rows) -> Rows {
        let (Geometry { width, unit, block, group, .. }, entries) = (self.geometry(), self.entries());
        let data: Vec<u8> = Octet::all(&rows.data)
            .flat_map(|Octet { indices, signs }| {
                let code = move |at: usize| entries[usize::from(indices[at / width])] >> (at % width * 4) & 7;
                (0..Octet::WEIGHTS).map(move |at| code(at) as u8 | (signs >> at & 1) << 3)
            })
            .collect();
        let multiplier = |at: usize| if group < block { f32::from(rows.sub_scales[at / group]) } else { 1.0 };
        let starts = (0..data.len()).step_by(self.expanded().group);
        let scales = starts.map(|at| rows.scales[at / block] * unit * multiplier(at)).collect();
        Rows { data, scales, ..Rows::default() }
    }
}

//! Packs weights that index a codebook into the units that `kernels/indexed.cuh` describes and reads.

use std::collections::HashSet;

use bytemuck::cast_slice_mut;
use dalsegno_plan::{Codebook, Geometry, Octet};

use crate::layout::{RowOf, TILE_ROWS, UNIT_COLUMNS, interleave, narrow};

const STEPS: usize = UNIT_COLUMNS / 16;

/// The parts of a unit. Offsets are in words.
pub struct IndexedUnit {
    geometry: Geometry,
    /// A lane's indices take so many words, and then so many bytes.
    index_words: usize,
    tail_bytes: usize,
    record_words: usize,
    signs: usize,
    tails: usize,
    records: usize,
}

impl IndexedUnit {
    pub fn new(codebook: Codebook) -> Self {
        let geometry @ Geometry { width, index_bits, signed, group, .. } = codebook.geometry();
        let index_bytes = STEPS * Octet::WEIGHTS / width * index_bits / 8;
        let (index_words, tail_bytes) = (index_bytes / 4, index_bytes % 4);
        let signs = 32 * index_words;
        let tails = signs + if signed { 64 } else { 0 };
        let record_words = 1 + UNIT_COLUMNS / group / 4;
        Self { geometry, index_words, tail_bytes, record_words, signs, tails, records: tails + 8 * tail_bytes }
    }

    pub fn bytes(&self) -> usize {
        (self.records + 8 * self.record_words) * size_of::<u32>()
    }

    /// Writes the unit from column `first` of a tile's rows.
    pub fn pack(&self, rows: &[RowOf<'_>], columns: usize, first: usize, unit: &mut [u32]) {
        let Geometry { width, index_bits, signed, block, group, .. } = self.geometry;
        for g in 0..TILE_ROWS / 2 {
            // Register `r` of the four lanes holds octet `r / 2` of row `r % 2` of the couple.
            let (mut octets, mut record) = ([Octet::default(); 4 * STEPS], [0; 3]);
            for (half, row) in [rows[g], rows[g + 8]].into_iter().enumerate() {
                let Some((rows, row)) = row else { continue };
                let start = row * columns + first;
                let stored = Octet::all(&rows.data[start / Octet::WEIGHTS * Octet::BYTES..]);
                octets[half..].iter_mut().step_by(2).zip(stored).for_each(|(to, octet)| *to = octet);
                record[0] |= u32::from(narrow(rows.scales[start / block])) << (16 * half);
                for at in 0..4 * (self.record_words - 1) {
                    record[1 + at / 4] |= (rows.sub_scales[start / group + at] as u32 / 2) << (16 * half + at % 4 * 4);
                }
            }
            interleave(&record[..self.record_words], g, 8, &mut unit[self.records..]);
            for t in 0..4 {
                let (lane, mut stream, mut bit) = (4 * g + t, [0; 6], 0);
                for step in octets.as_chunks::<4>().0 {
                    let quads = [0, 1].map(|register| step[t % 2 * 2 + register].indices[t / 2]);
                    for &index in if width == Octet::WEIGHTS { &step[t].indices[..1] } else { &quads } {
                        let placed = u64::from(index) << (bit % 32);
                        stream[bit / 32] |= placed as u32;
                        stream[bit / 32 + 1] |= (placed >> 32) as u32;
                        bit += index_bits;
                    }
                }
                interleave(&stream[..self.index_words], lane, 32, unit);
                cast_slice_mut(&mut unit[self.tails..])[lane * self.tail_bytes..][..self.tail_bytes]
                    .copy_from_slice(&stream[self.index_words].to_le_bytes()[..self.tail_bytes]);
                if signed {
                    let pair = |octet: &Octet| (u32::from(octet.signs >> (2 * t) & 3) * 0x81) & 0x101;
                    let word = |octets: &[Octet]| {
                        octets.chunks(2).fold(0, |word, two| word << 1 | pair(&two[0]) | pair(&two[1]) << 16)
                    };
                    interleave(&[word(&octets[..16]), word(&octets[16..])], lane, 32, &mut unit[self.signs..]);
                }
            }
        }
    }
}

/// The shared memory that a block keeps these codebooks in, up to where a launch's own can start.
pub fn shared_bytes(codebooks: impl Iterator<Item = Codebook>) -> usize {
    const ALIGNMENT: usize = 1 << 10;
    let distinct: HashSet<_> = codebooks.collect();
    distinct.iter().map(|codebook| size_of_val(codebook.entries())).sum::<usize>().next_multiple_of(ALIGNMENT)
}

/// The type that reads such units in a kernel that has the codebook's [`declaration`].
pub fn reader(codebook: Codebook) -> String {
    let Geometry { width, index_bits, signed, group, levels, unit, .. } = codebook.geometry();
    let halves = levels.map(|level| narrow(f32::from(level) * unit).to_le_bytes());
    let [low, high] = [0, 1].map(|byte| u64::from_le_bytes(halves.map(|bytes| bytes[byte])));
    format!("Indexed<{codebook:?}, {width}, {index_bits}, {signed}, {group}, {low}ull, {high}ull>")
}

/// The source of a codebook's entries and of the type that reads them.
pub fn declaration(codebook: Codebook) -> String {
    let entries: Vec<_> = codebook.entries().iter().map(u32::to_string).collect();
    format!(
        "#include \"indexed.cuh\"\n__device__ const __align__(128) u32 {codebook:?}[] = {{{}}};\n",
        entries.join(",")
    )
}

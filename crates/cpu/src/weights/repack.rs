//! Canonical rows into panels at load, and one row back out for an embedding.

use dalsegno_plan::reference::BLOCK;
use dalsegno_plan::{Encoding, Float, Rows, Scheme};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{IndexedLayout, Layout, fp8_unit_bytes, place, planes};
use crate::simd::{LANES, QUAD};

/// Where the panels of one N tile go.
pub struct Panels<'a> {
    /// One for each panel, or one for all.
    pub streams: Vec<&'a mut [u8]>,
    pub unit_bytes: usize,
    /// From a unit to the next of its panel.
    pub pitch: usize,
}

impl Panels<'_> {
    /// The bytes from a panel's first unit on.
    fn panel(&mut self, index: usize) -> &mut [u8] {
        let count = self.streams.len();
        &mut self.streams[index % count][index / count * self.unit_bytes..]
    }

    /// The places of `count` parts of a panel, given their offsets if its units were end to end.
    fn places(&self, count: usize, offset: impl Fn(usize) -> usize) -> Vec<usize> {
        (0..count).map(offset).map(|at| at / self.unit_bytes * self.pitch + at % self.unit_bytes).collect()
    }
}

/// Writes up to an N tile of rows into its panels.
pub fn pack(rows: &Rows, encoding: &Encoding, columns: usize, mut panels: Panels<'_>) {
    match encoding {
        Encoding::Float(float) => {
            let places: Vec<usize> = (0..columns).map(|column| column * panels.pitch).collect();
            scatter_floats(&rows.data, *float, &places, &mut panels, 0);
        }
        Encoding::Fp8 { group } => {
            let units: Vec<usize> = (0..columns / group).map(|index| index * panels.pitch).collect();
            let codes: Vec<usize> = (0..columns).map(|column| units[column / group] + column % group * LANES).collect();
            scatter::<4>(bytemuck::cast_slice(&rows.scales), &units, &mut panels, 0);
            scatter::<1>(&rows.data, &codes, &mut panels, fp8_unit_bytes(0));
        }
        Encoding::Quantized(scheme) => pack_quantized(rows, scheme, columns, &mut panels),
        Encoding::Indexed(codebook) => {
            let (layout, units, pitch) = (IndexedLayout::new(*codebook), columns / encoding.block(), panels.pitch);
            let count = rows.scales.len() / units;
            for first in (0..count).step_by(LANES) {
                for (index, unit) in panels.panel(first / LANES).chunks_mut(pitch).take(units).enumerate() {
                    layout.pack(rows, (first..count).take(LANES).map(|row| row * units + index), unit);
                }
            }
        }
    }
}

fn pack_quantized(rows: &Rows, scheme: &Scheme, columns: usize, panels: &mut Panels<'_>) {
    let layout = Layout::new(scheme);
    let places = panels.places(columns / BLOCK, |block| layout.block(block));
    let pack_codes = match scheme.bits {
        2 => pack_codes::<2>,
        3 => pack_codes::<3>,
        4 => pack_codes::<4>,
        5 => pack_codes::<5>,
        6 => pack_codes::<6>,
        _ => pack_codes::<8>,
    };
    for (row, codes) in rows.data.chunks_exact(columns).enumerate() {
        pack_codes(codes, &places, &mut panels.panel(row / LANES)[row % LANES * QUAD..]);
    }

    let places = panels.places(columns / scheme.block(), |index| layout.scale(index));
    scatter_floats(&encode(&rows.scales, layout.float), layout.float, &places, panels, 0);
    if scheme.mins {
        scatter_floats(&encode(&rows.mins, layout.float), layout.float, &places, panels, layout.to_min);
    }

    if layout.nested {
        // A group of several blocks repeats its multipliers in each.
        let repeats = scheme.group.div_ceil(BLOCK);
        for repeat in 0..repeats {
            let places = panels.places(columns / scheme.group, |group| layout.sub_scale(group * repeats + repeat));
            scatter::<1>(bytemuck::cast_slice(&rows.sub_scales), &places, panels, 0);
            if scheme.mins {
                scatter::<1>(bytemuck::cast_slice(&rows.sub_mins), &places, panels, layout.runs * LANES);
            }
        }
    }
}

/// Writes one row's bit planes. `lane` is its panel, from the row's lane on.
fn pack_codes<const BITS: usize>(codes: &[u8], places: &[usize], lane: &mut [u8]) {
    let (low, high) = const { planes(BITS) };
    let mask = |width: usize| ((1 << width) - 1) * 0x0101_0101_u32;
    for (block, &start) in codes.as_chunks::<BLOCK>().0.iter().zip(places) {
        let mut words = [0; BITS];
        for (quad, codes) in block.as_chunks().0.iter().enumerate() {
            let codes = u32::from_le_bytes(*codes);
            let (vector, bit) = place(quad, low);
            words[vector] |= (codes & mask(low)) << bit;
            if high > 0 {
                let (vector, bit) = place(quad, high);
                words[low + vector] |= (codes >> low & mask(high)) << bit;
            }
        }
        let vectors = &mut lane[start..start + (BITS - 1) * LANES * QUAD + QUAD];
        for (index, word) in words.iter().enumerate() {
            vectors[index * LANES * QUAD..][..QUAD].copy_from_slice(&word.to_le_bytes());
        }
    }
}

/// The bytes of values that are exactly representable in `float`.
fn encode(values: &[f32], float: Float) -> Vec<u8> {
    let mut halves = vec![f16::ZERO; values.len()];
    match float {
        Float::F32 => return bytemuck::cast_slice(values).to_vec(),
        Float::F16 => halves.convert_from_f32_slice(values),
        Float::Bf16 => {
            for (bits, value) in halves.reinterpret_cast_mut().iter_mut().zip(values) {
                *bits = (value.to_bits() >> 16) as u16;
            }
        }
    }
    bytemuck::cast_slice(&halves).to_vec()
}

fn scatter_floats(items: &[u8], float: Float, places: &[usize], panels: &mut Panels<'_>, offset: usize) {
    match float {
        Float::F32 => scatter::<4>(items, places, panels, offset),
        Float::F16 | Float::Bf16 => scatter::<2>(items, places, panels, offset),
    }
}

/// Puts each row's nth item into that row's lane of the vector at `places[n] + offset`.
fn scatter<const SIZE: usize>(items: &[u8], places: &[usize], panels: &mut Panels<'_>, offset: usize) {
    for (index, rows) in items.as_chunks::<SIZE>().0.chunks(LANES * places.len()).enumerate() {
        let panel = panels.panel(index);
        // Lanes past the last row repeat it; their outputs are never used.
        let last = rows.len() - places.len();
        let rows: [_; LANES] = std::array::from_fn(|lane| &rows[last.min(lane * places.len())..][..places.len()]);
        for (index, place) in places.iter().enumerate() {
            let vector = panel[place + offset..][..LANES * SIZE].as_chunks_mut().0;
            for (item, row) in vector.iter_mut().zip(rows) {
                *item = row[index];
            }
        }
    }
}

/// The row in one lane of a panel, whose units are end to end.
pub fn unpack(panel: &[u8], encoding: &Encoding, columns: usize, lane: usize) -> Rows {
    let scheme = match encoding {
        Encoding::Quantized(scheme) => scheme,
        Encoding::Indexed(codebook) => return IndexedLayout::new(*codebook).unpack(panel, lane),
        Encoding::Fp8 { group } => {
            let units = panel.chunks_exact(fp8_unit_bytes(*group));
            let data = units.clone().flat_map(|unit| unit[fp8_unit_bytes(0) + lane..].iter().step_by(LANES)).copied();
            let scales = units.map(|unit| Float::F32.read(&unit[lane * size_of::<f32>()..]));
            return Rows { data: data.collect(), scales: scales.collect(), ..Rows::default() };
        }
        Encoding::Float(_) => unreachable!("floats are read where they lie"),
    };
    let layout = Layout::new(scheme);
    let (low, high) = planes(scheme.bits.into());
    let mut rows = Rows::default();
    for block in 0..columns / BLOCK {
        let vectors = &panel[layout.block(block) + lane * QUAD..];
        rows.data.extend((0..BLOCK).map(|index| {
            let quad = index / QUAD;
            let field = |first: usize, width: usize| {
                let (vector, bit) = place(quad, width);
                vectors[(first + vector) * LANES * QUAD + index % QUAD] >> bit & (u8::MAX >> (8 - width))
            };
            field(0, low) | if high > 0 { field(low, high) << low } else { 0 }
        }));
    }
    for index in 0..columns / scheme.block() {
        let place = layout.scale(index) + lane * layout.float.size();
        rows.scales.push(layout.float.read(&panel[place..]));
        rows.mins.extend(scheme.mins.then(|| layout.float.read(&panel[place + layout.to_min..])));
    }
    if layout.nested {
        for group in 0..columns / scheme.group {
            let place = layout.sub_scale(group * scheme.group.div_ceil(BLOCK)) + lane;
            rows.sub_scales.push(panel[place] as i8);
            rows.sub_mins.extend(scheme.mins.then(|| panel[place + layout.runs * LANES] as i8));
        }
    }
    rows
}

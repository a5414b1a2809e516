//! [`Op::Recur`](dalsegno_plan::Op::Recur): all rows are convolved, then each value head of each segment runs through
//! its tokens in order. A mere convolution has only the first part.
//!
//! A matrix's columns never meet, so a lane is a column, and a narrow tile of columns stays in the cache for a whole
//! segment. One pass over the tile updates it, reads it with the query and reads it with the next token's key.
//!
//! A speculative segment runs each matrix in a passing copy, so its slot is only read.

use std::ops::Range;

use bytemuck::cast;
use dalsegno_plan::reference::recurrence::{Update, activate, convolve, finish, gate_convolved, take_channels};
use dalsegno_plan::{Plan, Recurrence, RecurrentLayer, Rule, Segment};

use crate::pool::{Disjoint, Pool};
use crate::simd::{LANES, Simd};
use crate::store::Store;

/// Vectors in a tile. Each has three registers: its correction and its two sums.
const VECTORS: usize = 4;

/// One recurrent operation on one batch.
pub struct Recur<'a, S> {
    simd: S,
    op: &'a Recurrence,
    layer: RecurrentLayer,
    input: &'a [f32],
    /// Each segment's rows, the layer's part of its state slot, and whether it is speculative.
    streams: Vec<(Range<usize>, &'a mut [f32], bool)>,
}

impl<'a, S: Simd> Recur<'a, S> {
    pub fn new(
        simd: S,
        plan: &Plan,
        op: &'a Recurrence,
        segments: &[Segment<'_>],
        store: &'a mut Store,
        input: &'a [f32],
    ) -> Self {
        let (layer, offset, mut row) = (plan[op.layer], plan.recurrent_offset(op.layer), 0);
        let mut streams = Vec::new();
        for (segment, slot) in segments.iter().zip(store.states(segments)) {
            let state = &mut slot[offset..][..layer.state_values()];
            if segment.start == 0 {
                state.fill(0.0);
            }
            streams.push((row..row + segment.tokens.len(), state, segment.speculative));
            row += segment.tokens.len();
        }
        Self { simd, op, layer, input, streams }
    }

    /// `mixed` is scratch that is kept between calls.
    pub fn run(mut self, pool: &mut Pool, mixed: &mut Vec<f32>, output: &mut [f32]) {
        let (layer, channels) = (self.layer, self.layer.channels());
        mixed.resize(self.input.len() / layer.input_width() * channels, 0.0);
        if layer.is_convolution() {
            return self.mere_convolution(pool, mixed, output);
        }
        pool.rows(mixed, channels, |row, mixed| {
            self.simd.enter(
                #[inline(always)]
                || {
                    self.convolve(row, |row| self.row(row), mixed);
                    activate(&layer, mixed);
                },
            );
        });

        let mut units = Vec::new();
        for (rows, state, speculative) in std::mem::take(&mut self.streams) {
            let (matrices, history) = state.split_at_mut(layer.matrix_values());
            if !speculative {
                self.remember(rows.clone(), history);
            }
            let matrices = matrices.chunks_exact_mut(layer.key_size * layer.value_size);
            units.extend(matrices.enumerate().map(|(head, matrix)| (rows.clone(), head, matrix, speculative)));
        }
        // By head, so that a long segment's units do not all fall to one thread.
        units.sort_by_key(|&(_, head, ..)| head);
        let output = Disjoint::new(output);
        pool.rows(&mut units, 1, |_, unit| {
            let (rows, head, matrix, speculative) = &mut unit[0];
            let mut copy = speculative.then(|| matrix.to_vec());
            self.scan(rows.clone(), *head, copy.as_deref_mut().unwrap_or(matrix), mixed, &output);
        });
    }

    fn row(&self, row: usize) -> &'a [f32] {
        &self.input[row * self.layer.input_width()..][..self.layer.input_width()]
    }

    fn mere_convolution(mut self, pool: &mut Pool, products: &mut [f32], output: &mut [f32]) {
        let channels = self.layer.channels();
        pool.rows(products, channels, |row, products| take_channels(&self.layer, self.row(row), products));
        pool.rows(output, channels, |row, output| {
            self.simd.enter(
                #[inline(always)]
                || {
                    self.convolve(row, |row| &products[row * channels..], output);
                    gate_convolved(&self.layer, self.row(row), output);
                },
            );
        });
        for (rows, history, speculative) in std::mem::take(&mut self.streams) {
            if !speculative {
                self.remember(rows, history);
            }
        }
    }

    /// `channels_of` gives those of a row of the batch.
    #[inline(always)]
    fn convolve<'s>(&'s self, row: usize, channels_of: impl Fn(usize) -> &'s [f32], sums: &mut [f32]) {
        let (rows, state, _) = &self.streams[self.streams.partition_point(|(rows, ..)| rows.end <= row)];
        let (history, kept) = (&state[self.layer.matrix_values()..], self.layer.history());
        let input = |tap: usize| match row - rows.start + tap * self.layer.dilation() {
            older if older < kept => &history[older * self.layer.channels()..],
            token => channels_of(rows.start + token - kept),
        };
        convolve(self.op, input, sums);
    }

    /// Moves a segment's last inputs into the convolution's history.
    fn remember(&self, rows: Range<usize>, history: &mut [f32]) {
        let channels = self.layer.channels();
        history.copy_within(history.len().min(rows.len() * channels).., 0);
        for (entry, row) in history.rchunks_exact_mut(channels).zip(rows.rev()) {
            take_channels(&self.layer, self.row(row), entry);
        }
    }

    fn scan(&self, rows: Range<usize>, head: usize, matrix: &mut [f32], mixed: &[f32], output: &Disjoint<'_, f32>) {
        let (op, layer, size) = (self.op, &self.layer, self.layer.value_size);
        // SAFETY: this head of these rows belongs to this unit alone.
        let part = |row: usize| unsafe { output.part((row * layer.value_heads + head) * size, size) };
        let mut outputs: Vec<_> = rows.clone().map(part).collect();
        self.simd.enter(
            #[inline(always)]
            || {
                let mut updates = Vec::with_capacity(rows.len());
                for row in rows.clone() {
                    updates.push(Update::new(op, layer, head, self.row(row), &mixed[row * layer.channels()..]));
                }
                if layer.rule == Rule::Kda {
                    scan_columns::<S, true>(self.simd, &updates, matrix, size, &mut outputs);
                } else {
                    scan_columns::<S, false>(self.simd, &updates, matrix, size, &mut outputs);
                }
                for ((row, update), output) in rows.zip(&updates).zip(&mut outputs) {
                    finish(op, layer, head, self.row(row), update.value, output);
                }
            },
        );
    }
}

/// Runs all columns through the updates. `ROW_DECAYS` keeps KDA's lookups out of the other rules' inner loop.
#[inline(always)]
fn scan_columns<S: Simd, const ROW_DECAYS: bool>(
    simd: S,
    updates: &[Update<'_>],
    matrix: &mut [f32],
    columns: usize,
    outputs: &mut [&mut [f32]],
) {
    let wide = columns / (VECTORS * LANES) * (VECTORS * LANES);
    for column in (0..wide).step_by(VECTORS * LANES) {
        scan_tile::<S, VECTORS, ROW_DECAYS>(simd, updates, matrix, column, outputs);
    }
    for column in (wide..columns).step_by(LANES) {
        scan_tile::<S, 1, ROW_DECAYS>(simd, updates, matrix, column, outputs);
    }
}

/// Runs `N` vectors of columns through the updates.
#[inline(always)]
fn scan_tile<S: Simd, const N: usize, const ROW_DECAYS: bool>(
    simd: S,
    updates: &[Update<'_>],
    matrix: &mut [f32],
    column: usize,
    outputs: &mut [&mut [f32]],
) {
    let Some(first) = updates.first() else { return };
    let (width, zeros) = (first.value.len(), [simd.splat(0.0); N]);
    let mut recalled = zeros;
    for (row, &key) in matrix.chunks_exact(width).zip(&*first.recalling) {
        for (recalled, cells) in recalled.iter_mut().zip(row[column..][..N * LANES].as_chunks::<LANES>().0) {
            *recalled = simd.mul_add(cast(*cells), simd.splat(key), *recalled);
        }
    }
    for (index, (update, output)) in updates.iter().zip(outputs).enumerate() {
        let mut corrections = zeros;
        for (vector, correction) in corrections.iter_mut().enumerate() {
            let mut lanes: [f32; LANES] = cast(recalled[vector]);
            for (lane, value) in lanes.iter_mut().enumerate() {
                *value = update.correction(column + vector * LANES + lane, *value);
            }
            *correction = cast(lanes);
        }
        let next = &*updates.get(index + 1).unwrap_or(update).recalling;
        let mut read = zeros;
        recalled = zeros;
        for (number, (((row, &key), &query), &next)) in
            matrix.chunks_exact_mut(width).zip(update.key).zip(update.query).zip(next).enumerate()
        {
            let decay = simd.splat(if ROW_DECAYS { update.row_decays[number] } else { update.decay });
            for (vector, cells) in row[column..][..N * LANES].as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let new = simd.mul_add(simd.splat(key), corrections[vector], simd.mul(cast(*cells), decay));
                read[vector] = simd.mul_add(new, simd.splat(query), read[vector]);
                recalled[vector] = simd.mul_add(new, simd.splat(next), recalled[vector]);
                *cells = cast(new);
            }
        }
        for (output, read) in output[column..].as_chunks_mut::<LANES>().0.iter_mut().zip(read) {
            *output = cast(read);
        }
    }
}

//! [`Indexer`] and [`LatentAttention`]: the batch's entries are written, then each row reads its own list of them.
//!
//! All heads share an entry, so a row's work on a piece of entries is a small matrix product. Threads share the rows
//! of a large batch, and the pieces of each row of a small one.

mod product;

use dalsegno_plan::scalar::latent::{Weights, attended, index_score, pool as pool_entry, select, shape, turns};
use dalsegno_plan::scalar::{PIECE, saturate};
use dalsegno_plan::{BufferId, EntryId, Indexer, LatentAttention, Plan, Record, Shaping, Window};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::pool::Pool;
use crate::simd::Simd;
use crate::store::Store;
use product::Table;

/// One batch, as the two operations see it.
pub struct Latent<'a, S> {
    simd: S,
    plan: &'a Plan,
    store: &'a Store,
    buffers: &'a [Vec<f32>],
    /// Each row's window and position.
    rows: Vec<(&'a Window<'a>, usize)>,
}

impl<'a, S: Simd> Latent<'a, S> {
    /// No two of the windows may write the same position of a page.
    pub fn new(
        simd: S,
        plan: &'a Plan,
        windows: &'a [Window<'a>],
        store: &'a mut Store,
        buffers: &'a [Vec<f32>],
    ) -> Self {
        let rows = windows.iter().flat_map(|window| window.positions().map(move |position| (window, position)));
        Self { simd, plan, store, buffers, rows: rows.collect() }
    }

    pub fn select(&self, pool: &mut Pool, op: &Indexer, output: &mut [f32]) {
        self.record(pool, &op.keys);
        let layer = self.plan[op.keys.layer];
        pool.nested(output, self.plan[op.output].width, |pool, row, selection| {
            let mut scores = vec![0.0; layer.visible(self.rows[row].1).len()];
            if scores.len() > selection.len() {
                let queries = self.queries(row, op.queries, layer.width, &op.shaping);
                let weights = &self.row(op.weights.buffer, row)[op.weights.start..];
                pool.rows(&mut scores.chunks_mut(PIECE).collect::<Vec<_>>(), 1, |piece, scores| {
                    let numbers = (piece * PIECE..).take(scores[0].len()).map(|entry| (op.keys.layer, entry));
                    let products = self.gather(row, layer.width, numbers).times(self.simd, &queries, queries.columns);
                    for (score, products) in scores[0].iter_mut().zip(products.rows()) {
                        *score = index_score(products, weights);
                    }
                });
            }
            select(&scores, selection);
        });
    }

    pub fn attend(&self, pool: &mut Pool, op: &LatentAttention, output: &mut [f32]) {
        op.memories.iter().for_each(|memory| self.record(pool, &memory.record));
        let (width, size) = (self.plan[op.queries].width / op.heads, self.plan[op.output].width / op.heads);
        pool.nested(output, op.heads * size, |pool, row, output| {
            let (position, mut entries) = (self.rows[row].1, Vec::new());
            for memory in &op.memories {
                let (id, selection) = (memory.record.layer, memory.selection.map(|id| self.row(id, row)));
                entries.extend(attended(&self.plan[id], position, selection).into_iter().map(|entry| (id, entry)));
            }
            let queries = self.queries(row, op.queries, width, &op.shaping);
            let mut pieces: Vec<_> = entries.chunks(PIECE).map(|_| None).collect();
            pool.rows(&mut pieces, 1, |piece, result| {
                let entries = self.gather(row, width, entries[piece * PIECE..].iter().copied().take(PIECE));
                let mut weights = entries.times(self.simd, &queries, op.heads).transposed();
                let mut softened = Vec::with_capacity(op.heads);
                self.simd.enter(
                    #[inline(always)]
                    || {
                        for products in weights.rows_mut() {
                            softened.push(Weights::soften(products, op.scale));
                        }
                    },
                );
                result[0] = Some((softened, weights.times(self.simd, &entries, size)));
            });
            let turns = turns(&self.plan[op.shaping.rope], position);
            pool.rows(output, size, |head, sums| {
                self.simd.enter(
                    #[inline(always)]
                    || {
                        let mut merged = Weights::EMPTY;
                        sums.fill(0.0);
                        for (softened, added) in pieces.iter().flatten() {
                            merged.merge(sums, softened[head], added.row(head));
                        }
                        merged.finish(sums, op, head, &turns);
                    },
                );
            });
        });
    }

    fn row(&self, buffer: BufferId, row: usize) -> &[f32] {
        let width = self.plan[buffer].width;
        &self.buffers[buffer.0][row * width..][..width]
    }

    /// Writes the batch's entries, and before them the tokens that they are pooled from.
    fn record(&self, pool: &mut Pool, record: &Record) {
        let (layer, input) = (self.plan[record.layer], |row| &self.row(record.input.buffer, row)[record.input.start..]);
        if let Some(pooling) = &record.pooling {
            // SAFETY: each row has a position of its own, and this pass reads no page.
            let keep = |row| unsafe { self.write(row, pooling.tokens, self.rows[row].1, input(row)) };
            pool.run(self.rows.len(), &|rows| rows.for_each(keep));
        }
        pool.run(self.rows.len(), &|rows| {
            self.simd.enter(
                #[inline(always)]
                || {
                    for row in rows {
                        let Some(entry) = layer.completed_at(self.rows[row].1) else { continue };
                        let mut values = match &record.pooling {
                            Some(pooling) => {
                                pool_entry(pooling, &layer, entry, |at| self.read(row, pooling.tokens, at))
                            }
                            None => input(row)[..layer.width].to_vec(),
                        };
                        shape(
                            &mut values,
                            &record.shaping,
                            &turns(&self.plan[record.shaping.rope], entry * layer.every),
                        );
                        // SAFETY: only this row completes the entry, and this pass reads no entry of its layer.
                        unsafe { self.write(row, record.layer, entry, &values) };
                    }
                },
            );
        });
    }

    /// # Safety
    /// Nothing else may read or write this entry meanwhile.
    unsafe fn write(&self, row: usize, layer: EntryId, entry: usize, values: &[f32]) {
        // SAFETY: the place is inside a taken page, and the caller has it alone.
        let place = unsafe { &mut *self.store.entry_place(self.rows[row].0, layer, entry) };
        place.iter_mut().zip(values).for_each(|(place, &value)| *place = f16::from_f32(saturate(value)));
    }

    fn read(&self, row: usize, layer: EntryId, entry: usize) -> &[f16] {
        // SAFETY: the place is inside a taken page, and a pass that reads a layer does not write it.
        unsafe { &*self.store.entry_place(self.rows[row].0, layer, entry) }
    }

    /// Some entries of a row's stream, one in each row of the table.
    fn gather(&self, row: usize, width: usize, entries: impl Iterator<Item = (EntryId, usize)> + Clone) -> Table {
        let mut table = Table::new(entries.clone().count(), width);
        for (values, (layer, entry)) in table.rows_mut().zip(entries) {
            self.read(row, layer, entry).convert_to_f32_slice(values);
        }
        table
    }

    /// A row's shaped queries, one in each column of the table.
    fn queries(&self, row: usize, buffer: BufferId, width: usize, shaping: &Shaping) -> Table {
        let (heads, turns) = (self.row(buffer, row), turns(&self.plan[shaping.rope], self.rows[row].1));
        let mut table = Table::new(heads.len() / width, width);
        self.simd.enter(
            #[inline(always)]
            || {
                for (query, head) in table.rows_mut().zip(heads.chunks_exact(width)) {
                    query.copy_from_slice(head);
                    shape(query, shaping, &turns);
                }
            },
        );
        table.transposed()
    }
}

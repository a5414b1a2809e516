//! [`NgramEmbedding`]: the batch's tokens are written to their pages, and the threads share the reads of the table.

use std::sync::OnceLock;

use dalsegno_plan::{NgramEmbedding, ReadError, Segment};

use crate::pool::Pool;
use crate::store::Store;

pub fn run(
    pool: &mut Pool,
    op: &NgramEmbedding,
    segments: &[Segment<'_>],
    store: &mut Store,
    output: &mut [f32],
) -> Result<(), ReadError> {
    let mut rows = Vec::new();
    for segment in segments {
        let place = |position| store.latent_place(segment, op.tokens, position);
        for (position, &token) in segment.positions().zip(segment.tokens) {
            // SAFETY: the place is inside a taken page, and the store is ours alone.
            unsafe { &mut *place(position) }.copy_from_slice(&NgramEmbedding::to_latent(token));
        }
        // SAFETY: the same.
        let earlier =
            op.earlier(segment.start).map(|position| NgramEmbedding::from_latent(unsafe { &*place(position) }));
        rows.extend(op.rows(&Vec::from_iter(earlier), segment.tokens));
    }
    let failure = OnceLock::new();
    pool.rows(output, op.shards[0].columns, |index, output| match op.read(rows[index]) {
        Ok(values) => output.copy_from_slice(&values),
        Err(error) => _ = failure.set(error),
    });
    failure.into_inner().map_or(Ok(()), Err)
}

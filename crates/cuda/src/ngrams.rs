//! N-gram embeddings, which the host looks up before a batch runs: their table is on no card. It finds the tokens before
//! a segment in the pages, and leaves the segment's own there.

use std::ops::Range;

use dalsegno_plan::{KvPlace, NgramEmbedding, Op, PAGE_TOKENS, Plan, Segment, Token};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::driver::{Address, Result, Stream};
use crate::parallel;
use crate::store::Store;
use crate::transfer::{Extent, Transfer};

/// Values that a token takes in a page.
const STRIDE: usize = NgramEmbedding::TOKENS.stride();
/// Reads of the table that are worth a thread, since each may wait for a disk.
const READS_AT_ONCE: usize = 4;

pub struct NgramLookup {
    pub op: NgramEmbedding,
    place: KvPlace,
}

impl NgramLookup {
    /// Those of the plan's trunk.
    pub fn all(plan: &Plan) -> Vec<Self> {
        let of = |op: &Op| match op {
            Op::EmbedNgrams(op) => Some(Self { op: op.clone(), place: plan.latent_place(op.tokens) }),
            _ => None,
        };
        plan.trunk.ops.iter().filter_map(of).collect()
    }

    /// The operation's output for the rows of all segments.
    pub fn run(
        &self,
        segments: &[Segment<'_>],
        store: &Store,
        transfer: &mut Transfer,
        stream: &Stream,
    ) -> Result<Vec<f32>> {
        let (mut before, mut own, mut latents) = (Vec::new(), Vec::new(), Vec::new());
        for segment in segments {
            before.extend(self.extents(segment, self.op.earlier(segment.start), store)?);
            own.extend(self.extents(segment, segment.positions(), store)?);
            for &token in segment.tokens {
                latents.extend(NgramEmbedding::to_latent(token).into_iter().chain([f16::ZERO; STRIDE]).take(STRIDE));
            }
        }
        let count: usize = segments.iter().map(|segment| self.op.earlier(segment.start).len()).sum();
        let mut earlier = vec![f16::ZERO; count * STRIDE];
        transfer.read(stream, &before, bytemuck::cast_slice_mut(earlier.reinterpret_cast_mut()))?;
        transfer.write(stream, &own, bytemuck::cast_slice(latents.reinterpret_cast()))?;

        let (mut earlier, mut rows) = (earlier.chunks(STRIDE).map(NgramEmbedding::from_latent), Vec::new());
        for segment in segments {
            let tokens: Vec<Token> = earlier.by_ref().take(self.op.earlier(segment.start).len()).collect();
            rows.extend(self.op.rows(&tokens, segment.tokens));
        }
        let read = |(): &mut (), rows: &&[usize]| -> Result<Vec<Vec<f32>>> {
            rows.iter().map(|&row| Ok(self.op.read(row)?)).collect()
        };
        Ok(parallel::map(&Vec::from_iter(rows.chunks(READS_AT_ONCE)), read)?.into_iter().flatten().flatten().collect())
    }

    /// Where the tokens at some positions of a segment's stream lie, page by page.
    fn extents(&self, segment: &Segment<'_>, positions: Range<usize>, store: &Store) -> Result<Vec<Extent>> {
        const BYTES: usize = STRIDE * size_of::<f16>();
        let (mut extents, mut position) = (Vec::new(), positions.start);
        while position < positions.end {
            let page =
                segment.pages[self.place.pool][position / PAGE_TOKENS].expect("a batch is checked before it runs");
            let (first, end) =
                (position % PAGE_TOKENS, positions.end.min((position + 1).next_multiple_of(PAGE_TOKENS)));
            let address = store.extent(page.0)?.address + (self.place.offset + first * BYTES) as Address;
            extents.push(Extent { address, bytes: (end - position) * BYTES });
            position = end;
        }
        Ok(extents)
    }
}

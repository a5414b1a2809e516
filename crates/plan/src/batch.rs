//! A batch: the segments of some streams, checked against a plan and laid out as rows, once for every device.

use std::collections::HashSet;
use std::ops::Range;

use crate::{
    Adapter, BackendError, BufferId, EmbedKey, HeadRows, Layout, Limits, Op, PAGE_TOKENS, PageId, PagePool, Plan,
    StateId, Token,
};

/// The most rows that the speculative segments of one batch have together.
pub const SPECULATIVE_ROWS: usize = 64;

/// Consecutive tokens of one stream: a chunk of its prompt, or its newest token and any drafts after it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment<'a> {
    /// The position of the first token in the KV cache. Earlier batches wrote every position before it.
    pub start: usize,
    /// At least one token, each inside the vocabulary.
    pub tokens: &'a [Token],
    /// What else its rows start from.
    pub inputs: RowInputs<'a>,
    /// For each pool, the stream's pages from position 0. Only those that [`PagePool::pages`](crate::PagePool::pages)
    /// names are touched; the others may be absent.
    pub pages: &'a [Vec<Option<PageId>>],
    /// The recurrent state before the first token, if the model has any. It becomes the state after the last. At
    /// position 0 the slot's contents are taken to be zeros.
    pub state: Option<StateId>,
    /// How many of its rows the head runs over. [`Plan::head_rows`] says which.
    pub outputs: usize,
    /// Whether some of its tokens may be taken back. If so, the state slot stays as it is until
    /// [`Executor::keep`](crate::Executor::keep). Pages need no such care: a later segment writes over the positions that
    /// were taken back.
    pub speculative: bool,
    /// What its matmuls add. It was made for this plan, and the same one wrote the pages and the state.
    pub adapter: Option<&'a Adapter>,
}

impl Segment<'_> {
    /// The positions of its tokens in the KV cache.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

/// What the rows of a segment have beside their tokens, each with an item or a row for every token. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowInputs<'a> {
    /// Rows that stand in for the embeddings of the tokens, which the trunk's first operation would look up.
    pub embeddings: Option<&'a [f32]>,
    /// What RoPE and learned position embeddings take for the positions. The default is those in the KV cache.
    pub position_ids: Option<&'a [u32]>,
    /// Which text of a pair each token belongs to. The default is the first.
    pub token_types: Option<&'a [u32]>,
    /// The rows of each of the trunk's inputs.
    pub activations: &'a [Vec<f32>],
}

/// What a plan asks of its batches.
#[derive(Clone, Debug)]
pub struct Signature {
    /// Tokens, position ids and token types are below these.
    tokens: usize,
    position_ids: usize,
    token_types: usize,
    /// Each with its width.
    embedding: Option<(BufferId, usize)>,
    inputs: Vec<(BufferId, usize)>,
    /// `None` if the plan has no head.
    head_rows: Option<HeadRows>,
    sees_ahead: bool,
    /// A latent rotates by its place in the KV cache.
    takes_position_ids: bool,
}

impl Signature {
    /// That of a decoder which reads tokens and nothing else.
    pub const fn of_tokens(vocabulary: usize) -> Self {
        Self {
            tokens: vocabulary,
            position_ids: usize::MAX,
            token_types: usize::MAX,
            embedding: None,
            inputs: Vec::new(),
            head_rows: Some(HeadRows::Last),
            sees_ahead: false,
            takes_position_ids: false,
        }
    }

    /// That of a plan, which still has its matrices.
    pub fn of(plan: &Plan) -> Self {
        let with_width = |id: &BufferId| (*id, plan[*id].width);
        let embedding = match plan.trunk.ops.first() {
            Some(Op::Embed { key: EmbedKey::Token, output, .. }) => Some(with_width(output)),
            _ => None,
        };
        Self {
            tokens: plan.known_tokens(),
            position_ids: plan.table_rows(EmbedKey::PositionId),
            token_types: plan.table_rows(EmbedKey::TokenType),
            embedding,
            inputs: plan.trunk.inputs.iter().map(with_width).collect(),
            head_rows: (!plan.head.ops.is_empty()).then_some(plan.head_rows),
            sees_ahead: plan.sees_ahead(),
            takes_position_ids: plan.latent_layers.is_empty(),
        }
    }

    /// What is wrong with a segment, apart from the values of its rows.
    fn fault(&self, segment: &Segment<'_>, layout: &Layout) -> Option<&'static str> {
        let (count, RowInputs { embeddings, position_ids, token_types, activations }) =
            (segment.tokens.len(), segment.inputs);
        let fills = |values: &[f32], (_, width): (BufferId, usize)| values.len() == count * width;
        let has_inputs = activations.len() == self.inputs.len()
            && activations.iter().zip(&self.inputs).all(|(values, &input)| fills(values, input))
            && embeddings.is_none_or(|values| self.embedding.is_some_and(|input| fills(values, input)))
            && [position_ids, token_types].into_iter().flatten().all(|values| values.len() == count);
        let has_pages = layout.pools.iter().enumerate().all(|(index, pool)| {
            let touched = segment.pages.get(index).and_then(|pages| pages.get(pool.pages(segment.positions())));
            touched.is_some_and(|pages| pages.iter().all(Option::is_some))
        });
        if count == 0 {
            Some("has a segment with no tokens")
        } else if segment.outputs > count {
            Some("has a segment with more outputs than tokens")
        } else if !has_inputs {
            Some("has a segment whose inputs are not those of the model")
        } else if position_ids.is_some() && !self.takes_position_ids {
            Some("has position ids, which latent attention does not take")
        } else if self.sees_ahead && segment.start > 0 {
            Some("has part of a text that the model must read whole")
        } else if !has_pages || segment.state.is_none() && !layout.state.is_empty() {
            Some("has a segment without its pages or its state slot")
        } else {
            None
        }
    }
}

/// One row of a [`Batch`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its token.
    pub token: Token,
    /// Whether its embedding is among [`Batch::given`], and so is not looked up.
    pub has_embedding: bool,
    /// Its position in the KV cache. Causal attention sees no further.
    pub position: usize,
    /// As in [`RowInputs::position_ids`].
    pub position_id: usize,
    /// As in [`RowInputs::token_types`].
    pub token_type: usize,
    /// The rows of its segment, within which bidirectional attention sees.
    pub segment_rows: Range<usize>,
}

impl Row {
    /// The row of a table that it looks up.
    pub fn key(&self, key: EmbedKey) -> usize {
        match key {
            EmbedKey::Token => self.token as usize,
            EmbedKey::PositionId => self.position_id,
            EmbedKey::TokenType => self.token_type,
        }
    }
}

/// Values that a device puts in a buffer before it runs the trunk.
#[derive(Clone, Copy, Debug)]
pub struct GivenRows<'a> {
    /// Where they go.
    pub buffer: BufferId,
    /// The row of the batch at which they start.
    pub first: usize,
    /// Whole rows, end to end.
    pub values: &'a [f32],
}

/// Consecutive rows that have one adapter.
pub type AdapterRun<'a> = (Range<usize>, &'a Adapter);

/// Segments that keep their contract. A device checks only that the pages and state slots are ones that it handed out.
///
/// A segment writes its own positions of its pages, and its state slot. Any number of segments may read a page that none
/// of them writes, but a page that one writes belongs to no other.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Batch<'a> {
    /// Their rows lie end to end.
    pub segments: &'a [Segment<'a>],
    /// One for each token.
    pub rows: Vec<Row>,
    /// The rows that the head runs over, ascending.
    pub output_rows: Vec<usize>,
    /// Embeddings and the trunk's inputs.
    pub given: Vec<GivenRows<'a>>,
    /// The adapters of `rows`.
    pub adapters: Vec<AdapterRun<'a>>,
    /// The adapters of `output_rows`, counted among those.
    pub output_adapters: Vec<AdapterRun<'a>>,
}

impl<'a> Batch<'a> {
    /// Refuses segments that break their contract or pass the limits.
    pub fn new(
        segments: &'a [Segment<'a>],
        signature: &Signature,
        layout: &Layout,
        limits: Limits,
    ) -> Result<Self, BackendError> {
        let mut batch = Self { segments, ..Self::default() };
        let (mut states, mut speculative_rows) = (HashSet::new(), 0);
        for segment in segments {
            if let Some(fault) = signature.fault(segment, layout) {
                return Err(BackendError::batch(fault));
            }
            if segment.state.is_some_and(|state| !states.insert(state)) {
                return Err(BackendError::batch("has two segments with one state slot"));
            }
            speculative_rows += if segment.speculative { segment.tokens.len() } else { 0 };
            batch.push(segment, signature);
        }
        let Self { rows, output_rows, .. } = &batch;
        if rows.len() > limits.rows || output_rows.len() > limits.outputs || speculative_rows > SPECULATIVE_ROWS {
            Err(BackendError::batch("has too many rows"))
        } else if shares_a_written_page(segments, layout) {
            Err(BackendError::batch("has a page that one segment writes and another touches"))
        } else if rows.iter().any(|row| row.token as usize >= signature.tokens) {
            Err(BackendError::batch("has a token outside the vocabulary"))
        } else if rows.iter().any(|row| row.position_id >= signature.position_ids) {
            Err(BackendError::batch("has a position that the model has no embedding for"))
        } else if rows.iter().any(|row| row.token_type >= signature.token_types) {
            Err(BackendError::batch("has a token type that the model has no embedding for"))
        } else {
            Ok(batch)
        }
    }

    fn push(&mut self, segment: &Segment<'a>, signature: &Signature) {
        let (first, inputs) = (self.rows.len(), segment.inputs);
        let rows = first..first + segment.tokens.len();
        self.rows.extend(segment.tokens.iter().enumerate().map(|(index, &token)| Row {
            token,
            has_embedding: inputs.embeddings.is_some(),
            position: segment.start + index,
            position_id: inputs.position_ids.map_or(segment.start + index, |ids| ids[index] as usize),
            token_type: inputs.token_types.map_or(0, |types| types[index] as usize),
            segment_rows: rows.clone(),
        }));

        let first_output = self.output_rows.len();
        match signature.head_rows {
            Some(HeadRows::Last) => self.output_rows.extend(rows.end - segment.outputs..rows.end),
            Some(HeadRows::First) => self.output_rows.extend(first..first + segment.outputs),
            None => {}
        }

        let activations = signature.inputs.iter().copied().zip(inputs.activations.iter().map(Vec::as_slice));
        let given = signature.embedding.zip(inputs.embeddings).into_iter().chain(activations);
        self.given.extend(given.map(|((buffer, _), values)| GivenRows { buffer, first, values }));

        if let Some(adapter) = segment.adapter {
            add_run(&mut self.adapters, rows, adapter);
            add_run(&mut self.output_adapters, first_output..self.output_rows.len(), adapter);
        }
    }
}

/// Every segment must have the pages that it touches.
fn shares_a_written_page(segments: &[Segment<'_>], layout: &Layout) -> bool {
    let is_shared = |(index, pool): (usize, &PagePool)| {
        let (mut read, mut written) = (Vec::new(), Vec::new());
        for segment in segments {
            let (pages, touched) = (&segment.pages[index], pool.pages(segment.positions()));
            let first_written = segment.start / PAGE_TOKENS;
            read.push(&pages[touched.start..first_written]);
            written.extend(pages[first_written..touched.end].iter().flatten().map(|page| page.0));
        }
        written.sort_unstable();
        written.array_windows().any(|[page, next]| page == next)
            || read.into_iter().flatten().flatten().any(|page| written.binary_search(&page.0).is_ok())
    };
    segments.len() > 1 && layout.pools.iter().enumerate().any(is_shared)
}

fn add_run<'a>(runs: &mut Vec<AdapterRun<'a>>, rows: Range<usize>, adapter: &'a Adapter) {
    match runs.last_mut() {
        _ if rows.is_empty() => {}
        Some((before, other)) if before.end == rows.start && std::ptr::eq(*other, adapter) => before.end = rows.end,
        _ => runs.push((rows, adapter)),
    }
}

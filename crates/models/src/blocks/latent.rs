//! What the layers that attend to a latent KV share: low-rank queries, and the indexer.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{
    BufferId, Columns, Indexer, LatentWrite, MAX_HEAD_SIZE, MAX_SELECTED, Matrix, NormRope, Op, RopeId, Write,
};

use super::dimensions::{MAX_HEADS, MAX_MLP_WIDTH};
use super::experts::COUNT_KEYS;
use super::{Decoder, MAX_CONTEXT, Style};
use crate::Error;
use crate::settings::Settings;

/// Where a style's RoPE finds how many values of a latent KV it rotates.
pub(crate) const ROTATED: &str = "qk_rope_head_dim";

pub(crate) const MAX_INDEX_HEAD_SIZE: usize = 256;

/// A size whose values go in pairs.
pub(crate) fn even(settings: &Settings, key: &str, least: usize, most: usize) -> Result<usize, Error> {
    match settings.required_count(key, least..=most)? {
        size if size.is_multiple_of(2) => Ok(size),
        _ => Err(settings.invalid(key, "an even number")),
    }
}

/// The rank of a projection in two steps.
pub(crate) fn rank(settings: &Settings, key: &str) -> Result<usize, Error> {
    settings.required_count(key, 1..=MAX_MLP_WIDTH)
}

/// A rotation with no norm before it.
pub(crate) fn rotation(rope: RopeId, rotated_from: usize) -> NormRope {
    NormRope { norm: None, norm_bias: None, rope, rotated_from }
}

/// The sizes of an indexer.
#[derive(Clone, Copy)]
pub(crate) struct IndexerParts {
    pub heads: usize,
    pub head_size: usize,
    pub selected: usize,
}

impl IndexerParts {
    /// `rotated` values of a head have RoPE, and there is a key for `every` so many tokens.
    pub fn read(settings: &Settings, rotated: usize, every: usize) -> Result<Self, Error> {
        let keys = settings.required_count("max_position_embeddings", 1..=MAX_CONTEXT)?.div_ceil(every);
        let most = if keys <= MAX_SELECTED { MAX_CONTEXT } else { MAX_SELECTED };
        Ok(Self {
            heads: settings.required_count("index_n_heads", 1..=MAX_HEADS)?,
            head_size: even(settings, "index_head_dim", rotated, MAX_INDEX_HEAD_SIZE)?,
            selected: settings.required_count("index_topk", 1..=most)?.min(MAX_SELECTED),
        })
    }
}

impl<'a> Decoder<'a> {
    /// A decoder whose attention layers all have a latent KV, of which `rotated` values have RoPE. The sizes of key
    /// and value heads then play no part, and the family reads its experts' number itself.
    pub fn latent(
        checkpoint: &'a Checkpoint,
        settings: &Settings,
        style: Style,
        rotated: usize,
    ) -> Result<Self, Error> {
        let settings = settings.clone().without(&COUNT_KEYS).without(&["head_dim", "num_key_value_heads", ROTATED]);
        Self::styled(checkpoint, &settings.with_defaults(&[("head_dim", MAX_HEAD_SIZE), (ROTATED, rotated)]), style)
    }

    /// Runs linear layers, given their names and rows, into the buffer `output`.
    pub fn project<const N: usize>(
        &mut self,
        input: BufferId,
        layers: [(String, usize); N],
        biased: bool,
        output: &'static str,
    ) -> Result<BufferId, Error> {
        let output = self.buffer(output, layers.iter().map(|(_, rows)| rows).sum());
        let projection = self.stack(layers, self.plan[input].width, biased)?;
        let weights = self.add_matrices(projection.matrices);
        self.plan.trunk.push(Op::Linear { input, weights, bias: projection.bias, output, write: Write::Store });
        Ok(output)
    }

    /// Multiplies each group of the input's columns by its own matrix, into the buffer `output`.
    pub fn grouped(&mut self, input: BufferId, matrices: Vec<Matrix>, output: &'static str) -> BufferId {
        let width = self.plan[input].width + matrices.len() * matrices[0].rows - matrices.len() * matrices[0].columns;
        let (weights, output) = (self.add_matrices(matrices), self.buffer(output, width));
        self.plan.trunk.push(Op::Grouped { input, weights, output });
        output
    }

    /// Lays buffers side by side, in the buffer `output`.
    pub fn join(&mut self, inputs: Vec<BufferId>, output: &'static str) -> BufferId {
        let output = self.buffer(output, inputs.iter().map(|&id| self.plan[id].width).sum());
        self.plan.trunk.push(Op::Join { inputs, output });
        output
    }

    /// Starts a layer: normalizes the residual, and makes the low-rank form of its queries under the norm `norm`.
    pub fn low_rank_queries(
        &mut self,
        layer: &str,
        (norm, epsilon): (&str, f32),
        rank: usize,
        biased: bool,
    ) -> Result<BufferId, Error> {
        let name = |part: &str| format!("{layer}.{part}");
        self.start_layer(layer);
        let start = self.norm_residual(&name("input_layernorm"))?;
        self.plan.trunk.push(start);
        let input = self.project(self.normed, [(name("self_attn.q_a_proj"), rank)], biased, "low-rank queries")?;
        let norm = dalsegno_plan::Norm { epsilon, ..self.norm(&name(&format!("self_attn.{norm}")), rank)? };
        let output = self.buffer("normed queries", rank);
        self.plan.trunk.push(Op::Norm { input, norm, output, write: Write::Store });
        Ok(output)
    }

    /// Selects among `keys`, by the queries that the linear layer `name` makes of the low-rank ones. The scores lack
    /// their two positive factors, which change no selection.
    pub fn select(
        &mut self,
        parts: IndexerParts,
        (name, low_rank): (String, BufferId),
        weights: Columns,
        keys: LatentWrite,
    ) -> Result<BufferId, Error> {
        let queries = self.project(low_rank, [(name, parts.heads * parts.head_size)], false, "indexer's queries")?;
        let norm_rope = rotation(keys.norm_rope.rope, keys.norm_rope.rotated_from);
        let output = self.buffer("selection", parts.selected);
        self.plan.trunk.push(Op::Select(Indexer { queries, norm_rope, weights: Some(weights), keys, output }));
        Ok(output)
    }
}

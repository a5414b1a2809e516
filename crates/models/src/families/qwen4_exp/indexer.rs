//! Qwen Sparse Attention's indexer. It has one key for each block of tokens, the mean of theirs, and its heads count alike.

use dalsegno_plan::{
    BlockSelection, Columns, Indexer, LatentLayer, LatentWrite, MAX_SELECTED, Norm, NormRope, Op, Pooling, Write,
};

use crate::Error;
use crate::blocks::Decoder;
use crate::blocks::dimensions::MAX_HEADS;
use crate::blocks::latent::{MAX_INDEX_HEAD_SIZE, even, rotation};
use crate::settings::Settings;
use crate::views::gather;

const MAX_BLOCK: usize = 64;

pub(super) struct BlockIndexer {
    heads: usize,
    /// For each value of a head, the stored one. An indexer rotates neighbours, so the values that transformers pairs are
    /// put side by side. Queries and keys move alike, which changes no score.
    order: Vec<usize>,
    /// Tokens in a block.
    block: usize,
    /// Blocks that it selects.
    selected: usize,
}

impl BlockIndexer {
    pub fn read(settings: &Settings, decoder: &Decoder<'_>) -> Result<Self, Error> {
        settings.require_neutral("indexer_kv_heads", |heads| heads == 1)?;
        let pairs = decoder.plan[decoder.rope].frequencies.len();
        let size = even(settings, "indexer_head_dim", 2 * pairs, MAX_INDEX_HEAD_SIZE)?;
        let block = settings.required_count("indexer_compress_ratio", 1..=MAX_BLOCK)?;
        let budget = settings.required_count("indexer_budget", 1..=MAX_SELECTED * block)?;
        if !budget.is_multiple_of(block) {
            return Err(settings.invalid("indexer_budget", format!("a multiple of the {block} tokens of a block")));
        }
        Ok(Self {
            heads: settings.required_count("indexer_n_heads", 1..=MAX_HEADS)?,
            order: (0..pairs).flat_map(|pair| [pair, pairs + pair]).chain(2 * pairs..size).collect(),
            block,
            selected: budget / block,
        })
    }

    /// Selects by the decoder's residual. The scores lack their positive factor, which changes no selection.
    pub fn select(&self, decoder: &mut Decoder<'_>, layer: &str) -> Result<BlockSelection, Error> {
        let name = |part: &str| format!("{layer}.self_attn.indexer.{part}");
        let (size, width, block) = (self.order.len(), decoder.size.width, self.block);
        // llama.cpp's converter cuts the matrix in two.
        let is_split = decoder.stores(&name("q_proj.weight"));
        let mut matrix = |part: &str, heads: usize| decoder.weights.matrix(&name(part), heads * size, width);
        // Each matrix comes with the heads that are taken of it.
        let [queries, key] = if is_split {
            [(matrix("q_proj.weight", self.heads)?, 0..self.heads), (matrix("k_proj.weight", 1)?, 0..1)]
        } else {
            let both = matrix("index_qk_proj.weight", self.heads + 1)?;
            [(both.clone(), 0..self.heads), (both, self.heads..self.heads + 1)]
        };
        let [queries, key] =
            [("indexer's queries", queries), ("indexer's key", key)].map(|(buffer, (matrix, heads))| {
                let rows = heads.flat_map(|head| self.order.iter().map(move |value| head * size + value));
                let matrix = gather(&matrix, rows.map(|row| row..row + 1));
                let (output, weights) = (decoder.buffer(buffer, matrix.rows), decoder.add_matrices(vec![matrix]));
                decoder.plan.trunk.push(Op::Linear {
                    input: decoder.residual,
                    weights,
                    bias: None,
                    output,
                    write: Write::Store,
                });
                output
            });

        let (norm_rope, key_norm_rope) =
            (self.norm_rope(decoder, &name("q_layernorm"))?, self.norm_rope(decoder, &name("k_layernorm"))?);
        let tokens = decoder.plan.add_latent_layer(LatentLayer { width: size, every: 1, window: Some(block) });
        let keys = LatentWrite {
            input: Columns { buffer: key, start: 0 },
            pooling: Some(Pooling { tokens, reach: 1, bias: Vec::new() }),
            norm_rope: key_norm_rope,
            layer: decoder.plan.add_latent_layer(LatentLayer { width: size, every: block, window: None }),
        };
        let output = decoder.buffer("selection", self.selected);
        decoder.plan.trunk.push(Op::Select(Indexer { queries, norm_rope, weights: None, keys, output }));
        Ok(BlockSelection { buffer: output, block })
    }

    fn norm_rope(&self, decoder: &mut Decoder<'_>, name: &str) -> Result<NormRope, Error> {
        let stored = decoder.norm(name, self.order.len())?;
        let norm = Norm { weight: self.order.iter().map(|&value| stored.weight[value]).collect(), ..stored };
        Ok(NormRope { norm: Some(norm), ..rotation(decoder.rope, 0) })
    }
}

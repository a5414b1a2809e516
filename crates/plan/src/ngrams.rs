//! Hashed n-gram embeddings: a token and those just before it choose rows of a table that may be larger than all other
//! weights together.
//!
//! A token needs only a few of its rows, so no device loads the table. The host reads them from their source.

use std::ops::Range;
use std::sync::Arc;

use half::f16;

use crate::{BufferId, LatentId, LatentLayer, Matrix, ReadError, Rows, Token};

/// Looks up a row for each of its heads, and lays them side by side.
#[derive(Clone, Debug)]
pub struct NgramEmbedding {
    /// The table, in runs of rows that have one width. They are not among the plan's matrices.
    pub shards: Arc<[Matrix]>,
    /// One for the token and one for each before it, from the latest. An n-gram's hash is the exclusive or of the
    /// products, which wrap.
    pub multipliers: Vec<i64>,
    /// In the order of the output's columns.
    pub heads: Vec<NgramHead>,
    /// Ends a text. It stands for all tokens before itself, and for those before position 0.
    pub boundary: Token,
    /// Keeps the stream's tokens in its pages. It is [`NgramEmbedding::TOKENS`].
    pub tokens: LatentId,
    /// No other operation writes it, so a device may fill it before the graph runs.
    pub output: BufferId,
}

/// One lookup.
#[derive(Clone, Debug)]
pub struct NgramHead {
    /// Tokens in its n-gram, at most one for each multiplier.
    pub length: usize,
    /// Its part of the table, which is not empty. The hash modulo its size chooses a row.
    pub rows: Range<usize>,
}

impl NgramEmbedding {
    /// A latent has a value for each byte of a token, since f16 holds only small numbers exactly.
    pub const TOKENS: LatentLayer = LatentLayer { width: size_of::<Token>(), every: 1, window: None };

    /// A token as the pages keep it.
    pub fn to_latent(token: Token) -> [f16; size_of::<Token>()] {
        token.to_le_bytes().map(f16::from)
    }

    /// The reverse.
    pub fn from_latent(latent: &[f16]) -> Token {
        Token::from_le_bytes(std::array::from_fn(|byte| latent[byte].to_f32() as u8))
    }

    /// The positions before a segment's `start` that have a part in its n-grams.
    pub fn earlier(&self, start: usize) -> Range<usize> {
        (start + 1).saturating_sub(self.multipliers.len())..start
    }

    /// For each of `tokens`, each head's row of the table. `earlier` has the tokens at [`Self::earlier`].
    pub fn rows(&self, earlier: &[Token], tokens: &[Token]) -> Vec<usize> {
        let (all, mut rows) = ([earlier, tokens].concat(), Vec::new());
        for last in earlier.len()..all.len() {
            let before = all[..last].iter().rev().copied().take_while(|&token| token != self.boundary);
            let ngram = [all[last]].into_iter().chain(before).chain(std::iter::repeat(self.boundary));
            let products = ngram.zip(&self.multipliers).map(|(token, factor)| factor.wrapping_mul(token.into()));
            rows.extend(self.heads.iter().map(|head| {
                let hash = products.clone().take(head.length).fold(0, |hash, product| hash ^ product);
                head.rows.start + hash.rem_euclid(head.rows.len() as i64) as usize
            }));
        }
        rows
    }

    /// The values of a row of the table.
    pub fn read(&self, row: usize) -> Result<Vec<f32>, ReadError> {
        let (mut within, mut stored) = (row, Rows::default());
        for shard in &*self.shards {
            if within < shard.rows {
                return shard.source.read(within..within + 1, &mut stored).map(|()| stored.values(&shard.encoding));
            }
            within -= shard.rows;
        }
        Err(ReadError(format!("the table of n-gram embeddings has no row {row}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_give_back_any_token() {
        for token in [0, 255, 2049, 248_044, Token::MAX] {
            assert_eq!(NgramEmbedding::from_latent(&NgramEmbedding::to_latent(token)), token);
        }
    }
}

//! A checkpoint's tensors as a family takes them, with a record of which ones it took.

use std::collections::HashSet;

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Matrix, Rows};

use crate::Error;
use crate::encoders::modules;

/// Old versions of transformers saved these, although they follow from the config.
const DERIVED_SUFFIXES: [&str; 3] = ["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"];

pub(crate) struct Weights<'a> {
    pub checkpoint: &'a Checkpoint,
    taken: HashSet<String>,
}

impl<'a> Weights<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let mut weights = Self { checkpoint, taken: HashSet::new() };
        // They are no part of a plan.
        if checkpoint.config().contains_key(modules::KEY) {
            weights.leave_out(modules::PREFIX);
        }
        weights
    }

    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Matrix, Error> {
        self.taken.insert(name.into());
        Ok(self.checkpoint.matrix(name, rows, columns)?)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>, Error> {
        self.taken.insert(name.into());
        Ok(self.checkpoint.vector(name, len)?)
    }

    /// Reads a table of numbers below `bound`.
    pub fn indices(&mut self, name: &str, shape: [usize; 2], bound: usize) -> Result<Vec<u32>, Error> {
        self.taken.insert(name.into());
        Ok(self.checkpoint.indices(name, shape, bound)?)
    }

    /// Reads a vector of whole numbers.
    pub fn integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>, Error> {
        self.taken.insert(name.into());
        Ok(self.checkpoint.integers(name, &[len])?)
    }

    /// Reads a small matrix whole.
    pub fn table(&mut self, name: &str, rows: usize, columns: usize) -> Result<Vec<f32>, Error> {
        if self.checkpoint.column_order(name)?.is_some() {
            return Err(Error::ActOrder { name: name.into() });
        }
        let (matrix, mut all) = (self.matrix(name, rows, columns)?, Rows::default());
        matrix.source.read(0..rows, &mut all).map_err(dalsegno_checkpoint::Error::from)?;
        Ok(all.values(&matrix.encoding))
    }

    /// Counts the tensors whose names start so as taken.
    pub fn leave_out(&mut self, prefix: &str) {
        self.taken.extend(self.checkpoint.stored_tensors().filter(|name| name.starts_with(prefix)).map(String::from));
    }

    /// A tensor that no operation uses means that the checkpoint is some other model than its config says.
    pub fn require_all_taken(&self) -> Result<(), Error> {
        let is_left =
            |name: &&str| !self.taken.contains(*name) && !DERIVED_SUFFIXES.iter().any(|end| name.ends_with(end));
        match self.checkpoint.stored_tensors().filter(is_left).find(|name| !self.checkpoint.is_idle_bias(name)) {
            Some(name) => Err(Error::UnexpectedTensor { name: name.into() }),
            None => Ok(()),
        }
    }
}

/// Whether two matrices of one shape hold the same weights, in whichever encodings.
pub(crate) fn same_weights(first: &Matrix, second: &Matrix) -> Result<bool, dalsegno_checkpoint::Error> {
    const ROWS_AT_ONCE: usize = 32;
    let (mut left, mut right) = (Rows::default(), Rows::default());
    for start in (0..first.rows).step_by(ROWS_AT_ONCE) {
        let rows = start..first.rows.min(start + ROWS_AT_ONCE);
        first.source.read(rows.clone(), &mut left)?;
        second.source.read(rows, &mut right)?;
        let same_bytes = first.encoding == second.encoding && left == right;
        if !same_bytes && left.values(&first.encoding) != right.values(&second.encoding) {
            return Ok(false);
        }
    }
    Ok(true)
}

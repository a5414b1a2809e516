//! Memory as it is computed from a plan, before any weight is read.

use crate::Limits;

/// What a back end takes for a plan at one size of batch, apart from pages and state slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// As in [`Limits::rows`].
    pub rows: usize,
    /// As in [`Limits::outputs`].
    pub outputs: usize,
    /// Bytes of the device for the packed weights.
    pub weights: usize,
    /// Bytes of the device for a full batch, its logits, and any recorded launches.
    pub scratch: usize,
    /// Bytes of host memory that a device with memory of its own takes besides.
    pub staging: usize,
}

impl Footprint {
    /// Of footprints that run from the largest batch to the smallest, the first whose scratch leaves most of the spare
    /// memory to pages.
    pub fn choose(all: &[Self], memory: usize) -> Self {
        let least = all[all.len() - 1];
        let spare = memory.saturating_sub(least.bytes());
        all.iter().copied().find(|footprint| footprint.bytes() - least.bytes() <= spare / 8).unwrap_or(least)
    }

    /// Weights and scratch together.
    pub fn bytes(&self) -> usize {
        self.weights.saturating_add(self.scratch)
    }

    /// The limits of a back end that has `bytes` for pages and state slots.
    pub fn limits(&self, bytes: usize) -> Limits {
        Limits { rows: self.rows, outputs: self.outputs, bytes }
    }
}

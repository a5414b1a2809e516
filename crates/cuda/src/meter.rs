//! Reads how much of a card's memory is taken.

use std::sync::Arc;

use crate::driver::{Context, Result};
use crate::gpu::Gpu;

/// Keeps the card's context open, so that the driver's own memory stays the same while models come and go.
pub struct Meter(Arc<Context>);

impl Meter {
    /// Opens the context.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Context::open(gpu.device).map(Self)
    }

    /// Bytes that neither this process nor another has taken.
    pub fn free(&self) -> Result<usize> {
        self.0.enter()?;
        self.0.free_memory()
    }
}

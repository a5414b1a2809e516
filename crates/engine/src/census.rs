//! Counts the experts that steps run. Asking a device costs a wait, so it happens only while a benchmark wants it.

use std::sync::{Arc, Mutex, MutexGuard};

use dalsegno_plan::{Backend, BackendError};

/// Shared between an engine's handle and its thread.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census(Arc<Mutex<Option<Count>>>);

#[derive(Debug)]
struct Count {
    rows: usize,
    shares: Vec<f32>,
}

impl Census {
    /// From now on, counts the steps in which so many streams decode and nothing else runs.
    pub(crate) fn open(&self, rows: usize) {
        *self.lock() = Some(Count { rows, shares: Vec::new() });
    }

    /// Called after each step.
    pub(crate) fn record(&self, backend: &mut dyn Backend, rows: usize, decoded: usize) -> Result<(), BackendError> {
        if let Some(count) = self.lock().as_mut().filter(|count| [rows, decoded] == [count.rows; 2]) {
            count.shares.extend(backend.expert_share()?);
        }
        Ok(())
    }

    /// The mean share of the routed experts that the counted steps ran.
    pub(crate) fn close(&self) -> Option<f32> {
        let shares = self.lock().take()?.shares;
        (!shares.is_empty()).then(|| shares.iter().sum::<f32>() / shares.len() as f32)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Count>> {
        crate::guard::lock(&self.0)
    }
}

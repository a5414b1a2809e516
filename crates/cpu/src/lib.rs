//! Internal to Dalsegno: the CPU back end.
//!
//! It gives the bits of [`dalsegno_plan::scalar`] whatever the batch, the thread count or the instruction set.
//! Kernels are written once, over a small vector trait, and the best implementation is chosen at run time.

#![allow(unsafe_code)]

mod attention;
mod backend;
mod kernels;
mod linear;
mod machine;
mod pages;
mod pool;
mod simd;
mod weights;

use dalsegno_plan::sampling::{Pick, Picked};
use dalsegno_plan::{Backend, BackendError, Limits, PageId, Plan, Window};

use crate::backend::Loaded;

/// How to run on the CPU. No option changes a result.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// Threads to compute on. The default is the physical cores within the container's limit.
    pub threads: Option<usize>,
    /// Uses no vector instructions beyond the target's baseline. This is many times slower.
    pub portable: bool,
    /// Bytes for weights, scratch and pages together. The default is what the system or container has available.
    pub memory: Option<usize>,
}

/// A plan loaded into main memory.
pub struct CpuBackend(Box<dyn Backend>);

impl CpuBackend {
    /// Reads and repacks the plan's weights, and starts the threads.
    pub fn new(plan: &Plan, options: CpuOptions) -> Result<Self, BackendError> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = simd::Avx2::detect().filter(|_| !options.portable) {
            return Ok(Self(Box::new(Loaded::new(avx2, plan, &options)?)));
        }
        Ok(Self(Box::new(Loaded::new(simd::Portable, plan, &options)?)))
    }
}

impl Backend for CpuBackend {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn take_page(&mut self) -> Option<PageId> {
        self.0.take_page()
    }

    fn free_page(&mut self, page: PageId) {
        self.0.free_page(page);
    }

    fn forward(&mut self, windows: &[Window<'_>]) -> Result<(), BackendError> {
        self.0.forward(windows)
    }

    fn sample(&mut self, picks: &[Pick<'_>]) -> Result<Vec<Option<Picked>>, BackendError> {
        self.0.sample(picks)
    }

    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError> {
        self.0.logits(output)
    }
}

//! The launches of steps over residual streams (`kernels/hyper.cu` and `kernels/gated_streams.cu`).

use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Grid};
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};

const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hyper {
    pub input: Rows,
    pub gates: Rows,
    pub result: Rows,
    pub output: Rows,
    pub rows: Address,
    pub scales: Address,
    pub bases: Address,
    pub width: u32,
    pub rounds: u32,
    pub epsilon: f32,
    pub unused: u32,
}

impl Hyper {
    /// `step` is its name in the kernel.
    pub fn launch(&self, step: &str, streams: usize, bucket: Bucket) -> Launch {
        // Each block works out its row's weights, so only few rows are worth cutting finely.
        let parts = (self.width as usize).div_ceil(THREADS).min(512usize.div_ceil(bucket.rows));
        let kernel = Kernel::new("hyper").define("STEP", step).define("STREAMS", streams);
        Launch::new(kernel, Grid { blocks: [bucket.rows, parts], threads: THREADS, shared: 0 }, self)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GatedStreams {
    pub input: Rows,
    pub gates: Rows,
    pub result: Rows,
    pub output: Rows,
    pub rows: Address,
    pub source: Address,
    pub weight: Address,
    pub width: u32,
    pub start: u32,
    pub epsilon: f32,
    pub unused: u32,
}

impl GatedStreams {
    /// `step` is its name in the kernel.
    pub fn launch(&self, step: &str, streams: usize, bucket: Bucket) -> Launch {
        let parts = if step == "BLEND" { (self.width as usize).div_ceil(THREADS) } else { streams };
        let kernel = Kernel::new("gated_streams").define("STEP", step).define("STREAMS", streams);
        Launch::new(kernel, Grid { blocks: [bucket.rows, parts], threads: THREADS, shared: 0 }, self)
    }
}

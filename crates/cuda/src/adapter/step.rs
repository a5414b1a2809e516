//! The launch that reduces a product's input (`kernels/adapter_reduce.cu`).

use bytemuck::{Pod, Zeroable};

use super::host::Update;
use crate::driver::{Address, Grid};
use crate::gpu::Chip;
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};
use crate::step::Prepare;

/// Up to this many rows, a block takes one rank.
const FEW_ROWS: usize = 8;
/// There are blocks for this rank. Higher ones take several turns.
const USUAL_RANK: usize = 16;
/// Quads of weights that a thread keeps in registers, where it has the choice.
const HELD_ITEMS: usize = 24;

/// The memory that all sites share.
#[derive(Clone, Copy, Default)]
pub struct Scratch {
    /// Each row's adapter, and then each output's.
    pub table: Address,
    pub lifts: Address,
    pub reduced: Address,
    /// Values from one row of `reduced` to the next.
    pub stride: usize,
}

impl Scratch {
    pub const LIFT_BYTES: usize = 16;

    pub fn table_bytes(rows: usize) -> usize {
        2 * rows * size_of::<Address>()
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Addend {
    pub lifts: Address,
    pub reduced: Address,
    pub members: Address,
    pub stride: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reduce {
    pub prepare: Prepare,
    pub input: Rows,
    pub rows: Address,
    pub adapters: Address,
    pub addend: Addend,
    pub site: u32,
    pub unused: u32,
}

pub struct ReduceStep {
    pub parameters: Reduce,
    /// Matrices in the product.
    pub members: usize,
    /// Whether the operands are bf16.
    pub bf16: bool,
}

impl ReduceStep {
    /// Whether it can do the work of the step before it too.
    pub fn replaces(&self, prepare: &Prepare, bucket: Bucket) -> bool {
        bucket.rows <= FEW_ROWS && bytemuck::bytes_of(&prepare.output) == bytemuck::bytes_of(&self.parameters.input)
    }

    /// Few rows spread their ranks over the chip; many share each load of the weights.
    pub fn launch(&self, replaced: Option<&Prepare>, bucket: Bucket, chip: &Chip) -> Launch {
        let input = self.parameters.input.laid_out(bucket, chip);
        let prepare = Prepare { output: input, ..replaced.copied().unwrap_or_else(Prepare::zeroed) };
        let (threads, items) = Prepare::shares(input.stride());
        let ranks = if bucket.rows <= FEW_ROWS { 1 } else { 1 << (HELD_ITEMS / items).clamp(1, 4).ilog2() };
        let rows = if bucket.rows <= 128 { 1 } else { 8 };
        let kernel = Kernel::new("adapter_reduce")
            .flag("PREPARES", replaced.is_some())
            .define("NORM", prepare.weight != 0)
            .define("THREADS", threads)
            .define("ITEMS", items)
            .define("MEMBERS", self.members)
            .define("BF16_OPERANDS", self.bf16)
            .define("RANKS", ranks)
            .define("ROWS", rows)
            .mirroring::<Update>();
        let blocks = [self.members * USUAL_RANK / ranks, bucket.rows.div_ceil(rows)];
        Launch::new(kernel, Grid { blocks, threads, shared: 0 }, &Reduce { prepare, input, ..self.parameters })
    }
}

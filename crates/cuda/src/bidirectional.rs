//! The launch of `kernels/attend_bidirectional.cu`.

use bytemuck::{Pod, Zeroable};

use crate::batch::Row;
use crate::driver::{Address, Grid};
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};

/// Rows that a warp takes.
const QUERIES: usize = 8;
/// In a tile.
const KEYS: usize = 32;

#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    /// At most [`dalsegno_plan::MAX_HEAD_SIZE`].
    pub size: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct BidirectionalAttention {
    pub input: Rows,
    pub output: Rows,
    pub row: Address,
    pub rows: Address,
    pub bias: Address,
    pub reach: u32,
    pub scale: f32,
    pub radius: u32,
    pub unused: u32,
}

impl BidirectionalAttention {
    pub fn launch(&self, heads: Heads, bucket: Bucket) -> Launch {
        // The largest heads leave shared memory for fewer queries. No sum depends on how many they are.
        let (warps, padded) = (if heads.size <= 256 { 4 } else { 2 }, heads.size.next_multiple_of(8));
        let kernel = Kernel::new("attend_bidirectional")
            .define("HEADS", heads.queries)
            .define("KV_HEADS", heads.keys)
            .define("HEAD_SIZE", heads.size)
            .define("WARPS", warps);
        let rows = warps * QUERIES;
        let shared = (rows * (padded + KEYS) + KEYS * (padded + 4)) * size_of::<f32>();
        let grid = Grid { blocks: [bucket.rows.div_ceil(rows), heads.queries], threads: 32 * warps, shared };
        Launch::new(kernel.mirroring::<Row>(), grid, self)
    }
}

//! Launches of attention over selected blocks of keys (`kernels/selected.cuh`).
//!
//! A few rows spread their KV splits over the chip; many rows merge them as they go. Both give the same bits.

use bytemuck::{Pod, Zeroable};

use crate::attention::{Attention, Geometry, SPLIT_QUERIES};
use crate::batch::Row;
use crate::driver::{Address, Grid};
use crate::kernel::Kernel;
use crate::latent::SPLIT_ROWS;
use crate::launch::{Bucket, Launch, Rows};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SelectedAttention {
    pub attention: Attention,
    pub selection: Rows,
    pub row: Address,
    pub rows: Address,
    pub pool: u32,
    pub most: u32,
    pub block: u32,
    pub kv_splits: u32,
}

impl SelectedAttention {
    pub fn launches(&self, geometry: &Geometry, bucket: Bucket) -> Vec<Launch> {
        let attention = Attention { output: self.attention.output.laid_out(bucket), ..self.attention };
        let launch = |kernel: Kernel, blocks, threads, shared| {
            let kernel = geometry.define(kernel, &attention).mirroring::<Attention>().mirroring::<Row>();
            Launch::new(kernel, Grid { blocks: [blocks, bucket.rows], threads, shared }, &Self { attention, ..*self })
        };
        let (split, kv_heads) = (bucket.rows <= SPLIT_ROWS, geometry.kv.heads);
        let blocks =
            kv_heads * geometry.group.div_ceil(SPLIT_QUERIES) * if split { self.kv_splits as usize } else { 1 };
        let shared = 2 * geometry.kv_split_bytes() + geometry.query_bytes();
        let mut launches = vec![
            launch(Kernel::new("selected_store"), (geometry.heads() + 2 * kv_heads).div_ceil(8), 256, 0),
            launch(Kernel::new("selected_attend").define("SPLIT", split), blocks, 256, shared),
        ];
        launches
            .extend(split.then(|| launch(Kernel::new("selected_merge"), geometry.heads(), geometry.padded() / 2, 0)));
        launches
    }
}

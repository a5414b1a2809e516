//! The steps that a plan is lowered to. A step holds its addresses, and gives its launches for any bucket.

use bytemuck::{Pod, Zeroable};
use dalsegno_plan::{DeltaLayer, HeadOrder, Write};

use crate::attention::{self, Attention, Geometry};
use crate::driver::{Address, Grid};
use crate::gpu::Chip;
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};
use crate::layout::{Format, UNIT_COLUMNS};
use crate::product::ProductStep;
use crate::recurrence::{self, Recurrence};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Embed {
    pub weights: Address,
    pub row: Address,
    pub rows: Address,
    pub output: Rows,
    pub scale: f32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Turns {
    pub frequencies: Address,
    pub row: Address,
    pub rows: Address,
    pub output: Address,
    pub pairs: u32,
    pub magnitude: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Prepare {
    pub input: Rows,
    pub output: Rows,
    pub rows: Address,
    pub source: Address,
    pub weight: Address,
    pub width: f32,
    pub epsilon: f32,
}

pub enum Step {
    Embed(Format, Embed),
    Turns(Turns),
    Prepare(Prepare, Write),
    Product(ProductStep),
    Attend(Geometry, Attention),
    Recur(DeltaLayer, HeadOrder, Recurrence),
    /// A recurrence for its state alone.
    Replay(DeltaLayer, HeadOrder, Recurrence),
}

impl Step {
    pub fn launches(&self, bucket: Bucket, chip: &Chip) -> Vec<Launch> {
        let by_row = |threads| Grid { blocks: [bucket.rows, 1], threads, shared: 0 };
        let launch = match self {
            Self::Embed(format, embed) => {
                let warps = (embed.output.stride() / UNIT_COLUMNS).min(32);
                Launch::new(Kernel::new("embed").define("FORMAT", format.reader()), by_row(32 * warps), embed)
            }
            Self::Turns(turns) => Launch::new(Kernel::new("turns"), by_row(turns.pairs.max(1) as usize), turns),
            Self::Prepare(prepare, write) => {
                // The threads fix the order of the norm's sum, so they follow from the width alone.
                let quads = prepare.input.stride() / 4;
                let threads = quads.min(512);
                let kernel = Kernel::new("prepare")
                    .define("NORM", prepare.weight != 0)
                    .flag("ADD", *write == Write::Add)
                    .define("THREADS", threads)
                    .define("ITEMS", quads.div_ceil(threads));
                Launch::new(
                    kernel,
                    by_row(threads),
                    &Prepare { output: prepare.output.laid_out(bucket, chip), ..*prepare },
                )
            }
            Self::Product(product) => product.launch(bucket, chip),
            Self::Attend(geometry, parameters) => return attention::launches(geometry, parameters, bucket, chip),
            Self::Recur(layer, order, parameters) => {
                return recurrence::launches(layer, *order, parameters, bucket, chip);
            }
            Self::Replay(layer, order, parameters) => {
                let mut launches = recurrence::launches(layer, *order, parameters, bucket, chip);
                launches.truncate(recurrence::STATE_LAUNCHES);
                return launches;
            }
        };
        vec![launch]
    }
}

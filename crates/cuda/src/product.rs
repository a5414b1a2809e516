//! Launches of the matrix products (`kernels/product.cuh`).
//!
//! The number of segments is part of the order of arithmetic, and follows from the weights' shape alone. Everything
//! else here only moves work around.

use bytemuck::{Pod, Zeroable};
use dalsegno_plan::Activation;

use crate::driver::{Address, Grid};
use crate::gpu::Chip;
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};
use crate::layout::{Format, UNIT_COLUMNS};

pub fn knob(name: &str, default: usize) -> usize {
    std::env::var(format!("DS_{name}")).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}

/// Tiles that a block of the `wgmma` kernels takes.
const PATCH_TILES: usize = 8;

/// What becomes of a finished product.
#[derive(Clone, Copy, Debug)]
pub enum Finish {
    Store,
    Add,
    /// The weights are a [`Stack::Gated`](crate::weights::Stack::Gated).
    Gate(Activation),
    /// The output holds the gate's product already.
    GateOutput(Activation),
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Part {
    pub weights: Address,
    pub bias: Address,
    pub tiles: u32,
    pub column: u32,
    pub end: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    parts: [Part; 2],
    input: Rows,
    output: Rows,
    rows: Address,
}

/// A product with one or two packed stacks that take the same operands.
pub struct ProductStep {
    pub parts: Vec<(Format, Part)>,
    pub input: Rows,
    pub output: Rows,
    /// Where the device finds the number of rows.
    pub rows: Address,
    pub finish: Finish,
}

impl ProductStep {
    fn tiles(&self) -> usize {
        self.parts.iter().map(|(_, part)| part.tiles as usize).sum()
    }

    fn units(&self) -> usize {
        self.input.stride() / UNIT_COLUMNS
    }

    /// Enough segments that a single row keeps a large chip busy, each of at least two units.
    fn segments(&self) -> usize {
        let wanted =
            if self.tiles() >= 4096 { 1 } else { 1 << (knob("WARPS", 2048) / self.tiles()).clamp(2, 8).ilog2() };
        wanted.min(self.units() / 2).max(1)
    }

    fn unit_bytes(&self) -> usize {
        self.parts.iter().map(|(format, _)| format.unit_bytes()).max().unwrap_or_default()
    }

    pub fn launch(&self, bucket: Bucket, chip: &Chip) -> Launch {
        let (mut kernel, grid) = if !bucket.is_many(chip) {
            self.few(bucket, chip)
        } else if bucket.rows <= knob("CLUSTER", 64)
            || self.patches(bucket, 8) <= chip.multiprocessors * knob("THIN", 50) / 100
        {
            self.cluster(bucket, chip)
        } else {
            self.many(bucket, chip)
        };
        let mut parts = [Part::zeroed(); 2];
        for (((format, part), to), name) in self.parts.iter().zip(&mut parts).zip(["FORMAT", "SECOND_FORMAT"]) {
            kernel = kernel.define(name, format.reader());
            *to = *part;
        }
        let finish = match self.finish {
            Finish::Store => "STORE",
            Finish::Add => "ADD",
            Finish::Gate(_) => "GATE",
            Finish::GateOutput(_) => "GATE_OUTPUT",
        };
        let input = self.input.laid_out(bucket, chip);
        let parameters = Product { parts, input, output: self.output, rows: self.rows };
        let gelu = matches!(self.finish, Finish::Gate(Activation::Gelu) | Finish::GateOutput(Activation::Gelu));
        Launch::new(
            kernel.define("SEGMENTS", self.segments()).define("FINISH", finish).flag("GELU", gelu),
            grid,
            &parameters,
        )
    }

    fn few(&self, bucket: Bucket, chip: &Chip) -> (Kernel, Grid) {
        const RING_ROW_BYTES: usize = 320;
        let (octets, segments) = (bucket.rows.div_ceil(8).min(4), self.segments());
        let bands = bucket.rows.div_ceil(8 * octets);
        let ring_rows = if bucket.rows <= knob("RING_ROWS", 0) { bucket.rows } else { 0 };
        let stage_bytes = |tiles: usize| tiles * self.unit_bytes() + ring_rows * RING_ROW_BYTES;
        let room = chip.shared * knob("RING", 66) / 100;
        let fits = |tiles: usize, teams: usize| 2 * stage_bytes(tiles) * segments * teams <= room;

        // One block on each multiprocessor, if it can hold its share of the tiles. Blocks that start early go wherever
        // there is room, so each takes more than half of the shared memory to keep them apart.
        let share = self.tiles().div_ceil(chip.multiprocessors);
        let mut single =
            [(1, knob("W1", 16)), (2, 12)].into_iter().filter(|_| octets == 1).filter_map(|(tiles, warps)| {
                let teams = share.div_ceil(tiles);
                (teams * segments <= warps && fits(tiles, teams)).then_some((tiles, teams))
            });
        let (tiles, teams, budget) = match single.next() {
            Some((tiles, teams)) => (tiles, teams, room),
            // Otherwise many small blocks, whose tiles share their activations.
            None => (if fits(2, 1) { 2 } else { 1 }, 1, chip.shared * segments / 16),
        };
        let depth = budget / (stage_bytes(tiles) * segments * teams);
        let stages = depth.min(self.units().div_ceil(segments)).clamp(2, knob("STAGES", 8));
        let warp_bytes = (stages * stage_bytes(tiles)).max(tiles * octets * 32 * 16);
        let kernel = Kernel::new("product_few")
            .define("TILES", tiles)
            .define("TEAMS", teams)
            .define("OCTETS", octets)
            .define("RING_ROWS", ring_rows)
            .define("STAGES", stages)
            .define("WARP_BYTES", warp_bytes);
        let least = if budget == room { chip.shared * knob("LEAST", 51) / 100 } else { 0 };
        let (blocks, warps) = ([self.tiles().div_ceil(tiles * teams), bands], segments * teams);
        (kernel, Grid { blocks, threads: 32 * warps, shared: (warp_bytes * warps).max(least) })
    }

    fn patches(&self, bucket: Bucket, octets: usize) -> usize {
        self.tiles() / PATCH_TILES * bucket.rows.div_ceil(8 * octets)
    }

    /// A kernel of `warpgroup.cuh` with up to `most` stages in `shared` bytes, and the bytes that they take.
    fn staged(&self, name: &'static str, octets: usize, shared: usize, most: usize) -> (Kernel, usize) {
        const BARRIER_BYTES: usize = 16;
        let stage_bytes = (8 * octets * UNIT_COLUMNS * 2 + PATCH_TILES * self.unit_bytes()).next_multiple_of(1024);
        let stages = (shared / (stage_bytes + BARRIER_BYTES)).min(most).max(2);
        let kernel = Kernel::new(name).define("OCTETS", octets).define("STAGES", stages);
        (kernel.define("STAGE_BYTES", stage_bytes), stages * (stage_bytes + BARRIER_BYTES))
    }

    fn cluster(&self, bucket: Bucket, chip: &Chip) -> (Kernel, Grid) {
        let (octets, segments) = (bucket.rows.div_ceil(8).min(8), self.segments());
        let resident = if octets <= 4 { knob("RESIDENT", 3) } else { 2 };
        let most = self.units().div_ceil(segments).min(knob("STAGES", 8));
        let (kernel, shared) = self.staged("product_cluster", octets, chip.shared / resident - 1024, most);
        let blocks = [self.tiles() / PATCH_TILES * segments, bucket.rows.div_ceil(8 * octets)];
        (kernel.define("RESIDENT", resident), Grid { blocks, threads: 288, shared })
    }

    fn many(&self, bucket: Bucket, chip: &Chip) -> (Kernel, Grid) {
        let octets = if bucket.rows <= 64 || self.patches(bucket, 8) <= chip.multiprocessors { 8 } else { 16 };
        let (kernel, shared) = self.staged("product_many", octets, chip.shared, 8);
        (kernel, Grid { blocks: [self.patches(bucket, octets).min(chip.multiprocessors), 1], threads: 384, shared })
    }
}

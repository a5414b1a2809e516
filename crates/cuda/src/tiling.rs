//! Chooses how `matmul_tiled` cuts a matmul, from the card's multiprocessors and shared memory. No cut changes a bit.

use crate::driver::Grid;
use crate::gpu::Chip;
use crate::kernel::Kernel;
use crate::layout::{Format, TILE_ROWS, UNIT_COLUMNS};

/// Room for the sums that blocks of split K leave for each other, and for their counts of arrivals.
pub const SPLIT_SUM_BYTES: usize = 16 << 20;
pub const SPLIT_COUNT_BYTES: usize = SPLIT_SUM_BYTES / (2 * TILE_ROWS * 16);
/// Shared memory that the driver keeps for each block.
const RESERVED_SHARED: usize = 1 << 10;
const MOST_STAGES: usize = 6;
/// Warps that have the registers to share a multiprocessor. Twice as many do if each has few sums.
const RESIDENT_WARPS: usize = 8;

/// A matmul's sizes.
pub struct Problem {
    pub formats: Vec<Format>,
    /// What their codebooks take of a block's shared memory.
    pub codebook_bytes: usize,
    pub tiles: usize,
    pub units: usize,
    pub k_splits: usize,
    /// The most rows, or slots of experts.
    pub rows: usize,
}

/// A block's warps, `across` by `down`, which each take so many tiles and octets of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    tiles: usize,
    octets: usize,
    across: usize,
    down: usize,
    split_k: bool,
}

impl Tiling {
    /// The wide and the narrow block tile of `rows` rows.
    fn of_height(rows: usize, split_k: bool) -> [Self; 2] {
        let (octets, down) = (rows.min(64) / 8, rows.div_ceil(64));
        let (tiles, across) = if rows == 64 { (1, 8) } else { (2, 4) };
        [(tiles, across), (1, 4)].map(|(tiles, across)| Self { tiles, octets, across, down, split_k })
    }

    /// The one that should take the least time.
    pub fn choose(problem: &Problem, chip: &Chip) -> Self {
        let heights =
            [128, 64, 32, 16].into_iter().filter(|&rows| rows <= problem.rows && rows >= problem.rows.min(64));
        let all = heights.flat_map(|rows| [false, true].map(|split_k| Self::of_height(rows, split_k))).flatten();
        let fitting = all.filter(|tiling| tiling.fits(problem, chip));
        fitting.min_by_key(|tiling| tiling.cost(problem, chip)).expect("a narrow block tile fits every card")
    }

    /// The one for experts, whose M tiles set the height.
    pub fn of_m_tiles(rows: usize, problem: &Problem, chip: &Chip) -> Self {
        let [wide, narrow] = Self::of_height(rows, false);
        if wide.fits(problem, chip) { wide } else { narrow }
    }

    fn tiles_per_block(self) -> usize {
        self.tiles * self.across
    }

    fn rows_per_block(self) -> usize {
        8 * self.octets * self.down
    }

    /// Block tiles, or their K splits if K is split.
    fn items(self, problem: &Problem) -> usize {
        let block_tiles = problem.tiles / self.tiles_per_block() * problem.rows.div_ceil(self.rows_per_block());
        if self.split_k { block_tiles * problem.k_splits } else { block_tiles }
    }

    /// A stage holds a unit of quantized weights or half a unit of floats, with the activations that they meet.
    fn stage_bytes(self, problem: &Problem) -> usize {
        let bytes = |format: &Format| {
            let unit = self.rows_per_block() * UNIT_COLUMNS * 2 + self.tiles_per_block() * format.unit_bytes();
            (if format.is_quantized() { unit } else { unit / 2 }).next_multiple_of(128)
        };
        problem.formats.iter().map(bytes).max().unwrap_or_default()
    }

    fn fits(self, problem: &Problem, chip: &Chip) -> bool {
        let sums = self.items(problem) * self.tiles_per_block() * TILE_ROWS * self.rows_per_block() * size_of::<f32>();
        let may_split = problem.k_splits > 1 && self.down == 1 && sums <= SPLIT_SUM_BYTES;
        2 * self.stage_bytes(problem) + problem.codebook_bytes <= chip.shared && (may_split || !self.split_k)
    }

    /// The time of the busiest multiprocessor, in a unit of its own. The constants were fitted to timings of the kernel.
    fn cost(self, problem: &Problem, chip: &Chip) -> usize {
        // Unpacking a tile costs as much as multiplying it by so many rows, and copying the rows as a tile does.
        const UNPACKING_ROWS: usize = 32;
        // Starting and ending an item cost as much as a few units, and more if its sums pass through memory.
        let units = if self.split_k {
            problem.units.div_ceil(problem.k_splits) + self.tiles_per_block() * 3 / 4
        } else {
            problem.units + 2
        };
        let (rounds, warps) = (self.items(problem).div_ceil(chip.multiprocessors), self.across * self.down);
        // A multiprocessor with too few warps waits for them much of the time.
        let slowdown = if rounds * warps < RESIDENT_WARPS { 3 } else { 2 };
        rounds * units * (self.tiles_per_block() + 1) * (self.rows_per_block() + UNPACKING_ROWS) * slowdown
    }

    pub fn launch(self, problem: &Problem, chip: &Chip) -> (Kernel, Grid) {
        let (stage, warps) = (self.stage_bytes(problem), self.across * self.down);
        let (whole, beside_ring) = (chip.shared + RESERVED_SHARED, RESERVED_SHARED + problem.codebook_bytes);
        // A K split is short, and gains more from a deep ring than from one more block beside it.
        let most_warps =
            if self.tiles * self.octets <= 4 && !self.split_k { 2 * RESIDENT_WARPS } else { RESIDENT_WARPS };
        let resident = (whole / (2 * stage + beside_ring)).min(most_warps / warps);
        let shared = (whole / resident - beside_ring).min(MOST_STAGES * stage);
        let kernel = Kernel::new("matmul_tiled")
            .define("TILES", self.tiles)
            .define("OCTETS", self.octets)
            .define("ACROSS", self.across)
            .define("DOWN", self.down)
            .define("SHARED", shared)
            .define("SPLIT_K", self.split_k)
            .define("ONE_M_TILE", problem.rows <= self.rows_per_block());
        let items = self.items(problem);
        let blocks = if self.split_k { items } else { items.min(resident * chip.multiprocessors) };
        (kernel, Grid { blocks: [blocks, 1], threads: 32 * warps, shared })
    }
}

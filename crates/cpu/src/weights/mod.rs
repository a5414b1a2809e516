//! A plan's matrices, repacked so that a vector lane is an output.
//!
//! Eight consecutive rows of a matrix form a *panel*, which is stored in the order of K. Four consecutive panels
//! form a *N tile*, the unit of work. The last N tile is padded. [`Order`] says where an N tile's panels lie.
//!
//! A panel is a run of *units*. A float panel has one for each K, which is a vector. An FP8 panel has one for each
//! group: a vector of f32 scales, then a vector of codes for each K. [`Layout`] describes a quantized one, and
//! [`IndexedLayout`] one under a codebook.

mod file;
mod indexed;
mod layout;
mod paging;
mod repack;

use std::ops::Range;
use std::sync::OnceLock;

use dalsegno_plan::reference::BLOCK;
use dalsegno_plan::{BackendError, Encoding, Matrix, MatrixId, Op, Plan, ReadError, Rows};
use file::ExpertFile;
pub use file::{experts_file, note_experts_source, orphaned_experts};
pub use indexed::{BLOCK_OCTETS, IndexedLayout, OCTETS, SHEET, VECTOR, nibble_of};
pub use layout::{Layout, place, planes};
use memmap2::MmapMut;
use paging::Pager;
pub use paging::Paging;
use repack::Panels;

use crate::machine;
use crate::pool::{Disjoint, Pool};
use crate::simd::{LANES, LINE};

/// Panels in an N tile.
pub const PANELS: usize = 4;
/// Outputs in an N tile.
pub const N_TILE: usize = PANELS * LANES;

/// Keeps streams whose length is a power of two out of each other's cache sets.
const STREAM_GAP: usize = 17 * LINE;

pub const fn fp8_unit_bytes(group: usize) -> usize {
    LANES * (size_of::<f32>() + group)
}

/// How a matrix lies in memory, for a thread that works through consecutive N tiles. It changes no result.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// As four streams, the nth holding the nth panel of every N tile.
    Apart,
    /// As one stream, in which an N tile's panels take turns, a unit each.
    Woven,
}

pub struct Weights {
    /// One mapping, so that small matrices lie on huge pages too.
    memory: MmapMut,
    /// The routed experts, if they are not in that memory.
    pager: Option<Pager>,
    matrices: Vec<Packed>,
}

/// The shape and place of one matrix.
#[derive(Clone, Copy)]
pub struct Packed {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
    /// Its index in the experts' file, if `start` counts from the start of that.
    paged: Option<usize>,
    start: usize,
    order: Order,
    unit_bytes: usize,
    panel_bytes: usize,
}

/// The panels of one N tile: unit `u` of panel `n` is at `n * stride + u * pitch` in `bytes`.
#[derive(Clone, Copy)]
pub struct NTile<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
    pub pitch: usize,
}

impl NTile<'_> {
    pub fn order(&self) -> Order {
        if self.stride < self.pitch { Order::Woven } else { Order::Apart }
    }

    /// Whether each panel has exactly so many units of this size.
    pub fn holds(&self, units: usize, unit_bytes: usize) -> bool {
        self.bytes.len() == (PANELS - 1) * self.stride + (units - 1) * self.pitch + unit_bytes
    }
}

impl Packed {
    fn new(matrix: &Matrix, order: Order) -> Self {
        let (unit_columns, unit_bytes) = match &matrix.encoding {
            Encoding::Float(float) => (1, LANES * float.size()),
            Encoding::Fp8 { group } => (*group, fp8_unit_bytes(*group)),
            Encoding::Indexed(codebook) => (codebook.geometry().block, IndexedLayout::new(*codebook).unit_bytes),
            Encoding::Quantized(scheme) => {
                let layout = Layout::new(scheme);
                (layout.blocks * BLOCK, layout.unit_bytes())
            }
        };
        Self {
            rows: matrix.rows,
            columns: matrix.columns,
            encoding: matrix.encoding,
            paged: None,
            start: 0,
            order,
            unit_bytes,
            panel_bytes: matrix.columns / unit_columns * unit_bytes,
        }
    }

    pub fn n_tiles(&self) -> usize {
        self.rows.div_ceil(N_TILE)
    }

    fn stream_bytes(&self) -> usize {
        self.n_tiles().saturating_mul(self.panel_bytes).saturating_add(STREAM_GAP) / LINE * LINE
    }

    fn bytes(&self) -> usize {
        self.stream_bytes().saturating_mul(PANELS)
    }

    fn extent(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.bytes())
    }

    /// The bytes from a panel to the next of its N tile, from a unit to the next of its panel, and between N tiles.
    fn spacing(&self) -> (usize, usize, usize) {
        match self.order {
            Order::Apart => (self.stream_bytes(), self.unit_bytes, self.panel_bytes),
            Order::Woven => (self.unit_bytes, PANELS * self.unit_bytes, PANELS * self.panel_bytes),
        }
    }

    /// From the first to the last byte of the panel that holds `row`.
    fn panel_of(&self, row: usize) -> Range<usize> {
        let (stride, pitch, n_tile_bytes) = self.spacing();
        let start = self.start + row / LANES % PANELS * stride + row / N_TILE * n_tile_bytes;
        start..start + n_tile_bytes - pitch + self.unit_bytes
    }

    /// Reads and repacks the N tile from row `first`. `rows` is scratch.
    ///
    /// # Safety
    /// Nothing else may use that N tile of `memory` meanwhile.
    unsafe fn fill_n_tile(
        &self,
        source: &Matrix,
        first: usize,
        rows: &mut Rows,
        memory: &Disjoint<'_, u8>,
    ) -> Result<(), ReadError> {
        source.source.read(first..self.rows.min(first + N_TILE), rows)?;
        let (_, pitch, n_tile_bytes) = self.spacing();
        // SAFETY: the N tile's parts of the streams do not overlap, and belong to it alone.
        let part = |stream| unsafe { memory.part(self.panel_of(first + stream * LANES).start, n_tile_bytes) };
        let streams = (0..PANELS * self.unit_bytes / pitch).map(part).collect();
        repack::pack(rows, &self.encoding, self.columns, Panels { streams, unit_bytes: self.unit_bytes, pitch });
        Ok(())
    }
}

/// Gives every matrix its place: in the file if it is a routed expert's of `paged`, and otherwise in memory, in this
/// order. The file is the same on every processor, and both orders take the same room.
fn arrange(sources: &[Matrix], paged: Option<&Plan>, order: Order) -> Vec<Packed> {
    let mut matrices: Vec<Packed> = sources.iter().map(|matrix| Packed::new(matrix, order)).collect();
    let mut is_paged = vec![false; matrices.len()];
    for op in paged.iter().flat_map(|plan| plan.ops()) {
        if let Op::Experts(op) = op {
            for id in op.routed.iter().flat_map(|it| it.matrices()) {
                is_paged[id.0] = true;
            }
        }
    }
    let (mut ends, mut indices) = ([0, file::HEADER_BYTES], 0..);
    for (packed, is_paged) in matrices.iter_mut().zip(is_paged) {
        if is_paged {
            (packed.paged, packed.order) = (indices.next(), Order::Apart);
        }
        packed.start = ends[usize::from(is_paged)];
        ends[usize::from(is_paged)] = packed.extent().end;
    }
    matrices
}

impl Weights {
    /// The memory that [`Self::load`] will take, given [`Paging::resident`].
    pub fn bytes(plan: &Plan, resident: Option<usize>) -> usize {
        let (paged, kept): (Vec<_>, Vec<_>) = arrange(&plan.matrices, resident.and(Some(plan)), Order::Apart)
            .into_iter()
            .partition(|it| it.paged.is_some());
        let slots = Pager::bytes(&Vec::from_iter(paged.iter().map(Packed::bytes)), resident.unwrap_or(0));
        kept.iter().map(Packed::bytes).fold(slots, usize::saturating_add)
    }

    /// Reads and repacks every matrix, an N tile at a time on each thread.
    pub fn load(plan: &Plan, paging: Option<&Paging>, order: Order, pool: &mut Pool) -> Result<Self, BackendError> {
        let matrices = arrange(&plan.matrices, paging.and(Some(plan)), order);
        let paged = || plan.matrices.iter().zip(&matrices).filter(|(_, packed)| packed.paged.is_some());
        let pager = match paging.filter(|_| paged().next().is_some()) {
            Some(paging) => {
                let contents = paged().map(|(source, packed)| (source.clone(), *packed)).collect();
                let file = ExpertFile::open(paging, &plan.provenance, contents, pool)?;
                Some(Pager::new(file, paged().map(|(_, packed)| packed.bytes()).collect(), paging.resident)?)
            }
            None => None,
        };
        Self::fill(&plan.matrices, matrices, pager, pool)
    }

    /// Loads matrices of which none is paged.
    pub fn load_whole(sources: &[Matrix], pool: &mut Pool) -> Result<Self, BackendError> {
        Self::fill(sources, arrange(sources, None, Order::Apart), None, pool)
    }

    fn fill(
        sources: &[Matrix],
        matrices: Vec<Packed>,
        pager: Option<Pager>,
        pool: &mut Pool,
    ) -> Result<Self, BackendError> {
        let kept = || sources.iter().zip(&matrices).filter(|(_, packed)| packed.paged.is_none());
        let mut memory = machine::map(kept().next_back().map_or(0, |(_, last)| last.extent().end))?;
        let n_tiles: Vec<_> =
            kept().flat_map(|both| (0..both.1.rows).step_by(N_TILE).map(move |first| (both, first))).collect();

        let (panels, failure) = (Disjoint::new(&mut memory), OnceLock::new());
        pool.run(n_tiles.len(), &|range| {
            let mut rows = Rows::default();
            for &((source, packed), first) in n_tiles[range].iter().take_while(|_| failure.get().is_none()) {
                // SAFETY: each N tile is in one range only.
                if let Err(error) = unsafe { packed.fill_n_tile(source, first, &mut rows, &panels) } {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(Self { memory, pager, matrices }), |error| Err(error.into()))
    }

    /// Makes ready as many of these sets of matrices, from the first, as may be in memory together. That is at least
    /// one, and all unless experts are paged.
    ///
    /// # Safety
    /// No [`NTile`] may be alive.
    pub unsafe fn admit(&self, sets: &[Vec<MatrixId>], pool: &mut Pool) -> Result<usize, ReadError> {
        let Some(pager) = &self.pager else { return Ok(sets.len()) };
        let paged = sets.iter().map(|set| set.iter().filter_map(|&id| self.matrix(id).paged).collect());
        // SAFETY: N tiles are the only views of the pager's memory.
        unsafe { pager.admit(paged, pool) }
    }

    pub fn matrix(&self, id: MatrixId) -> &Packed {
        &self.matrices[id.0]
    }

    pub fn n_tile(&self, matrix: &Packed, n_tile: usize) -> NTile<'_> {
        let (stride, pitch, _) = matrix.spacing();
        let memory = match (&self.pager, matrix.paged) {
            (Some(pager), Some(index)) => pager.matrix(index),
            _ => &self.memory[matrix.start..],
        };
        let first = matrix.panel_of(n_tile * N_TILE);
        let bytes = &memory[first.start - matrix.start..][..first.len() + (PANELS - 1) * stride];
        NTile { bytes, stride, pitch }
    }

    /// The values of one row, as an embedding needs them.
    pub fn row(&self, id: MatrixId, row: usize) -> Vec<f32> {
        let matrix = self.matrix(id);
        let ((_, pitch, _), lane) = (matrix.spacing(), row % LANES);
        let units = self.memory[matrix.panel_of(row)].chunks(pitch);
        if let Encoding::Float(float) = matrix.encoding {
            return units.map(|column| float.read(&column[lane * float.size()..])).collect();
        }
        let mut panel = Vec::with_capacity(matrix.panel_bytes);
        units.for_each(|unit| panel.extend_from_slice(&unit[..matrix.unit_bytes]));
        repack::unpack(&panel, &matrix.encoding, matrix.columns, lane).values(&matrix.encoding)
    }
}

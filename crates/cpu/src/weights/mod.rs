//! A plan's matrices, repacked so that a vector lane is an output.
//!
//! Eight consecutive rows of a matrix form a *panel*, which is stored in the order of K. Four consecutive panels
//! form a *strip*, the unit of work. A matrix is stored as four streams, the nth holding the nth panel of every strip,
//! so that a thread that works through consecutive strips reads four long runs of memory. The last strip is padded.
//!
//! A float panel is one vector for each K. An FP8 panel is a unit for each group: a vector of f32 scales, then a vector
//! of codes for each K. [`Layout`] describes a quantized one.

mod file;
mod layout;
mod paging;
mod repack;

use std::ops::Range;
use std::sync::OnceLock;

use dalsegno_plan::{BackendError, Encoding, Matrix, MatrixId, Op, Plan, ReadError, Rows};
pub use layout::{Layout, place, planes};
use memmap2::MmapMut;
use paging::Pager;
pub use paging::Paging;

use crate::machine;
use crate::pool::{Disjoint, Pool};
use crate::simd::{LANES, LINE};

/// Panels in a strip.
pub const PANELS: usize = 4;
/// Outputs in a strip.
pub const STRIP: usize = PANELS * LANES;

/// Keeps streams whose length is a power of two out of each other's cache sets.
const STREAM_GAP: usize = 17 * LINE;

pub const fn fp8_unit_bytes(group: usize) -> usize {
    LANES * (size_of::<f32>() + group)
}

pub struct Weights {
    /// One mapping, so that small matrices lie on huge pages too.
    memory: MmapMut,
    /// The routed experts, if they are not in that memory.
    pager: Option<Pager>,
    matrices: Vec<Packed>,
}

/// The shape and place of one matrix.
pub struct Packed {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
    /// Whether `start` counts from the start of the experts' file.
    is_paged: bool,
    start: usize,
    panel_bytes: usize,
}

/// The panels of one strip: the nth is at `n * stride` in `bytes`, whole.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl Packed {
    fn new(matrix: &Matrix) -> Self {
        let panel_bytes = match &matrix.encoding {
            Encoding::Float(float) => matrix.columns * LANES * float.size(),
            Encoding::Fp8 { group } => matrix.columns / group * fp8_unit_bytes(*group),
            Encoding::Quantized(scheme) => Layout::new(scheme).panel_bytes(matrix.columns),
        };
        Self {
            rows: matrix.rows,
            columns: matrix.columns,
            encoding: matrix.encoding,
            is_paged: false,
            start: 0,
            panel_bytes,
        }
    }

    pub fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    fn stream_bytes(&self) -> usize {
        self.strips().saturating_mul(self.panel_bytes).saturating_add(STREAM_GAP) / LINE * LINE
    }

    fn bytes(&self) -> usize {
        self.stream_bytes().saturating_mul(PANELS)
    }

    fn extent(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.bytes())
    }

    /// Where the panel that holds `row` starts.
    fn panel_of(&self, row: usize) -> usize {
        self.start + row / LANES % PANELS * self.stream_bytes() + row / STRIP * self.panel_bytes
    }

    /// Reads and repacks the strip from row `first`. `rows` is scratch.
    ///
    /// # Safety
    /// Nothing else may use that strip of `memory` meanwhile.
    unsafe fn fill_strip(
        &self,
        source: &Matrix,
        first: usize,
        rows: &mut Rows,
        memory: &Disjoint<'_, u8>,
    ) -> Result<(), ReadError> {
        source.source.read(first..self.rows.min(first + STRIP), rows)?;
        // SAFETY: panels do not overlap, and each belongs to one strip.
        let panel = |panel| unsafe { memory.part(self.panel_of(first + panel * LANES), self.panel_bytes) };
        repack::pack(rows, &self.encoding, self.columns, std::array::from_fn(panel));
        Ok(())
    }
}

/// Gives every matrix its place: in the file if it is a routed expert's of `paged`, and otherwise in memory.
fn arrange(sources: &[Matrix], paged: Option<&Plan>) -> Vec<Packed> {
    let mut matrices: Vec<Packed> = sources.iter().map(Packed::new).collect();
    for op in paged.iter().flat_map(|plan| plan.trunk.iter().chain(plan.prediction.iter().flat_map(|it| &it.trunk))) {
        if let Op::Experts(op) = op {
            op.routed.iter().flat_map(|it| [it.gate, it.up, it.down]).for_each(|id| matrices[id.0].is_paged = true);
        }
    }
    let mut ends = [0, file::HEADER_BYTES];
    for packed in &mut matrices {
        packed.start = ends[usize::from(packed.is_paged)];
        ends[usize::from(packed.is_paged)] = packed.extent().end;
    }
    matrices
}

impl Weights {
    /// The memory that [`Self::load`] will take, given [`Paging::resident`].
    pub fn bytes(plan: &Plan, resident: Option<usize>) -> usize {
        let (paged, kept): (Vec<_>, Vec<_>) =
            arrange(&plan.matrices, resident.and(Some(plan))).into_iter().partition(|it| it.is_paged);
        let sum = |matrices: &[Packed]| matrices.iter().map(Packed::bytes).fold(0, usize::saturating_add);
        // A gate and an up matrix are used together.
        let least = paged.iter().map(Packed::bytes).max().unwrap_or(0).saturating_mul(2);
        sum(&kept).saturating_add(resident.unwrap_or(0).max(least).min(sum(&paged)))
    }

    /// Reads and repacks every matrix, a strip at a time on each thread.
    pub fn load(plan: &Plan, paging: Option<&Paging>, pool: &mut Pool) -> Result<Self, BackendError> {
        let matrices = arrange(&plan.matrices, paging.and(Some(plan)));
        let pager = match paging.filter(|_| matrices.iter().any(|it| it.is_paged)) {
            Some(paging) => Some(Pager::new(file::map(&paging.folder, plan, &matrices, pool)?, paging.resident)),
            None => None,
        };
        Self::fill(&plan.matrices, matrices, pager, pool)
    }

    /// The memory that [`Self::load_whole`] will take.
    pub fn whole_bytes(sources: &[Matrix]) -> usize {
        arrange(sources, None).last().map_or(0, |last| last.extent().end)
    }

    /// Loads matrices of which none is paged.
    pub fn load_whole(sources: &[Matrix], pool: &mut Pool) -> Result<Self, BackendError> {
        Self::fill(sources, arrange(sources, None), None, pool)
    }

    fn fill(
        sources: &[Matrix],
        matrices: Vec<Packed>,
        pager: Option<Pager>,
        pool: &mut Pool,
    ) -> Result<Self, BackendError> {
        let kept = || sources.iter().zip(&matrices).filter(|(_, packed)| !packed.is_paged);
        let mut memory = machine::map(kept().next_back().map_or(0, |(_, last)| last.extent().end))?;
        let strips: Vec<_> =
            kept().flat_map(|both| (0..both.1.rows).step_by(STRIP).map(move |first| (both, first))).collect();

        let (panels, failure) = (Disjoint::new(&mut memory), OnceLock::new());
        pool.run(strips.len(), &|range| {
            let mut rows = Rows::default();
            for &((source, packed), first) in strips[range].iter().take_while(|_| failure.get().is_none()) {
                // SAFETY: each strip is in one range only.
                if let Err(error) = unsafe { packed.fill_strip(source, first, &mut rows, &panels) } {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(Self { memory, pager, matrices }), |error| Err(error.into()))
    }

    /// Makes ready as many of these sets of matrices, from the first, as may be in memory together. That is at least
    /// one, and all unless experts are paged.
    pub fn admit<const N: usize>(&self, sets: &[[MatrixId; N]]) -> usize {
        let Some(pager) = &self.pager else { return sets.len() };
        let extents = |set: &[MatrixId; N]| {
            set.map(|id| self.matrix(id)).into_iter().filter(|it| it.is_paged).map(Packed::extent)
        };
        let totals = sets.iter().scan(0, |total, set| {
            *total += extents(set).map(|extent| extent.len()).sum::<usize>();
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= pager.budget).count().max(1);
        pager.admit(sets[..count].iter().flat_map(extents));
        count
    }

    pub fn matrix(&self, id: MatrixId) -> &Packed {
        &self.matrices[id.0]
    }

    pub fn strip(&self, matrix: &Packed, strip: usize) -> Strip<'_> {
        let stride = matrix.stream_bytes();
        let memory: &[u8] = self.pager.as_ref().filter(|_| matrix.is_paged).map_or(&self.memory, |pager| &pager.map);
        let bytes = &memory[matrix.panel_of(strip * STRIP)..][..(PANELS - 1) * stride + matrix.panel_bytes];
        Strip { bytes, stride }
    }

    /// The values of one row, as an embedding needs them.
    pub fn row(&self, id: MatrixId, row: usize) -> Vec<f32> {
        let matrix = self.matrix(id);
        let panel = &self.memory[matrix.panel_of(row)..][..matrix.panel_bytes];
        repack::unpack(panel, &matrix.encoding, matrix.columns, row % LANES).values(&matrix.encoding)
    }
}

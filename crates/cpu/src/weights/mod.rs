//! A plan's matrices, repacked so that a vector lane is an output.
//!
//! Eight consecutive rows of a matrix form a *panel*, which is stored in the order of K. Four consecutive panels
//! form a *strip*, the unit of work. A matrix is stored as four streams, the nth holding the nth panel of every strip,
//! so that a thread that works through consecutive strips reads four long runs of memory. The last strip is padded.
//!
//! A float panel is one vector for each K. [`Layout`] describes a quantized one.

mod layout;
mod repack;

use std::sync::OnceLock;

use dalsegno_plan::{BackendError, Encoding, Matrix, MatrixId, Rows};
pub use layout::{Layout, place, planes};
use memmap2::MmapMut;

use crate::machine;
use crate::pool::{Disjoint, Pool};
use crate::simd::{LANES, LINE};

/// Panels in a strip.
pub const PANELS: usize = 4;
/// Outputs in a strip.
pub const STRIP: usize = PANELS * LANES;

/// Keeps streams whose length is a power of two out of each other's cache sets.
const STREAM_GAP: usize = 17 * LINE;

pub struct Weights {
    /// One mapping, so that small matrices lie on huge pages too.
    memory: MmapMut,
    matrices: Vec<Packed>,
}

/// The shape and place of one matrix.
pub struct Packed {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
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
    fn new(matrix: &Matrix, start: usize) -> Self {
        let panel_bytes = match &matrix.encoding {
            Encoding::Float(float) => matrix.columns * LANES * float.size(),
            Encoding::Quantized(scheme) => Layout::new(scheme).panel_bytes(matrix.columns),
        };
        Self { rows: matrix.rows, columns: matrix.columns, encoding: matrix.encoding, start, panel_bytes }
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

    /// Where the panel that holds `row` starts.
    fn panel_of(&self, row: usize) -> usize {
        self.start + row / LANES % PANELS * self.stream_bytes() + row / STRIP * self.panel_bytes
    }
}

impl Weights {
    /// The memory that [`Self::load`] will take.
    pub fn bytes(matrices: &[Matrix]) -> usize {
        matrices.iter().fold(0, |bytes, matrix| bytes.saturating_add(Packed::new(matrix, 0).bytes()))
    }

    /// Reads and repacks every matrix, a strip at a time on each thread.
    pub fn load(sources: &[Matrix], pool: &mut Pool) -> Result<Self, BackendError> {
        let mut memory = machine::map(Self::bytes(sources))?;
        let (mut matrices, mut strips, mut start) = (Vec::new(), Vec::new(), 0);
        for (index, source) in sources.iter().enumerate() {
            let packed = Packed::new(source, start);
            start += packed.bytes();
            strips.extend((0..packed.rows).step_by(STRIP).map(|first| (index, first)));
            matrices.push(packed);
        }

        let (panels, failure) = (Disjoint::new(&mut memory), OnceLock::new());
        pool.run(strips.len(), &|range| {
            let mut rows = Rows::default();
            for &(index, first) in strips[range].iter().take_while(|_| failure.get().is_none()) {
                let packed = &matrices[index];
                if let Err(error) = sources[index].source.read(first..packed.rows.min(first + STRIP), &mut rows) {
                    failure.get_or_init(|| error);
                    return;
                }
                // SAFETY: panels do not overlap, and each belongs to one strip.
                let panel = |panel| unsafe { panels.part(packed.panel_of(first + panel * LANES), packed.panel_bytes) };
                repack::pack(&rows, &packed.encoding, packed.columns, std::array::from_fn(panel));
            }
        });
        failure.into_inner().map_or(Ok(Self { memory, matrices }), |error| Err(error.into()))
    }

    pub fn matrix(&self, id: MatrixId) -> &Packed {
        &self.matrices[id.0]
    }

    pub fn strip(&self, matrix: &Packed, strip: usize) -> Strip<'_> {
        let stride = matrix.stream_bytes();
        let bytes = &self.memory[matrix.panel_of(strip * STRIP)..][..(PANELS - 1) * stride + matrix.panel_bytes];
        Strip { bytes, stride }
    }

    /// The values of one row, as an embedding needs them.
    pub fn row(&self, id: MatrixId, row: usize) -> Vec<f32> {
        let matrix = self.matrix(id);
        let panel = &self.memory[matrix.panel_of(row)..][..matrix.panel_bytes];
        repack::unpack(panel, &matrix.encoding, matrix.columns, row % LANES).values(&matrix.encoding)
    }
}

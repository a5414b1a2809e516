//! Models that are larger than the card. The overflow lies in pinned host memory, and the card still computes everything.
//!
//! An offloaded matmul finds its weights through a table of *locations* on the card. A location is either a copy in the
//! [`WeightCache`], or a staging buffer that is filled just before the matmul runs. The kernels and their order are
//! those of a resident run, so the bits are too.
//!
//! - `placement` decides which matrices are offloaded.
//! - `pinning` finds how much of them the host can pin.
//! - `cache` keeps copies in the memory that pages leave, and gives them up as pages need it.
//! - `streamer` fills the staging buffers on a second stream, ahead of the matmuls that read them.
//! - `experts` serves small batches, whose routers choose few experts: kernels fetch the misses, and evict by LRU.

mod cache;
mod experts;
mod pinning;
mod placement;
mod streamer;

pub use cache::WeightCache;
pub use experts::ExpertLayer;
pub use pinning::{cannot_pin, pin_limit};
pub use placement::{Offload, OffloadCount};
pub use streamer::Streamer;

use crate::driver::{Address, Result};
use crate::weights::Stack;

/// Staging buffers for dense matmuls: one is filled while the other is read.
const DENSE_BUFFERS: usize = 2;
/// The most matmuls that an expert has, each with a staging buffer for a whole layer.
const EXPERT_BUFFERS: usize = 3;
const BUFFERS: usize = DENSE_BUFFERS + EXPERT_BUFFERS;

/// What an offloaded matmul multiplies by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The table of embeddings. A batch needs few of its rows, so they are read where they lie.
    Embedding,
    Dense,
    /// One of the matrices of each of a layer's experts, with its place among them.
    Experts(usize),
}

/// The weights of one offloaded matmul.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    pub role: Role,
    /// From the start of the host memory.
    pub offset: usize,
    /// Its experts, or one, and the bytes of each.
    pub count: usize,
    pub bytes: usize,
    /// The number of its first location.
    pub location: usize,
}

/// Where a program's offloaded weights lie.
#[derive(Default)]
pub struct HostLayout {
    /// Where the card finds the host memory, once that is pinned.
    pub address: Address,
    pub bytes: usize,
    /// Each with its offset.
    pub stacks: Vec<(Stack, usize)>,
    /// In the order of their matmuls.
    pub weights: Vec<Weights>,
    pub layers: Vec<ExpertLayer>,
    /// The table of locations.
    pub locations: Address,
    staging: [Address; BUFFERS],
    /// What `experts_evict` leaves: its list of misses, and its counts.
    misses: Address,
    counts: Address,
}

impl HostLayout {
    /// Adds a matmul's weights, which are `count` runs of stacks, each stack with its bytes. Returns their index.
    pub fn add(&mut self, role: Role, count: usize, stacks: impl IntoIterator<Item = (Stack, usize)>) -> usize {
        let offset = self.bytes;
        for (stack, bytes) in stacks {
            self.stacks.push((stack, self.bytes));
            self.bytes += bytes;
        }
        let weights =
            Weights { role, offset, count, bytes: (self.bytes - offset) / count, location: self.location_count() };
        self.weights.push(weights);
        self.weights.len() - 1
    }

    /// The index of a table of embeddings that has been added.
    pub fn embedding(&self, table: &Stack) -> Option<usize> {
        let is_table = |weights: &Weights| self.stacks.contains(&(table.clone(), weights.offset));
        self.weights.iter().position(|weights| weights.role == Role::Embedding && is_table(weights))
    }

    /// Allocates the staging buffers, once all weights are added.
    pub fn finish(&mut self, allocate: &mut dyn FnMut(usize) -> Result<Address>) -> Result<()> {
        for buffer in 0..BUFFERS {
            let role = buffer.checked_sub(DENSE_BUFFERS).map_or(Role::Dense, Role::Experts);
            if let Some(bytes) = self.with_role(role).map(|weights| weights.count * weights.bytes).max() {
                self.staging[buffer] = allocate(bytes)?;
            }
        }
        if let Some(experts) = self.layers.iter().map(|layer| layer.mixture.experts).max() {
            self.misses = allocate((1 + experts) * size_of::<u32>())?;
            self.counts = allocate(2 * size_of::<u64>())?;
        }
        Ok(())
    }

    /// Where the card finds the locations of the weights at `index`.
    pub fn locations_of(&self, index: usize) -> Address {
        self.locations + (self.weights[index].location * size_of::<Address>()) as Address
    }

    fn location_count(&self) -> usize {
        self.weights.last().map_or(0, |last| last.location + last.count)
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Weights> {
        self.weights.iter().filter(move |weights| weights.role == role)
    }

    /// Where an expert's matrix lies while it is not cached.
    fn staged(&self, matrix: usize, weights: &Weights, expert: usize) -> Address {
        self.staging[DENSE_BUFFERS + matrix] + (expert * weights.bytes) as Address
    }
}

/// The items in an order whose every beginning is spread evenly over them all.
fn spread<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut numbered: Vec<(u32, T)> = (0..).zip(items).collect();
    numbered.sort_by_key(|(number, _)| number.reverse_bits());
    numbered.into_iter().map(|(_, item)| item).collect()
}

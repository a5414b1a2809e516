//! Packs an adapter for a program's sites and copies it to the card, on the caller's thread.
//!
//! An adapter is one allocation: an [`Update`] for each site, and then the weights that those point to.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use bytemuck::{Pod, Zeroable, cast_slice};
use dalsegno_plan::{Adapter, AdapterHost, BackendError, LowRank, MatrixId, Plan, RANK_STEP};
use half::f16;

use crate::driver::{Address, Context, DeviceMemory, Function, Result};
use crate::gpu::{Chip, Gpu};
use crate::kernel::Kernel;
use crate::nvrtc::Nvrtc;
use crate::offload::OffloadCount;
use crate::parallel;
use crate::program::Program;

const ALIGNMENT: usize = 128;

/// The rank of an adapter's update to each matrix that it has one for.
type Ranks = HashMap<MatrixId, usize>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    down: Address,
    scales: Address,
    up: Address,
    rank: u32,
    up_bytes: u32,
}

/// A matmul that adapters may update.
#[derive(Hash)]
pub struct Site {
    pub members: Vec<MatrixId>,
    /// For each packed row, one more than its member, and its row there. Zeros for padding.
    pub packed: Vec<(u16, u32)>,
    /// Columns in an operand.
    pub stride: usize,
    pub in_head: bool,
}

/// An adapter on the card.
pub(super) struct Placed {
    /// A hash of the sites that it was packed for.
    sites: u64,
    pub memory: DeviceMemory,
    /// Whether it updates the trunk, and the head.
    pub updates: [bool; 2],
}

pub struct Host {
    pub(super) context: Arc<Context>,
    nvrtc: Arc<Nvrtc>,
    architecture: u32,
    kernel_cache: Option<PathBuf>,
    /// Those that only batches with an adapter need, each with its shared memory.
    kernels: Vec<(Kernel, usize)>,
    functions: OnceLock<HashMap<Kernel, Function>>,
    sites: Vec<Site>,
    sites_hash: u64,
    /// Held while an adapter is placed.
    placing: Mutex<()>,
}

impl Site {
    /// The highest rank of its members. The others are padded to it.
    fn rank(&self, ranks: &Ranks) -> usize {
        self.members.iter().filter_map(|id| ranks.get(id)).max().map_or(0, |rank| rank.next_multiple_of(RANK_STEP))
    }

    /// The bytes of the way down, the way up and the scales.
    fn sizes(&self, ranks: &Ranks) -> [usize; 3] {
        let (rank, members) = (self.rank(ranks), self.members.len());
        [members * rank * self.stride * 2, self.packed.len() * rank * 2, members * 4]
    }

    fn pack(&self, adapter: &Adapter, rank: usize) -> (Vec<f16>, Vec<f16>, Vec<f32>) {
        let updates: Vec<Option<&LowRank>> = self.members.iter().map(|&id| adapter.update(id)).collect();
        let mut down = vec![f16::ZERO; updates.len() * rank * self.stride];
        for (index, row) in down.chunks_exact_mut(self.stride).enumerate() {
            if let Some(update) = updates[index / rank].filter(|update| index % rank < update.rank) {
                row[..update.columns].copy_from_slice(&update.down_row(index % rank)[..update.columns]);
            }
        }
        let mut up = vec![f16::ZERO; self.packed.len() * rank];
        for (weights, &(member, row)) in up.chunks_exact_mut(rank).zip(&self.packed) {
            if let Some(update) = member.checked_sub(1).and_then(|member| updates[usize::from(member)]) {
                (0..update.rank).for_each(|rank| weights[rank] = update.up[update.up_index(row as usize, rank)]);
            }
        }
        (down, up, updates.iter().map(|update| update.map_or(0.0, |update| update.scale)).collect())
    }
}

/// The device memory that an adapter of these ranks takes. No card is needed.
pub fn adapter_bytes(plan: &Plan, ranks: &Ranks) -> Result<usize> {
    Ok(bytes(&Program::dry_run(plan, 128, OffloadCount::default())?.sites, ranks))
}

fn bytes(sites: &[Site], ranks: &Ranks) -> usize {
    let sizes = sites.iter().flat_map(|site| site.sizes(ranks));
    table_bytes(sites) + sizes.map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum::<usize>()
}

fn table_bytes(sites: &[Site]) -> usize {
    (sites.len().max(1) * size_of::<Update>()).next_multiple_of(ALIGNMENT)
}

impl Host {
    /// Takes over the program's sites.
    pub fn new(context: &Arc<Context>, gpu: &Gpu, program: &mut Program, chip: &Chip, cache: Option<&Path>) -> Self {
        Self {
            context: context.clone(),
            nvrtc: gpu.nvrtc.clone(),
            architecture: chip.architecture,
            kernel_cache: cache.map(Path::to_owned),
            kernels: program.adapter_kernels(chip),
            functions: OnceLock::new(),
            sites_hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(&program.sites),
            sites: std::mem::take(&mut program.sites),
            placing: Mutex::default(),
        }
    }

    /// A kernel that only batches with an adapter need.
    pub fn function(&self, kernel: &Kernel) -> &Function {
        &self.functions.get().expect("a batch's adapters have been placed")[kernel]
    }

    /// `None` until it has been placed.
    pub(super) fn find<'a>(&self, adapter: &'a Adapter) -> Option<&'a Placed> {
        let placed = adapter.device_copy().get()?.downcast_ref::<Placed>()?;
        (placed.sites == self.sites_hash && self.functions.get().is_some()).then_some(placed)
    }

    fn copy(&self, adapter: &Adapter) -> Result<Placed> {
        let ranks = adapter.updates().iter().map(|update| (update.matrix, update.rank)).collect();
        self.context.enter()?;
        let memory = DeviceMemory::new(&self.context, bytes(&self.sites, &ranks))?;
        let mut next = memory.address + table_bytes(&self.sites) as Address;
        let mut table = Vec::new();
        for site in &self.sites {
            let sizes = site.sizes(&ranks);
            let [down, up, scales] = sizes.map(|bytes| {
                let address = next;
                next += bytes.next_multiple_of(ALIGNMENT) as Address;
                address
            });
            table.push(Update { down, up, scales, rank: site.rank(&ranks) as u32, up_bytes: sizes[1] as u32 });
        }
        let touched: Vec<_> = self.sites.iter().zip(&table).filter(|(_, update)| update.rank > 0).collect();
        parallel::map(&touched, |(): &mut (), (site, update)| {
            let (down, up, scales) = site.pack(adapter, update.rank as usize);
            self.context.enter()?;
            self.context.write(update.down, cast_slice(&down))?;
            self.context.write(update.up, cast_slice(&up))?;
            self.context.write(update.scales, cast_slice(&scales))
        })?;
        self.context.write(memory.address, cast_slice(&table))?;
        self.context.finish_writes()?;
        let updates = [false, true].map(|in_head| touched.iter().any(|(site, _)| site.in_head == in_head));
        Ok(Placed { sites: self.sites_hash, memory, updates })
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sites on sm_{}", self.sites.len(), self.architecture)
    }
}

impl AdapterHost for Host {
    fn place(&self, adapter: &Adapter) -> Result<()> {
        if self.find(adapter).is_some() {
            return Ok(());
        }
        let _turn = self.placing.lock().unwrap_or_else(PoisonError::into_inner);
        if self.functions.get().is_none() {
            let cache = self.kernel_cache.as_deref();
            let functions = Kernel::load_all(&self.kernels, &self.context, &self.nvrtc, self.architecture, cache)?;
            self.functions.get_or_init(|| functions);
        }
        if adapter.device_copy().get().is_none() {
            let placed = self.copy(adapter)?;
            adapter.device_copy().get_or_init(|| Box::new(placed));
        }
        self.find(adapter)
            .map(drop)
            .ok_or_else(|| BackendError::Device("the adapter was made for another model".into()))
    }
}

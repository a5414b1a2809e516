//! Which matrices are offloaded.
//!
//! As few as leave the card room for the context that is wanted: first the embeddings, then layers of routed experts, then
//! dense matrices. The card caches them for as long as pages leave it room, so a short context pays little for a long one.

use std::collections::HashSet;

use dalsegno_plan::{Footprint, HostWeights, MatrixId, Op, Plan, Room};

use super::spread;
use crate::driver::Result;
use crate::footprint::{batch_rows, footprint, least_rows};

/// A batch's scratch takes up to this part of the card. Large batches are what makes a weight's crossing pay.
const SCRATCH_SHARE: usize = 3;
/// Rows that take about as long to multiply by a dense matrix as that takes to cross the link.
const DENSE_ROWS: usize = 2048;
/// A batch is made no smaller than this for a longer context. That would free little, and slow prompts in proportion.
const CONTEXT_ROWS: usize = 512;

/// The first so many of a plan's candidates are offloaded. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffloadCount(pub(crate) usize);

/// A plan with weights in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Offload {
    /// What it takes apart from those.
    pub footprint: Footprint,
    /// Which they are, and what they take.
    pub weights: HostWeights,
}

/// The operations whose matrices can be offloaded, in the order in which they are.
struct Candidates {
    all: Vec<Vec<MatrixId>>,
    /// How many come before the first dense one.
    sparse: usize,
    has_experts: bool,
}

impl Candidates {
    fn of(plan: &Plan) -> Self {
        let ops_of =
            |in_head: bool| plan.graphs().filter(move |(id, _)| id.is_head() == in_head).flat_map(|it| &it.1.ops);
        let (trunks, heads) = (ops_of(false), ops_of(true));
        let (mut embeddings, mut experts, mut dense) = (Vec::new(), Vec::new(), Vec::new());
        for op in trunks {
            match op {
                Op::Embed { .. } => embeddings.push(matrices(op)),
                Op::Experts(_) => experts.push(matrices(op)),
                Op::Linear { .. } | Op::Gated { .. } => dense.push(matrices(op)),
                _ => {}
            }
        }
        // A matrix that two operations use stays on the card, as does all that a head uses. Embeddings are only read.
        embeddings.dedup();
        let mut uses = vec![0; plan.matrices.len()];
        let heads: Vec<_> = heads.map(matrices).collect();
        [&embeddings, &experts, &dense, &heads].into_iter().flatten().flatten().for_each(|id| uses[id.0] += 1);
        let [embeddings, experts, dense] = [embeddings, experts, dense]
            .map(|ops| spread(ops.into_iter().filter(|ids| ids.iter().all(|id| uses[id.0] == 1))));
        let (sparse, has_experts) = (embeddings.len() + experts.len(), !experts.is_empty());
        Self { all: [embeddings, experts, dense].concat(), sparse, has_experts }
    }
}

fn matrices(op: &Op) -> Vec<MatrixId> {
    match op {
        Op::Embed { table, .. } => vec![*table],
        Op::Linear { weights, .. } => weights.clone(),
        Op::Gated { gate, up, .. } => vec![*gate, *up],
        Op::Experts(op) => op.routed.iter().flat_map(|expert| expert.matrices()).collect(),
        _ => Vec::new(),
    }
}

impl OffloadCount {
    /// Everything that can be offloaded is.
    pub const ALL: Self = Self(usize::MAX);

    pub(crate) fn matrices(self, plan: &Plan) -> HashSet<MatrixId> {
        if self.0 == 0 { HashSet::new() } else { Candidates::of(plan).all.into_iter().take(self.0).flatten().collect() }
    }
}

impl Offload {
    /// The placements for a plan whose weights leave too little of the card: the one that it prefers, and then any that
    /// leaves more of the card to other models. The first passes `room` only if no placement lets one page fit, and is
    /// then the one that comes nearest.
    pub fn plan(plan: &Plan, room: Room) -> Result<Vec<Self>> {
        let candidates = Candidates::of(plan);
        let search = Search { plan, room, candidates: candidates.all.len() };
        let is_worthwhile = |size: &usize| candidates.has_experts || *size <= DENSE_ROWS.max(least_rows(plan));
        let Reach { rows, count, .. } =
            search.choose(&Vec::from_iter(batch_rows(plan).into_iter().filter(is_worthwhile)))?;
        // Offloading more than the context needs is a choice, so it leaves part of the host to requests and the prefix
        // cache. With all layers of experts offloaded, the card is free to hold just those that are chosen most.
        let most = search.most_within(rows, room.host / 4 * 3)?.max(count);
        let mut counts = vec![candidates.sparse.clamp(count, most), most];
        counts.dedup();
        counts.into_iter().map(|count| search.at(rows, count)).collect()
    }

    fn host_bytes(&self) -> usize {
        self.weights.bytes + self.footprint.staging
    }
}

/// How near one size of batch comes to the wanted state.
#[derive(Clone, Copy)]
struct Reach {
    rows: usize,
    /// The fewest candidates that must be offloaded for that.
    count: usize,
    state: usize,
    /// Whether a larger host would bring it nearer.
    is_bound_by_host: bool,
}

struct Search<'a> {
    plan: &'a Plan,
    room: Room,
    candidates: usize,
}

impl Search<'_> {
    /// The largest batch that reaches the wanted state. If the host keeps them all from it, the largest that comes
    /// within an eighth of the best. Otherwise the largest that runs, or else the smallest.
    fn choose(&self, sizes: &[usize]) -> Result<Reach> {
        let (room, layout) = (self.room, self.plan.layout());
        let least_state = layout.page_bytes() + layout.state_bytes();
        let mut reaches = Vec::new();
        for &rows in sizes {
            let needed = self.fewest_for(rows, least_state)?;
            let least = self.at(rows, needed)?;
            let is_modest = least.footprint.scratch <= room.device / SCRATCH_SHARE;
            let runs = is_modest && self.leaves(&least, least_state) && least.host_bytes() <= room.host;
            if runs || (reaches.is_empty() && sizes.last() == Some(&rows)) {
                let reach = self.reach(rows, needed)?;
                if reach.state >= room.wanted_state {
                    return Ok(reach);
                }
                reaches.push(reach);
                if rows <= CONTEXT_ROWS {
                    break;
                }
            }
        }
        let best = reaches.iter().map(|reach| reach.state).max().unwrap_or(0);
        let is_enough = |reach: &Reach| !reach.is_bound_by_host || reach.state >= best / 8 * 7;
        Ok(reaches.into_iter().find(is_enough).expect("the best is enough"))
    }

    /// What the context needs may take all of the host's room.
    fn reach(&self, rows: usize, needed: usize) -> Result<Reach> {
        let wanted = self.fewest_for(rows, self.room.wanted_state)?;
        let count = wanted.min(self.most_within(rows, self.room.host)?).max(needed);
        let state = self.room.device.saturating_sub(self.at(rows, count)?.footprint.bytes());
        Ok(Reach { rows, count, state, is_bound_by_host: count < wanted })
    }

    /// The fewest to offload for `state` to fit on the card, or else all.
    fn fewest_for(&self, rows: usize, state: usize) -> Result<usize> {
        first(self.candidates, |count| Ok(self.leaves(&self.at(rows, count)?, state)))
    }

    /// The most that so many bytes of the host hold.
    fn most_within(&self, rows: usize, bytes: usize) -> Result<usize> {
        Ok(first(self.candidates + 1, |count| Ok(self.at(rows, count)?.host_bytes() > bytes))?.saturating_sub(1))
    }

    fn at(&self, rows: usize, count: usize) -> Result<Offload> {
        footprint(self.plan, rows, OffloadCount(count))
    }

    fn leaves(&self, offload: &Offload, state: usize) -> bool {
        offload.footprint.bytes().saturating_add(state) <= self.room.device
    }
}

/// The first number below `end` from which on `holds` does, or else `end`.
fn first(end: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let (mut low, mut high) = (0, end);
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(low)
}

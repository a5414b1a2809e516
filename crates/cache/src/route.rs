//! Finds the furthest position from which a prompt can resume, given what the tiers offer.
//!
//! A position needs every page that the next token sees, and a snapshot at exactly that position if the model has
//! recurrent state. The pieces may come from different tiers and from different earlier prompts.

use dalsegno_plan::{Layout, PAGE_TOKENS, Token};

use crate::address::{Address, Part};
use crate::report::Tier;
use crate::tree::EntryId;

/// An entry that follows a prompt some way into one of its blocks.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub address: Address,
    /// The position up to which it serves the prompt.
    pub reach: usize,
    pub tier: Tier,
    /// `None` on the disk.
    pub entry: Option<EntryId>,
}

impl Offer {
    /// `None` if the entry is of no use to `tokens`, which have its parent as a prefix.
    pub fn new(address: &Address, tokens: &[Token], tier: Tier, entry: Option<EntryId>) -> Option<Self> {
        let start = address.depth * PAGE_TOKENS;
        let overlap = address.overlap(&tokens[start..]);
        let useful = overlap > 0 && (address.part != Part::Snapshot || overlap == address.tokens.len());
        useful.then(|| Self { address: address.clone(), reach: start + overlap, tier, entry })
    }
}

/// The furthest position up to `limit`, and the entries that it needs, by depth. `offers` are by depth too.
pub(crate) fn route(layout: &Layout, offers: &[Vec<Offer>], limit: usize) -> (usize, Vec<Offer>) {
    let nearest = |part: Part, position: usize| {
        let serves = |offer: &&Offer| match part {
            Part::Page(_) => offer.reach >= position,
            Part::Snapshot => offer.reach == position,
        };
        let block = offers.get((position - 1) / PAGE_TOKENS)?;
        block.iter().filter(|offer| offer.address.part == part).filter(serves).min_by_key(|offer| offer.tier)
    };
    // A window is short and often has gaps, so it rules a position out sooner than a pool that reaches back to 0.
    let mut pools: Vec<_> = layout.pools.iter().enumerate().collect();
    pools.sort_by_key(|(_, pool)| pool.window.unwrap_or(usize::MAX));
    let mut position = limit;
    'search: while position > 0 {
        let mut needs = Vec::new();
        if !layout.state.is_empty() {
            let Some(snapshot) = nearest(Part::Snapshot, position) else {
                position -= 1;
                continue;
            };
            needs.push(snapshot);
        }
        for &(index, pool) in &pools {
            for depth in pool.pages(position..position).rev() {
                let end = position.min((depth + 1) * PAGE_TOKENS);
                let Some(page) = nearest(Part::Page(index), end) else {
                    // Every position from there to here would see the same gap.
                    position = end - 1;
                    continue 'search;
                };
                needs.push(page);
            }
        }
        needs.sort_by_key(|offer| offer.address.depth);
        return (position, needs.into_iter().cloned().collect());
    }
    (0, Vec::new())
}

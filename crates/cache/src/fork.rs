//! The tokens around the place where a prompt leaves the nearest cached one. They only explain a miss.

use dalsegno_plan::{PAGE_TOKENS, Token};

use crate::Cache;
use crate::address::{Address, Part, Scope, blocks};

/// Tokens that are kept of the prompt on each side.
const SPAN: usize = 24;

/// Where two prompts part.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fork {
    /// The last tokens that they share.
    pub shared: Vec<Token>,
    /// How the new prompt goes on.
    pub prompt: Vec<Token>,
    /// How the cached one goes on, to the end of that page. Empty if it ends there.
    pub cached: Vec<Token>,
}

impl Cache<'_> {
    /// The fork after `matched` of `tokens`. Of several cached prompts, the one that was used last counts.
    pub(crate) fn fork(&self, scope: Scope, on_disk: &[Address], tokens: &[Token], matched: usize) -> Fork {
        let (depth, offset) = (matched / PAGE_TOKENS, matched % PAGE_TOKENS);
        let rest = blocks(scope, tokens).nth(depth).and_then(|(parent, block)| {
            let in_memory = self.tree.children(parent).map(|(id, address)| (Some(self.tree[id].used), address));
            let on_disk = on_disk.iter().filter(|address| address.depth == depth).map(|address| (None, address));
            let pages = in_memory.chain(on_disk).filter(|(_, address)| address.part != Part::Snapshot);
            let rests = pages.filter_map(|(used, page)| Some((used, page.tokens.strip_prefix(&block[..offset])?)));
            rests.max_by_key(|&(used, rest)| (used, rest.len())).map(|(_, rest)| rest)
        });
        Fork {
            shared: tokens[matched.saturating_sub(SPAN)..matched].to_vec(),
            prompt: tokens[matched..].iter().take(SPAN).copied().collect(),
            cached: rest.unwrap_or_default().to_vec(),
        }
    }
}

//! One model's entries in the folder. Everything here waits for the disk, and so runs on the tier's own threads.
//!
//! The folder is the tree: the children of a prefix are the files in the group that is named by its key. So there is
//! no index to build at start-up, to hold in memory, or to keep in step with another server.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dalsegno_plan::{Layout, Token};

use super::Folder;
use super::entry::{self, Name};
use super::folder::Outcome;
use crate::StateForm;
use crate::address::{Address, Key, Part, Scope, blocks, common_prefix};

pub(super) struct Shelf {
    pub folder: Folder,
    pub budget: u64,
    pub model: Key,
    pub name: String,
    pub layout: Layout,
    pub form: StateForm,
}

impl Shelf {
    /// The entries that could serve `tokens`: at each depth, the snapshots that lie on its way, and of each pool the
    /// page that follows it furthest.
    pub fn list(&self, scope: Scope, tokens: &[Token]) -> Vec<Address> {
        let mut found = Vec::new();
        for (depth, (parent, block)) in blocks(scope, tokens).enumerate() {
            let hint: Vec<u8> = block.iter().map(|&token| token as u8).collect();
            let files = fs::read_dir(self.group(parent)).into_iter().flatten().flatten();
            let mut candidates: Vec<(usize, Name, PathBuf)> = files
                .filter_map(|file| {
                    let name = Name::parse(file.file_name().to_str()?).filter(|name| name.depth == depth)?;
                    let bound = common_prefix(&name.hint, &hint);
                    let useful = bound > 0 && (name.part != Part::Snapshot || bound == name.hint.len());
                    (useful && file.file_type().ok()?.is_file()).then(|| (bound, name, file.path()))
                })
                .collect();
            candidates.sort_unstable_by_key(|(bound, ..)| Reverse(*bound));

            let mut best: Vec<Option<Address>> = vec![None; self.layout.pools.len()];
            for (bound, name, path) in candidates {
                let Part::Page(pool) = name.part else {
                    found.extend(identify(&path, &name, parent, block));
                    continue;
                };
                let Some(best) = best.get_mut(pool) else { continue };
                let overlap = best.as_ref().map_or(0, |address| address.overlap(block));
                if bound > overlap
                    && let Some(address) = identify(&path, &name, parent, block)
                    && address.overlap(block) > overlap
                {
                    *best = Some(address);
                }
            }
            found.extend(best.into_iter().flatten());
        }
        found
    }

    /// The state at `address`, in the memory of `buffer`. A file that does not hold it is removed.
    pub fn read(&self, address: &Address, mut buffer: Vec<u8>) -> Option<Vec<u8>> {
        let (path, is_snapshot) = (self.path(address), address.part == Part::Snapshot);
        let state = File::open(&path).and_then(|file| {
            let length =
                if is_snapshot { self.form.bytes(&self.layout.state) } else { address.part.bytes(&self.layout) };
            buffer.resize(length, 0);
            entry::read(file, self.model, address, &mut buffer)?;
            let state = if is_snapshot { self.form.decode(&self.layout.state, buffer) } else { buffer };
            entry::is_finite(&self.layout, address.part, &state)
                .then_some(state)
                .ok_or_else(|| entry::damaged("it is not finite"))
        });
        state.inspect_err(|error| discard(&path, error)).ok()
    }

    /// Stores `state` unless a sound copy is there, and removes the shorter pages that it covers.
    pub fn write(&self, address: &Address, used: SystemTime, state: Vec<u8>) -> io::Result<Outcome> {
        let path = self.path(address);
        let is_there = || self.touch(address, used) && self.read(address, Vec::new()).is_some();
        if !entry::is_finite(&self.layout, address.part, &state) || is_there() {
            return Ok(Outcome::Written);
        }
        let name_file = self.folder.name_file(&self.model.to_string());
        if !fs::read(&name_file).is_ok_and(|name| name == self.name.as_bytes()) {
            self.folder.add_note(&name_file, self.name.as_bytes(), self.budget)?;
        }
        let payload = if address.part == Part::Snapshot { self.form.encode(&self.layout.state, state) } else { state };
        let claim = (entry::file_bytes(payload.len()), (used, Reverse(address.depth)));
        let ledger = self.folder.lock()?;
        let outcome =
            ledger.add(&path, claim, self.budget, |file| entry::write(file, self.model, address, &payload))?;
        if outcome == Outcome::Written && address.part != Part::Snapshot {
            let mut shorter = address.clone();
            while shorter.tokens.pop().is_some() {
                let _ = fs::remove_file(self.path(&shorter));
            }
        }
        Ok(outcome)
    }

    /// Notes a use. Returns whether the entry is there.
    pub fn touch(&self, address: &Address, used: SystemTime) -> bool {
        let path = self.path(address);
        let Some(metadata) = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file) else { return false };
        if metadata.modified().is_ok_and(|time| time < used) {
            // A read-only folder still serves.
            let _ = File::open(&path).and_then(|file| file.set_modified(used));
        }
        true
    }

    fn group(&self, parent: Key) -> PathBuf {
        self.folder.path().join(self.model.to_string()).join(parent.to_string())
    }

    pub fn path(&self, address: &Address) -> PathBuf {
        self.group(address.parent).join(Name::of(address))
    }
}

/// The address of a file, if its name is right for it. The file is opened only if its tokens are not `block`'s.
fn identify(path: &Path, name: &Name, parent: Key, block: &[Token]) -> Option<Address> {
    let named = |tokens: Vec<Token>| {
        let address = Address { parent, depth: name.depth, part: name.part, tokens };
        path.ends_with(Name::of(&address)).then_some(address)
    };
    block.get(..name.hint.len()).and_then(|tokens| named(tokens.to_vec())).or_else(|| {
        let tokens = File::open(path).and_then(entry::read_tokens);
        let address =
            tokens.and_then(|tokens| named(tokens).ok_or_else(|| entry::damaged("it is not what it is named")));
        address.inspect_err(|error| discard(path, error)).ok()
    })
}

/// Removes a file that is damaged. One that was evicted meanwhile, or could not be opened just now, is only a miss.
fn discard(path: &Path, error: &io::Error) {
    if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        && fs::remove_file(path).is_ok()
    {
        tracing::warn!("removed the cache entry {}: {error}", path.display());
    }
}

//! Models that are to be loaded together, and whether their requests can all end in the room that there is.

use std::collections::BTreeMap;

use dalsegno_runtime::Bytes;

use super::table::Key;

/// One model's part.
#[derive(Clone, Copy)]
pub struct Line {
    pub fixed: Bytes,
    /// The most that one of its streams, or its load, takes besides.
    pub need: Bytes,
    pub is_pinned: bool,
}

#[derive(Clone)]
pub struct Tally {
    room: Bytes,
    reply_margin: Bytes,
    lines: BTreeMap<Key, Line>,
    /// What the requests' replies may take together.
    pub replies: Bytes,
}

impl Tally {
    pub fn new(room: Bytes, reply_margin: Bytes, lines: BTreeMap<Key, Line>) -> Self {
        Self { room, reply_margin, lines, replies: Bytes::default() }
    }

    /// With one more model, or more for one that it has.
    pub fn with(&self, key: Key, more: Line) -> Self {
        let mut wider = self.clone();
        let line = wider.lines.entry(key).or_insert(more);
        (line.need, line.is_pinned) = (line.need.max(more.need), line.is_pinned || more.is_pinned);
        wider
    }

    /// Whether `bytes` fit beside all of the models and replies.
    pub fn leaves(&self, bytes: Bytes) -> bool {
        let fixed: Bytes = self.lines.values().map(|line| line.fixed).sum();
        (fixed + (self.replies - self.reply_margin) + bytes).is_within(self.room)
    }

    /// Whether any stream can end with all of the models loaded.
    pub fn fits(&self) -> bool {
        self.leaves(self.lines.values().map(|line| line.need).fold(Bytes::default(), Bytes::max))
    }

    /// Whether all can end if each model that is not pinned is unloaded once its own have.
    pub fn can_end_in_turn(&self) -> bool {
        let mut rest = self.clone();
        while let Some((&key, _)) = rest.lines.iter().find(|(_, line)| !line.is_pinned && rest.leaves(line.need)) {
            rest.lines.remove(&key);
        }
        rest.fits()
    }
}

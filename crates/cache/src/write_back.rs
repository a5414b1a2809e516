//! Copies finished entries to the disk's writer, oldest first, in a small share of the engine's time.

use std::time::{Duration, Instant};

use dalsegno_plan::BackendError;

use crate::cache::Cache;
use crate::disk::Disk;
use crate::index::EntryId;

/// While streams decode, copying state out for the disk may take one part in this many of their time.
const DECODE_SHARE: u32 = 200;
/// The same during prefill alone. It makes state faster, and what is not saved now is a backlog at its end.
const PREFILL_SHARE: u32 = 50;
/// How often an idle cache looks whether the writer has room again.
const WRITER_POLL: Duration = Duration::from_millis(4);

impl Cache<'_> {
    /// Saves as much as a step that took `worked` has earned, or all that the writer takes while memory waits for it.
    pub fn save_after(&mut self, worked: Duration, decoded: bool) -> Result<(), BackendError> {
        self.purge();
        while self.tree.bytes.idle > self.device_bytes
            && self.tree.lru_idle().is_some_and(|id| self.tree[id].lacks_copy_on_disk())
            && self.save_next()?
        {}
        let start = Instant::now();
        let allowed = worked / if decoded { DECODE_SHARE } else { PREFILL_SHARE };
        self.save_debt = self.save_debt.saturating_sub(allowed);
        if self.save_debt.is_zero() && self.save_next()? {
            while start.elapsed() < allowed && self.save_next()? {}
            self.save_debt = start.elapsed();
        }
        Ok(())
    }

    /// Does a little of what is left while no stream runs. Returns how soon to call again, if at all.
    pub fn rest(&mut self) -> Result<Option<Duration>, BackendError> {
        self.purge();
        self.disk.iter().for_each(|disk| disk.set_busy(false));
        let saved = self.save_next()?;
        let is_flushed = self.disk.as_ref().is_none_or(|disk| disk.is_drained() && self.tree.unsaved() == 0);
        let is_within_budget = self.trim()?;
        if saved {
            return Ok(Some(Duration::ZERO));
        }
        Ok((!is_flushed || !is_within_budget).then_some(WRITER_POLL))
    }

    /// Waits until the disk has taken every finished entry, or for `timeout`.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), BackendError> {
        let start = Instant::now();
        while let Some(delay) = self.rest()? {
            if start.elapsed() > timeout {
                tracing::warn!("gave up waiting for the cache to reach the disk");
                break;
            }
            std::thread::sleep(delay);
        }
        Ok(())
    }

    /// Whether the disk is about to have an entry that it lacks.
    pub(crate) fn awaits_disk(&self, id: EntryId) -> bool {
        let writable = self.disk.as_ref().filter(|disk| disk.is_worth_waiting_for() && !self.tree[id].transient);
        writable.is_some_and(|disk| self.tree[id].saved.is_none_or(|ticket| ticket > disk.finished()))
    }

    fn save_next(&mut self) -> Result<bool, BackendError> {
        self.tree.first_unsaved().map_or(Ok(false), |id| self.save(id))
    }

    /// Hands a copy of an entry to the writer, if that has room.
    pub(crate) fn save(&mut self, id: EntryId) -> Result<bool, BackendError> {
        let has_room = self.disk.as_ref().is_some_and(Disk::has_room);
        let Some(address) = self.tree[id].address.as_ref().filter(|_| has_room).cloned() else { return Ok(false) };
        let (state, used) = (self.contents(id)?, self.tree[id].used);
        let ticket = self.disk.as_mut().map(|disk| disk.write(address, used, state));
        self.tree.update(id, |entry| entry.saved = ticket);
        Ok(true)
    }
}

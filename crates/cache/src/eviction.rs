//! Eviction: idle entries leave the device for host memory, and then memory altogether, least recently used first.
//!
//! They give way to streams at once. Their own budget is met less eagerly: an entry that the disk is about to take
//! stays until it has. The budgets can move while the cache runs, for a model that shares its memory with others.

use dalsegno_plan::BackendError;

use crate::cache::{Cache, free};
use crate::index::EntryId;
use crate::tree::Location;

impl Cache<'_> {
    /// Brings idle entries within their budget, as far as the disk has taken them, and says whether they now are.
    pub fn trim(&mut self) -> Result<bool, BackendError> {
        while self.tree.bytes.idle > self.device_bytes
            && let Some(id) = self.tree.lru_idle().filter(|&id| !self.awaits_disk(id))
        {
            self.evict(id)?;
        }
        let unsaved = if self.disk.is_some() { self.tree.unsaved() } else { 0 };
        self.monitor.count(self.tree.bytes, self.tree.len(), unsaved);
        Ok(self.tree.bytes.idle <= self.device_bytes)
    }

    /// Takes at most `bytes` of the back end from now on, and moves idle entries down a tier to get there. Returns the
    /// bytes that are still occupied, which are more only if streams hold more.
    pub fn confine(&mut self, bytes: usize) -> Result<usize, BackendError> {
        self.capacity = bytes;
        loop {
            let occupied = self.backend().confine(bytes).max(self.tree.bytes.held + self.tree.bytes.idle);
            match self.tree.lru_idle() {
                Some(id) if occupied > bytes => self.evict(id)?,
                _ => return Ok(occupied),
            }
        }
    }

    /// Moves about `bytes` of idle entries down a tier, as long as more than `kept` are on the device.
    pub fn shed(&mut self, kept: usize, bytes: usize) -> Result<(), BackendError> {
        let target = self.tree.bytes.idle.saturating_sub(bytes).max(kept);
        while self.tree.bytes.idle > target
            && let Some(id) = self.tree.lru_idle()
        {
            self.evict(id)?;
        }
        Ok(())
    }

    /// [`Cache::confine`] for the tier in host memory.
    pub fn confine_host(&mut self, bytes: usize) -> Result<usize, BackendError> {
        self.host_bytes = bytes;
        self.trim_host()?;
        Ok(self.tree.bytes.host)
    }

    /// Bounds the entries that are on their way to and from the disk. Each way may pass its half by one entry.
    pub fn confine_transit(&mut self, bytes: usize) {
        self.disk.iter_mut().for_each(|disk| disk.transit = (bytes / 2).max(1));
    }

    /// Takes an idle entry off the device, into host memory if that has room for it.
    pub(crate) fn evict(&mut self, id: EntryId) -> Result<(), BackendError> {
        if self.tree[id].bytes > self.host_bytes || self.tree[id].transient {
            return self.drop_from_memory(id);
        }
        let state = self.contents(id)?;
        let on_device = self.tree.update(id, |entry| std::mem::replace(&mut entry.location, Location::Host(state)));
        free(self.backend(), on_device);
        self.trim_host()
    }

    /// Frees what earlier keystrokes computed past their cursors. The next one then has room without evicting anything.
    pub(crate) fn drop_transient(&mut self) {
        while let Some(id) = self.tree.first_idle_transient() {
            let location = self.tree.remove(id);
            free(self.backend(), location);
        }
    }

    fn trim_host(&mut self) -> Result<(), BackendError> {
        while self.tree.bytes.host > self.host_bytes
            && let Some(id) = self.tree.lru_on_host()
        {
            self.drop_from_memory(id)?;
        }
        Ok(())
    }

    /// An entry that the disk lacks is written first, if the writer has room.
    fn drop_from_memory(&mut self, id: EntryId) -> Result<(), BackendError> {
        if self.tree[id].lacks_copy_on_disk() {
            self.save(id)?;
        }
        let location = self.tree.remove(id);
        free(self.backend(), location);
        Ok(())
    }
}

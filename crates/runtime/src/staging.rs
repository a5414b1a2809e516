//! A folder that gets its name only when it is whole. Until then it is hidden, so that no search for models finds it.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, bail};

/// Dropping it removes what has not been published.
pub struct Staging {
    /// Locked, with the model a level below it.
    hidden: PathBuf,
    model: PathBuf,
    target: PathBuf,
    _lock: File,
}

impl Staging {
    /// Takes the place of whatever a killed run left for the same target, which may be an empty folder.
    pub fn begin(out: &Path) -> anyhow::Result<Self> {
        let cannot = || format!("cannot make {}", out.display());
        let target: PathBuf = path::absolute(out).with_context(cannot)?.components().collect();
        let is_empty = !target.is_symlink() && target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        let Some(name) = target.file_name().filter(|_| is_empty || target.symlink_metadata().is_err()) else {
            bail!("{} exists already; remove it, or name another folder with --out", out.display());
        };
        let hidden = target.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        let lock = fs::create_dir_all(&hidden).and_then(|()| File::open(&hidden)).with_context(cannot)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another process is writing {}", out.display());
        }
        let staging = Self { model: hidden.join(".model"), hidden, target, _lock: lock };
        let _ = fs::remove_dir_all(&staging.model);
        fs::create_dir(&staging.model).with_context(cannot)?;
        Ok(staging)
    }

    pub fn path(&self) -> &Path {
        &self.model
    }

    pub fn publish(self) -> anyhow::Result<()> {
        let publish = || {
            self.model.read_dir()?.try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
            fs::rename(&self.model, &self.target)
        };
        publish().with_context(|| format!("cannot make {}", self.target.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.hidden);
    }
}

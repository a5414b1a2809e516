//! Keeps the totals over restarts. Each server adds only its own gain, so any number of them may share the file.

use std::path::PathBuf;
use std::sync::Mutex;

use rusqlite::{Transaction, params};

use super::totals::{COUNTERS, Totals};
use crate::clock::unix_time;
use crate::database::{Database, StoreError};
use crate::support::lock;

const SCHEMA: &str = "CREATE TABLE usage (
    model TEXT NOT NULL, counter TEXT NOT NULL, value REAL NOT NULL, since INTEGER NOT NULL,
    PRIMARY KEY (model, counter)
);";
const ADD: &str = "INSERT INTO usage VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (model, counter) DO UPDATE SET value = value + excluded.value";

pub struct UsageFile {
    database: Database,
    /// Held throughout a save, so that no gain is written twice. It says whether the last one failed.
    saving: Mutex<bool>,
    last: Mutex<Saved>,
}

/// What the last save left.
#[derive(Clone, Default)]
pub struct Saved {
    /// The file's totals, and the time of its first entry.
    pub totals: Totals,
    pub since: Option<u64>,
    /// This process's part of them.
    own: Totals,
}

impl UsageFile {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { database: Database::new(path, &[SCHEMA]), saving: Mutex::new(false), last: Mutex::default() }
    }

    /// The file's totals with what `own`, which gives those of this process, has gained since.
    pub fn with(&self, own: impl FnOnce() -> Totals) -> Saved {
        let mut all = lock(&self.last).clone();
        own().since(&all.own).0.iter().for_each(|(model, gain)| all.totals.add(model, gain));
        all
    }

    /// Blocks to write that gain. After a failure it is kept for the next time.
    pub fn save(&self, own: impl FnOnce() -> Totals) {
        let Some(path) = self.database.path() else { return };
        let mut has_failed = lock(&self.saving);
        let (own, last) = (own(), lock(&self.last).clone());
        let gain = own.since(&last.own);
        let saved = match gain.0.is_empty() {
            true if last.since.is_some() => return,
            true => self.database.read(|file| read(file, own)),
            false => self.database.write(|file| add(file, &gain).and_then(|()| read(file, own))),
        };
        match &saved {
            Ok(saved) => *lock(&self.last) = saved.clone(),
            Err(error) if !*has_failed => tracing::warn!("usage totals are not kept in {}: {error}", path.display()),
            Err(_) => {}
        }
        *has_failed = saved.is_err();
    }
}

fn add(file: &Transaction, gain: &Totals) -> Result<(), StoreError> {
    let mut add = file.prepare(ADD)?;
    for (model, counts) in &gain.0 {
        for (counter, value) in COUNTERS.iter().zip(counts.0) {
            add.execute(params![model, counter.name, value, unix_time() as i64])?;
        }
    }
    Ok(())
}

fn read(file: &Transaction, own: Totals) -> Result<Saved, StoreError> {
    let mut saved = Saved { own, ..Saved::default() };
    let mut all = file.prepare("SELECT model, counter, value, since FROM usage ORDER BY since")?;
    let mut rows = all.query([])?;
    while let Some(row) = rows.next()? {
        if let Some(value) = saved.totals.0.entry(row.get(0)?).or_default().named(&row.get::<_, String>(1)?) {
            *value = row.get(2)?;
        }
        saved.since.get_or_insert(row.get::<_, i64>(3)? as u64);
    }
    Ok(saved)
}

//! The record of jobs, in one SQLite file that servers and `dalsegno jobs` share. Every call blocks.
//!
//! A server holds a lock on a file of its own while it lives. An unfinished job whose server's lock is free was
//! interrupted, however that server ended, and whoever looks next says so.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::{Params, Row, Transaction, params};
use serde_json::{Value, json};

use crate::database::{Database, StoreError};
use crate::support::{lock, new_id};

const SCHEMA: &str = "
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, server TEXT NOT NULL, request TEXT NOT NULL, state TEXT NOT NULL,
        created_at INTEGER NOT NULL, started_at INTEGER, ended_at INTEGER, pid INTEGER, done INTEGER, total INTEGER,
        result TEXT, error TEXT, log TEXT NOT NULL DEFAULT '');";

/// Ended jobs are kept until this many newer ones exist.
const KEPT_JOBS: i64 = 200;
/// Characters kept of the end of a log.
const KEPT_LOG: i64 = 1 << 16;

const INTERRUPTED: &str = "the server stopped before the job ended";

pub type JobId = i64;

/// How a job ended.
pub enum Outcome {
    Succeeded(Value),
    Failed(String),
    Cancelled,
}

/// The jobs of every server that has used one home folder.
pub struct JobStore {
    database: Database,
    /// This process's name and lock, once it has added a job.
    server: Mutex<Option<(String, File)>>,
    /// Outcomes that could not be written yet.
    unrecorded: Mutex<Vec<(JobId, Outcome)>>,
}

impl JobStore {
    /// It touches the file only when it is used. With `None` every call fails.
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { database: Database::new(path, &[SCHEMA]), server: Mutex::new(None), unrecorded: Mutex::default() }
    }

    /// The file.
    pub fn path(&self) -> Option<&Path> {
        self.database.path()
    }

    /// Every job as the admin API gives it, newest first and without its log.
    pub fn list(&self) -> Result<Vec<Value>, StoreError> {
        self.select("1 ORDER BY id DESC", [], false)
    }

    /// One job, with its log.
    pub fn get(&self, id: JobId) -> Result<Option<Value>, StoreError> {
        Ok(self.select("id = ?", [id], true)?.pop())
    }

    /// Forgets the jobs that have ended, and gives their number.
    pub fn clear(&self) -> Result<usize, StoreError> {
        // Listing marks the interrupted ones as ended.
        if self.list()?.is_empty() {
            return Ok(0);
        }
        self.database.write(|transaction| Ok(transaction.execute("DELETE FROM jobs WHERE ended_at NOTNULL", [])?))
    }

    pub(super) fn add(&self, request: &Value) -> Result<JobId, StoreError> {
        self.database.write(|transaction| {
            let insert = "INSERT INTO jobs (server, request, state, created_at) VALUES (?, ?, 'queued', unixepoch())";
            transaction.execute(insert, [self.server()?, request.to_string()])?;
            let id = transaction.last_insert_rowid();
            transaction.execute("DELETE FROM jobs WHERE ended_at NOTNULL AND id <= ?", [id - KEPT_JOBS])?;
            Ok(id)
        })
    }

    pub(super) fn start(&self, id: JobId, pid: u32) {
        self.update("state = 'running', started_at = unixepoch(), pid = ?2", params![id, pid]);
    }

    pub(super) fn progress(&self, id: JobId, done: i64, total: i64) {
        self.update("done = ?2, total = ?3", [id, done, total]);
    }

    pub(super) fn log(&self, id: JobId, line: &str) {
        self.update("log = substr(log || ?2 || char(10), ?3)", params![id, line, -KEPT_LOG]);
    }

    /// The first outcome stands. One that cannot be written now is tried again whenever jobs are read.
    pub(super) fn end(&self, id: JobId, outcome: Outcome) {
        lock(&self.unrecorded).push((id, outcome));
        self.record_outcomes();
    }

    fn record_outcomes(&self) {
        let mut unrecorded = lock(&self.unrecorded);
        while let Some((id, outcome)) = unrecorded.first() {
            let (state, result, error) = match outcome {
                Outcome::Succeeded(result) => ("succeeded", Some(result.to_string()), None),
                Outcome::Failed(error) => ("failed", None, Some(error)),
                Outcome::Cancelled => ("cancelled", None, None),
            };
            let set = "state = ?2, result = ?3, error = ?4, ended_at = unixepoch(), pid = NULL,
                       done = iif(?3 ISNULL, done, total)";
            if !self.update(set, params![id, state, result, error]) {
                return;
            }
            unrecorded.remove(0);
        }
    }

    /// Changes an unfinished job, whose id is the first value, and says whether it could. The job goes on either way.
    fn update(&self, set: &str, values: impl Params) -> bool {
        let update = format!("UPDATE jobs SET {set} WHERE id = ?1 AND ended_at ISNULL");
        let updated = self.database.write(|transaction| Ok(transaction.execute(&update, values)?));
        updated.inspect_err(|error| tracing::warn!("cannot record a job's state: {error}")).is_ok()
    }

    fn select(&self, condition: &str, values: impl Params, with_log: bool) -> Result<Vec<Value>, StoreError> {
        self.record_outcomes();
        let dead = self.database.read(|transaction| self.dead_servers(transaction))?;
        for server in &dead {
            let update = "UPDATE jobs SET state = 'interrupted', ended_at = unixepoch(), pid = NULL, error = ?
                WHERE server = ? AND ended_at ISNULL";
            // A file that cannot be written is still read, and its jobs are told as they are.
            let _ = self.database.write(|transaction| Ok(transaction.execute(update, [INTERRUPTED, server])?));
        }
        self.database.read(|transaction| {
            let mut select = transaction.prepare(&format!("SELECT * FROM jobs WHERE {condition}"))?;
            select.query_and_then(values, |row| describe(row, with_log, &dead))?.collect()
        })
    }

    /// Those that have left a job unfinished.
    fn dead_servers(&self, transaction: &Transaction) -> Result<Vec<String>, StoreError> {
        let mut select = transaction.prepare("SELECT DISTINCT server FROM jobs WHERE ended_at ISNULL")?;
        let (locks, servers) = (self.locks()?, select.query_map([], |row| row.get(0))?);
        let mut servers = servers.collect::<Result<Vec<String>, _>>()?;
        servers.retain(|server| !is_locked(&locks.join(server)));
        Ok(servers)
    }

    /// This process's name. The first call, which is within a transaction, also clears away the locks of dead servers.
    fn server(&self) -> Result<String, StoreError> {
        let mut server = lock(&self.server);
        if let Some((name, _)) = &*server {
            return Ok(name.clone());
        }
        let (folder, name) = (self.locks()?, new_id(""));
        fs::create_dir_all(&folder)?;
        let stale = folder.read_dir()?.flatten().map(|entry| entry.path()).filter(|path| !is_locked(path));
        stale.for_each(|path| drop(fs::remove_file(path)));
        let file = File::create(folder.join(&name))?;
        file.lock()?;
        Ok(server.insert((name, file)).0.clone())
    }

    fn locks(&self) -> Result<PathBuf, StoreError> {
        Ok(self.path().ok_or(StoreError::NoHome)?.with_extension("locks"))
    }
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn describe(row: &Row, with_log: bool, dead_servers: &[String]) -> Result<Value, StoreError> {
    let (number, text) = (|key| row.get::<_, Option<i64>>(key), |key| row.get::<_, Option<String>>(key));
    let parsed = |key| Ok::<Value, StoreError>(serde_json::from_str(text(key)?.as_deref().unwrap_or("null"))?);
    let mut job = json!({
        "id": number("id")?,
        "request": parsed("request")?,
        "state": text("state")?,
        "created_at": number("created_at")?,
        "started_at": number("started_at")?,
        "ended_at": number("ended_at")?,
        "pid": number("pid")?,
        "progress": number("done")?.zip(number("total")?).map(|(done, total)| json!({"done": done, "total": total})),
        "result": parsed("result")?,
        "error": text("error")?,
    });
    if job["ended_at"].is_null() && dead_servers.contains(&row.get("server")?) {
        job["state"] = "interrupted".into();
        job["pid"] = Value::Null;
        job["error"] = INTERRUPTED.into();
    }
    if with_log {
        job["log"] = text("log")?.into();
    }
    Ok(job)
}

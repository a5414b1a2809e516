//! A private SQLite file with a version, which any number of processes may share. Every call blocks.

use std::fs::{DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::support::lock;

/// How long to wait for another process's transaction.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a file of stored state cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// There is nowhere to put it.
    #[error("there is no home folder; set DALSEGNO_HOME")]
    NoHome,
    /// The format that it has, and the one that is read.
    #[error("it has format {0}, but this release reads format {1}; upgrade, or delete the file")]
    Version(u32, u32),
    /// It cannot be made.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// SQLite cannot use it.
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    /// A row is not what was written.
    #[error("it is damaged ({0}); delete the file")]
    Json(#[from] serde_json::Error),
}

/// The file, which is opened when it is first needed.
pub struct Database {
    path: Option<PathBuf>,
    /// Kept in SQLite's `user_version`.
    version: u32,
    schema: &'static str,
    connection: Mutex<Option<Connection>>,
}

impl Database {
    pub fn new(path: Option<PathBuf>, version: u32, schema: &'static str) -> Self {
        Self { path, version, schema, connection: Mutex::new(None) }
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub fn transact<T>(&self, work: impl FnOnce(&Transaction) -> Result<T, StoreError>) -> Result<T, StoreError> {
        let Self { version, schema, .. } = *self;
        let mut slot = lock(&self.connection);
        // A connection that fails is not put back, so deleting a damaged file mends a running server.
        let mut connection = match slot.take() {
            Some(connection) => connection,
            None => open(self.path().ok_or(StoreError::NoHome)?)?,
        };
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        match transaction.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => transaction.execute_batch(&format!("{schema} PRAGMA user_version = {version};"))?,
            found if found == version => {}
            found => return Err(StoreError::Version(found, version)),
        }
        let result = work(&transaction)?;
        transaction.commit()?;
        *slot = Some(connection);
        Ok(result)
    }
}

/// Makes the file before SQLite does, so that only its user can read it. The journal takes the same mode.
fn open(path: &Path) -> Result<Connection, StoreError> {
    DirBuilder::new().mode(0o700).recursive(true).create(path.parent().unwrap_or(path))?;
    // Only a new file is opened here: closing any handle on a database drops the process's locks on it.
    match OpenOptions::new().mode(0o600).write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
        created => drop(created),
    }
    let connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.execute_batch("PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON;")?;
    Ok(connection)
}

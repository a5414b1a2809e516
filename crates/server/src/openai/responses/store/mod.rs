//! Stored responses, in one SQLite file that any number of servers may share.
//!
//! Items form a tree: each names the item before it, and is keyed by a hash of its owner and its whole history. So a
//! conversation is kept once, whether its client continues by id or sends everything again, and two owners never share
//! a row. An item lives for as long as a response ends at it or after it. Every call blocks.

use std::path::{Path, PathBuf};

use rusqlite::{OptionalExtension, Params, Transaction, params};
use serde_json::Value;

use crate::database::Database;
pub use crate::database::StoreError;

const VERSION: u32 = 1;

const SCHEMA: &str = "
    CREATE TABLE items (hash BLOB PRIMARY KEY, parent BLOB, owner BLOB NOT NULL, id TEXT NOT NULL, json TEXT NOT NULL);
    CREATE INDEX items_by_parent ON items (parent);
    CREATE INDEX items_by_id ON items (owner, id);
    CREATE TABLE responses (
        id TEXT PRIMARY KEY, owner BLOB NOT NULL, expires_at INTEGER NOT NULL, last_item BLOB, json TEXT NOT NULL);
    CREATE INDEX responses_by_expiry ON responses (expires_at);
    CREATE INDEX responses_by_last_item ON responses (last_item);";

/// Seconds that a response is kept.
const RETENTION: i64 = 30 * 24 * 3600;

/// Bytes in the file, past which the oldest responses go early.
const CAPACITY: i64 = 1 << 30;

type Hash = [u8; 32];

/// The digest of a key.
pub type Owner = [u8; 32];

/// The file, which is opened when it is first needed.
pub struct Store {
    database: Database,
    capacity: i64,
}

/// An item as it was sent or generated.
pub struct Item {
    /// Its own id, or one made for it.
    pub id: String,
    pub value: Value,
    /// Its size as JSON.
    pub bytes: usize,
}

/// A response and what led to it.
pub struct Stored {
    pub response: Value,
    /// The whole conversation, which ends with the response's output.
    pub items: Vec<Item>,
}

impl Store {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { database: Database::new(path, VERSION, SCHEMA), capacity: CAPACITY }
    }

    pub fn path(&self) -> Option<&Path> {
        self.database.path()
    }

    /// Keeps a response object, given the whole conversation before its output.
    pub fn save(&self, owner: &Owner, id: &str, input: &[Value], response: &Value) -> Result<(), StoreError> {
        self.transact(|transaction| {
            let mut insert = transaction.prepare("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)")?;
            let mut last: Option<Hash> = None;
            for item in input.iter().chain(response["output"].as_array().into_iter().flatten()) {
                let json = item.to_string();
                let before = last.as_ref().unwrap_or(owner);
                let hash = blake3::keyed_hash(before, json.as_bytes());
                let id = item["id"].as_str().map_or_else(|| format!("item_{:.32}", hash.to_hex()), String::from);
                insert.execute(params![hash.as_bytes(), last, owner, id, json])?;
                last = Some(hash.into());
            }
            transaction.execute(
                "INSERT INTO responses VALUES (?, ?, unixepoch() + ?, ?, ?)",
                params![id, owner, RETENTION, last, response.to_string()],
            )?;
            while used_bytes(transaction)? > self.capacity {
                let oldest = "rowid = (SELECT rowid FROM responses ORDER BY expires_at, rowid LIMIT 1) AND id != ?";
                if !remove(transaction, oldest, [id])? {
                    break;
                }
            }
            Ok(())
        })
    }

    pub fn load(&self, owner: &Owner, id: &str) -> Result<Option<Stored>, StoreError> {
        self.transact(|transaction| {
            let query = "SELECT json, last_item FROM responses WHERE id = ? AND owner = ?";
            let found = transaction.query_row(query, (id, owner), |row| <(String, Option<Hash>)>::try_from(row));
            let Some((response, mut next)) = found.optional()? else { return Ok(None) };
            let mut select = transaction.prepare("SELECT id, json, parent FROM items WHERE hash = ?")?;
            let mut items = Vec::new();
            while let Some(hash) = next {
                let (id, json, parent) = select.query_row([hash], |row| <(_, String, _)>::try_from(row))?;
                items.push(Item::parse(id, &json)?);
                next = parent;
            }
            items.reverse();
            Ok(Some(Stored { response: serde_json::from_str(&response)?, items }))
        })
    }

    /// An item of any of the owner's responses.
    pub fn item(&self, owner: &Owner, id: &str) -> Result<Option<Item>, StoreError> {
        self.transact(|transaction| {
            let query = "SELECT json FROM items WHERE owner = ? AND id = ? ORDER BY rowid";
            let json: Option<String> = transaction.query_row(query, (owner, id), |row| row.get(0)).optional()?;
            json.map(|json| Item::parse(id.into(), &json)).transpose()
        })
    }

    /// Whether there was such a response.
    pub fn delete(&self, owner: &Owner, id: &str) -> Result<bool, StoreError> {
        self.transact(|transaction| remove(transaction, "id = ? AND owner = ?", (id, owner)))
    }

    /// Removes what has expired, and then does `work`, all under the file's write lock.
    fn transact<T>(&self, work: impl FnOnce(&Transaction) -> Result<T, StoreError>) -> Result<T, StoreError> {
        self.database.transact(|transaction| {
            remove(transaction, "expires_at <= unixepoch()", [])?;
            work(transaction)
        })
    }
}

impl Item {
    fn parse(id: String, json: &str) -> Result<Self, StoreError> {
        Ok(Self { id, value: serde_json::from_str(json)?, bytes: json.len() })
    }
}

/// Removes the responses that meet an SQL condition, and the items that only they held. Says whether there were any.
fn remove(transaction: &Transaction, condition: &str, values: impl Params) -> Result<bool, StoreError> {
    let mut delete = transaction.prepare(&format!("DELETE FROM responses WHERE {condition} RETURNING last_item"))?;
    let ends = delete.query_map(values, |row| row.get(0))?;
    let ends: Vec<Option<Hash>> = ends.collect::<Result<_, _>>()?;
    let mut release = transaction.prepare(
        "DELETE FROM items WHERE hash = ?1
            AND NOT EXISTS (SELECT 1 FROM items WHERE parent = ?1)
            AND NOT EXISTS (SELECT 1 FROM responses WHERE last_item = ?1)
        RETURNING parent",
    )?;
    for mut next in ends.iter().copied() {
        while let Some(hash) = next {
            next = release.query_row([hash], |row| row.get(0)).optional()?.flatten();
        }
    }
    Ok(!ends.is_empty())
}

fn used_bytes(transaction: &Transaction) -> Result<i64, StoreError> {
    let pragma = |name| transaction.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    Ok((pragma("page_count")? - pragma("freelist_count")?) * pragma("page_size")?)
}

#[cfg(test)]
mod tests;

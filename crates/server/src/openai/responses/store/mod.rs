//! Stored responses, in one SQLite file that any number of servers may share.
//!
//! Items form a tree: each names the item before it, and is keyed by a hash of its owner and its whole history. So a
//! conversation is kept once, whether its client continues by id or sends everything again, and two owners never share
//! a row. An item lives for as long as a response ends at it or after it. Every call blocks.
//!
//! However a response goes, its id stays in `deleted` until the cache has dropped what it left there.

mod schema;

use std::path::{Path, PathBuf};

use dalsegno_runtime::Role;
use rusqlite::{OptionalExtension, Params, Transaction, params};
use serde_json::Value;
use tokio::sync::{Mutex, Notify};

use super::input::author;
pub use crate::database::StoreError;
use crate::database::{Database, format_of};

/// Seconds that a response is kept.
const RETENTION: i64 = 30 * 24 * 3600;

/// Bytes of one owner, past which its oldest responses go early.
const CAPACITY: i64 = 1 << 30;

const EXPIRED: &str = "expires_at <= unixepoch()";

pub type Hash = [u8; 32];

/// The digest of a key.
pub type Owner = [u8; 32];

/// The file, which is opened when it is first needed.
pub struct Store {
    database: Database,
    capacity: i64,
    /// Told when [`Store::deleted`] may have something new.
    pub due: Notify,
    /// Held by a route that reads, so that another process's lock holds up one of the threads that requests share.
    pub reader: Mutex<()>,
}

/// An item as it was sent or generated.
pub struct Item {
    /// Its own id, or one made for it.
    pub id: String,
    pub value: Value,
    /// Its size as JSON.
    pub bytes: usize,
}

/// An item that is to be stored. As text it takes a tenth of the memory of its tree.
#[derive(Clone)]
pub struct ItemText {
    pub id: Option<String>,
    pub json: String,
    pub author: Option<Role>,
}

/// A response and what led to it.
pub struct Stored {
    pub response: Value,
    /// The whole conversation, which ends with the response's output.
    pub items: Vec<Item>,
}

impl Store {
    pub fn new(path: Option<PathBuf>) -> Self {
        let database = Database::new(path, schema::MIGRATIONS);
        Self { database, capacity: CAPACITY, due: Notify::new(), reader: Mutex::new(()) }
    }

    pub fn path(&self) -> Option<&Path> {
        self.database.path()
    }

    pub fn is_locked(&self) -> bool {
        self.database.is_locked()
    }

    /// Keeps a response object, given the whole conversation up to the end of its output.
    pub fn save<'a>(
        &self,
        owner: &Owner,
        id: &str,
        items: impl IntoIterator<Item = &'a ItemText>,
        response: &str,
    ) -> Result<(), StoreError> {
        let has_removed = self.database.write(|transaction| {
            let mut has_removed = remove(transaction, EXPIRED, [])?;
            let mut insert = transaction.prepare("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)")?;
            let mut last: Option<Hash> = None;
            for (item, hash) in chain(owner, items) {
                let id = item.id.clone().unwrap_or_else(|| format!("item_{:.32}", hash.to_hex()));
                insert.execute(params![hash.as_bytes(), last, owner, id, item.json])?;
                last = Some(hash.into());
            }
            transaction.execute(
                "INSERT INTO responses VALUES (?, ?, unixepoch() + ?, ?, ?)",
                params![id, owner, RETENTION, last, response],
            )?;
            transaction.execute("DELETE FROM continuations WHERE id = ?", [id])?;
            let oldest = "rowid = (SELECT rowid FROM responses WHERE owner = ? AND id != ? ORDER BY expires_at, rowid)";
            while used_bytes(transaction, owner)? > self.capacity && remove(transaction, oldest, (owner, id))? {
                has_removed = true;
            }
            Ok(has_removed)
        })?;
        if has_removed {
            self.due.notify_one();
        }
        Ok(())
    }

    /// Ties a response, which may never be stored, to the last stored item that it goes on from, and to its own last
    /// item, which a retry would store. It counts as deleted once either is, or when it expires. `history` is from
    /// [`hashes`].
    pub fn note_continuation(&self, owner: &Owner, id: &str, history: &[Hash]) -> Result<(), StoreError> {
        self.database.write(|transaction| {
            transaction.execute_batch(&format!(
                "INSERT OR IGNORE INTO deleted SELECT id, owner FROM continuations WHERE {EXPIRED};
                DELETE FROM continuations WHERE {EXPIRED};"
            ))?;
            let mut select = transaction.prepare("SELECT 1 FROM items WHERE hash = ?")?;
            let stored = &history[..history.partition_point(|hash| select.exists([hash]).unwrap_or(false))];
            let mut insert =
                transaction.prepare("INSERT OR IGNORE INTO continuations VALUES (?, ?, ?, unixepoch() + ?)")?;
            for item in stored.last().into_iter().chain(history.last()) {
                insert.execute((id, owner, item, RETENTION))?;
            }
            Ok(())
        })
    }

    /// A response object, as JSON.
    pub fn response(&self, owner: &Owner, id: &str) -> Result<Option<String>, StoreError> {
        self.database.read(|transaction| Ok(self.find(transaction, owner, id)?.map(|(json, _)| json)))
    }

    /// Each JSON text is parsed only if `admits` lets it. If not, this gives nothing.
    pub fn load(
        &self,
        owner: &Owner,
        id: &str,
        mut admits: impl FnMut(&str) -> bool,
    ) -> Result<Option<Stored>, StoreError> {
        self.database.read(|transaction| {
            let found = self.find(transaction, owner, id)?.filter(|(json, _)| admits(json));
            let Some((response, mut next)) = found else { return Ok(None) };
            let mut select = transaction.prepare("SELECT id, json, parent FROM items WHERE hash = ?")?;
            let mut items = Vec::new();
            while let Some(hash) = next {
                let (id, json, parent) = select.query_row([hash], |row| <(_, String, _)>::try_from(row))?;
                if !admits(&json) {
                    return Ok(None);
                }
                items.push(Item::parse(id, &json)?);
                next = parent;
            }
            items.reverse();
            Ok(Some(Stored { response: serde_json::from_str(&response)?, items }))
        })
    }

    /// The JSON and the last item of a response that has not expired.
    fn find(
        &self,
        transaction: &Transaction,
        owner: &Owner,
        id: &str,
    ) -> Result<Option<(String, Option<Hash>)>, StoreError> {
        let query = format!("SELECT json, last_item, {EXPIRED} FROM responses WHERE id = ? AND owner = ?");
        let found = transaction.query_row(&query, (id, owner), |row| <(String, Option<Hash>, bool)>::try_from(row));
        let Some((json, last_item, has_expired)) = found.optional()? else { return Ok(None) };
        if has_expired {
            self.due.notify_one();
            return Ok(None);
        }
        Ok(Some((json, last_item)))
    }

    /// An item of any of the owner's responses. `admits` is as for [`Store::load`].
    pub fn item(&self, owner: &Owner, id: &str, admits: impl FnOnce(&str) -> bool) -> Result<Option<Item>, StoreError> {
        self.database.read(|transaction| {
            let query = "SELECT json FROM items WHERE owner = ? AND id = ? ORDER BY rowid";
            let json: Option<String> = transaction.query_row(query, (owner, id), |row| row.get(0)).optional()?;
            json.filter(|json| admits(json)).map(|json| Item::parse(id.into(), &json)).transpose()
        })
    }

    /// Whether there was such a response.
    pub fn delete(&self, owner: &Owner, id: &str) -> Result<bool, StoreError> {
        let condition = "id = ? AND owner = ?";
        let query = format!("SELECT 1 FROM responses WHERE {condition}");
        Ok(self.database.read(|transaction| Ok(transaction.prepare(&query)?.exists((id, owner))?))?
            && self.database.erase(|transaction| remove(transaction, condition, (id, owner)))?)
    }

    /// Removes what has expired, and gives the responses that have gone but are not [purged](Store::note_purged).
    pub fn deleted(&self) -> Result<Vec<(Owner, String)>, StoreError> {
        let query = format!("SELECT 1 FROM responses WHERE {EXPIRED}");
        if self.database.read(|transaction| Ok(transaction.prepare(&query)?.exists([])?))? {
            self.database.erase(|transaction| remove(transaction, EXPIRED, []))?;
        }
        self.database.read(|transaction| {
            if format_of(transaction)? == 1 {
                return Ok(Vec::new());
            }
            let mut select = transaction.prepare("SELECT owner, id FROM deleted")?;
            Ok(select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })
    }

    /// Notes that the cache has nothing left of these responses.
    pub fn note_purged(&self, responses: &[(Owner, String)]) -> Result<(), StoreError> {
        self.database.erase(|transaction| {
            let mut delete = transaction.prepare("DELETE FROM deleted WHERE id = ?")?;
            Ok(responses.iter().try_for_each(|(_, id)| delete.execute([id]).map(drop))?)
        })
    }
}

/// The key that each item of a conversation has, or would have.
pub fn hashes(owner: &Owner, items: &[ItemText]) -> Vec<Hash> {
    chain(owner, items).map(|(_, hash)| hash.into()).collect()
}

/// Each item with its key.
fn chain<'a>(
    owner: &Owner,
    items: impl IntoIterator<Item = &'a ItemText>,
) -> impl Iterator<Item = (&'a ItemText, blake3::Hash)> {
    items.into_iter().scan(*owner, |before, item| {
        let hash = blake3::keyed_hash(before, item.json.as_bytes());
        *before = hash.into();
        Some((item, hash))
    })
}

impl ItemText {
    pub fn new(item: &Value) -> Self {
        Self { id: item["id"].as_str().map(String::from), json: item.to_string(), author: author(item) }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.id.as_ref().map_or(0, String::len) + self.json.len()
    }
}

impl Item {
    pub fn parse(id: String, json: &str) -> Result<Self, StoreError> {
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

fn used_bytes(transaction: &Transaction, owner: &Owner) -> Result<i64, StoreError> {
    Ok(transaction.query_row("SELECT bytes FROM owners WHERE owner = ?", [owner], |row| row.get(0))?)
}

#[cfg(test)]
mod tests;

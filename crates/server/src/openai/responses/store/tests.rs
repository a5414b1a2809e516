use std::{fs, thread};

use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;

use super::*;

const A: &Owner = &[0; 32];
const B: &Owner = &[1; 32];

fn store(home: &TempDir) -> Store {
    Store::new(Some(home.path().join("data/responses.sqlite3")))
}

fn file(store: &Store) -> Vec<u8> {
    fs::read(store.path().unwrap()).unwrap()
}

fn file_holds(store: &Store, text: &str) -> bool {
    String::from_utf8_lossy(&file(store)).contains(text)
}

/// Saves a response whose items are strings, and whose output is the last of them.
fn save(store: &Store, owner: &Owner, id: &str, items: &[impl AsRef<str>]) {
    let items: Vec<Value> = items.iter().map(|item| item.as_ref().into()).collect();
    let (output, input) = items.split_last().unwrap();
    store.save(owner, id, input, &json!({"output": [output]})).unwrap();
}

fn items(store: &Store, owner: &Owner, id: &str) -> Option<Value> {
    store.load(owner, id).unwrap().map(|stored| stored.items.into_iter().map(|item| item.value).collect())
}

fn execute(store: &Store, sql: &str) {
    Connection::open(store.path().unwrap()).unwrap().execute_batch(sql).unwrap();
}

#[test]
fn a_conversation_that_is_sent_again_each_turn_is_kept_once() {
    let home = TempDir::new().unwrap();
    let store = store(&home);
    let conversation: Vec<String> = (0..80).map(|index| format!("{index:9999}")).collect();
    for end in (2..=80).step_by(2) {
        save(&store, A, &format!("r{end}"), &conversation[..end]);
    }
    // Each turn is two items, and one more in its response's object. Whole copies would take 16 MB.
    assert!(file(&store).len() < 40 * 4 * 10_000, "{}", file(&store).len());
    assert_eq!(items(&store, A, "r6"), Some(json!(conversation[..6])));
}

#[test]
fn deleting_erases_all_that_no_other_response_continues() {
    let home = TempDir::new().unwrap();
    let store = store(&home);
    save(&store, A, "first", &["apple", "banana"]);
    save(&store, A, "left", &["apple", "banana", "cherry", "damson"]);
    save(&store, A, "right", &["apple", "banana", "cherry", "elder"]);

    assert!(store.delete(A, "first").unwrap() && store.delete(A, "left").unwrap());
    assert!(!store.delete(A, "left").unwrap());
    assert_eq!(items(&store, A, "first"), None);
    assert_eq!(items(&store, A, "right"), Some(json!(["apple", "banana", "cherry", "elder"])));
    assert!(!file_holds(&store, "damson") && file_holds(&store, "apple"));

    assert!(store.delete(A, "right").unwrap());
    assert!(!file_holds(&store, "apple"));
}

#[test]
fn owners_share_nothing_even_of_equal_conversations() {
    let home = TempDir::new().unwrap();
    let store = store(&home);
    save(&store, A, "mine", &["apple", "banana"]);
    save(&store, B, "theirs", &["apple", "banana"]);
    let id = &store.load(A, "mine").unwrap().unwrap().items[0].id;
    assert_eq!(store.item(A, id).unwrap().unwrap().value, "apple");
    assert!(store.item(B, id).unwrap().is_none());
    assert_eq!(items(&store, B, "mine"), None);
    assert!(!store.delete(B, "mine").unwrap());
}

#[test]
fn a_response_expires_after_thirty_days() {
    let home = TempDir::new().unwrap();
    let store = store(&home);
    save(&store, A, "old", &["apple"]);
    execute(&store, "UPDATE responses SET expires_at = expires_at - 29 * 86400");
    assert!(items(&store, A, "old").is_some());
    execute(&store, "UPDATE responses SET expires_at = expires_at - 86400");
    assert_eq!(items(&store, A, "old"), None);
    assert!(!file_holds(&store, "apple"));
}

#[test]
fn a_full_store_lets_the_oldest_responses_go() {
    let home = TempDir::new().unwrap();
    let store = Store { capacity: 500_000, ..store(&home) };
    for index in 0..10 {
        save(&store, A, &format!("r{index}"), &[index.to_string().repeat(100_000), "done".into()]);
    }
    let kept: Vec<_> = (0..10).filter(|index| items(&store, A, &format!("r{index}")).is_some()).collect();
    assert_eq!(kept, [6, 7, 8, 9]);
    assert!(file(&store).len() <= 500_000);
}

#[test]
fn several_servers_can_create_and_write_one_file_at_once() {
    let home = TempDir::new().unwrap();
    thread::scope(|scope| {
        for server in 0..4 {
            let store = store(&home);
            scope.spawn(move || (0..5).for_each(|turn| save(&store, A, &format!("{server}-{turn}"), &["x", "y"])));
        }
    });
    let store = store(&home);
    assert!((0..20).all(|at| items(&store, A, &format!("{}-{}", at / 5, at % 5)) == Some(json!(["x", "y"]))));
}

#[test]
fn a_later_format_is_left_alone_and_deleting_the_file_starts_afresh() {
    let home = TempDir::new().unwrap();
    let store = store(&home);
    save(&store, A, "first", &["apple"]);
    execute(&store, "PRAGMA user_version = 2");
    assert!(matches!(store.delete(A, "first"), Err(StoreError::Version(2, 1))));
    assert!(file_holds(&store, "apple"));
    fs::remove_file(store.path().unwrap()).unwrap();
    save(&store, A, "second", &["banana"]);
    assert!(file_holds(&store, "banana"));
}

#[test]
#[cfg(unix)]
fn only_its_user_can_read_the_file() {
    use std::os::unix::fs::PermissionsExt;

    let home = TempDir::new().unwrap();
    save(&store(&home), A, "first", &["apple"]);
    let mode = |path| fs::metadata(home.path().join(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("data"), mode("data/responses.sqlite3")), (0o700, 0o600));
}

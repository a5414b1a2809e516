//! JSON files as Python and text editors write them.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;
use crate::file::ModelFile;

/// Settings under the keys that transformers uses.
pub type Config = Map<String, Value>;

/// The most JSON that a settings file or a safetensors header may hold. The safetensors format sets this limit.
pub(crate) const MAX_JSON_BYTES: u64 = 100_000_000;

/// Reads a file that holds one JSON object. It may start with a byte order mark. Python's bare `NaN`, `Infinity` and
/// `-Infinity` become strings, so they trouble only a reader who wants that very key as a number.
pub fn read_json(path: &Path) -> Result<Config, Error> {
    read(path, "object", |text| serde_json::from_slice(text))
}

/// The same for a file that holds one array.
pub fn read_json_list(path: &Path) -> Result<Vec<Value>, Error> {
    read(path, "array", |text| serde_json::from_slice(text))
}

fn read<T>(path: &Path, kind: &str, parse: fn(&[u8]) -> serde_json::Result<T>) -> Result<T, Error> {
    let file = ModelFile::open(path)?;
    if file.len > MAX_JSON_BYTES {
        return Err(file.damaged(format!("{} bytes are too many for a file of settings", file.len)));
    }
    let bytes = file.read(0, file.len as usize)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    parse(&quote_non_finite(text)).map_err(|error| file.damaged(format!("it is not a JSON {kind} ({error})")))
}

fn quote_non_finite(mut text: &[u8]) -> Vec<u8> {
    const WORDS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    let mut quoted = Vec::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let [byte, rest @ ..] = text {
        if !in_string && let Some(word) = WORDS.iter().find(|word| text.starts_with(word)) {
            quoted.extend([b"\"", *word, b"\""].concat());
            text = &text[word.len()..];
            continue;
        }
        in_string ^= *byte == b'"' && !escaped;
        escaped = *byte == b'\\' && !escaped;
        quoted.push(*byte);
        text = rest;
    }
    quoted
}

//! Reads `settings.toml`. A mistake is reported with its line number, but the line is not shown: it may hold the key.

use std::fmt::Display;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use anyhow::{Context, anyhow};
use dalsegno_runtime::{Device, Home, StateForm};
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::commands::size::Size;

/// The version of the file's format, and that of a file that names none.
const VERSION: u32 = 1;

/// The options of `serve`, whose keys may be spelled with `_` or `-`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(rename = "version")]
    _version: IgnoredAny,
    pub models: Vec<PathBuf>,
    pub host: Option<String>,
    pub port: Option<u16>,
    #[serde(alias = "api-key", deserialize_with = "secrets")]
    pub api_key: Vec<String>,
    #[serde(alias = "inference-key", deserialize_with = "secrets")]
    pub inference_key: Vec<String>,
    #[serde(alias = "allow-no-key")]
    pub allow_no_key: bool,
    #[serde(alias = "allow-host")]
    pub allow_host: Vec<String>,
    #[serde(alias = "allow-origin")]
    pub allow_origin: Vec<String>,
    #[serde(alias = "max-streams")]
    pub max_streams: Option<NonZeroUsize>,
    #[serde(alias = "max-queue")]
    pub max_queue: Option<NonZeroU32>,
    #[serde(alias = "client-timeout")]
    pub client_timeout: Option<NonZeroU32>,
    #[serde(alias = "drain-timeout")]
    pub drain_timeout: Option<u32>,
    pub context: Option<NonZeroUsize>,
    #[serde(alias = "cache-dir")]
    pub cache_dir: Option<PathBuf>,
    #[serde(alias = "cache-memory")]
    pub cache_memory: Option<Size>,
    #[serde(alias = "cache-disk")]
    pub cache_disk: Option<Size>,
    #[serde(alias = "cache-state", deserialize_with = "named")]
    pub cache_state: Option<StateForm>,
    #[serde(deserialize_with = "named")]
    pub device: Option<Device>,
    pub threads: Option<NonZeroUsize>,
}

/// Read first, so that a newer file is refused for its version and not for a key that it adds.
#[derive(Deserialize)]
struct Header {
    #[serde(default, rename = "version", deserialize_with = "version")]
    _version: (),
}

impl Settings {
    /// The user's settings. A missing file or home folder sets nothing.
    pub fn find() -> anyhow::Result<Self> {
        Home::find().map_or(Ok(Self::default()), |home| Self::read(&home.settings_file()))
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let text = text.trim_start_matches('\u{feff}');
        toml::from_str::<Header>(text).and_then(|_| toml::from_str(text)).map_err(|error| {
            let before = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(before).filter(|&byte| byte == b'\n').count();
            anyhow!("{}, line {line}: {}", path.display(), error.message())
        })
    }
}

fn version<'de, D: Deserializer<'de>>(value: D) -> Result<(), D::Error> {
    match u32::deserialize(value)? {
        VERSION => Ok(()),
        other => Err(Error::custom(format!("this release reads settings of version {VERSION}, not {other}"))),
    }
}

/// One key or a list. The usual error would quote the value.
fn secrets<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let keys = match toml::Value::deserialize(value)? {
        toml::Value::Array(keys) => keys,
        key => vec![key],
    };
    let keys: Option<_> = keys.iter().map(|key| key.as_str().map(String::from)).collect();
    keys.ok_or_else(|| Error::custom("inference_key and api_key must be a string in quotes, or a list of them"))
}

/// A value that is spelled as on the command line.
fn named<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(value: D) -> Result<Option<T>, D::Error> {
    String::deserialize(value)?.parse().map(Some).map_err(Error::custom)
}

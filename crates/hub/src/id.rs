//! Hub ids. A parsed id is safe to put in a path or a URL as it stands.

use std::fmt;
use std::str::FromStr;

use crate::HubError;
use crate::select::split_name;

/// The hub's limit on the length of an organization's or a repository's name.
const MAX_NAME: usize = 96;
const MAX_REVISION: usize = 200;
/// The revision of an id that names none.
pub(crate) const MAIN: &str = "main";
/// Only these are read as the hub. Downloads go to `HF_ENDPOINT` all the same.
const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// A model on the hub: `org/repo`, then perhaps `@REVISION`, then perhaps `:QUANT` for one GGUF file of it.
///
/// It is also parsed from the address of the repository's page, or of a folder or a file in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId {
    repo: String,
    revision: Option<String>,
    quant: Option<String>,
}

impl ModelId {
    /// `org/repo`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    /// The branch, tag or commit, unless it is `main`.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// What follows the colon.
    pub fn quant(&self) -> Option<&str> {
        self.quant.as_deref()
    }

    /// The repository's folder in the cache.
    pub(crate) fn folder(&self) -> String {
        format!("models--{}", self.repo.replace('/', "--"))
    }

    pub(crate) fn from_folder(folder: &str) -> Option<Self> {
        Self::checked(&folder.strip_prefix("models--")?.replace("--", "/"), None, None)
    }

    pub(crate) fn with_quant(&self, quant: &str) -> Self {
        Self { quant: Some(quant.to_owned()), ..self.clone() }
    }

    /// The same repository and revision.
    pub fn without_quant(&self) -> Self {
        Self { quant: None, ..self.clone() }
    }

    pub(crate) fn with_revision(&self, revision: &str) -> Option<Self> {
        Self::checked(&self.repo, Some(revision), self.quant())
    }

    fn checked(repo: &str, revision: Option<&str>, quant: Option<&str>) -> Option<Self> {
        let plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        // The cache writes `/` as `--`, so a name with `--` in it, or `-` at an end, could alias another repository.
        let name = |part: &str| {
            let edge = ['.', '-'];
            plain(part)
                && part.len() <= MAX_NAME
                && !(part.starts_with(edge) || part.ends_with(edge) || part.contains("--") || part.contains(".."))
        };
        let is_ref =
            |text: &str| text.len() <= MAX_REVISION && text.split('/').all(|it| plain(it) && !it.starts_with('.'));
        let is_valid = repo.split_once('/').is_some_and(|(org, repo)| name(org) && name(repo))
            && revision.is_none_or(is_ref)
            && quant.is_none_or(plain);
        let revision = revision.filter(|revision| *revision != MAIN).map(str::to_owned);
        is_valid.then(|| Self { repo: repo.to_owned(), revision, quant: quant.map(str::to_owned) })
    }

    fn from_short(text: &str) -> Option<Self> {
        let (rest, quant) = text.split_once(':').map_or((text, None), |(rest, quant)| (rest, Some(quant)));
        let (repo, revision) = rest.split_once('@').map_or((rest, None), |(repo, revision)| (repo, Some(revision)));
        Self::checked(repo, revision, quant)
    }

    /// From what follows the host.
    fn from_address(address: &str) -> Option<Self> {
        let address = address.split('#').next()?.replace("%2F", "/").replace("%2f", "/");
        let (path, query) = address.split_once('?').unwrap_or((&address, ""));
        let path = path.trim_end_matches('/');
        // The page of a repository names the GGUF file that it shows in this way.
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")).and_then(gguf_stem);
        let parts: Vec<_> = path.split('/').collect();
        let [org, repo, view @ ("tree" | "blob" | "resolve"), rest @ ..] = &parts[..] else {
            let id = Self::from_short(path)?;
            return Self::checked(&id.repo, id.revision(), id.quant().or(shown));
        };
        let (revision, inside) = rest.split_at_checked(if rest.first() == Some(&"refs") { 3 } else { 1 })?;
        // Large quantizations each have a folder of their name.
        let quant = if *view == "tree" { inside.last().copied() } else { gguf_stem(inside.last()?) };
        Self::checked(&format!("{org}/{repo}"), Some(&revision.join("/")), shown.or(quant))
    }
}

/// A GGUF file's name without its folder, the number of its part, and its extension.
fn gguf_stem(path: &str) -> Option<&str> {
    let stem = path.rsplit('/').next()?.strip_suffix(".gguf")?;
    Some(split_name(stem).map_or(stem, |(stem, _)| stem))
}

impl FromStr for ModelId {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        let bare = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
        let address = HOSTS.iter().find_map(|host| bare.strip_prefix(host)).or_else(|| text.strip_prefix("hf://"));
        let id = address.map_or_else(|| Self::from_short(text), Self::from_address);
        id.ok_or_else(|| HubError::BadId { text: text.to_owned() })
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let marked = |mark: char, part: Option<&str>| part.map(|part| format!("{mark}{part}")).unwrap_or_default();
        f.pad(&format!("{}{}{}", self.repo, marked('@', self.revision()), marked(':', self.quant())))
    }
}

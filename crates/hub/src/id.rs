//! Hub ids. A parsed id is safe to put in a path or a URL as it stands.

use std::fmt;
use std::str::FromStr;

use crate::HubError;

/// The hub's limit on the length of an organization's or a repository's name.
const MAX_NAME: usize = 96;

/// A model on the hub: `org/repo`, or `org/repo:QUANT` for one GGUF file of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelId {
    repo: String,
    quant: Option<String>,
}

impl ModelId {
    /// `org/repo`.
    pub fn repo(&self) -> &str {
        &self.repo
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
        folder.strip_prefix("models--")?.replace("--", "/").parse().ok()
    }

    pub(crate) fn with_quant(&self, quant: &str) -> Self {
        Self { repo: self.repo.clone(), quant: Some(quant.to_owned()) }
    }
}

impl FromStr for ModelId {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        let (repo, quant) = text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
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
        if repo.split_once('/').is_some_and(|(org, repo)| name(org) && name(repo)) && quant.is_none_or(plain) {
            Ok(Self { repo: repo.to_owned(), quant: quant.map(str::to_owned) })
        } else {
            Err(HubError::BadId { text: text.to_owned() })
        }
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.quant {
            Some(quant) => f.pad(&format!("{}:{quant}", self.repo)),
            None => f.pad(&self.repo),
        }
    }
}

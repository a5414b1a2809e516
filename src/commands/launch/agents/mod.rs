//! How each agent is pointed at a server: by variables, arguments and files of ours, so that none of its files change.
//!
//! These must win over whatever the user's environment and the agent's settings say of other servers, and must never
//! allow the agent what those settings do not. A key goes only in a variable, since every user of the machine can read
//! arguments.

mod aider;
mod claude;
mod codex;
mod opencode;

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fs, io, path, process};

use anyhow::Context;
use dalsegno_runtime::Home;
use serde_json::Value;

use super::endpoint::Endpoint;
use super::proxy;

pub use self::{aider::AIDER, claude::CLAUDE, codex::CODEX, opencode::OPENCODE};

pub struct Agent {
    pub program: &'static str,
    /// The command that installs it.
    pub install: &'static str,
    /// Its second argument is the user's own arguments.
    configure: fn(&Endpoint<'_>, &[OsString]) -> anyhow::Result<Setup>,
}

pub struct Setup {
    pub variables: Vec<(&'static str, String)>,
    /// These come before the user's own.
    pub arguments: Vec<String>,
}

impl Agent {
    /// `own` are the user's arguments.
    pub fn setup(&self, endpoint: &Endpoint<'_>, own: &[OsString]) -> anyhow::Result<Setup> {
        let mut setup = (self.configure)(endpoint, own)?;
        setup.variables.extend(proxy::exemptions(endpoint.base));
        Ok(setup)
    }
}

/// Writes a model's metadata for an agent that reads it only from a file, and gives the path. The name follows from
/// the content, so that agents on other models keep theirs.
fn save_metadata(program: &str, metadata: &Value) -> anyhow::Result<String> {
    let (text, mut hasher) = (format!("{metadata:#}\n"), DefaultHasher::new());
    text.hash(&mut hasher);
    let home = Home::find().context("there is no home folder for the model's metadata; set DALSEGNO_HOME")?;
    let folder = path::absolute(home.launch_dir())?;
    let path = folder.join(format!("{program}-{:016x}.json", hasher.finish()));
    let write = || -> io::Result<()> {
        // Another agent may be reading it.
        let partial = path.with_extension(process::id().to_string());
        fs::create_dir_all(&folder)?;
        fs::write(&partial, text)?;
        fs::rename(partial, &path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    path.to_str()
        .map(String::from)
        .with_context(|| format!("{program} cannot be given {}: it is not UTF-8", path.display()))
}

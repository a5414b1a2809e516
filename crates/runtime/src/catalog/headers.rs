//! What each model's headers say, remembered in the cache folder so that a list need not read them again.

use std::collections::HashMap;
use std::fs;

use serde::{Deserialize, Serialize};
use tracing::subscriber::{NoSubscriber, with_default};

use super::FoundModel;
use crate::fingerprint::fingerprint;
use crate::{DeviceChoice, DeviceOptions, Fit, Home, LoadError, LoadOptions, Machine};

/// What a model is.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is the field of its name in the admin API")]
pub struct Header {
    pub task: String,
    pub family: Option<String>,
    pub parameters: u64,
    pub weight_type: Option<String>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct HeadersFile {
    /// Of the build that wrote it, which stands for its format too: another may know other families.
    version: u64,
    /// By the revision of a model's files.
    models: HashMap<u64, Result<Header, String>>,
}

/// Each model's header, or why it cannot be loaded.
pub fn read_headers(models: &[FoundModel]) -> Vec<Result<Header, String>> {
    let file = Home::find().map(|home| home.headers_file());
    let known = file.as_ref().and_then(|file| serde_json::from_slice(&fs::read(file).ok()?).ok());
    let known = known.filter(|known: &HeadersFile| known.version == fingerprint()).unwrap_or_default();
    let mut seen = HeadersFile { version: fingerprint(), models: HashMap::new() };
    let header = |found: &FoundModel| {
        let first =
            || known.models.get(&found.revision()).cloned().unwrap_or_else(|| read(found).map_err(|it| it.to_string()));
        found.problem.clone().map_or_else(|| seen.models.entry(found.revision()).or_insert_with(first).clone(), Err)
    };
    let headers = models.iter().map(header).collect();
    if let Some(file) = file.filter(|_| seen.models != known.models) {
        // Without it, the next list is only slower.
        let _ = serde_json::to_vec(&seen).map(|bytes| super::replace(&file, &bytes));
    }
    headers
}

fn read(found: &FoundModel) -> Result<Header, LoadError> {
    let machine = Machine::idle(&DeviceOptions { choice: DeviceChoice::Named("cpu"), ..DeviceOptions::default() })?;
    let Fit { summary, task, .. } =
        with_default(NoSubscriber::default(), || Fit::new(&found.located, &LoadOptions::default(), &machine))?;
    let weight_type = summary.weight_types.into_iter().next().map(|(name, _)| name);
    Ok(Header { task: task.name().into(), family: summary.family, parameters: summary.parameters, weight_type })
}

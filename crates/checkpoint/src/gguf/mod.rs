//! GGUF files, whole or split, translated into the terms of transformers.

mod config;
mod gemma4;
mod generation;
mod header;
mod hybrids;
mod latent;
mod metadata;
mod mixtures;
mod names;
mod types;

use std::path::Path;

use header::Header;
pub use metadata::{Metadata, Value};

use crate::checkpoint::Origin;
use crate::experts::{Stacking, unstack};
use crate::file::PartName;
use crate::{Checkpoint, Error};

pub(crate) fn open(path: &Path) -> Result<Checkpoint, Error> {
    let Header { metadata, mut tensors } = read_parts(path)?;
    let config = config::translate(&metadata, &mut tensors)?;
    let tensors = unstack(path, names::translate(&metadata, &config, tensors)?, Stacking::Halves)?;
    let generation = generation::translate(&metadata)?;
    Ok(Checkpoint { origin: Origin::Gguf(metadata), config, generation, tensors })
}

/// The first part's metadata and every part's tensors, given any part.
fn read_parts(path: &Path) -> Result<Header, Error> {
    let mut whole = header::read(path)?;
    let count = whole.metadata.integer("split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(whole);
    }
    let name = path.file_name().and_then(|name| PartName::parse(name.to_str()?));
    let name = name.filter(|name| name.count as i64 == count).ok_or_else(|| {
        let pattern = format!("NAME-00001-of-{count:05}.gguf");
        Error::not_a_model(
            path,
            format!("it is one of {count} parts, which must lie together with names like {pattern}"),
        )
    })?;
    for (number, name) in (0..).zip(name.all()) {
        let path = path.with_file_name(name);
        let part = header::read(&path)?;
        if [part.metadata.integer("split.no"), part.metadata.integer("split.count")] != [Some(number), Some(count)] {
            return Err(Error::damaged(&path, format!("it is not part {} of {count}", number + 1)));
        }
        if number == 0 {
            whole = part;
        } else if let Some(name) = part.tensors.keys().find(|name| whole.tensors.contains_key(*name)) {
            return Err(Error::damaged(&path, format!("an earlier part also holds tensor `{name}`")));
        } else {
            whole.tensors.extend(part.tensors);
        }
    }
    match (whole.metadata.integer("split.tensors.count"), whole.tensors.len()) {
        (Some(stated), found) if stated != found as i64 => {
            Err(Error::damaged(path, format!("its parts hold {found} tensors instead of {stated}")))
        }
        _ => Ok(whole),
    }
}

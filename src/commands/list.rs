//! `dalsegno list`: the complete models in the hub cache.

use std::io::{self, Write};

use dalsegno_hub::{CachedModel, Hub};
use indicatif::HumanBytes;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array of objects with name, size in bytes, and path
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let models = Hub::from_env()?.list()?;
    let mut out = io::stdout().lock();
    if args.json {
        let entry = |model: &CachedModel| json!({"name": model.id.to_string(), "size": model.size, "path": model.path.to_string_lossy()});
        writeln!(out, "{:#}", models.iter().map(entry).collect::<Value>())?;
    } else if !models.is_empty() {
        let rows =
            Vec::from_iter(models.iter().map(|model| [model.id.to_string(), HumanBytes(model.size).to_string()]));
        super::table::print(&mut out, ["NAME", "SIZE"], &rows)?;
    } else {
        writeln!(io::stderr(), "The cache holds no models. Download one with `dalsegno pull org/repo`.")?;
    }
    Ok(())
}

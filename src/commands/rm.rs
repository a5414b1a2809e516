//! `dalsegno rm`: remove models from the hub cache. It takes hub ids only, so it can never delete a path.

use std::io::{self, Write};

use dalsegno_hub::{Hub, ModelId};
use indicatif::HumanBytes;

#[derive(clap::Args)]
pub struct Args {
    /// org/repo for all of a repository's files, or org/repo:QUANT for one quantization
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<ModelId>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let hub = Hub::from_env()?;
    for id in &args.models {
        let freed = hub.remove(id)?;
        writeln!(io::stdout(), "Removed {id} ({} freed)", HumanBytes(freed))?;
    }
    Ok(())
}

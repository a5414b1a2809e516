//! `dalsegno rm`: remove models with their cached prompts and expert files, aliases, or unfinished downloads. It takes
//! names only, so it can never delete a path.

use std::io::{self, Write};
use std::path::PathBuf;

use dalsegno_hub::{Hub, ModelId};
use dalsegno_runtime::Removal;
use indicatif::HumanBytes;

use super::choose::Chooser;
use super::serve::cache::cache_dir;

#[derive(clap::Args)]
pub struct Args {
    /// A name from `dalsegno list`, or org/repo for all of a repository's files
    #[arg(required_unless_present = "unfinished", value_name = "MODEL")]
    models: Vec<String>,

    /// Remove only the unfinished downloads of those repositories, or of all
    #[arg(long)]
    unfinished: bool,

    /// Where its cached prompts are [default: that of `serve`]
    #[arg(long, env = "DALSEGNO_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if args.unfinished {
        return remove_unfinished(&args.models);
    }
    let mut chooser = Chooser::usual()?;
    let (cache_dir, libraries) = (cache_dir(args.cache_dir, &chooser.settings), chooser.catalog.libraries.clone());
    let listing = chooser.listing();
    // A slip in the last name removes nothing.
    let removals =
        args.models.iter().map(|name| Removal::find(listing, &libraries, name)).collect::<Result<Vec<_>, _>>()?;
    for removal in removals {
        let freed = HumanBytes(removal.run(listing, cache_dir.as_deref())?);
        match &removal {
            Removal::Alias(alias) => writeln!(io::stdout(), "Removed the alias {alias}"),
            Removal::Hub(id) => writeln!(io::stdout(), "Removed {id} ({freed} freed)"),
            Removal::Own(located) => writeln!(io::stdout(), "Removed {} ({freed} freed)", located.name),
        }?;
        for alias in removal.dependent_aliases(listing).iter().filter(|alias| !args.models.contains(alias)) {
            writeln!(io::stderr(), "The alias {alias} now stands for nothing.")?;
        }
    }
    Ok(())
}

fn remove_unfinished(names: &[String]) -> anyhow::Result<()> {
    let hub = Hub::from_env()?;
    let ids = match names {
        [] => hub.unfinished()?.into_iter().filter(|it| !it.is_running).map(|it| it.id).collect(),
        names => names.iter().map(|name| name.parse()).collect::<Result<Vec<ModelId>, _>>()?,
    };
    if ids.is_empty() {
        writeln!(io::stderr(), "There are no unfinished downloads.")?;
    }
    for id in ids {
        let freed = HumanBytes(hub.remove_unfinished(&id)?);
        writeln!(io::stdout(), "Removed the unfinished download of {} ({freed} freed)", id.repo())?;
    }
    Ok(())
}

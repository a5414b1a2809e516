//! `dalsegno cache`: shows and clears the prompts that servers keep on disk. Servers may be running meanwhile.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use dalsegno_cache::{CacheFolder, ModelEntries};
use dalsegno_runtime::settings::{Seconds, Settings};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};

use super::serve::cache::cache_dir;

/// Hex digits of a key that the table shows.
const SHORT_KEY: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    /// The folder [default: that of `serve`]
    #[arg(long, env = "DALSEGNO_CACHE_DIR", value_name = "DIR", global = true)]
    cache_dir: Option<PathBuf>,

    /// Print one JSON object, of what is there or of what was removed
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List what each model has on disk (the default)
    #[command(visible_alias = "list")]
    Show,
    /// Remove what is on disk
    Clear {
        /// A name or a key from the list [default: all]
        model: Option<String>,
        /// Only what has not been used for this long, as in 12h or 30d
        #[arg(long, value_name = "DURATION", value_parser = age)]
        older_than: Option<Seconds>,
    },
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let dir = cache_dir(args.cache_dir, &Settings::find()?).context("there is no home folder; pass --cache-dir")?;
    let folder = CacheFolder::new(&dir);
    let path = folder.path().display();
    let mut holdings = folder.model_entries().with_context(|| format!("cannot read {path}"))?;
    if let Some(Action::Clear { model, older_than }) = &args.action {
        if let Some(model) = model {
            holdings.retain(|it| it.name == *model || model.len() >= SHORT_KEY && it.key.starts_with(model));
            ensure!(!holdings.is_empty(), "{path} holds nothing of `{model}`; `dalsegno cache` lists what it holds");
        }
        let clear = |holding: &ModelEntries| match older_than {
            Some(age) => folder.remove_older(holding, SystemTime::now() - Duration::from(*age)),
            None => folder.remove(holding).map(|()| holding.clone()),
        };
        holdings =
            holdings.iter().map(clear).collect::<io::Result<_>>().with_context(|| format!("cannot clear {path}"))?;
        holdings.retain(|removed| removed.entries > 0);
    }

    let entries: usize = holdings.iter().map(|it| it.entries).sum();
    let bytes: u64 = holdings.iter().map(|it| it.bytes).sum();
    let mut out = io::stdout().lock();
    if args.json {
        let models: Value = holdings.iter().map(to_json).collect();
        writeln!(out, "{:#}", json!({"path": path.to_string(), "entries": entries, "size": bytes, "models": models}))?;
    } else if let Some(Action::Clear { .. }) = args.action {
        writeln!(out, "Removed {entries} entries ({}) from {path}", HumanBytes(bytes))?;
    } else {
        print_table(&mut out, &holdings)?;
        writeln!(out, "{entries} entries ({}) in {path}", HumanBytes(bytes))?;
    }
    Ok(())
}

/// A bare number is likelier meant as days than as seconds, so it is refused.
fn age(text: &str) -> Result<Seconds, &'static str> {
    if text.parse::<f64>().is_ok() { Err("give its unit, as in 12h or 30d") } else { text.parse() }
}

fn to_json(ModelEntries { key, name, entries, bytes, used, .. }: &ModelEntries) -> Value {
    let used = used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({"name": name, "key": key, "entries": entries, "size": bytes, "used": used})
}

fn print_table(out: &mut impl Write, holdings: &[ModelEntries]) -> io::Result<()> {
    if holdings.is_empty() {
        return Ok(());
    }
    let row = |ModelEntries { key, name, entries, bytes, used, .. }: &ModelEntries| {
        let (size, age) = (HumanBytes(*bytes).to_string(), HumanDuration(used.elapsed().unwrap_or_default()));
        [name.clone(), format!("{key:.SHORT_KEY$}"), entries.to_string(), size, format!("{age} ago")]
    };
    super::table::print(out, ["MODEL", "KEY", "ENTRIES", "SIZE", "USED"], &Vec::from_iter(holdings.iter().map(row)))?;
    writeln!(out)
}

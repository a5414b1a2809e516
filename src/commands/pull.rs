//! `dalsegno pull`: download a model into the hub cache. Other commands download through here too.

use std::io::{self, Write};
use std::path::PathBuf;

use dalsegno_hub::{Hub, ModelId, Progress};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

#[derive(clap::Args)]
pub struct Args {
    /// A hub id: org/repo, or org/repo:QUANT for one GGUF file
    model: ModelId,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let path = Hub::from_env()?.pull(&args.model, &mut download_bar(&args.model))?;
    Ok(writeln!(io::stdout(), "{}", path.display())?)
}

/// The model's folder or file: from the cache if it is complete there, and else downloaded with a progress bar.
pub fn resolve(id: &ModelId) -> anyhow::Result<PathBuf> {
    Ok(Hub::from_env()?.resolve(id, &mut download_bar(id))?)
}

/// Shows a download on standard error from its first report until it is dropped: one line, and on a terminal a bar.
fn download_bar(id: &ModelId) -> impl FnMut(Progress) {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let style = style.expect("the template is valid");
    let (mut bar, mut shown) = (None, String::new());
    move |progress| {
        let bar = bar.get_or_insert_with(|| {
            // A closed standard error must not end the download.
            let _ = writeln!(io::stderr(), "Downloading {id} ({})", HumanBytes(progress.total));
            ProgressBar::new(progress.total).with_style(style.clone())
        });
        bar.set_position(progress.done);
        super::job::progress(progress.done, progress.total);
        if progress.waiting {
            let _ = bar.suspend(|| writeln!(io::stderr(), "Waiting for another download of {}", progress.file));
        } else if shown != progress.file {
            progress.file.clone_into(&mut shown);
            bar.set_message(shown.clone());
            // Bytes that were resumed from disk say nothing of the speed.
            bar.reset_eta();
        }
    }
}

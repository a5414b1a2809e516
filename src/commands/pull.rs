//! `dalsegno pull`: download a model into the hub cache. Other commands download through here too.

use std::io::{self, Write};

use dalsegno_hub::{Hub, ModelId, Progress};
use dalsegno_runtime::Room;
use dalsegno_runtime::settings::Settings;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::memory::LimitArgs;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id (org/repo[@REVISION][:QUANT]), or the address of a model's page or GGUF file
    model: ModelId,

    /// Download it even if it would not load or fit here
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    limits: LimitArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut bar = download_bar(&args.model);
    let path = match args.force {
        true => Hub::from_env()?.pull(&args.model, &mut bar)?,
        false => Room::Options(&args.limits.options(&Settings::find()?)).pull(&args.model, &mut bar)?,
    };
    drop(bar);
    Ok(writeln!(io::stdout(), "{}", path.display())?)
}

/// Shows a download on standard error from its first report until it is dropped: one line, and on a terminal a bar.
pub fn download_bar(id: &ModelId) -> impl FnMut(Progress) {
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

//! `dalsegno completions`: a script that teaches a shell the commands and their options.

use std::io::{self, Write};

use clap_complete::Shell;

const HELP: &str = "\
Examples:
  echo 'source <(dalsegno completions bash)' >> ~/.bashrc
  echo 'source <(dalsegno completions zsh)' >> ~/.zshrc    # after compinit
  mkdir -p ~/.config/fish/completions && dalsegno completions fish > ~/.config/fish/completions/dalsegno.fish";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The shell to print the script for
    shell: Shell,
}

pub fn run(args: Args, mut program: clap::Command) -> anyhow::Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "dalsegno", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

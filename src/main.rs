//! The `dalsegno` command line. Results go to standard output; progress, logs and errors go to standard error.

mod commands;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A local LLM server that gives the same reply bit for bit, however it was batched.
#[derive(Parser)]
#[command(name = "dalsegno", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Ask a model once, or chat with it
    Run(commands::run::Args),
    /// Serve models over an OpenAI-compatible HTTP API
    Serve(commands::serve::Args),
    /// Describe a model without loading its weights
    Show(commands::show::Args),
    /// Download a model from the hub, or bring it up to date
    Pull(commands::pull::Args),
    /// List the models in the hub cache
    List(commands::list::Args),
    /// Remove models from the hub cache
    Rm(commands::rm::Args),
    /// Measure tokens a second
    Bench(commands::bench::Args),
    /// Check on this machine that batching, chunking and threads never change a reply
    Verify(commands::verify::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .without_time()
        .log_internal_errors(false)
        .init();
    let result = match cli.command {
        Command::Run(args) => commands::run::run(args),
        Command::Serve(args) => commands::serve::run(args),
        Command::Show(args) => commands::show::run(args),
        Command::Pull(args) => commands::pull::run(args),
        Command::List(args) => commands::list::run(args),
        Command::Rm(args) => commands::rm::run(args),
        Command::Bench(args) => commands::bench::run(args),
        Command::Verify(args) => commands::verify::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has seen enough, as `head` does.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

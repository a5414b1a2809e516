//! `dalsegno jobs`: lists, starts, cancels and clears the jobs of a server.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use dalsegno_runtime::Home;
use dalsegno_server::JobStore;
use indicatif::HumanDuration;
use serde_json::{Value, json};

use super::remote::RemoteArgs;
use super::table;

#[derive(clap::Args)]
#[command(after_help = "Without --host or --port, list, show and clear use this machine's record and need no server.")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    /// Print JSON, as the admin routes give it
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    server: RemoteArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the jobs, newest first (the default)
    List,
    /// Print one job with its log and its result
    #[command(visible_alias = "log")]
    Show {
        /// A number from the list
        id: i64,
    },
    /// End a job that is queued or running
    Cancel {
        /// A number from the list
        id: i64,
    },
    /// Forget the jobs that have ended
    Clear,
    /// Have the server download a model
    Pull {
        /// A hub id: org/repo, or org/repo:QUANT for one GGUF file
        model: String,
    },
    /// Have the server quantize one of its models, and serve the result
    Quantize {
        /// A name from `dalsegno ps --all`
        model: String,
        /// Bits for each weight: 2, 3, 4, 5, 6 or 8
        #[arg(long, value_name = "N")]
        bits: u8,
        /// Mix: more bits for the matrices that suffer most
        #[arg(long, value_name = "N")]
        high_bits: Option<u8>,
        /// Weights that share a scale: 32, 64 or 128 [default: 64]
        #[arg(long, value_name = "N")]
        group_size: Option<u16>,
        /// The new model's name [default: the old one's, with -Nbit]
        #[arg(long)]
        name: Option<String>,
    },
    /// Have the server measure one of its models
    #[command(visible_alias = "bench")]
    Benchmark {
        /// A name from `dalsegno ps --all`
        model: String,
    },
}

pub fn run(Args { action, json, server }: Args) -> anyhow::Result<()> {
    let store = JobStore::new(Home::find().map(|home| home.jobs_file()));
    let unreadable = || format!("cannot read {}", store.path().unwrap_or("the jobs".as_ref()).display());
    let reply = match action.unwrap_or(Action::List) {
        Action::List if server.is_given() => server.find()?.get("/admin/jobs")?,
        Action::List => json!({"jobs": store.list().with_context(unreadable)?}),
        Action::Show { id } if server.is_given() => server.find()?.get(&format!("/admin/jobs/{id}"))?,
        Action::Show { id } => {
            store.get(id).with_context(unreadable)?.context("there is no such job; `dalsegno jobs` lists them")?
        }
        Action::Clear if server.is_given() => server.find()?.post("/admin/jobs/clear", &json!({}))?,
        Action::Clear => json!({"cleared": store.clear().context("cannot clear the jobs")?}),
        Action::Cancel { id } => server.find()?.post(&format!("/admin/jobs/{id}/cancel"), &json!({}))?,
        Action::Pull { model } => server.find()?.post("/admin/jobs", &json!({"kind": "pull", "model": model}))?,
        Action::Quantize { model, bits, high_bits, group_size, name } => {
            let job = json!({"kind": "quantize", "model": model, "bits": bits, "high_bits": high_bits, "group_size": group_size, "name": name});
            server.find()?.post("/admin/jobs", &job)?
        }
        Action::Benchmark { model } => {
            server.find()?.post("/admin/jobs", &json!({"kind": "benchmark", "model": model}))?
        }
    };
    let mut out = io::stdout().lock();
    Ok(if json { writeln!(out, "{reply:#}") } else { print(&mut out, &reply) }?)
}

/// Prints a list of jobs, or one job in full.
fn print(out: &mut impl Write, reply: &Value) -> io::Result<()> {
    if let Some(count) = reply["cleared"].as_u64() {
        return writeln!(out, "Cleared the jobs that had ended: {count}");
    }
    let jobs = reply["jobs"].as_array().map_or(std::slice::from_ref(reply), Vec::as_slice);
    if jobs.is_empty() {
        return writeln!(out, "There are no jobs.");
    }
    let header = ["ID", "KIND", "MODEL", "STATE", "CREATED", "PROGRESS"];
    table::print(out, header, &jobs.iter().map(row).collect::<Vec<_>>())?;
    let parts = [&reply["log"], &reply["result"]].into_iter().filter(|part| !part.is_null() && *part != "");
    parts.map(text).try_for_each(|part| writeln!(out, "\n{}", part.trim_end()))
}

fn row(job: &Value) -> [String; 6] {
    let created = Duration::from_secs(job["created_at"].as_u64().unwrap_or(0));
    let age = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(created);
    let progress = match (job["error"].as_str(), job["progress"]["done"].as_f64(), job["progress"]["total"].as_f64()) {
        (Some(error), ..) => error.into(),
        (_, Some(done), Some(total)) if total > 0.0 => format!("{:.0}%", (100.0 * done / total).floor()),
        _ => "-".into(),
    };
    let [id, kind, model, state] =
        [&job["id"], &job["request"]["kind"], &job["request"]["model"], &job["state"]].map(text);
    let model = match job["request"]["name"].as_str() {
        Some(name) => format!("{model} to {name} ({} bits)", job["request"]["bits"]),
        None => model,
    };
    [id, kind, model, state, format!("{} ago", HumanDuration(age)), progress]
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("{value:#}"), String::from)
}

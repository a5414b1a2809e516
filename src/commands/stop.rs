//! `dalsegno stop`: has a running server unload models.

use std::io::{self, Write};

use serde_json::json;

use super::remote::RemoteArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Names from `dalsegno ps`
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    #[command(flatten)]
    server: RemoteArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let server = args.server.find()?;
    for name in &args.models {
        let model = server.post("/admin/models/unload", &json!({"model": name}))?;
        let state =
            if model["state"] == "unloaded" { "is unloaded" } else { "is unloaded once its replies have ended" };
        writeln!(io::stdout(), "{} {state}", model["name"].as_str().unwrap_or(name))?;
    }
    Ok(())
}

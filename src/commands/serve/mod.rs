//! `dalsegno serve`. An option comes from the command line, else its variable, else `settings.toml`.

pub mod cache;
pub mod settings;

use std::env;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::BoolishValueParser;
use dalsegno_runtime::{Home, LoadOptions, Located, Model};
use dalsegno_server::{Access, Config, Keys, Limits, Loaded, Server};

use super::common::{self, DeviceArgs};
use cache::CacheArgs;
use settings::Settings;

const HELP: &str = "\
Routes: POST /v1/chat/completions, POST /v1/completions, GET /v1/models, GET /health.
A request names a model by its hub id, or by its folder's or file's name without .gguf.

Each option but --log is also a key of settings.toml (max_streams = 16), which lives in $DALSEGNO_HOME or else in
the platform's data folder (~/.local/share/dalsegno). Options win over variables, and those over the file.

Example:
  dalsegno serve HuggingFaceTB/SmolLM2-360M-Instruct
  curl localhost:8000/v1/chat/completions -d '{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}'";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// Folders, .gguf files or hub ids (org/repo[:QUANT]) to load [env: DALSEGNO_MODELS, with commas]
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,

    /// The address to listen on; beyond loopback it needs --api-key or --allow-no-key [default: 127.0.0.1]
    #[arg(long, env = "DALSEGNO_HOST")]
    host: Option<String>,

    /// The port to listen on; 0 takes a free one and prints it [default: 8000]
    #[arg(long, env = "DALSEGNO_PORT")]
    port: Option<u16>,

    /// An admin key, good for every route; once any key is set, all but /health need one. May be repeated
    #[arg(long, env = "DALSEGNO_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<Vec<String>>,

    /// Keys that are good for all but the admin routes (cancel, pull, delete, /admin)
    #[arg(long, env = "DALSEGNO_INFERENCE_KEY", hide_env_values = true, value_name = "KEY,...", value_delimiter = ',')]
    inference_key: Option<Vec<String>>,

    /// Listen beyond loopback without a key, so that anyone who can reach the port may use it
    #[arg(long, env = "DALSEGNO_ALLOW_NO_KEY", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_no_key: Option<bool>,

    /// Host names that a server without a key answers to, besides localhost and IP addresses; * is any
    #[arg(long, env = "DALSEGNO_ALLOW_HOST", value_name = "NAME,...", value_delimiter = ',')]
    allow_host: Option<Vec<String>>,

    /// Web origins, such as http://localhost:3000, whose pages may call the server; * is any
    #[arg(long, env = "DALSEGNO_ALLOW_ORIGIN", value_name = "ORIGIN,...", value_delimiter = ',')]
    allow_origin: Option<Vec<String>>,

    /// Replies that each model generates at once; the rest wait in order [default: 64]
    #[arg(long, env = "DALSEGNO_MAX_STREAMS", value_name = "N")]
    max_streams: Option<NonZeroUsize>,

    /// Replies that each model may have running or waiting; more get status 429 [default: 1024]
    #[arg(long, env = "DALSEGNO_MAX_QUEUE", value_name = "N")]
    max_queue: Option<NonZeroU32>,

    /// How long a client may take over its headers, or stop sending or reading [default: 30]
    #[arg(long, env = "DALSEGNO_CLIENT_TIMEOUT", value_name = "SECONDS")]
    client_timeout: Option<NonZeroU32>,

    /// How long running replies may go on after SIGTERM [default: 30]
    #[arg(long, env = "DALSEGNO_DRAIN_TIMEOUT", value_name = "SECONDS")]
    drain_timeout: Option<u32>,

    /// The most tokens in a prompt and its reply together [default: the model's own context]
    #[arg(long, env = "DALSEGNO_CONTEXT", value_name = "N")]
    context: Option<NonZeroUsize>,

    #[command(flatten)]
    cache: CacheArgs,

    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let file = Settings::find()?;
    let cache = args.cache.options(&file);
    let models = match (args.models, env::var("DALSEGNO_MODELS")) {
        (given, _) if !given.is_empty() => given,
        (_, Ok(list)) if !list.is_empty() => list.split(',').map(|model| model.trim().into()).collect(),
        _ => file.models,
    };
    if models.is_empty() {
        bail!("name a model to serve, as in `dalsegno serve HuggingFaceTB/SmolLM2-360M-Instruct`");
    }
    let device =
        DeviceArgs { device: args.device.device.or(file.device), threads: args.device.threads.or(file.threads) };
    let options = LoadOptions {
        device: device.options(),
        context: args.context.or(file.context).map(NonZeroUsize::get),
        max_streams: args.max_streams.or(file.max_streams).map(NonZeroUsize::get),
        cache,
    };
    let (default, seconds) = (Limits::default(), |seconds: u32| Duration::from_secs(seconds.into()));
    let limits = Limits {
        queue: args.max_queue.or(file.max_queue).map_or(default.queue, |queue| queue.get() as usize),
        client_timeout: (args.client_timeout.or(file.client_timeout))
            .map_or(default.client_timeout, |timeout| seconds(timeout.get())),
        drain: args.drain_timeout.or(file.drain_timeout).map_or(default.drain, seconds),
    };
    let server = Server::bind(Config {
        host: args.host.or(file.host).unwrap_or_else(|| "127.0.0.1".into()),
        port: args.port.or(file.port).unwrap_or(8000),
        access: Access::new(
            &Keys {
                admin: args.api_key.unwrap_or(file.api_key),
                inference: args.inference_key.unwrap_or(file.inference_key),
            },
            &args.allow_host.unwrap_or(file.allow_host),
            &args.allow_origin.unwrap_or(file.allow_origin),
        )?,
        allow_no_key: args.allow_no_key.unwrap_or(file.allow_no_key),
        limits,
        responses_file: Home::find().map(|home| home.responses_file()),
    })?;
    let address = server.address();
    // Nobody need be reading standard output for the server to go on.
    server.run(move || load(&models, options), || drop(writeln!(io::stdout(), "Listening on http://{address}")))
}

/// Finds every model before loading any, so that a slip in the last name shows at once.
fn load(models: &[PathBuf], options: LoadOptions) -> anyhow::Result<Vec<Loaded>> {
    let mut found: Vec<Located> = Vec::new();
    for model in models {
        let located = common::locate(model)?;
        if found.iter().any(|other| other.name == located.name) {
            bail!("two models would be named `{}`; rename one, or name a link to it", located.name);
        }
        found.push(located);
    }
    let load = |located: &Located| {
        let model = Model::load(located, options.clone()).with_context(|| located.name.clone())?;
        tracing::info!("loaded {} on {}, with a context of {} tokens", model.name(), model.device(), model.context());
        let (located, options) = (located.clone(), options.clone());
        Ok(Loaded { model, reload: Box::new(move || Model::load(&located, options.clone())) })
    };
    found.iter().map(load).collect()
}

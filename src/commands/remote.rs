//! Calls a running server, which is looked for where `serve` would listen.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::Value;
use ureq::http::Request;

use super::serve::settings::Settings;
use super::serve::{DEFAULT_HOST, DEFAULT_PORT};

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct RemoteArgs {
    /// The server's address [default: that of `serve`]
    #[arg(long, env = "DALSEGNO_HOST", global = true)]
    host: Option<String>,

    /// The server's port [default: that of `serve`]
    #[arg(long, env = "DALSEGNO_PORT", global = true)]
    port: Option<u16>,

    /// A key, if the server has keys [default: from settings.toml]
    #[arg(long, env = "DALSEGNO_API_KEY", hide_env_values = true, value_name = "KEY", global = true)]
    api_key: Option<String>,
}

#[derive(Clone)]
pub struct Remote {
    pub base: String,
    pub key: Option<String>,
    /// The key with the fewest rights, unless the user gave only another.
    inference_key: Option<String>,
}

impl RemoteArgs {
    /// Whether the user said where the server is.
    pub fn is_given(&self) -> bool {
        self.host.is_some() || self.port.is_some()
    }

    pub fn find(self) -> anyhow::Result<Remote> {
        let file = Settings::find()?;
        let host = self.host.or(file.host).unwrap_or_else(|| DEFAULT_HOST.into());
        let host = match host.parse::<IpAddr>() {
            // A server that listens on every address is on loopback too.
            Ok(address) if address.is_unspecified() => "localhost".into(),
            Ok(IpAddr::V6(address)) => format!("[{address}]"),
            _ => host,
        };
        let base = format!("http://{host}:{}", self.port.or(file.port).unwrap_or(DEFAULT_PORT));
        let variable = std::env::var("DALSEGNO_INFERENCE_KEY").unwrap_or_default();
        let listed = variable.split(',').find(|key| !key.is_empty()).map(String::from);
        let inference_key = listed.or(self.api_key.clone()).or(file.inference_key.into_iter().next());
        Ok(Remote { base, key: self.api_key.or(file.api_key.into_iter().next()), inference_key })
    }
}

impl Remote {
    /// Gives up the admin key, if the settings have a lesser one.
    pub fn for_inference(self) -> Self {
        Self { key: self.inference_key.clone().or(self.key), ..self }
    }

    /// The same keys for another server.
    pub fn at(&self, base: String) -> Self {
        Self { base, ..self.clone() }
    }

    /// Whether its address is on this machine, and nothing listens there.
    pub fn is_absent_here(&self) -> bool {
        let is_free = |address: SocketAddr| address.ip().is_loopback() && TcpStream::connect(address).is_err();
        self.base.trim_start_matches("http://").to_socket_addrs().is_ok_and(|mut addresses| addresses.all(is_free))
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.send("GET", path, String::new())
    }

    pub fn post(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        self.send("POST", path, body.to_string())
    }

    fn send(&self, method: &str, path: &str, body: String) -> anyhow::Result<Value> {
        let base = &self.base;
        let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false).max_redirects(0);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("{base}{path}"));
        let request = self.key.iter().fold(request, |request, key| request.header("x-api-key", key));
        let mut response = (agent.run(request.body(body)?)).with_context(|| {
            format!("no server answers at {base}; start `dalsegno serve`, or pass --host and --port")
        })?;
        let reply: Value = serde_json::from_reader(response.body_mut().as_reader())
            .with_context(|| format!("what answers at {base} is not Dalsegno"))?;
        if !response.status().is_success() {
            bail!("{}", reply["error"]["message"].as_str().map_or_else(|| response.status().to_string(), String::from));
        }
        Ok(reply)
    }
}

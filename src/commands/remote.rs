//! Calls a running server, which is one with the same home, or else is looked for where `serve` would listen.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, bail};
use dalsegno_runtime::settings::{Host, Settings};
use serde_json::Value;
use ureq::Body;
use ureq::http::Request;

use super::serve::address;
use super::serve::record::ServerRecord;

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args, Clone)]
pub struct RemoteArgs {
    /// The server's address [default: that of a running server, else of `serve`]
    #[arg(long, env = "DALSEGNO_HOST", global = true)]
    host: Option<Host>,

    /// The server's port [default: that of a running server, else of `serve`]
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

    /// The same as [`Self::find`], but only if there is a sign of a server. So no prompt goes to whatever else may
    /// listen on the usual port.
    pub fn find_running(self) -> anyhow::Result<Option<Remote>> {
        (self.is_given() || !ServerRecord::running().is_empty()).then(|| self.find()).transpose()
    }

    pub fn find(self) -> anyhow::Result<Remote> {
        let file = Settings::find()?;
        let (usual, mut running) = (address(self.host.clone(), self.port, &file), ServerRecord::running());
        running.sort_by_key(|server| server.port() != usual.1);
        let (host, port) =
            running.first().filter(|_| !self.is_given()).map_or(usual, |it| (it.ip().to_string(), it.port()));
        let host = match host.parse::<IpAddr>() {
            // A server that listens on every address is on loopback too.
            Ok(address) if address.is_unspecified() => "localhost".into(),
            Ok(IpAddr::V6(address)) => format!("[{address}]"),
            _ => host,
        };
        let base = format!("http://{host}:{port}");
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

    /// Takes the lesser key, if there is no other.
    pub fn with_any_key(self) -> Self {
        Self { key: self.key.or(self.inference_key.clone()), ..self }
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

    /// The body of the answer, which may take any time.
    pub fn stream(&self, path: &str, body: &Value) -> anyhow::Result<impl Read + use<>> {
        Ok(self.open("POST", path, body.to_string(), None)?.into_reader())
    }

    fn send(&self, method: &str, path: &str, body: String) -> anyhow::Result<Value> {
        self.json(self.open(method, path, body, Some(PATIENCE))?)
    }

    fn open(&self, method: &str, path: &str, body: String, patience: Option<Duration>) -> anyhow::Result<Body> {
        let base = &self.base;
        let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false).max_redirects(0);
        let agent = config.timeout_global(patience).build().new_agent();
        let request = Request::builder().method(method).uri(format!("{base}{path}"));
        let request = self.key.iter().fold(request, |request, key| request.header("x-api-key", key));
        let response = (agent.run(request.body(body)?)).with_context(|| {
            format!("no server answers at {base}; start `dalsegno serve`, or pass --host and --port")
        })?;
        let status = response.status();
        if !status.is_success() {
            let error = &self.json(response.into_body())?["error"];
            bail!("{}", error["message"].as_str().or(error.as_str()).map_or_else(|| status.to_string(), String::from));
        }
        Ok(response.into_body())
    }

    fn json(&self, body: Body) -> anyhow::Result<Value> {
        serde_json::from_reader(body.into_reader())
            .with_context(|| format!("what answers at {} is not Dalsegno", self.base))
    }
}

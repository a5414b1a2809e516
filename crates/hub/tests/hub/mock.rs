//! A hub on loopback, which sends large files from a second server as the real one does.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

/// What the store does to one request for a large file.
pub enum Fault {
    Status(u16),
    /// A 429 that names these seconds.
    RateLimit(u64),
    CloseAfter(usize),
    StallAfter(usize),
    Corrupt,
    IgnoreRange,
}

pub struct Request {
    pub to_store: bool,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// List names only, as mirrors do.
    pub bare_listing: bool,
    /// Claim this checksum for every file.
    pub false_hash: Option<String>,
    /// List each large file as so many bytes longer than it is.
    pub false_growth: usize,
    pub refusal: Option<u16>,
    /// For requests that go on to a file's end, and for those that ask for a stretch of it.
    pub faults: VecDeque<Fault>,
    pub stretch_faults: VecDeque<Fault>,
    /// The commits of revisions other than `main`.
    pub revisions: BTreeMap<String, String>,
    /// Bytes in the bodies of all answers.
    pub sent: usize,
    pub requests: Vec<Request>,
    store: String,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl Mock {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listen = |to_store| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let url = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    std::thread::spawn(move || serve(stream, &state, to_store));
                }
            });
            url
        };
        state.lock().unwrap().store = listen(true);
        Self { endpoint: listen(false), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The Range header, or nothing, of each request to the store.
    pub fn ranges(&self) -> Vec<String> {
        let range = |request: &Request| request.headers.get("range").cloned().unwrap_or_default();
        self.state().requests.iter().filter(|request| request.to_store).map(range).collect()
    }
}

#[derive(Default)]
struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    sent: Option<usize>,
    stall: bool,
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, to_store: bool) -> Option<()> {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let path = first.split(' ').nth(1)?.replace("%20", " ").replace("%23", "#");
    let request = Request { to_store, path, headers: lines.filter_map(header).collect() };
    let reply = {
        let mut state = state.lock().unwrap();
        let reply = if to_store { state.store(&request) } else { state.hub(&request.path) };
        state.sent += if first.starts_with("GET") { reply.body.len() } else { 0 };
        state.requests.push(request);
        reply
    };
    let Reply { status, headers, body, sent, stall } = reply;
    write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len())
        .ok()?;
    if first.starts_with("GET") {
        stream.write_all(&body[..sent.unwrap_or(body.len())]).ok()?;
    }
    stall.then(|| stream.read_exact(&mut [0]).ok())?
}

impl State {
    pub fn hash(&self, name: &str) -> String {
        let bytes = &self.files[name];
        let digest = match is_large(name) {
            true => digest(&SHA256, bytes),
            false => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()),
        };
        self.false_hash.clone().unwrap_or_else(|| digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn sibling(&self, name: &str) -> Value {
        let size = self.files[name].len() + if is_large(name) { self.false_growth } else { 0 };
        match (self.bare_listing, is_large(name)) {
            (true, _) => json!({"rfilename": name}),
            (_, true) => {
                json!({"rfilename": name, "size": size, "blobId": "0".repeat(40), "lfs": {"sha256": self.hash(name)}})
            }
            (_, false) => json!({"rfilename": name, "size": size, "blobId": self.hash(name)}),
        }
    }

    fn hub(&self, path: &str) -> Reply {
        let reply = |status, headers, body| Reply { status, headers, body, ..Reply::default() };
        if let Some(status) = self.refusal {
            return reply(status, String::new(), Vec::new());
        }
        if let Some(revision) = path.strip_prefix("/api/models/org/repo/revision/").and_then(|it| it.split('?').next())
        {
            let commit = if revision == "main" { Some(&self.commit) } else { self.revisions.get(revision) };
            let Some(commit) = commit else { return reply(404, String::new(), Vec::new()) };
            let siblings: Value = self.files.keys().map(|name| self.sibling(name)).collect();
            return reply(200, String::new(), json!({"sha": commit, "siblings": siblings}).to_string().into());
        }
        if let Some(name) = path.strip_prefix("/api/resolve-cache/") {
            return reply(200, format!("etag: W/\"{}\"\r\n", self.hash(name)), self.files[name].clone());
        }
        let name = path.strip_prefix("/org/repo/resolve/").unwrap().split_once('/').unwrap().1;
        if !is_large(name) {
            return reply(307, format!("location: /api/resolve-cache/{name}\r\n"), Vec::new());
        }
        let (hash, size) = (self.hash(name), self.files[name].len());
        let number = self.files.keys().position(|other| other == name).unwrap();
        let headers =
            format!("location: {}/{number}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n", self.store);
        reply(302, headers, Vec::new())
    }

    fn store(&mut self, request: &Request) -> Reply {
        let file = self.files.values().nth(request.path[1..].parse().unwrap()).unwrap();
        let range = request.headers.get("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
        let is_stretch = range.is_some_and(|(_, last)| !last.is_empty());
        let fault = if is_stretch { self.stretch_faults.pop_front() } else { self.faults.pop_front() };
        let mut reply = match range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) {
            Some((first, last)) => {
                let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(file.len() - 1));
                let headers = format!("content-range: bytes {first}-{last}/{}\r\n", file.len());
                Reply { status: 206, headers, body: file[first..=last].to_vec(), ..Reply::default() }
            }
            None => Reply { status: 200, body: file.clone(), ..Reply::default() },
        };
        match fault {
            Some(Fault::Status(status)) => reply.status = status,
            Some(Fault::RateLimit(seconds)) => {
                (reply.status, reply.headers) = (429, format!("ratelimit: \"resolvers\";r=0;t={seconds}\r\n"));
            }
            Some(Fault::CloseAfter(sent)) => reply.sent = Some(sent),
            Some(Fault::StallAfter(sent)) => (reply.sent, reply.stall) = (Some(sent), true),
            Some(Fault::Corrupt) => reply.body[0] ^= 1,
            Some(Fault::IgnoreRange) | None => {}
        }
        reply
    }
}

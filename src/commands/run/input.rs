//! Piped input, read on a thread of its own while the model loads.
//!
//! A program that starts us often hands down a pipe that it never writes to or closes. Only time tells that apart
//! from a slow writer, so beside a PROMPT the input has to start soon. Once it has started it may take any time.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};

const PATIENCE: Duration = Duration::from_secs(1);

const MAX_BYTES: usize = 16 << 20;

pub struct PipedInput {
    /// Closed at the first byte or the end of the input.
    started: Receiver<()>,
    deadline: Instant,
    reader: JoinHandle<io::Result<Vec<u8>>>,
}

impl PipedInput {
    pub fn start() -> Self {
        let (idle, started) = mpsc::channel();
        let reader = thread::spawn(move || {
            let mut stdin = io::stdin().lock();
            stdin.fill_buf()?;
            drop(idle);
            let mut bytes = Vec::new();
            stdin.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
        });
        Self { started, deadline: Instant::now() + PATIENCE, reader }
    }

    /// All of the input, which must be text, without a byte order mark or final line ends.
    pub fn wait(self) -> anyhow::Result<String> {
        let bytes = self.reader.join().map_err(|_| anyhow!("the reader of standard input panicked"))?;
        let bytes = bytes.context("cannot read standard input")?;
        ensure!(bytes.len() <= MAX_BYTES, "standard input is longer than {} MiB", MAX_BYTES >> 20);
        ensure!(
            !bytes.starts_with(b"%PDF-"),
            "standard input is a PDF; pipe its text instead, as with `pdftotext FILE -`"
        );
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!text.contains('\0'), "standard input is not text");
        Ok(text.trim_end_matches(['\r', '\n']).into())
    }

    /// The same, or nothing if the input is still idle at the deadline.
    pub fn wait_if_started(self) -> anyhow::Result<String> {
        let patience = self.deadline.saturating_duration_since(Instant::now());
        if self.started.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            super::note("standard input is idle and was left out; --stdin waits for it");
            return Ok(String::new());
        }
        self.wait()
    }
}

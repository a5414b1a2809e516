//! What the server is doing and has done: running and recent requests, rates, and totals. `docs/reference/admin.md` has
//! the routes that show it.
//!
//! A request counts towards the totals once, when it ends. Only the rates also look at those that still run.

mod live;
mod prometheus;
mod record;
mod routes;
mod samples;
mod totals;
mod usage;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::http::StatusCode;
use dalsegno_runtime::{ConversationId, Model, Usage, Watch};

use self::live::Live;
use self::prometheus::Latencies;
use self::record::{Failure, RequestRecord, RequestState};
pub use self::routes::routes;
use self::samples::RateSamples;
use self::totals::{Counts, Totals};
use self::usage::UsageFile;
use crate::call::Call;
use crate::error::ApiError;
use crate::generation_request::GenerationRequest;
use crate::log::RequestLog;
use crate::support::{blocking, lock, new_id};

/// Requests that are remembered after their end.
const RECENT: usize = 200;

/// How the paths of the routes that run a model end.
const MODEL_ROUTES: [&str; 9] = [
    "/completions",
    "/responses",
    "/compact",
    "/messages",
    "/api/chat",
    "/api/generate",
    "/embeddings",
    "/api/embed",
    "/rerank",
];

/// Samples between two writes of the totals.
const SAVE_EVERY: usize = 5;

pub struct Monitor {
    started: Instant,
    stats: Mutex<RequestStats>,
    usage: UsageFile,
}

#[derive(Default)]
struct RequestStats {
    /// By the order of arrival.
    running: BTreeMap<u64, Live>,
    arrivals: u64,
    /// Newest first.
    recent: VecDeque<RequestRecord>,
    /// Since this process started.
    totals: Totals,
    latencies: BTreeMap<String, Latencies>,
    responses: BTreeMap<u16, u64>,
    samples: RateSamples,
}

impl RequestStats {
    fn enter(&mut self, record: RequestRecord) {
        if let Some(model) = &record.model {
            self.totals.add(model, &Counts::of(&record));
            self.latencies.entry(model.clone()).or_default().observe(&record);
        }
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(record);
    }
}

impl Monitor {
    /// Without a file, the totals begin anew with each server.
    pub fn new(usage_file: Option<PathBuf>) -> Self {
        Self { started: Instant::now(), stats: Mutex::default(), usage: UsageFile::new(usage_file) }
    }

    pub fn count_response(&self, status: StatusCode) {
        *lock(&self.stats).responses.entry(status.as_u16()).or_default() += 1;
    }

    /// Enters a request for embeddings or a ranking that has been answered.
    pub fn count_encoded(&self, log: &RequestLog, model: &str, tokens: usize, seconds: f64) {
        lock(&self.stats).enter(RequestRecord {
            model: Some(model.into()),
            state: RequestState::Completed,
            prompt_tokens: tokens,
            prefilled_tokens: tokens,
            seconds,
            prompt_seconds: seconds,
            ..RequestRecord::new(&new_id("embd-"), log)
        });
    }

    /// Enters a request for a model's work that has failed without a [`Trace`], as one with a bad field does.
    pub fn count_refusal(&self, log: &RequestLog, conversation: Option<ConversationId>, error: &ApiError) {
        if !log.has_outcome() && MODEL_ROUTES.iter().any(|route| log.path().ends_with(route)) {
            let (record, seconds) =
                (RequestRecord { conversation, ..RequestRecord::new(&new_id("refused-"), log) }, log.seconds());
            let record =
                RequestRecord { started_at: record.started_at - seconds, seconds, wait_seconds: seconds, ..record };
            lock(&self.stats).enter(record.failed(Failure::new(error, log)));
        }
    }

    /// Takes the text of deleted conversations out of every record.
    pub fn redact(&self, deleted: &Arc<HashSet<ConversationId>>) {
        let stats = &mut *lock(&self.stats);
        stats.running.values_mut().for_each(|live| live.deleted.push(deleted.clone()));
        stats.recent.iter_mut().for_each(|record| record.redact(deleted));
    }

    /// Takes samples and saves the totals, until it is dropped.
    pub async fn run(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(samples::PERIOD);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for tick in 0usize.. {
            ticks.tick().await;
            self.sample();
            if tick.is_multiple_of(SAVE_EVERY) {
                let monitor = self.clone();
                let _ = blocking(move || monitor.save()).await;
            }
        }
    }

    /// Blocks to add what is new to the file of totals.
    pub fn save(&self) {
        self.usage.save(|| lock(&self.stats).totals.clone());
    }

    fn sample(&self) {
        let stats = &mut *lock(&self.stats);
        let running: Vec<RequestRecord> = stats.running.values().map(Live::counts).collect();
        stats.samples.take(stats.totals.sum(), &running);
    }
}

/// A request's entry in the monitor, which moves to the recent ones and gives the log its outcome when this is dropped.
pub struct Trace {
    monitor: Arc<Monitor>,
    key: u64,
    log: RequestLog,
}

impl Trace {
    pub fn new(call: &Call, id: &str, ask: &GenerationRequest) -> Self {
        let (monitor, live) = (call.state.monitor.clone(), Live::new(id, call, ask));
        let mut stats = lock(&call.state.monitor.stats);
        let key = stats.arrivals;
        stats.arrivals += 1;
        stats.running.insert(key, live);
        Self { monitor, key, log: call.log.clone() }
    }

    /// Its model has been found. A name that has not is the client's text, and gets no totals.
    pub fn name(&self, model: &str) {
        self.update(|live| live.name(model));
    }

    /// Its choices are with the engine. The trace holds `model`, so it must be dropped before the lease.
    pub fn attach(&self, model: &Arc<Model>, choices: Vec<Watch>) {
        self.update(|live| live.attach(model.clone(), choices));
    }

    /// Every choice has come to its own end. A trace that is dropped without this or a failure was cancelled.
    pub fn complete(&self, usage: Usage) {
        self.update(|live| live.outcome = Some(Ok(usage)));
    }

    pub fn fail(&self, error: &ApiError) {
        let failure = Failure::new(error, &self.log);
        self.update(|live| live.outcome = Some(Err(failure)));
    }

    fn update(&self, change: impl FnOnce(&mut Live)) {
        lock(&self.monitor.stats).running.get_mut(&self.key).map(change);
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let stats = &mut *lock(&self.monitor.stats);
        let Some(record) = stats.running.remove(&self.key).map(Live::end) else { return };
        self.log.outcome(record.to_string());
        stats.enter(record);
    }
}

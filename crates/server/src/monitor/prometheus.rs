//! Prometheus's text format, version 0.0.4. Counters begin at zero with the process, as Prometheus expects.

use std::fmt::Write;

use super::Books;
use super::record::{Record, Stage};
use super::totals::COUNTERS;
use crate::pool::{Pool, Status};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Upper bounds in seconds.
const BUCKETS: [f64; 14] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, f64::INFINITY];

#[derive(Default)]
struct Histogram {
    /// Each holds those before it.
    buckets: [u64; BUCKETS.len()],
    sum: f64,
}

impl Histogram {
    fn observe(&mut self, seconds: f64) {
        self.sum += seconds;
        self.buckets.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
    }
}

/// Of one model's requests.
#[derive(Default)]
pub struct Latencies {
    first_token: Histogram,
    whole: Histogram,
}

impl Latencies {
    pub fn observe(&mut self, record: &Record) {
        record.first_token_seconds.inspect(|&seconds| self.first_token.observe(seconds));
        if record.state == Stage::Completed {
            self.whole.observe(record.seconds);
        }
    }
}

type Label<'a> = (&'a str, &'a str);

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The metric that samples are being added to.
    name: String,
}

impl Page {
    pub(super) fn books(&mut self, books: &Books) {
        self.metric("build_info", "gauge", "The release.");
        self.sample("", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        self.metric("http_responses_total", "counter", "Responses on every route.");
        for (status, &count) in &books.responses {
            self.sample("", &[("status", &status.to_string())], count as f64);
        }
        for (index, counter) in COUNTERS.iter().enumerate() {
            let (name, label) = counter.metric;
            self.metric(&format!("{name}_total"), "counter", counter.help);
            for (model, counts) in &books.totals.0 {
                self.sample("", &Vec::from_iter([("model", model.as_str())].into_iter().chain(label)), counts.0[index]);
            }
        }
        self.metric("first_token_seconds", "histogram", "Time from a request's arrival to its first token.");
        books.latencies.iter().for_each(|(model, latencies)| self.histogram(model, &latencies.first_token));
        self.metric("request_seconds", "histogram", "Time from a completed request's arrival to its end.");
        books.latencies.iter().for_each(|(model, latencies)| self.histogram(model, &latencies.whole));
    }

    pub fn pool(&mut self, pool: &Pool) {
        let models = Vec::from_iter(pool.residents().into_iter().map(|served| (pool.status(&served), served)));
        let mut gauge = |name, help, of: fn(&Status) -> usize| {
            self.metric(name, "gauge", help);
            models.iter().for_each(|(status, served)| self.sample("", &[("model", &served.name)], of(status) as f64));
        };
        gauge("running_streams", "Replies in the batch.", |status| status.streams.running);
        gauge("waiting_streams", "Replies in the engine's queue.", |status| status.streams.waiting);
        gauge("queued_requests", "Requests that wait for the model or for memory.", |status| status.queued);

        let guard = pool.guard();
        self.metric("model_memory_bytes", "gauge", "What a loaded model takes, by the server's own count.");
        for (status, served) in &models {
            for (&(term, bytes), &memory) in
                status.terms.iter().flat_map(|it| guard.memories().iter().map(move |memory| (it, memory)))
            {
                let labels = [("model", served.name.as_str()), ("memory", memory.name()), ("use", term)];
                self.sample("", &labels, bytes[memory] as f64);
            }
        }
        self.metric("memory_limit_bytes", "gauge", "The limit of the whole process.");
        for &memory in guard.memories() {
            self.sample("", &[("memory", memory.name())], guard.limit()[memory] as f64);
        }
        self.metric("memory_used_bytes", "gauge", "What the system measures.");
        for &memory in guard.memories() {
            guard.measure(memory).inspect(|&bytes| self.sample("", &[("memory", memory.name())], bytes as f64));
        }
    }

    /// Begins a metric, unless it is the current one.
    fn metric(&mut self, name: &str, kind: &str, help: &str) {
        if self.name != name {
            let _ = writeln!(self.text, "# HELP dalsegno_{name} {help}\n# TYPE dalsegno_{name} {kind}");
            self.name = name.into();
        }
    }

    fn sample(&mut self, suffix: &str, labels: &[Label<'_>], value: f64) {
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = Vec::from_iter(labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))));
        let _ = writeln!(self.text, "dalsegno_{}{suffix}{{{}}} {value}", self.name, labels.join(","));
    }

    fn histogram(&mut self, model: &str, Histogram { buckets, sum }: &Histogram) {
        for (&count, bound) in buckets.iter().zip(BUCKETS) {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            self.sample("_bucket", &[("model", model), ("le", &bound)], count as f64);
        }
        self.sample("_sum", &[("model", model)], *sum);
        self.sample("_count", &[("model", model)], buckets[BUCKETS.len() - 1] as f64);
    }
}

//! Pulls, quantizations and benchmarks, run in order as child processes so that none can harm the server.
//!
//! Downloads have a queue of their own. The others share one, so only one of them has the cores or the GPU at a time,
//! and each waits until the pool has made room for it.

mod child;
mod request;
mod store;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use axum::http::StatusCode;
use dalsegno_runtime::Staging;
use dalsegno_runtime::pool::ModelPool;
use serde_json::json;
use tokio::sync::{SetOnce, mpsc, oneshot};

pub use self::child::JOB_VARIABLE;
use self::child::Process;
pub use self::request::Request;
use self::request::Work;
use self::store::Outcome;
pub use self::store::{JobId, JobStore};
use crate::database::StoreError;
use crate::error::ApiError;
use crate::support::{blocking, lock, on_own_thread};

/// Jobs that may be queued or running.
const MAX_UNFINISHED: usize = 100;

type Unfinished = Arc<Mutex<HashMap<JobId, Arc<Job>>>>;

pub struct Jobs {
    store: Arc<JobStore>,
    unfinished: Unfinished,
    /// For downloads, and for the rest.
    queues: [OnceLock<mpsc::UnboundedSender<Arc<Job>>>; 2],
}

struct Job {
    id: JobId,
    work: Work,
    process: Mutex<Process>,
    cancelled: SetOnce<()>,
}

impl Jobs {
    pub fn new(store: JobStore) -> Self {
        Self { store: store.into(), unfinished: Unfinished::default(), queues: Default::default() }
    }

    /// Uses the store off the async threads.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&JobStore) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        on_own_thread(move || work(&store)).await?.map_err(failure)
    }

    pub async fn submit(&self, pool: &Arc<ModelPool>, mut request: Request) -> Result<JobId, ApiError> {
        let work = request.work(pool).await?;
        let rival = lock(&self.unfinished)
            .values()
            .find(|job| work.output.is_some() && job.work.output == work.output)
            .map(|job| job.id);
        if let Some(id) = rival {
            let message = format!("job {id} is making a model of that name already; give another `name`");
            return Err(ApiError::new(StatusCode::CONFLICT, "name_taken", message).with_param("name"));
        }
        if lock(&self.unfinished).len() >= MAX_UNFINISHED {
            let message = format!("{MAX_UNFINISHED} jobs are queued already; cancel some, or try again later");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        let queue = self.queues[usize::from(work.memory.is_some())].get_or_init(|| {
            let (queue, arrivals) = mpsc::unbounded_channel();
            tokio::spawn(serve(arrivals, pool.clone(), self.store.clone(), self.unfinished.clone()));
            queue
        });
        // A job that is recorded is queued too, even if its client has left.
        let (queue, unfinished) = (queue.clone(), self.unfinished.clone());
        self.read(move |store| {
            let id = store.add(&json!(request))?;
            let job = Arc::new(Job { id, work, process: Mutex::default(), cancelled: SetOnce::new() });
            lock(&unfinished).insert(id, job.clone());
            drop(queue.send(job));
            Ok(id)
        })
        .await
    }

    /// Says whether this server had the job queued or running.
    pub async fn cancel(&self, id: JobId) -> Result<bool, ApiError> {
        let Some(job) = lock(&self.unfinished).remove(&id) else { return Ok(false) };
        self.read(move |store| {
            let _ = job.cancelled.set(());
            lock(&job.process).stop();
            store.end(id, Outcome::Cancelled);
            Ok(true)
        })
        .await
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        lock(&self.unfinished).values().for_each(|job| lock(&job.process).stop());
    }
}

/// Works through one queue.
async fn serve(
    mut jobs: mpsc::UnboundedReceiver<Arc<Job>>,
    pool: Arc<ModelPool>,
    store: Arc<JobStore>,
    unfinished: Unfinished,
) {
    while let Some(job) = jobs.recv().await {
        let (id, outcome) = (job.id, run(job, &pool, store.clone()).await);
        if let Some(outcome) = outcome.unwrap_or_else(|error| Some(Outcome::Failed(error.message))) {
            let store = store.clone();
            drop(blocking(move || store.end(id, outcome)).await);
        }
        lock(&unfinished).remove(&id);
    }
}

/// `None` if the job was stopped.
async fn run(job: Arc<Job>, pool: &ModelPool, store: Arc<JobStore>) -> Result<Option<Outcome>, ApiError> {
    let _memory = match job.work.memory {
        None => None,
        Some(bytes) => tokio::select! {
            biased;
            _ = job.cancelled.wait() => return Ok(None),
            reservation = pool.reserve_job(bytes) => Some(reservation?),
        },
    };
    let (report, outcome) = oneshot::channel();
    let work = move || {
        let outcome = child::run(job.id, &job.work.arguments, &job.process, &store);
        job.work.output.as_deref().into_iter().for_each(Staging::sweep);
        drop(report.send(outcome));
    };
    thread::Builder::new().name("job".into()).spawn(work).map_err(|_| ApiError::internal())?;
    outcome.await.map_err(|_| ApiError::internal())
}

fn failure(error: StoreError) -> ApiError {
    let message = format!("jobs.sqlite3 in the server's home folder cannot be used: {error}");
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "store_failed", message)
}

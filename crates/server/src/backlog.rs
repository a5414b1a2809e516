//! Counts the tokens that an engine has made and a client has yet to take.
//!
//! An engine never waits for a reader, and nothing polls a reply whose socket is full. So a task looks now and then.
//! Once backlogs fill the requests' memory, the clients that have stalled are dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dalsegno_runtime::{Event, Watch};
use tokio::task::AbortHandle;

use crate::admission::{Admission, PermitKind};
use crate::reply_size::STEP_BYTES;

const PERIOD: Duration = Duration::from_millis(250);

/// Of one reply, until this is dropped.
pub struct Backlog {
    taken: Arc<AtomicUsize>,
    task: AbortHandle,
}

impl Backlog {
    pub fn count(reply: Watch, admission: Arc<Admission>) -> Self {
        let taken = Arc::new(AtomicUsize::new(0));
        let shared = taken.clone();
        let task = tokio::spawn(async move {
            let memory = admission.empty(PermitKind::Request);
            loop {
                tokio::time::sleep(PERIOD).await;
                let tokens = reply.progress().usage.generated_tokens.saturating_sub(shared.load(Ordering::Relaxed));
                memory.charge(tokens * STEP_BYTES);
            }
        });
        Self { taken, task: task.abort_handle() }
    }

    /// The client has taken `event`.
    pub fn take(&self, event: &Event) {
        if let Event::Reasoning(delta) | Event::Text(delta) | Event::Arguments(delta) = event {
            self.taken.fetch_add(delta.steps.len(), Ordering::Relaxed);
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.task.abort();
    }
}

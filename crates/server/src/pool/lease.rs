//! A request's hold on a model. While it lasts, the model stays loaded and there is room for the request to end.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Encoder, Lender, Loan, Memory, MemoryError, Model, Task};
use tokio::sync::oneshot::error::TryRecvError;

use super::keeper::{Answer, Held, Keeper, Subject, Want, number};
use super::table::{Key, Ticket};
use super::{Pool, Served};
use crate::error::ApiError;

/// How often a loan looks for its answer.
const POLL: Duration = Duration::from_millis(1);

/// A place in the queue for memory, and then the memory. Dropping it gives up either.
pub struct Claim {
    keeper: Arc<Keeper>,
    ticket: Ticket,
    key: Key,
    since: Instant,
}

pub struct Lease<T = Arc<Model>> {
    /// Declared before `claim`, so that a model is never dropped by a request.
    model: T,
    served: Arc<Served>,
    /// What it has room for.
    want: Want,
    claim: Claim,
}

/// How long a model stays once it is idle. `None` is until its memory is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeepAlive(pub Option<Duration>);

/// What comes of asking for more room.
pub enum Widened {
    /// The lease is on the same model.
    AtOnce(Lease),
    /// The model was let go of meanwhile, and may be unloaded and loaded again.
    Later(Queued),
}

pub struct Queued {
    answer: Answer,
    want: Want,
    claim: Claim,
}

impl Pool {
    /// Waits for a model, and loads it if need be. A lease that is to generate must be widened first.
    pub async fn lease(&self, served: &Arc<Served>) -> Result<Lease, ApiError> {
        if served.fit.task != Task::Generate {
            return Err(served.wrong_task());
        }
        self.queue_for(served)?.wait().await
    }

    /// The same for an embedding model or a cross-encoder.
    pub async fn lease_encoder(&self, served: &Arc<Served>) -> Result<Lease<Arc<Encoder>>, ApiError> {
        if served.fit.task == Task::Generate {
            return Err(served.wrong_task());
        }
        let Lease { model: Held::Encoder(_, model), served, want, claim } = self.hold(served).await? else {
            return Err(ApiError::internal());
        };
        Ok(Lease { model, served, want, claim })
    }

    /// The same for a model of any kind that is only to be loaded.
    pub async fn hold(&self, served: &Arc<Served>) -> Result<Lease<Held>, ApiError> {
        let mut queued = self.queue_for(served)?;
        let model = (&mut queued.answer).await.map_err(|_| ApiError::internal())??;
        Ok(Lease { model, served: served.clone(), want: queued.want, claim: queued.claim })
    }

    /// Waits until `bytes` are free for a child process, or all that the pinned models leave if that is less.
    pub async fn reserve(&self, bytes: Bytes) -> Result<Claim, ApiError> {
        self.keeper.queue(Subject::Guest(number(), bytes.min(self.keeper.unpinned()))).granted().await
    }

    /// Waits until `bytes` are free for an adapter.
    pub(super) async fn lodge(&self, bytes: Bytes) -> Result<Claim, ApiError> {
        self.keeper.queue(Subject::Lodger(number(), bytes)).granted().await
    }

    fn queue_for(&self, served: &Arc<Served>) -> Result<Queued, ApiError> {
        served.check_recent_failure()?;
        Ok(self.keeper.queue(Subject::Model(served.clone(), Want::default())))
    }

    /// The longest stream that a model has memory for beside the pinned ones.
    pub fn context(&self, served: &Served) -> usize {
        self.keeper.context(served)
    }

    /// Refuses a model that could not answer beside the pinned ones.
    pub fn check(&self, served: &Served) -> Result<(), MemoryError> {
        self.keeper.read(|books| self.keeper.check(books, served, Want::default()))
    }
}

impl Keeper {
    fn queue(self: &Arc<Self>, subject: Subject) -> Queued {
        Claim { keeper: self.clone(), ticket: number(), key: subject.key(), since: Instant::now() }.ask(subject)
    }

    fn unpinned(&self) -> Bytes {
        self.read(|books| books.table.room - books.table.pinned_beside(number()))
    }

    fn context(&self, served: &Served) -> usize {
        self.read(|books| {
            let loaded = books.table.residents.get(&served.key).map(|resident| resident.batch);
            served.fit.context_beside(&self.guard, books.table.pinned_beside(served.key), loaded)
        })
    }
}

/// Lends the models' room to work that outgrows the margin.
pub(super) struct Loans(pub(super) Weak<Keeper>);

impl Lender for Loans {
    fn most(&self) -> usize {
        self.0.upgrade().map_or(0, |keeper| keeper.unpinned()[Memory::Host])
    }

    fn lend(&self, bytes: usize, patience: Duration) -> Option<Loan> {
        let mut queued = self.0.upgrade()?.queue(Subject::Guest(number(), Memory::Host.bytes(bytes)));
        loop {
            match queued.answer.try_recv() {
                Ok(Ok(_)) => return Some(Box::new(queued.claim)),
                Err(TryRecvError::Empty) if queued.claim.since.elapsed() < patience => thread::sleep(POLL),
                _ => return None,
            }
        }
    }
}

impl Claim {
    fn ask(self, subject: Subject) -> Queued {
        let (want, keeper) = (if let Subject::Model(_, want) = subject { want } else { Want::default() }, &self.keeper);
        Queued {
            want,
            answer: keeper.update(|books| books.ask(&keeper.guard, self.ticket, subject, self.since)),
            claim: self,
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.keeper.update(|books| books.leave(self.ticket, self.key));
    }
}

impl Queued {
    pub async fn wait(mut self) -> Result<Lease, ApiError> {
        let held = (&mut self.answer).await.map_err(|_| ApiError::internal())?;
        self.into_lease(held?)
    }

    async fn granted(self) -> Result<Claim, ApiError> {
        self.answer.await.map_err(|_| ApiError::internal())?.map(|_| self.claim)
    }

    fn into_lease(self, held: Held) -> Result<Lease, ApiError> {
        let Held::Model(served, model) = held else { return Err(ApiError::internal()) };
        Ok(Lease { model, served, want: self.want, claim: self.claim })
    }
}

impl Lease {
    /// The longest stream that there is memory for beside the pinned models.
    pub fn context(&self) -> usize {
        self.claim.keeper.context(&self.served)
    }

    pub fn host_limit(&self) -> usize {
        self.claim.keeper.guard.limit()[Memory::Host]
    }

    /// Refuses what could never fit.
    pub fn check(&self, want: Want) -> Result<(), MemoryError> {
        let keeper = &self.claim.keeper;
        keeper.read(|books| keeper.check(books, &self.served, want))
    }

    /// Why a stream of `tokens` has no room, if memory and not the model's own context is the cause.
    pub fn shortage(&self, tokens: usize) -> Option<MemoryError> {
        self.check(Want { tokens, replies: 0 }).err().filter(|_| tokens <= self.served.fit.full_context)
    }

    /// Blocks until the engines have let go of what the replies were promised.
    pub fn await_room(&self) {
        if self.want.replies > 0 {
            self.claim.keeper.guard.budget(Memory::Host).await_room();
        }
    }

    /// Asks for more room. The request keeps its place in the order of arrival.
    pub fn widen(self, want: Want) -> Result<Widened, ApiError> {
        if want.tokens <= self.want.tokens && want.replies <= self.want.replies {
            return Ok(Widened::AtOnce(self));
        }
        let Self { model, served, claim, .. } = self;
        drop(model);
        let mut queued = claim.ask(Subject::Model(served, want));
        match queued.answer.try_recv() {
            Ok(held) => queued.into_lease(held?).map(Widened::AtOnce),
            Err(_) => Ok(Widened::Later(queued)),
        }
    }
}

impl<T> Lease<T> {
    pub fn model(&self) -> &T {
        &self.model
    }

    /// Takes back an order to unload the model.
    pub fn retain(&self) {
        let Claim { keeper, key, .. } = &self.claim;
        keeper.update(|books| books.table.residents.get_mut(key).map(|resident| resident.is_leaving = false));
    }

    /// Only an admin may make a model go sooner than its settings say.
    pub fn keep_alive(&self, KeepAlive(stay): KeepAlive, is_admin: bool) {
        let usual = self.served.settings().stay();
        let stay = if is_admin { stay } else { stay.zip(usual).map(|(stay, usual)| stay.max(usual)) };
        let Claim { keeper, key, .. } = &self.claim;
        keeper.update(|books| books.table.residents.get_mut(key).map(|resident| resident.stay = stay));
    }
}

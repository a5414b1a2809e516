//! A request's hold on a model. While it lasts, the model stays loaded and there is room for the request to end.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Encoder, Memory, MemoryError, Model, Task};

use super::keeper::{Answer, Held, Keeper, Subject, Want, number};
use super::table::{Key, Ticket};
use super::{Pool, Served};
use crate::error::ApiError;
use crate::support::blocking;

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
        self.queue_for(served)?.wait().await
    }

    /// The same for a model of any kind that is only to be loaded.
    pub async fn hold(&self, served: &Arc<Served>) -> Result<Lease<Held>, ApiError> {
        self.queue_for(served)?.wait().await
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
    pub(super) fn queue(self: &Arc<Self>, subject: Subject) -> Queued {
        Claim { keeper: self.clone(), ticket: number(), key: subject.key(), since: Instant::now() }.ask(subject)
    }

    fn context(&self, served: &Served) -> usize {
        self.read(|books| {
            let loaded = books.table.residents.get(&served.key).map(|resident| resident.batch);
            served.fit.context_beside(&self.guard, books.table.pinned_beside(served.key), loaded)
        })
    }
}

/// What a lease can be on.
pub trait Kind: Sized + Send + 'static {
    fn of(held: Held) -> Option<Self>;
}

impl Kind for Held {
    fn of(held: Held) -> Option<Self> {
        Some(held)
    }
}

impl Kind for Arc<Model> {
    fn of(held: Held) -> Option<Self> {
        if let Held::Model(_, model) = held { Some(model) } else { None }
    }
}

impl Kind for Arc<Encoder> {
    fn of(held: Held) -> Option<Self> {
        if let Held::Encoder(_, encoder) = held { Some(encoder) } else { None }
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
    pub async fn wait<T: Kind>(mut self) -> Result<Lease<T>, ApiError> {
        let held = (&mut self.answer).await.map_err(|_| ApiError::internal())?;
        self.into_lease(held?)
    }

    pub(super) async fn granted(self) -> Result<Claim, ApiError> {
        self.answer.await.map_err(|_| ApiError::internal())?.map(|_| self.claim)
    }

    fn into_lease<T: Kind>(self, held: Held) -> Result<Lease<T>, ApiError> {
        let (Held::Model(served, _) | Held::Encoder(served, _)) = &held else { return Err(ApiError::internal()) };
        let (served, model) = (served.clone(), T::of(held).ok_or_else(ApiError::internal)?);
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

    /// Why a stream of `tokens` has no room, if memory and not the model's own context is the cause.
    pub fn shortage(&self, tokens: usize) -> Option<MemoryError> {
        self.check(Want { tokens, ..Want::default() }).err().filter(|_| tokens <= self.served.fit.full_context)
    }

    /// Asks for room to generate. The request keeps its place in the order of arrival. It keeps its loan only if it has
    /// to wait, since it then prepares again.
    pub fn widen(self, want: Want) -> Result<Widened, ApiError> {
        if want.tokens <= self.want.tokens && want.replies <= self.want.replies {
            return Ok(Widened::AtOnce(self.repaid()));
        }
        let loan = self.want.loan;
        let mut queued = self.ask(Want { loan, ..want });
        match queued.answer.try_recv() {
            Ok(held) => queued.into_lease(held?).map(|lease| Widened::AtOnce(lease.repaid())),
            Err(_) => Ok(Widened::Later(queued)),
        }
    }
}

impl<T: Kind> Lease<T> {
    /// Does `work` off the async threads, and `then` on the same thread. `work` gets the bytes of its loan, and is done
    /// again if it fails for want of more.
    pub async fn work<R, U: Send + 'static>(
        mut self,
        work: impl Fn(&Self, usize) -> Result<R, ApiError> + Send + Sync + 'static,
        then: impl Fn(Self, R) -> U + Send + Sync + 'static,
    ) -> Result<U, ApiError> {
        let steps = Arc::new((work, then));
        loop {
            let steps = steps.clone();
            let attempt = move || {
                self.await_room();
                match steps.0(&self, self.want.loan) {
                    Err(ApiError { loan: Some(least), .. }) => ControlFlow::Continue(self.borrow(least)),
                    result => ControlFlow::Break(result.map(|done| steps.1(self, done))),
                }
            };
            self = match blocking(attempt).await? {
                ControlFlow::Continue(queued) => queued.wait().await?,
                ControlFlow::Break(result) => return result,
            };
        }
    }

    /// Doubling the loan bounds the tries of work that has many parts.
    fn borrow(self, least: usize) -> Queued {
        let doubled = Want { loan: least.max(2 * self.want.loan), ..Want::default() };
        let want = if self.check(doubled).is_ok() { doubled } else { Want { loan: least, ..doubled } };
        self.ask(want)
    }

    /// Gives back the loan of its work.
    pub fn repaid(mut self) -> Self {
        let Claim { keeper, key, ticket, .. } = &self.claim;
        if std::mem::take(&mut self.want.loan) > 0 {
            keeper.update(|books| {
                books.table.residents.get_mut(key)?.users.get_mut(ticket).map(|need| need.loan = Bytes::default())
            });
        }
        self
    }

    /// Refuses what could never fit.
    pub fn check(&self, want: Want) -> Result<(), MemoryError> {
        let keeper = &self.claim.keeper;
        keeper.read(|books| keeper.check(books, &self.served, want))
    }

    /// Blocks until the engines have let go of what the request was promised.
    pub fn await_room(&self) {
        if self.want.replies + self.want.loan > 0 {
            self.claim.keeper.guard.budget(Memory::Host).await_room();
        }
    }

    fn ask(self, want: Want) -> Queued {
        let Self { model, served, claim, .. } = self;
        drop(model);
        claim.ask(Subject::Model(served, want))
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

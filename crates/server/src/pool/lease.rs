//! A request's hold on a model. While it lasts, the model stays loaded and there is room for the request to end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Encoder, MemoryError, Model, Task};

use super::keeper::{Answer, Held, Keeper, Subject, number};
use super::table::{Key, Ticket};
use super::{Pool, Served};
use crate::error::ApiError;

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
    /// The longest stream that it has room for.
    tokens: usize,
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
    tokens: usize,
    claim: Claim,
}

impl Pool {
    /// Waits for a model, and loads it if need be. A lease that is to generate must be widened first.
    pub async fn lease(&self, served: &Arc<Served>) -> Result<Lease, ApiError> {
        if served.fit.task != Task::Generate {
            return Err(served.wrong_task());
        }
        self.queue(Subject::Model(served.clone(), 0)).wait().await
    }

    /// The same for an embedding model or a cross-encoder.
    pub async fn lease_encoder(&self, served: &Arc<Served>) -> Result<Lease<Arc<Encoder>>, ApiError> {
        if served.fit.task == Task::Generate {
            return Err(served.wrong_task());
        }
        let Lease { model: Held::Encoder(_, model), served, tokens, claim } = self.hold(served).await? else {
            return Err(ApiError::internal());
        };
        Ok(Lease { model, served, tokens, claim })
    }

    /// The same for a model of any kind that is only to be loaded.
    pub async fn hold(&self, served: &Arc<Served>) -> Result<Lease<Held>, ApiError> {
        let mut queued = self.queue(Subject::Model(served.clone(), 0));
        let model = (&mut queued.answer).await.map_err(|_| ApiError::internal())??;
        Ok(Lease { model, served: served.clone(), tokens: 0, claim: queued.claim })
    }

    /// Waits until `bytes` are free for a child process or an adapter, or all that the pinned models leave if that is less.
    pub async fn reserve(&self, bytes: Bytes) -> Result<Claim, ApiError> {
        let key = number();
        let most = self.keeper.read(|books| books.table.room - books.table.pinned_beside(key));
        let Queued { answer, claim, .. } = self.queue(Subject::Guest(key, bytes.min(most)));
        answer.await.map_err(|_| ApiError::internal())?.map(|_| claim)
    }

    fn queue(&self, subject: Subject) -> Queued {
        Claim { keeper: self.keeper.clone(), ticket: number(), key: subject.key(), since: Instant::now() }.ask(subject)
    }
}

impl Claim {
    /// Says that the memory will not be free soon, so that what needs it is refused rather than left to wait.
    pub(super) fn pin(&self) {
        self.keeper.update(|books| books.table.residents.get_mut(&self.key).map(|resident| resident.is_pinned = true));
    }

    fn ask(self, subject: Subject) -> Queued {
        let tokens = if let Subject::Model(_, tokens) = subject { tokens } else { 0 };
        Queued { tokens, answer: self.keeper.update(|books| books.ask(self.ticket, subject, self.since)), claim: self }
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

    fn into_lease(self, held: Held) -> Result<Lease, ApiError> {
        let Held::Model(served, model) = held else { return Err(ApiError::internal()) };
        Ok(Lease { model, served, tokens: self.tokens, claim: self.claim })
    }
}

impl Lease {
    /// The longest stream that there is memory for beside the pinned models.
    pub fn context(&self) -> usize {
        let (batch, pinned) = self.surroundings();
        self.served.fit.context_within(self.claim.keeper.guard.room() - pinned - self.served.fit.fixed(batch))
    }

    /// Why a stream of `tokens` has no room, if memory and not the model's own context is the cause.
    pub fn shortage(&self, tokens: usize) -> Option<MemoryError> {
        let ((batch, pinned), fit) = (self.surroundings(), &self.served.fit);
        fit.check_beside(&self.claim.keeper.guard, batch, tokens, pinned).err().filter(|_| tokens <= fit.full_context)
    }

    /// Asks for room for a stream of `tokens`. The request keeps its place in the order of arrival.
    pub fn widen(self, tokens: usize) -> Result<Widened, ApiError> {
        if tokens <= self.tokens {
            return Ok(Widened::AtOnce(self));
        }
        let Self { model, served, claim, .. } = self;
        drop(model);
        let mut queued = claim.ask(Subject::Model(served, tokens));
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

    /// The batch that the model was loaded with, and what other pinned models take.
    fn surroundings(&self) -> (usize, Bytes) {
        let key = self.claim.key;
        self.claim.keeper.read(|books| (books.table.residents[&key].batch, books.table.pinned_beside(key)))
    }
}

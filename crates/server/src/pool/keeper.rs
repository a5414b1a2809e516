//! Carries out what the [`Table`] decides: it loads and unloads on threads of their own, and answers waiting requests.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Encoder, Guard, Memory, MemoryError, Model, Reservation};
use tokio::sync::oneshot;

use super::Served;
use super::table::{Action, Key, Need, Pressure, Stage, Table, Ticket, Waiter};
use crate::error::ApiError;
use crate::support::lock;

/// How long the server has to be idle before it gives back the memory that its requests freed.
const TIDY_AFTER: Duration = Duration::from_millis(500);

/// What a request wants memory for.
#[derive(Clone)]
pub enum Subject {
    Model(Arc<Served>, Want),
    Guest(Key, Bytes, Guest),
}

/// What has memory without being a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guest {
    /// A child process.
    Job,
    /// Its memory will not be free soon, so what needs it is refused rather than left to wait.
    Adapter,
    /// Work that outgrows the margin, and needs no model.
    Loan,
}

/// What a request wants beside its model.
#[derive(Clone, Copy, Default)]
pub struct Want {
    /// The length of its longest stream.
    pub tokens: usize,
    /// Bytes of the host for its replies.
    pub replies: usize,
    /// And for tokenizing and compiling, before those start.
    pub loan: usize,
}

/// What a resident's memory holds.
#[derive(Clone)]
pub enum Held {
    Model(Arc<Served>, Arc<Model>),
    Encoder(Arc<Served>, Arc<Encoder>),
    Guest { _memory: Arc<Reservation> },
}

pub type Answer = oneshot::Receiver<Result<Held, ApiError>>;

pub struct Keeper {
    pub guard: Guard,
    books: Mutex<Books>,
    /// Sleeps until the table's deadline, or until it is time to tidy.
    timer: OnceLock<Thread>,
}

pub struct Books {
    pub table: Table,
    pub held: HashMap<Key, Held>,
    asked: HashMap<Ticket, (Subject, oneshot::Sender<Result<Held, ApiError>>)>,
    unloads: Vec<JoinHandle<()>>,
    deadline: Option<Instant>,
    /// When to tidy, if it is idle by then.
    tidy: Option<Instant>,
    is_closed: bool,
}

/// A fresh [`Key`] or [`Ticket`].
pub fn number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Subject {
    pub fn key(&self) -> Key {
        match self {
            Self::Model(served, _) => served.key,
            Self::Guest(key, ..) => *key,
        }
    }

    fn waiter(&self, guard: &Guard, table: &Table, since: Instant) -> Waiter {
        let (key, (batch, loading, need)) = (self.key(), Default::default());
        match self {
            Self::Model(served, want) => {
                let fit = &served.fit;
                Waiter {
                    key,
                    sizes: (0..fit.batches().len()).map(|batch| fit.fixed(batch)).collect(),
                    batch: fit.batch_beside(guard, table.pinned_beside(key)),
                    loading: fit.loading(),
                    need: Need {
                        stream: fit.stream(want.tokens),
                        replies: Memory::Host.bytes(want.replies),
                        loan: Memory::Host.bytes(want.loan),
                    },
                    pins: served.settings().pin && !served.is_retired(),
                    is_job: false,
                    since,
                }
            }
            Self::Guest(_, bytes, guest) => {
                let (pins, is_job) = (*guest == Guest::Adapter, *guest == Guest::Job);
                Waiter { key, sizes: vec![*bytes], batch, loading, need, pins, is_job, since }
            }
        }
    }
}

impl Books {
    /// Queues a request, in place of whatever it had.
    pub fn ask(&mut self, guard: &Guard, ticket: Ticket, subject: Subject, since: Instant) -> Answer {
        self.leave(ticket, subject.key());
        let (reply, answer) = oneshot::channel();
        self.table.waiters.insert(ticket, subject.waiter(guard, &self.table, since));
        self.asked.insert(ticket, (subject, reply));
        answer
    }

    /// Ends a request, whether it was waiting or admitted.
    pub fn leave(&mut self, ticket: Ticket, key: Key) {
        self.table.waiters.remove(&ticket);
        self.asked.remove(&ticket);
        if let Some(resident) = self.table.residents.get_mut(&key)
            && resident.users.remove(&ticket).is_some()
        {
            resident.used = Instant::now();
            // A failed engine is final, so the next request gets a new one.
            if let Some(Held::Model(served, model)) = self.held.get(&key)
                && let Err(error) = model.health()
            {
                resident.is_leaving = true;
                served.note_failure(Some(error.to_string()));
            }
        }
        self.tidy = Some(Instant::now() + TIDY_AFTER);
    }

    /// True once after the last request has ended. Adapters and jobs hold their memory for long, and do not count.
    fn is_due_to_tidy(&mut self) -> bool {
        let is_guest = |key| matches!(self.held.get(key), Some(Held::Guest { .. }));
        self.tidy.take_if(|time| *time <= Instant::now()).is_some()
            && self.table.residents.iter().all(|(key, resident)| resident.is_idle() || is_guest(key))
    }

    fn answer(&mut self, ticket: Ticket, answer: impl FnOnce(&Self, &Subject) -> Result<Held, ApiError>) {
        self.table.waiters.remove(&ticket);
        if let Some((subject, reply)) = self.asked.remove(&ticket) {
            drop(reply.send(answer(self, &subject)));
        }
    }

    /// Gives up a load, and tells those who waited for it.
    fn fail(&mut self, key: Key, error: &ApiError) {
        self.table.residents.remove(&key);
        while let Some((&ticket, _)) = self.table.waiters.iter().find(|(_, waiter)| waiter.key == key) {
            self.answer(ticket, |_, _| Err(error.clone()));
        }
    }
}

impl Keeper {
    pub fn start(guard: Guard) -> std::io::Result<Arc<Self>> {
        let (held, asked, unloads, deadline, tidy, is_closed) = Default::default();
        let table = Table::new(guard.room(), Memory::Host.bytes(guard.workspace.reply_bytes()));
        let books = Mutex::new(Books { table, held, asked, unloads, deadline, tidy, is_closed });
        let keeper = Arc::new(Self { guard, books, timer: OnceLock::new() });
        for memory in Memory::ALL {
            let weak = Arc::downgrade(&keeper);
            keeper.guard.budget(memory).on_shortfall(move || weak.upgrade().iter().for_each(|it| it.update(|_| ())));
        }
        let timer = keeper.clone();
        let timer = thread::Builder::new().name("pool".into()).spawn(move || {
            while !timer.update(|books| books.is_closed) {
                if timer.update(Books::is_due_to_tidy) {
                    timer.guard.tidy();
                }
                let left =
                    timer.read(|books| books.deadline).map(|time| time.saturating_duration_since(Instant::now()));
                thread::park_timeout(left.unwrap_or(Duration::MAX));
            }
        })?;
        keeper.timer.get_or_init(|| timer.thread().clone());
        Ok(keeper)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Books) -> T) -> T {
        look(&lock(&self.books))
    }

    /// Makes a change, and starts whatever it allows. It never waits for a model.
    pub fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Books) -> T) -> T {
        let books = &mut *lock(&self.books);
        let result = change(books);
        if books.is_closed {
            return result;
        }
        let now = Instant::now();
        let pressure = Pressure {
            running: Bytes::each(|memory| self.guard.budget(memory).running_bytes()),
            claimed: Bytes::each(|memory| self.guard.budget(memory).claimed_bytes()),
            shortfall: Bytes::each(|memory| self.guard.budget(memory).shortfall()),
        };
        let actions = books.table.advance(now, pressure);
        self.guard.set_requests(books.table.request_bytes()[Memory::Host]);
        for action in actions {
            match action {
                Action::Admit(ticket) => books.answer(ticket, |books, subject| Ok(books.held[&subject.key()].clone())),
                Action::Refuse(ticket) => books.answer(ticket, |books, subject| Err(self.refusal(books, subject))),
                Action::Load(ticket) => self.load(books, books.asked[&ticket].0.clone()),
                Action::Unload(key) => self.unload(books, key),
            }
        }
        let reclaimable = books.table.reclaimable();
        Memory::ALL.into_iter().for_each(|memory| self.guard.budget(memory).set_reclaimable(reclaimable[memory]));
        let deadline = books.table.deadline(now).into_iter().chain(books.tidy).min();
        if std::mem::replace(&mut books.deadline, deadline) != deadline {
            self.timer.get().into_iter().for_each(Thread::unpark);
        }
        result
    }

    /// Unloads everything, and waits for the caches to reach the disk. A load in progress is not waited for.
    pub fn close(&self) {
        let mut books = lock(&self.books);
        books.is_closed = true;
        let (held, unloads) = (std::mem::take(&mut books.held), std::mem::take(&mut books.unloads));
        drop(books);
        self.timer.get().into_iter().for_each(Thread::unpark);
        drop(held);
        unloads.into_iter().for_each(|unload| drop(unload.join()));
    }

    /// Refuses what could not run even with only the pinned models beside its own. Like a model's context, that does not
    /// depend on whether it was loaded with a smaller batch than it prefers.
    pub fn check(&self, books: &Books, served: &Served, want: Want) -> Result<(), MemoryError> {
        let (fit, pinned) = (&served.fit, books.table.pinned_beside(served.key));
        let loaded = books.table.residents.get(&served.key).map(|resident| resident.batch);
        let batch = loaded.map_or(fit.batches().len() - 1, |loaded| loaded.min(fit.batch_beside(&self.guard, pinned)));
        let replies = Memory::Host.bytes(want.replies.saturating_sub(self.guard.workspace.reply_bytes()));
        let others = [("replies", replies), ("pinned_models", pinned)];
        fit.check_beside(&self.guard, batch, want.tokens, &others)?;
        self.guard.check(fit.terms(batch).into_iter().chain([("request", Memory::Host.bytes(want.loan))]).chain(others))
    }

    /// The same for a guest.
    pub fn check_guest(&self, books: &Books, bytes: Bytes, guest: Guest) -> Result<(), ApiError> {
        let term = match guest {
            Guest::Job => "job",
            Guest::Adapter => "adapter",
            Guest::Loan => "request",
        };
        let checked = self.guard.check([(term, bytes), ("pinned_models", books.table.pinned_beside(number()))]);
        checked.map_err(|error| ApiError::too_large(&format!("the {term}"), error))
    }

    fn refusal(&self, books: &Books, subject: &Subject) -> ApiError {
        let checked = match subject {
            Subject::Model(served, want) => {
                let what = if want.loan > 0 { "the request" } else { &served.name };
                self.check(books, served, *want).map_err(|error| ApiError::too_large(what, error))
            }
            Subject::Guest(_, bytes, guest) => self.check_guest(books, *bytes, *guest),
        };
        checked.err().unwrap_or_else(ApiError::internal)
    }

    fn load(self: &Arc<Self>, books: &mut Books, subject: Subject) {
        let (keeper, key) = (self.clone(), subject.key());
        let batch = books.table.residents[&key].batch;
        let work = move || {
            let load = || match subject {
                Subject::Model(served, _) => served.load(&keeper.guard, batch),
                Subject::Guest(_, bytes, _) => Ok(Held::Guest { _memory: keeper.guard.reserve(bytes).into() }),
            };
            let loaded = panic::catch_unwind(AssertUnwindSafe(load)).unwrap_or_else(|_| Err(ApiError::internal()));
            keeper.update(|books| match (loaded, books.table.residents.get_mut(&key)) {
                (Ok(held), Some(resident)) => {
                    resident.used = Instant::now();
                    resident.stage = Stage::Ready { since: resident.used };
                    match &held {
                        Held::Model(served, _) | Held::Encoder(served, _) => {
                            resident.stay = served.settings().stay();
                            // No list has it, so nobody could unload it.
                            resident.is_leaving |= served.is_retired();
                        }
                        Held::Guest { .. } => resident.is_leaving = true,
                    }
                    books.held.insert(key, held);
                }
                (loaded, _) => books.fail(key, &loaded.err().unwrap_or_else(ApiError::internal)),
            });
        };
        if thread::Builder::new().name("load".into()).spawn(work).is_err() {
            books.fail(key, &ApiError::internal());
        }
    }

    fn unload(self: &Arc<Self>, books: &mut Books, key: Key) {
        let keeper = self.clone();
        let work = move || {
            let held = keeper.update(|books| books.held.remove(&key));
            if let Some(Held::Model(served, _) | Held::Encoder(served, _)) = &held {
                tracing::info!("unloading {}", served.name);
            }
            drop(held);
            keeper.update(|books| books.table.residents.remove(&key));
        };
        books.unloads.retain(|unload| !unload.is_finished());
        match thread::Builder::new().name("unload".into()).spawn(work) {
            Ok(unload) => books.unloads.push(unload),
            // It stays, and is tried again at the next change.
            Err(_) => {
                let stage = Stage::Ready { since: Instant::now() };
                books.table.residents.entry(key).and_modify(|resident| resident.stage = stage);
            }
        }
    }
}

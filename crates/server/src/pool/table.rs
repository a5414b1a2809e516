//! Decides which models are loaded and which requests go ahead. It does nothing itself, and reads no clock.
//!
//! The rule: the oldest stream can always end once idle models are unloaded and newer streams are paused. That is so if
//! the models in use, the pinned ones, the admitted replies and the longest stream that any of those may come to fit
//! together. It is also so if the models in use can end one by one, each leaving its memory to the next. A request is
//! admitted on that second ground only while all streams have room, so one that is stuck soon has the others' memory.
//!
//! Requests go in order of arrival. They pass one that has to wait for [`PATIENCE`], and after that only if they do not
//! delay it. All that waited for a model while it loaded go together, so that a swap serves many.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dalsegno_runtime::Bytes;

use super::tally::{Line, Tally};

/// How long a request lets later ones keep other models in use.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// Tells models apart.
pub type Key = u64;
/// Tells requests apart, and rises with their arrival.
pub type Ticket = u64;

/// A request that has yet to get its model.
pub struct Waiter {
    pub key: Key,
    /// What the model takes once loaded, at each size of batch from the largest.
    pub sizes: Vec<Bytes>,
    /// The first of those that it may be loaded with.
    pub batch: usize,
    /// What it takes besides while it loads.
    pub loading: Bytes,
    pub need: Need,
    /// The model is pinned from this request on.
    pub pins: bool,
    /// It may take hours, so no admitted stream is made to wait for its end.
    pub is_job: bool,
    pub since: Instant,
}

/// What a request may come to.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// Its longest stream. Streams can be paused, so they share their room.
    pub stream: Bytes,
    /// Its replies' grammars and log-probabilities, which it keeps to its end.
    pub replies: Bytes,
    /// Tokenizing and compiling beyond the margin. Such work takes turns, so it shares its room too.
    pub loan: Bytes,
}

/// A model that has memory.
pub struct Resident {
    pub stage: Stage,
    pub batch: usize,
    pub fixed: Bytes,
    loading: Bytes,
    /// The need of each request that it serves.
    pub users: BTreeMap<Ticket, Need>,
    pub used: Instant,
    pub is_pinned: bool,
    /// How long it stays once idle. `None` is until its memory is needed.
    pub stay: Option<Duration>,
    /// It goes as soon as it is idle, pinned or not.
    pub is_leaving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Loading,
    Ready { since: Instant },
    Unloading,
}

/// What the engines report.
#[derive(Clone, Copy, Default)]
pub struct Pressure {
    /// What running streams need.
    pub running: Bytes,
    /// The same, with each model's oldest stream even if that is paused.
    pub claimed: Bytes,
    /// What streams are waiting to get from idle models.
    pub shortfall: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Admit(Ticket),
    /// Pinned models leave it too little.
    Refuse(Ticket),
    /// The model of this request.
    Load(Ticket),
    Unload(Key),
}

pub struct Table {
    pub room: Bytes,
    /// What replies may take outside the room.
    reply_margin: Bytes,
    pub residents: BTreeMap<Key, Resident>,
    pub waiters: BTreeMap<Ticket, Waiter>,
}

impl Resident {
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Ready { .. }) && self.users.is_empty()
    }

    /// When it is unloaded if it stays idle.
    pub fn expiry(&self) -> Option<Instant> {
        if self.is_leaving { Some(self.used) } else { self.used.checked_add(self.stay.filter(|_| !self.is_pinned)?) }
    }

    fn is_staying(&self) -> bool {
        self.stage != Stage::Unloading
    }

    fn line(&self) -> Line {
        let loading = if self.stage == Stage::Loading { self.loading } else { Bytes::default() };
        let need = self.users.values().map(|need| need.stream.max(need.loan)).fold(loading, Bytes::max);
        Line { fixed: self.fixed, need, is_pinned: self.is_pinned }
    }
}

impl Table {
    pub fn new(room: Bytes, reply_margin: Bytes) -> Self {
        Self { room, reply_margin, residents: BTreeMap::new(), waiters: BTreeMap::new() }
    }

    /// Moves on as far as it can, and returns what it has taken as begun.
    pub fn advance(&mut self, now: Instant, pressure: Pressure) -> Vec<Action> {
        let mut actions = Vec::new();
        let mut tally = self.tally(|it| (it.is_pinned || !it.is_idle()).then(|| it.line()));
        tally.replies = self.replies();
        // What is to be loaded once the first overdue request has its turn.
        let mut ahead: Option<Tally> = None;
        let (mut next_load, mut lacking) = (None, pressure.shortfall);
        for ticket in self.waiters.keys().copied().collect::<Vec<_>>() {
            let waiter = &self.waiters[&ticket];
            let stage = self.staying(waiter.key).map(|resident| resident.stage);
            let pinned = self.tally(|it| it.is_pinned.then(|| Line { need: Bytes::default(), ..it.line() }));
            let Some((_, mut alone)) = self.place(waiter, &pinned, Bytes::default()) else {
                self.waiters.remove(&ticket);
                actions.push(Action::Refuse(ticket));
                continue;
            };
            let is_overdue = now >= waiter.since + PATIENCE;
            let saw_load = matches!(stage, Some(Stage::Ready { since }) if waiter.since <= since);
            let may_pass = ahead.as_ref().is_none_or(|ahead| self.place(waiter, ahead, Bytes::default()).is_some());
            // A load pauses running streams only after it has waited for them.
            let spared = if is_overdue { Bytes::default() } else { pressure.running };
            let placed = self.place(waiter, &tally, spared).or_else(|| self.squeeze(waiter, &tally, pressure.claimed));
            let Some((batch, wider)) = placed.filter(|_| saw_load || may_pass) else {
                alone.replies = alone.replies + tally.replies;
                ahead = ahead.or_else(|| is_overdue.then(|| self.keep_what_fits(alone)));
                continue;
            };
            tally = wider;
            ahead.iter_mut().for_each(|ahead| ahead.replies = ahead.replies + waiter.need.replies);
            let lacks = self.request_bytes_with(waiter.need) - self.request_bytes() - self.free();
            match (stage, self.residents.get_mut(&waiter.key)) {
                (Some(Stage::Ready { .. }), Some(resident)) if lacks.is_zero() => {
                    resident.users.insert(ticket, waiter.need);
                    resident.is_pinned |= waiter.pins;
                    self.waiters.remove(&ticket);
                    actions.push(Action::Admit(ticket));
                }
                (Some(Stage::Ready { .. }), _) => lacking = lacking.max(lacks),
                (None, _) => next_load = next_load.or(Some((ticket, batch))),
                _ => {}
            }
        }

        let is_due = |it: &Resident| it.is_idle() && it.expiry().is_some_and(|expiry| expiry <= now);
        while let Some((&key, _)) = self.residents.iter().find(|&(&key, it)| is_due(it) && !self.is_awaited(key)) {
            actions.push(self.unload(key));
        }
        self.evict(lacking, &mut actions);
        if let Some((ticket, batch)) = next_load {
            self.load(ticket, batch, now, pressure.running, &mut actions);
        }
        actions
    }

    /// When time alone may next change something.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let expiries = self.residents.values().filter(|resident| resident.is_idle()).filter_map(Resident::expiry);
        expiries.chain(self.waiters.values().map(|waiter| waiter.since + PATIENCE)).filter(|&time| time > now).min()
    }

    /// What the models that are being unloaded take, with those that could be.
    pub fn reclaimable(&self) -> Bytes {
        self.sum(|_, resident| !resident.is_staying() || resident.is_idle() && !resident.is_pinned)
    }

    /// What the pinned models take, other than this one.
    pub fn pinned_beside(&self, key: Key) -> Bytes {
        self.sum(|other, resident| other != key && resident.is_pinned && resident.is_staying())
    }

    /// What the loaded models and the requests leave.
    pub fn free(&self) -> Bytes {
        let loading = self.residents.values().filter(|it| it.stage == Stage::Loading).map(|it| it.loading).sum();
        self.room - self.sum(|_, _| true) - loading - self.request_bytes()
    }

    /// What the admitted requests' replies and loans take of the room.
    pub fn request_bytes(&self) -> Bytes {
        self.request_bytes_with(Need::default())
    }

    fn request_bytes_with(&self, more: Need) -> Bytes {
        let loans = self.residents.values().flat_map(|resident| resident.users.values()).map(|need| need.loan);
        self.replies() + more.replies - self.reply_margin + loans.fold(more.loan, Bytes::max)
    }

    fn replies(&self) -> Bytes {
        self.residents.values().flat_map(|resident| resident.users.values()).map(|need| need.replies).sum()
    }

    fn sum(&self, counts: impl Fn(Key, &Resident) -> bool) -> Bytes {
        self.residents.iter().filter(|&(&key, it)| counts(key, it)).map(|(_, resident)| resident.fixed).sum()
    }

    pub fn is_awaited(&self, key: Key) -> bool {
        self.waiters.values().any(|waiter| waiter.key == key)
    }

    fn staying(&self, key: Key) -> Option<&Resident> {
        self.residents.get(&key).filter(|resident| resident.is_staying())
    }

    /// The residents that have a line.
    fn tally(&self, line: impl Fn(&Resident) -> Option<Line>) -> Tally {
        let staying = self.residents.iter().filter(|(_, resident)| resident.is_staying());
        Tally::new(self.room, self.reply_margin, staying.filter_map(|(&key, it)| Some((key, line(it)?))).collect())
    }

    /// The tally with a request in it, if all fits together. A load or a loan must also leave `spared` to running streams.
    fn place(&self, waiter: &Waiter, tally: &Tally, spared: Bytes) -> Option<(usize, Tally)> {
        self.placements(waiter, tally, spared).find(|(_, tally)| tally.fits())
    }

    /// The same, if the models can end one by one and it takes nothing that streams have `claimed`.
    fn squeeze(&self, waiter: &Waiter, tally: &Tally, claimed: Bytes) -> Option<(usize, Tally)> {
        let at_once =
            claimed + self.staying(waiter.key).map_or(waiter.loading, |_| Bytes::default()).max(waiter.need.loan);
        self.placements(waiter, tally, claimed)
            .find(|(_, tally)| !waiter.is_job && tally.leaves(at_once) && tally.can_end_in_turn())
    }

    /// The tally with a request in it, at each batch that its model may have, from the largest.
    fn placements(&self, waiter: &Waiter, tally: &Tally, spared: Bytes) -> impl Iterator<Item = (usize, Tally)> {
        let (batches, loading) = match self.staying(waiter.key) {
            Some(resident) => (resident.batch..resident.batch + 1, Bytes::default()),
            None => (waiter.batch..waiter.sizes.len(), waiter.loading + spared),
        };
        let loan = if waiter.need.loan.is_zero() { Bytes::default() } else { waiter.need.loan + spared };
        let need = waiter.need.stream.max(loading).max(loan);
        batches.map(move |batch| {
            let mut wider = tally.with(waiter.key, Line { fixed: waiter.sizes[batch], need, is_pinned: waiter.pins });
            wider.replies = wider.replies + waiter.need.replies;
            (batch, wider)
        })
    }

    /// Adds the models in use that need not make way. The one that was loaded last has had the shortest turn.
    fn keep_what_fits(&self, mut tally: Tally) -> Tally {
        let mut busy: Vec<_> = self.residents.iter().filter(|(_, it)| it.is_staying() && !it.is_idle()).collect();
        busy.sort_by_key(|(_, resident)| match resident.stage {
            Stage::Ready { since } => Some(std::cmp::Reverse(since)),
            _ => None,
        });
        for (&key, resident) in busy {
            tally = Some(tally.with(key, resident.line())).filter(Tally::fits).unwrap_or(tally);
        }
        tally
    }

    /// Starts a load, or else unloads what is in its way. Models load one at a time.
    fn load(&mut self, ticket: Ticket, batch: usize, now: Instant, running: Bytes, actions: &mut Vec<Action>) {
        let Waiter { key, ref sizes, loading, pins: is_pinned, .. } = self.waiters[&ticket];
        let fixed = sizes[batch];
        if self.residents.values().any(|resident| resident.stage == Stage::Loading) {
            return;
        }
        self.evict(fixed + loading + running - self.free(), actions);
        if self.residents.values().all(Resident::is_staying) && (fixed + loading).is_within(self.free()) {
            let (stage, users) = (Stage::Loading, BTreeMap::new());
            let (stay, is_leaving) = Default::default();
            let resident = Resident { stage, batch, fixed, loading, users, used: now, is_pinned, stay, is_leaving };
            self.residents.insert(key, resident);
            actions.push(Action::Load(ticket));
        }
    }

    /// Unloads the least recently used idle models, until `wanted` is on its way to being free.
    fn evict(&mut self, wanted: Bytes, actions: &mut Vec<Action>) {
        loop {
            let lacking = wanted - self.sum(|_, resident| !resident.is_staying());
            let helps = |it: &Resident| it.is_idle() && !it.is_pinned && !it.fixed.min(lacking).is_zero();
            let idle = self.residents.iter().filter(|(_, resident)| helps(resident));
            let Some((&key, _)) = idle.min_by_key(|&(&key, resident)| (self.is_awaited(key), resident.used)) else {
                return;
            };
            actions.push(self.unload(key));
        }
    }

    fn unload(&mut self, key: Key) -> Action {
        self.residents.entry(key).and_modify(|resident| resident.stage = Stage::Unloading);
        Action::Unload(key)
    }
}

//! Decides which models are loaded and which requests go ahead. It does nothing itself, and reads no clock.
//!
//! The rule: the models in use, the pinned ones and the longest stream that any admitted request may come to must fit
//! together. So the oldest stream can always end once idle models are unloaded and newer streams are paused.
//!
//! Requests go in order of arrival. They pass one that has to wait for [`PATIENCE`], and after that only if they do not
//! delay it. All that waited for a model while it loaded go together, so that a swap serves many.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dalsegno_runtime::Bytes;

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
    /// What it takes besides while it loads.
    pub loading: Bytes,
    /// What the request's longest stream may come to.
    pub need: Bytes,
    pub since: Instant,
}

/// A model that has memory.
pub struct Resident {
    pub stage: Stage,
    pub batch: usize,
    pub fixed: Bytes,
    loading: Bytes,
    /// The need of each request that it serves.
    pub users: BTreeMap<Ticket, Bytes>,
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
    pub residents: BTreeMap<Key, Resident>,
    pub waiters: BTreeMap<Ticket, Waiter>,
}

/// Models that must be loaded together, and the most that one stream or one load needs beside them.
#[derive(Clone, Default)]
struct Tally {
    models: BTreeMap<Key, Bytes>,
    need: Bytes,
}

impl Tally {
    fn with(&self, key: Key, fixed: Bytes, need: Bytes) -> Self {
        let mut models = self.models.clone();
        models.entry(key).or_insert(fixed);
        Self { models, need: self.need.max(need) }
    }

    fn fits(&self, room: Bytes) -> bool {
        (self.models.values().copied().sum::<Bytes>() + self.need).is_within(room)
    }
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

    fn need(&self) -> Bytes {
        let loading = if self.stage == Stage::Loading { self.loading } else { Bytes::default() };
        self.users.values().copied().fold(loading, Bytes::max)
    }
}

impl Table {
    pub fn new(room: Bytes) -> Self {
        Self { room, residents: BTreeMap::new(), waiters: BTreeMap::new() }
    }

    /// Moves on as far as it can, and returns what it has taken as begun.
    pub fn advance(&mut self, now: Instant, pressure: Pressure) -> Vec<Action> {
        let mut actions = Vec::new();
        let need = self.residents.values().map(Resident::need).fold(Bytes::default(), Bytes::max);
        let mut tally = Tally { need, ..self.tally(|resident| resident.is_pinned || !resident.is_idle()) };
        // What is to be loaded once the first overdue request has its turn.
        let mut ahead: Option<Tally> = None;
        let mut next_load = None;
        for ticket in self.waiters.keys().copied().collect::<Vec<_>>() {
            let waiter = &self.waiters[&ticket];
            let stage = self.staying(waiter.key).map(|resident| resident.stage);
            let Some((_, alone)) = self.place(waiter, &self.tally(|resident| resident.is_pinned), Bytes::default())
            else {
                self.waiters.remove(&ticket);
                actions.push(Action::Refuse(ticket));
                continue;
            };
            let is_overdue = now >= waiter.since + PATIENCE;
            let saw_load = matches!(stage, Some(Stage::Ready { since }) if waiter.since <= since);
            let may_pass = ahead.as_ref().is_none_or(|ahead| self.place(waiter, ahead, Bytes::default()).is_some());
            // A load pauses running streams only after it has waited for them.
            let spared = if is_overdue { Bytes::default() } else { pressure.running };
            let Some((batch, wider)) = self.place(waiter, &tally, spared).filter(|_| saw_load || may_pass) else {
                ahead = ahead.or_else(|| is_overdue.then(|| self.keep_what_fits(alone)));
                continue;
            };
            tally = wider;
            match (stage, self.residents.get_mut(&waiter.key)) {
                (Some(Stage::Ready { .. }), Some(resident)) => {
                    resident.users.insert(ticket, waiter.need);
                    self.waiters.remove(&ticket);
                    actions.push(Action::Admit(ticket));
                }
                (None, _) => next_load = next_load.or(Some((ticket, batch))),
                _ => {}
            }
        }

        let is_due = |it: &Resident| it.is_idle() && it.expiry().is_some_and(|expiry| expiry <= now);
        while let Some((&key, _)) = self.residents.iter().find(|&(&key, it)| is_due(it) && !self.is_awaited(key)) {
            actions.push(self.unload(key));
        }
        self.evict(pressure.shortfall, &mut actions);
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

    /// What the loaded models leave.
    pub fn free(&self) -> Bytes {
        self.room - self.sum(|_, _| true)
    }

    fn sum(&self, counts: impl Fn(Key, &Resident) -> bool) -> Bytes {
        self.residents.iter().filter(|&(&key, it)| counts(key, it)).map(|(_, resident)| resident.fixed).sum()
    }

    fn is_awaited(&self, key: Key) -> bool {
        self.waiters.values().any(|waiter| waiter.key == key)
    }

    fn staying(&self, key: Key) -> Option<&Resident> {
        self.residents.get(&key).filter(|resident| resident.is_staying())
    }

    fn tally(&self, counts: impl Fn(&Resident) -> bool) -> Tally {
        let counted = self.residents.iter().filter(|(_, resident)| resident.is_staying() && counts(resident));
        let models = counted.map(|(&key, resident)| (key, resident.fixed)).collect();
        Tally { models, need: Bytes::default() }
    }

    /// The tally with a request in it, if it fits. A model that has yet to load gets the largest batch that also leaves
    /// `spared` to running streams.
    fn place(&self, waiter: &Waiter, tally: &Tally, spared: Bytes) -> Option<(usize, Tally)> {
        let with = |(batch, &fixed), need| (batch, tally.with(waiter.key, fixed, need));
        match self.staying(waiter.key) {
            Some(resident) => Some(with((resident.batch, &resident.fixed), waiter.need)),
            None => {
                let need = waiter.need.max(waiter.loading + spared);
                waiter.sizes.iter().enumerate().map(|size| with(size, need)).find(|(_, tally)| tally.fits(self.room))
            }
        }
        .filter(|(_, tally)| tally.fits(self.room))
    }

    /// Adds the models in use that need not make way. The one that was loaded last has had the shortest turn.
    fn keep_what_fits(&self, mut tally: Tally) -> Tally {
        let mut busy: Vec<_> = self.residents.iter().filter(|(_, it)| it.is_staying() && !it.is_idle()).collect();
        busy.sort_by_key(|(_, resident)| match resident.stage {
            Stage::Ready { since } => Some(std::cmp::Reverse(since)),
            _ => None,
        });
        for (&key, resident) in busy {
            tally =
                Some(tally.with(key, resident.fixed, resident.need())).filter(|it| it.fits(self.room)).unwrap_or(tally);
        }
        tally
    }

    /// Starts a load, or else unloads what is in its way. Models load one at a time.
    fn load(&mut self, ticket: Ticket, batch: usize, now: Instant, running: Bytes, actions: &mut Vec<Action>) {
        let Waiter { key, ref sizes, loading, .. } = self.waiters[&ticket];
        let fixed = sizes[batch];
        if self.residents.values().any(|resident| resident.stage == Stage::Loading) {
            return;
        }
        self.evict(fixed + loading + running - self.free(), actions);
        if self.residents.values().all(Resident::is_staying) && (fixed + loading).is_within(self.free()) {
            let (stage, users) = (Stage::Loading, BTreeMap::new());
            let (is_pinned, stay, is_leaving) = Default::default();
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

//! Decides which reservations are admitted, and which models are loaded and unloaded for them.
//!
//! Reservations go in order of arrival. They may pass one that has to wait for [`PATIENCE`], and after that only if they
//! do not delay it. All that waited for a model while it loaded go together, so that one swap serves many.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::commitments::{Commitment, Commitments};
use crate::entries::{Entries, ModelEntry, ReservationEntry, ReservationStage};
use crate::{Bytes, LedgerKey, LoadStage, MemoryError, Need, Purpose, Refusal};

/// How long a reservation lets later ones pass, and spares running streams.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

/// What the engines' streams need now.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pressure {
    /// Those that run.
    pub running: Bytes,
    /// The same, with each model's oldest stream even if that is preempted.
    pub claimed: Bytes,
    /// What they are waiting to get from idle models.
    pub shortfall: Bytes,
}

/// A decision, which the entries already show. Each names a reservation or a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Grant(LedgerKey),
    Refuse(LedgerKey),
    Load(LedgerKey),
    Unload(LedgerKey),
}

/// Commitments with one more reservation in them, and the size that its model has there.
struct Candidate {
    commitments: Commitments,
    size: usize,
}

/// What one pass over the waiting reservations has promised so far.
struct Round {
    committed: Commitments,
    pinned: Commitments,
    /// What is to be in memory once the first overdue reservation is admitted.
    ahead: Option<Commitments>,
}

enum Verdict {
    /// It could not fit even with only the pinned models beside it.
    Refuse,
    Wait,
    /// It goes once its model is loaded in this size.
    LoadModel {
        size: usize,
    },
    /// It goes once idle models have given up these bytes.
    Evict(Bytes),
    Admit,
}

impl Entries {
    /// Moves on as far as it can.
    pub fn advance(&mut self, now: Instant, pressure: Pressure) -> Vec<Decision> {
        let mut decisions = Vec::new();
        let mut round = Round { committed: self.commitments(), pinned: self.pinned_commitments(), ahead: None };
        let (mut next_load, mut lacking) = (None, pressure.shortfall);
        let waiting = self.reservations.iter().filter(|(_, entry)| entry.is_waiting());
        for key in Vec::from_iter(waiting.map(|(&key, _)| key)) {
            match self.judge(key, now, pressure, &mut round) {
                Verdict::Refuse => {
                    let refusal = Refusal::NoRoom(self.shortage(&self.reservations[&key].need));
                    self.reservations.entry(key).and_modify(|entry| entry.stage = ReservationStage::Refused(refusal));
                    decisions.push(Decision::Refuse(key));
                }
                Verdict::Wait => {}
                Verdict::LoadModel { size } => next_load = next_load.or(Some((key, size))),
                Verdict::Evict(bytes) => lacking = lacking.max(bytes),
                Verdict::Admit => {
                    let pins = pins(&self.reservations[&key].need);
                    self.admit(key);
                    if pins {
                        round.pinned = self.pinned_commitments();
                    }
                }
            }
        }

        self.unload_expired(now, &mut decisions);
        self.evict(lacking, &mut decisions);
        if let Some((key, size)) = next_load {
            self.start_load(key, size, now, pressure.running, &mut decisions);
        }
        self.keep_promises(&mut decisions);
        decisions
    }

    /// What becomes of a waiting reservation. One that has room is committed in `round`, even if it must wait for that.
    fn judge(&self, key: LedgerKey, now: Instant, pressure: Pressure, round: &mut Round) -> Verdict {
        let entry = &self.reservations[&key];
        let Some(alone) = self.fit_together(key, &round.pinned, Bytes::ZERO) else { return Verdict::Refuse };
        let is_overdue = now >= entry.arrived + PATIENCE;
        let spared = if is_overdue { Bytes::ZERO } else { pressure.running };
        let candidate = (self.fit_together(key, &round.committed, spared))
            .or_else(|| self.fit_one_by_one(key, &round.committed, pressure.claimed));
        let beside_overdue = round.ahead.as_ref().and_then(|ahead| self.fit_together(key, ahead, Bytes::ZERO));
        let may_go = round.ahead.is_none() || beside_overdue.is_some() || self.saw_load(entry);
        let Some(candidate) = candidate.filter(|_| may_go) else {
            if is_overdue && round.ahead.is_none() {
                round.ahead = Some(self.with_what_may_stay(alone.commitments, &round.committed));
            }
            return Verdict::Wait;
        };
        round.committed = candidate.commitments;
        if let Some(beside_overdue) = beside_overdue {
            round.ahead = Some(beside_overdue.commitments);
        }

        if let Some(model) = entry.model() {
            let Some(model) = self.staying(model) else { return Verdict::LoadModel { size: candidate.size } };
            if !model.is_ready() {
                return Verdict::Wait;
            }
        }
        let lacking = entry.need.bytes - self.unreserved();
        if lacking.is_zero() { Verdict::Admit } else { Verdict::Evict(lacking) }
    }

    /// When time alone may next change a decision.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let expiries = self.models.values().filter(|model| model.is_idle()).filter_map(ModelEntry::expiry);
        let waiting = self.reservations.values().filter(|entry| entry.is_waiting());
        expiries.chain(waiting.map(|entry| entry.arrived + PATIENCE)).filter(|&time| time > now).min()
    }

    /// All that cannot be unloaded now.
    fn commitments(&self) -> Commitments {
        let mut commitments = Commitments::new(self.budget.room());
        for (&key, model) in self.models.iter().filter(|(_, it)| !it.is_unloading() && !it.is_evictable()) {
            commitments.add(key, Commitment { peak: model.loading, ..model.commitment() });
        }
        for (key, entry) in self.admitted() {
            commitments.add(entry.model().unwrap_or(key), commitment(&entry.need));
        }
        commitments
    }

    /// All that stays however long one waits.
    fn pinned_commitments(&self) -> Commitments {
        let mut commitments = Commitments::new(self.budget.room());
        for (&key, model) in self.models.iter().filter(|(_, it)| !it.is_unloading() && it.is_pinned) {
            commitments.add(key, model.commitment());
        }
        for (key, entry) in self.admitted().filter(|(_, entry)| entry.need.purpose == Purpose::Adapter) {
            commitments.add(key, commitment(&entry.need));
        }
        commitments
    }

    /// Adds a reservation if all then fits together. What takes new bytes must also leave `spared` to running streams.
    fn fit_together(&self, key: LedgerKey, commitments: &Commitments, spared: Bytes) -> Option<Candidate> {
        self.candidates(key, commitments, spared).find(|candidate| candidate.commitments.fit_together())
    }

    /// Adds a reservation if the models can then end one by one. It must take nothing that streams have `claimed`, so
    /// that a stream which is stuck soon has the other models' memory.
    fn fit_one_by_one(&self, key: LedgerKey, commitments: &Commitments, claimed: Bytes) -> Option<Candidate> {
        let need = &self.reservations[&key].need;
        if need.purpose == Purpose::Job {
            return None;
        }
        let at_once = claimed + self.loading(need).unwrap_or_default();
        self.candidates(key, commitments, claimed).find(|candidate| {
            candidate.commitments.leave_room_for(at_once) && candidate.commitments.can_end_one_by_one()
        })
    }

    /// The commitments with a reservation in them, at each size that its model may have, from the largest.
    fn candidates(&self, key: LedgerKey, commitments: &Commitments, spared: Bytes) -> impl Iterator<Item = Candidate> {
        let need = &self.reservations[&key].need;
        let mut own = commitment(need);
        let loading = self.loading(need);
        if loading.is_some() || !need.bytes.is_zero() {
            own.peak = own.peak.max(loading.unwrap_or_default() + spared);
        }
        self.sizes(need).map(move |size| {
            let (holder, fixed) = need.model.as_ref().map_or((key, Bytes::ZERO), |it| (it.key, it.sizes[size]));
            Candidate { commitments: commitments.with(holder, Commitment { fixed, ..own }), size }
        })
    }

    fn sizes(&self, need: &Need) -> std::ops::Range<usize> {
        let Some(model) = &need.model else { return 0..1 };
        match self.staying(model.key) {
            Some(loaded) => loaded.size..loaded.size + 1,
            None => model.preferred_size..model.sizes.len(),
        }
    }

    /// What its model takes besides while it loads, if it has to be loaded.
    fn loading(&self, need: &Need) -> Option<Bytes> {
        need.model.as_ref().filter(|model| self.staying(model.key).is_none()).map(|model| model.loading)
    }

    /// Whether its model finished loading while it waited.
    fn saw_load(&self, entry: &ReservationEntry) -> bool {
        let model = entry.model().and_then(|model| self.models.get(&model));
        model.is_some_and(|model| matches!(model.stage, LoadStage::Ready(since) if entry.arrived <= since))
    }

    /// The sizes of what does not fit beside the pinned models, with its model at the smallest size.
    fn shortage(&self, need: &Need) -> MemoryError {
        let mut terms = Vec::new();
        if let Some(model) = &need.model {
            terms = model.loadable.terms(self.sizes(need).end - 1);
            terms.push(("state", model.stream));
            terms.push(("loading", self.loading(need).unwrap_or_default() - model.stream));
        }
        terms.push((need.purpose.name(), need.bytes));
        terms.push(("pinned_models", self.pinned_beside(need.model.as_ref().map(|model| model.key))));
        self.budget.check(terms).expect_err("the terms add up to the commitments that did not fit")
    }

    /// Adds to an overdue reservation what is in use and need not make way for it. The model that was loaded last has
    /// served for the shortest time, so it has the first chance.
    fn with_what_may_stay(&self, mut ahead: Commitments, committed: &Commitments) -> Commitments {
        let ready_since = |holder| match self.models.get(&holder)?.stage {
            LoadStage::Ready(since) => Some(Reverse(since)),
            _ => None,
        };
        let mut in_use = Vec::from_iter(committed.iter());
        in_use.sort_by_key(|&(holder, _)| ready_since(holder));
        // A model that stays anyway keeps its reservations, or a run of small ones could keep a large one out for ever.
        for (holder, commitment) in &mut in_use {
            if ahead.get(*holder).is_some() {
                let reserved = std::mem::take(&mut commitment.reserved);
                if self.models.contains_key(holder) {
                    ahead.add(*holder, Commitment { reserved, ..Commitment::default() });
                }
            }
        }
        for (holder, commitment) in in_use {
            let wider = ahead.with(holder, commitment);
            if wider.fit_together() {
                ahead = wider;
            }
        }
        ahead
    }

    /// Sets aside the memory of a reservation's model, or else unloads what is in its way. Models load one at a time.
    fn start_load(&mut self, key: LedgerKey, size: usize, now: Instant, running: Bytes, decisions: &mut Vec<Decision>) {
        let is_loading = |model: &ModelEntry| matches!(model.stage, LoadStage::Promised | LoadStage::Loading);
        if self.models.values().any(is_loading) {
            return;
        }
        let Some(need) = self.reservations[&key].need.model.clone() else { return };
        let bytes = need.sizes[size] + need.loading;
        self.evict(bytes + running - self.unreserved(), decisions);
        if !self.models.values().any(ModelEntry::is_unloading) && bytes.is_within(self.unreserved()) {
            let entry = ModelEntry {
                loadable: Some(need.loadable),
                size,
                loading: need.loading,
                is_pinned: need.pins,
                ..ModelEntry::new(need.sizes[size], now)
            };
            self.models.insert(need.key, entry);
        }
    }

    /// Hands over the memory that engines have let go of.
    fn keep_promises(&mut self, decisions: &mut Vec<Decision>) {
        let overdraft = self.overdraft();
        for (&key, entry) in &mut self.reservations {
            if matches!(entry.stage, ReservationStage::Promised) && !entry.need.bytes.overlaps(overdraft) {
                entry.stage = ReservationStage::Held;
                decisions.push(Decision::Grant(key));
            }
        }
        for (&key, model) in &mut self.models {
            if model.stage == LoadStage::Promised && !model.fixed.overlaps(overdraft) {
                model.stage = LoadStage::Loading;
                decisions.push(Decision::Load(key));
            }
        }
    }

    fn unload_expired(&mut self, now: Instant, decisions: &mut Vec<Decision>) {
        let is_expired = |model: &ModelEntry| model.is_idle() && model.expiry().is_some_and(|expiry| expiry <= now);
        let expired = self.models.iter().filter(|&(&key, model)| is_expired(model) && self.waiting_for(key) == 0);
        for key in Vec::from_iter(expired.map(|(&key, _)| key)) {
            decisions.push(self.unload(key));
        }
    }

    /// Unloads idle models until `wanted` is on its way to being free: the least recently used first, and those that
    /// somebody waits for last.
    fn evict(&mut self, wanted: Bytes, decisions: &mut Vec<Decision>) {
        loop {
            let lacking = wanted - self.fixed(ModelEntry::is_unloading);
            let helpful = self.models.iter().filter(|(_, model)| model.is_evictable() && model.fixed.overlaps(lacking));
            let stalest = helpful.min_by_key(|&(&key, model)| (self.waiting_for(key) > 0, model.used));
            let Some((&key, _)) = stalest else { return };
            decisions.push(self.unload(key));
        }
    }

    pub fn unload(&mut self, key: LedgerKey) -> Decision {
        self.models.entry(key).and_modify(|model| model.stage = LoadStage::Unloading);
        Decision::Unload(key)
    }
}

impl ModelEntry {
    fn commitment(&self) -> Commitment {
        Commitment { fixed: self.fixed, is_pinned: self.is_pinned, ..Commitment::default() }
    }
}

/// A reservation's own part, without its model.
fn commitment(need: &Need) -> Commitment {
    let peak = need.model.as_ref().map_or(Bytes::ZERO, |model| model.stream);
    Commitment { fixed: Bytes::ZERO, reserved: need.bytes, peak, is_pinned: pins(need) }
}

fn pins(need: &Need) -> bool {
    need.purpose == Purpose::Adapter || need.model.as_ref().is_some_and(|model| model.pins)
}

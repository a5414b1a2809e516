//! The table's decisions, with made-up sizes and a made-up clock.

use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Memory};

use super::table::Action::{Admit, Load, Refuse, Unload};
use super::table::{Action, Key, Need, PATIENCE, Pressure, Stage, Table, Ticket, Waiter};

const JOB: Key = 9;

/// Room for 100, and 5 more for replies. A model takes 40, or 30 with a smaller batch.
struct Rig {
    table: Table,
    now: Instant,
    tickets: Ticket,
    pressure: Pressure,
}

fn host(bytes: usize) -> Bytes {
    Memory::Host.bytes(bytes)
}

impl Rig {
    /// Models 0 and 1 are in use by requests 1 and 2, which need 10 each.
    fn busy() -> Self {
        let mut rig = Self {
            table: Table::new(host(100), host(5)),
            now: Instant::now(),
            tickets: 0,
            pressure: Pressure::default(),
        };
        for key in 0..2 {
            assert_eq!(rig.ask(key, 10), [Load(key + 1)]);
            assert_eq!(rig.loaded(key), [Admit(key + 1)]);
        }
        rig
    }

    fn after(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        let actions = self.table.advance(self.now, self.pressure);
        let fixed: Bytes = self.table.residents.values().map(|it| it.fixed).sum();
        assert!((fixed + self.table.request_bytes()).is_within(self.table.room));
        actions
    }

    fn advance(&mut self) -> Vec<Action> {
        self.after(Duration::from_millis(1))
    }

    fn ask(&mut self, key: Key, need: usize) -> Vec<Action> {
        self.ask_with(key, need, 0, false)
    }

    fn ask_with(&mut self, key: Key, stream: usize, replies: usize, pins: bool) -> Vec<Action> {
        self.tickets += 1;
        let (sizes, since) = (vec![host(40), host(30)], self.now + Duration::from_micros(1));
        let need = Need { stream: host(stream), replies: host(replies), loan: host(0) };
        self.table.waiters.insert(
            self.tickets,
            Waiter { key, sizes, batch: 0, loading: host(5), need, pins, is_job: key == JOB, since },
        );
        self.advance()
    }

    fn loaded(&mut self, key: Key) -> Vec<Action> {
        self.table.residents.get_mut(&key).unwrap().stage = Stage::Ready { since: self.now };
        self.advance()
    }

    fn unloaded(&mut self, key: Key) -> Vec<Action> {
        self.table.residents.remove(&key);
        self.advance()
    }

    fn end(&mut self, ticket: Ticket) -> Vec<Action> {
        let resident = self.table.residents.values_mut().find(|it| it.users.contains_key(&ticket)).unwrap();
        resident.users.remove(&ticket);
        resident.used = self.now;
        self.advance()
    }
}

#[test]
fn the_least_recently_used_idle_model_makes_room_and_a_load_waits_for_that() {
    let mut rig = Rig::busy();
    assert_eq!([rig.end(2), rig.end(1)], [[], []]);
    assert_eq!(rig.ask(2, 10), [Unload(1)]);
    assert_eq!(rig.unloaded(1), [Load(3)]);
}

#[test]
fn an_overdue_request_drains_one_model_and_leaves_the_other_serving() {
    let mut rig = Rig::busy();
    assert_eq!(rig.ask(2, 10), []);
    assert_eq!(rig.ask(0, 10), [Admit(4)]);
    assert_eq!(rig.after(PATIENCE), []);
    assert_eq!(rig.ask(0, 10), []);
    assert_eq!(rig.ask(1, 10), [Admit(6)]);
    assert_eq!(rig.end(1), []);
    assert_eq!(rig.end(4), [Unload(0)]);
    assert_eq!(rig.unloaded(0), [Load(3)]);
    // Request 5 is overdue by now, but whoever saw the load goes with it.
    assert_eq!([rig.after(PATIENCE), rig.ask(2, 10)], [[], []]);
    assert_eq!(rig.loaded(2), [Admit(3), Admit(7)]);
}

#[test]
fn a_long_stream_starts_beside_a_model_that_can_end_first_and_has_its_memory_once_it_is_stuck() {
    let mut rig = Rig::busy();
    assert_eq!([rig.ask(0, 60), rig.ask(1, 10)], [[Admit(3)], [Admit(4)]]);
    rig.pressure.claimed = host(26);
    assert_eq!([rig.ask(1, 10), rig.end(2), rig.end(4)], [[], [], []]);
    rig.pressure.shortfall = host(1);
    assert_eq!(rig.advance(), [Unload(1)]);
    assert_eq!([rig.unloaded(1), rig.after(PATIENCE)], [[], []]);
}

#[test]
fn two_streams_that_each_need_the_others_model_gone_take_turns_and_so_does_a_pin() {
    let mut rig = Rig::busy();
    assert_eq!(rig.ask(0, 60), [Admit(3)]);
    assert_eq!([rig.ask(1, 60), rig.ask_with(1, 10, 0, true)], [[], []]);
    rig.table.waiters.remove(&5);
    assert_eq!(rig.end(3), [Admit(4)]);
}

#[test]
fn a_job_waits_for_a_stream_that_may_need_its_memory() {
    let mut rig = Rig::busy();
    assert_eq!([rig.end(2), rig.ask(0, 60), rig.ask(JOB, 0)], [vec![], vec![Admit(3)], vec![]]);
    assert_eq!(rig.end(3), [Unload(1)]);
}

#[test]
fn replies_add_up_beyond_their_margin_and_an_idle_model_makes_room_for_them() {
    let mut rig = Rig::busy();
    assert_eq!([rig.ask_with(0, 10, 5, false), rig.ask_with(0, 10, 10, false)], [[Admit(3)], [Admit(4)]]);
    assert_eq!([rig.ask_with(0, 10, 30, false), rig.end(2)], [vec![], vec![Unload(1)]]);
    assert_eq!(rig.unloaded(1), [Admit(5)]);
    assert_eq!([rig.ask_with(0, 10, 11, false), rig.ask_with(0, 10, 66, false)], [vec![], vec![Refuse(7)]]);
    // Smaller replies do not keep an overdue one out.
    assert_eq!([rig.after(PATIENCE), rig.ask_with(0, 10, 1, false)], [[], []]);
    assert_eq!(rig.end(5), [Admit(6), Admit(8)]);
}

#[test]
fn a_model_takes_a_smaller_batch_rather_than_wait() {
    let mut rig = Rig::busy();
    rig.end(2);
    assert_eq!(rig.ask(2, 25), [Unload(1)]);
    assert_eq!(rig.unloaded(1), [Load(3)]);
    assert_eq!(rig.table.residents[&2].batch, 1);
}

#[test]
fn a_pinned_model_stays_and_what_can_never_fit_beside_it_is_refused() {
    let mut rig = Rig::busy();
    for resident in rig.table.residents.values_mut() {
        resident.stay = Some(Duration::from_secs(60));
    }
    rig.table.residents.get_mut(&0).unwrap().is_pinned = true;
    assert_eq!([rig.end(1), rig.after(Duration::from_secs(99))], [[], []]);
    assert_eq!(rig.ask(2, 31), [Refuse(3)]);
    assert_eq!([rig.end(2), rig.after(Duration::from_secs(59))], [[], []]);
    assert_eq!(rig.after(Duration::from_secs(1)), [Unload(1)]);
}

#[test]
fn a_load_that_would_pause_streams_first_waits_for_them() {
    let mut rig = Rig::busy();
    rig.end(2);
    (rig.pressure.running, rig.pressure.claimed) = (host(50), host(50));
    assert_eq!(rig.ask(2, 10), []);
    assert_eq!(rig.after(PATIENCE), [Unload(1)]);
    assert_eq!(rig.unloaded(1), [Load(3)]);
}

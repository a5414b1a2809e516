//! The table's decisions, with made-up sizes and a made-up clock.

use std::time::{Duration, Instant};

use dalsegno_runtime::{Bytes, Memory};

use super::table::Action::{Admit, Load, Refuse, Unload};
use super::table::{Action, Key, PATIENCE, Pressure, Stage, Table, Ticket, Waiter};

/// Room for 100. A model takes 40, or 30 with a smaller batch.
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
        let mut rig =
            Self { table: Table::new(host(100)), now: Instant::now(), tickets: 0, pressure: Pressure::default() };
        for key in 0..2 {
            assert_eq!(rig.ask(key, 10), [Load(key + 1)]);
            assert_eq!(rig.loaded(key), [Admit(key + 1)]);
        }
        rig
    }

    fn after(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        let actions = self.table.advance(self.now, self.pressure);
        assert!(self.table.residents.values().map(|it| it.fixed).sum::<Bytes>().is_within(self.table.room));
        actions
    }

    fn advance(&mut self) -> Vec<Action> {
        self.after(Duration::from_millis(1))
    }

    fn ask(&mut self, key: Key, need: usize) -> Vec<Action> {
        self.tickets += 1;
        let (sizes, since) = (vec![host(40), host(30)], self.now + Duration::from_micros(1));
        self.table.waiters.insert(self.tickets, Waiter { key, sizes, loading: host(5), need: host(need), since });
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
fn a_stream_that_could_not_end_beside_another_busy_model_waits_for_that_to_be_idle() {
    let mut rig = Rig::busy();
    assert_eq!(rig.ask(0, 60), []);
    assert_eq!(rig.end(2), [Admit(3)]);
    assert_eq!(rig.ask(1, 10), []);
    rig.pressure.shortfall = host(1);
    assert_eq!(rig.advance(), [Unload(1)]);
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
    rig.pressure.running = host(50);
    assert_eq!(rig.ask(2, 10), []);
    assert_eq!(rig.after(PATIENCE), [Unload(1)]);
    assert_eq!(rig.unloaded(1), [Load(3)]);
}

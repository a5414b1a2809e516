//! Engines that share a budget and a device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use dalsegno_plan::{Layout, Limits};

use super::fake::{Fake, Ledger, PAGE_BYTES, expected, layouts, untimed};
use super::{CONTEXT, ROOMY, options, request};
use crate::guard::{Account, Budget, Place, Tenancy, Tiers, Turns};
use crate::{Caching, Engine, Request};

/// One stream of these tests fits, in every layout, but two of full length do not.
const PAGES: usize = 16;

/// A device that fails any batch that runs beside another, or while more than the budget is taken.
struct Device {
    budget: Arc<Budget>,
    host: Arc<Budget>,
    turns: Arc<Turns>,
    ledgers: Arc<Mutex<Vec<Arc<Mutex<Ledger>>>>>,
    is_running: Arc<AtomicBool>,
    rows: usize,
}

fn taken(ledgers: &Mutex<Vec<Arc<Mutex<Ledger>>>>) -> usize {
    let ledgers = ledgers.lock().unwrap();
    let still: Vec<_> = ledgers.iter().map(|ledger| ledger.lock().unwrap()).collect();
    still.iter().map(|ledger| ledger.held()).sum()
}

impl Device {
    fn new() -> Self {
        let (turns, ledgers, is_running) = Default::default();
        Self {
            budget: Budget::new(PAGES * PAGE_BYTES),
            host: Budget::new(4 * PAGE_BYTES),
            turns,
            ledgers,
            is_running,
            rows: 32,
        }
    }

    /// An engine, with its accounts on the device and on the host.
    fn start(&self, layout: Layout) -> (Engine, [Arc<Account>; 2]) {
        let (ledgers, is_running) = (self.ledgers.clone(), self.is_running.clone());
        let before_batch = Box::new(move || {
            assert!(!is_running.swap(true, Ordering::SeqCst) && taken(&ledgers) <= PAGES);
            thread::yield_now();
            is_running.store(false, Ordering::SeqCst);
            Ok(())
        });
        let fake =
            Fake { layout, before_batch, ..Fake::new(Limits { rows: self.rows, bytes: PAGES * PAGE_BYTES, ..ROOMY }) };
        self.ledgers.lock().unwrap().push(fake.ledger.clone());
        let accounts = [&self.budget, &self.host].map(|budget| Arc::new(budget.open(0)));
        let tiers = Tiers { host: Some((accounts[1].clone(), usize::MAX)), transit: 0 };
        let tenancy = Tenancy { device: accounts[0].clone(), tiers, turns: self.turns.clone() };
        let cache = dalsegno_cache::Options { device_bytes: usize::MAX, ..Default::default() };
        (Engine::sharing(Box::new(fake), options(), cache, Some(tenancy), None), accounts)
    }
}

fn cached(seed: u64, prompt: usize, max_tokens: usize) -> Request {
    Request { caching: Some(Caching::default()), ..request(seed, prompt, max_tokens) }
}

#[test]
fn engines_of_every_layout_keep_within_one_budget_take_turns_and_give_their_own_replies() {
    let device = Device::new();
    let engines = layouts().map(|layout| device.start(layout));
    let requests = (0..30).map(|seed| (seed as usize % engines.len(), cached(seed, 10 + seed as usize, 220)));
    let replies: Vec<_> = requests.map(|(at, it)| (engines[at].0.submit(it.clone()).unwrap(), it)).collect();
    for (reply, request) in replies {
        assert_eq!(untimed(reply), Ok(expected(&request, CONTEXT)));
    }
    assert!(engines.iter().map(|(_, [account, _])| account.statement().pauses).sum::<u64>() > 0);
}

#[test]
fn a_new_account_gets_its_bytes_from_a_sleeping_engines_cache() {
    let device = Device::new();
    let (engine, _accounts) = device.start(layouts()[0].clone());
    assert_eq!(engine.submit(cached(1, 12 * 32, 1)).unwrap().count(), 2);
    assert_eq!(taken(&device.ledgers), 12);
    let _weights = device.budget.open((PAGES - 5) * PAGE_BYTES);
    assert_eq!(taken(&device.ledgers), 5);
}

#[test]
fn a_stream_waits_for_its_own_grant_if_the_one_ahead_of_it_is_cancelled() {
    let device = Device { rows: 128, ..Device::new() };
    let (engine, [account, _]) = device.start(layouts()[0].clone());
    // From this it learns to take more than a page at a step.
    assert_eq!(engine.submit(request(0, 200, 1)).unwrap().count(), 2);
    let weights = device.budget.open(PAGES * PAGE_BYTES);
    let mut other = Place::new(device.turns.clone(), Duration::from_secs(1));
    other.take_turn();
    let (short, long) = (engine.submit(request(1, 5, 5)).unwrap(), engine.submit(request(2, 200, 5)).unwrap());
    while account.statement().waiting < 2 {
        thread::yield_now();
    }
    // The engine gets a page for the short stream, and waits for its turn.
    weights.release(PAGE_BYTES);
    thread::sleep(Duration::from_millis(100));
    drop((short, other));
    thread::sleep(Duration::from_millis(100));
    drop(weights);
    assert_eq!(untimed(long), Ok(expected(&request(2, 200, 5), CONTEXT)));
}

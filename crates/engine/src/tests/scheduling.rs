//! The scheduler, stepped by hand.

use dalsegno_plan::{Limits, PAGE_TOKENS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fake::{Fake, PAGE_BYTES, VOCABULARY, expected, untimed};
use super::rig::Rig;
use super::{CONTEXT, ROOMY, request};
use crate::{EngineError, Filters, Penalties, Request, Token};

#[derive(Clone, Debug)]
enum Action {
    Submit(Box<Request>),
    Cancel(prop::sample::Index),
    Steps { count: usize, prompt_rows: usize },
}

fn any_request() -> impl Strategy<Value = Request> {
    let token = || 0..VOCABULARY as Token;
    let sizes = (any::<u64>(), 1..=3 * PAGE_TOKENS, prop_oneof![0..3usize, 0..70usize]);
    let sampling =
        (prop::sample::select(&[0.0, 0.7]), any::<bool>(), prop::collection::vec((token(), -3f32..3.0), 0..4));
    let reporting = (prop::option::of(0..3usize), prop::option::weighted(0.2, 0..3usize));
    (sizes, sampling, reporting, prop::collection::vec(token(), 0..3), 0..2u32).prop_map(
        |((seed, prompt, max_tokens), (temperature, penalized, logit_bias), logprobs, stop_tokens, choice)| Request {
            filters: Filters { temperature, ..Filters::GREEDY },
            penalties: match penalized {
                true => Penalties { repetition: 1.5, repetition_window: None, presence: 0.5, frequency: 0.3 },
                false => Penalties::default(),
            },
            logit_bias,
            logprobs: logprobs.0,
            prompt_logprobs: logprobs.1,
            stop_tokens,
            choice,
            cursor: (seed % 4 == 0).then_some(prompt / 2),
            ..request(seed, prompt, max_tokens)
        },
    )
}

fn any_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => any_request().prop_map(|request| Action::Submit(request.into())),
        1 => any::<prop::sample::Index>().prop_map(Action::Cancel),
        3 => (1..12usize, 1..80usize).prop_map(|(count, prompt_rows)| Action::Steps { count, prompt_rows }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 120,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn arrivals_cancels_and_tight_limits_change_no_reply_and_leak_no_page(
        (rows, outputs, memory) in (1..70usize, 1..9usize, 3..12usize),
        missing_pages in 0..2usize,
        max_streams in 1..7usize,
        actions in prop::collection::vec(any_action(), 1..20),
    ) {
        // The longest stream has six pages, so only a device with that many may hold some back.
        let pages = memory + if memory >= 6 { missing_pages * 4 } else { 0 };
        let mut fake = Fake { memory, ..Fake::new(Limits { rows, outputs, bytes: pages * PAGE_BYTES }) };
        let mut rig = Rig::new(&mut fake, max_streams);
        let mut replies = Vec::new();
        for action in actions {
            match action {
                Action::Submit(request) => replies.push((rig.submit(&request), *request)),
                Action::Cancel(_) if replies.is_empty() => {}
                Action::Cancel(which) => drop(replies.remove(which.index(replies.len()))),
                Action::Steps { count, prompt_rows } => {
                    for _ in 0..count {
                        prop_assert!(rig.step(prompt_rows).segments <= max_streams);
                    }
                }
            }
        }
        rig.finish(50);
        for (reply, request) in replies {
            prop_assert_eq!(untimed(reply), Ok(expected(&request, rig.capacity.context)));
        }
    }
}

#[test]
fn running_streams_get_a_row_in_every_step_of_a_long_prompt() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 8);
    let _running = rig.submit(&request(1, 5, 100));
    rig.step(64);
    let _long = rig.submit(&request(2, 900, 1));
    for step in 0..10 {
        rig.step(64);
        assert_eq!(rig.last_batch(), [(5 + step, 1), (64 * step, 64)]);
    }
}

#[test]
fn a_short_request_overtakes_a_long_prompt_in_a_brief_step() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 8);
    let _long = rig.submit(&request(1, 900, 1));
    let prompt_rows = |decoding| if decoding == 0 { 128 } else { 16 };
    rig.scheduler.step(prompt_rows).unwrap();
    for (prompt, batch) in [(10, vec![(128, 6), (0, 10)]), (40, vec![(0, 40)])] {
        let _short = rig.submit(&request(2, prompt, 1));
        rig.scheduler.step(prompt_rows).unwrap();
        assert_eq!(rig.last_batch(), batch);
    }
}

#[test]
fn a_flood_of_short_requests_does_not_starve_a_long_prompt() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 8);
    let _long = rig.submit(&request(0, 160, 1));
    let mut flood = Vec::new();
    for seed in 1..=40 {
        flood.push(rig.submit(&request(seed, 16, 1)));
        rig.step(16);
    }
    assert!(rig.store.lock().unwrap().batches.concat().contains(&(144, 16)));
}

#[test]
fn requests_past_the_stream_limit_wait_their_turn() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 2);
    let _replies = [(3, 2), (4, 3), (6, 1), (5, 1)].map(|(prompt, limit)| rig.submit(&request(0, prompt, limit)));
    rig.finish(64);
    let batches = [vec![(0, 3), (0, 4)], vec![(3, 1), (4, 1)], vec![(5, 1), (0, 6)], vec![(0, 5)]];
    assert_eq!(rig.store.lock().unwrap().batches, batches);
}

#[test]
fn a_cancel_stops_a_prefill_and_removes_a_queued_request() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 1);
    let replies = [rig.submit(&request(1, 900, 5)), rig.submit(&request(2, 10, 5))];
    rig.step(64);
    assert_eq!(rig.held_pages(), 2);
    drop(replies);
    assert_eq!(rig.finish(64).iter().map(|step| step.rows).sum::<usize>(), 0);
}

#[test]
fn the_newest_stream_is_preempted_once_and_resumes_exactly() {
    let mut fake = Fake::new(Limits { bytes: 4 * PAGE_BYTES, ..ROOMY });
    let mut rig = Rig::new(&mut fake, 8);
    let requests = [request(1, 60, 40), request(2, 50, 40)];
    let replies = requests.each_ref().map(|request| rig.submit(request));
    let steps = rig.finish(200);
    assert_eq!(steps.iter().map(|step| step.preempted).sum::<usize>(), 1);
    // The first stream needs its third page in the sixth step, by which time the second has five tokens.
    assert_eq!(rig.store.lock().unwrap().batches[40], [(0, 55)]);
    for (reply, request) in replies.into_iter().zip(&requests) {
        assert_eq!(untimed(reply), Ok(expected(request, CONTEXT)));
    }
}

#[test]
fn a_stream_that_alone_outgrows_the_real_memory_fails_and_the_next_is_served() {
    let mut fake = Fake { memory: 2, ..Fake::new(ROOMY) };
    let mut rig = Rig::new(&mut fake, 8);
    let (large, small) = (rig.submit(&request(1, 60, 40)), rig.submit(&request(2, 30, 9)));
    rig.finish(200);
    assert_eq!(untimed(large), Err(EngineError::OutOfMemory { tokens: 64 }));
    assert_eq!(untimed(small), Ok(expected(&request(2, 30, 9), CONTEXT)));
}

#[test]
fn logits_that_are_not_finite_fail_only_their_stream() {
    let mut fake =
        Fake { distort: |position, _, logit| if position == 20 { f32::NAN } else { logit }, ..Fake::new(ROOMY) };
    let mut rig = Rig::new(&mut fake, 8);
    let scored = rig.submit(&Request { prompt_logprobs: Some(0), ..request(1, 30, 5) });
    let (generating, other) = (rig.submit(&request(2, 18, 9)), rig.submit(&request(3, 25, 9)));
    rig.finish(200);
    assert_eq!(untimed(scored), Err(EngineError::NotFinite { position: 20 }));
    assert_eq!(untimed(generating), Err(EngineError::NotFinite { position: 20 }));
    assert_eq!(untimed(other), Ok(expected(&request(3, 25, 9), CONTEXT)));
}

#[test]
fn usage_counts_the_events_taken_however_far_the_engine_has_run() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 8);
    let mut reply = rig.submit(&request(1, 7, 30));
    rig.finish(64);
    assert_eq!(reply.by_ref().take(4).count(), 4);
    assert_eq!((reply.usage().prompt_tokens, reply.usage().generated_tokens), (7, 4));
}

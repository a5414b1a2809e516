//! Models with sliding and recurrent layers, and pages and state slots that are copied, shared and moved.

use dalsegno_conformance::support::run;
use dalsegno_plan::reference::forward;
use dalsegno_plan::{Backend, PAGE_TOKENS, PageId, Plan, PrivateKv, RecurrentLayer, Rule, Segment, Token};

use crate::models::{Seed, hybrid};
use crate::{assert_same_bits, hold, load, logits};

const SMALL: RecurrentLayer =
    RecurrentLayer { rule: Rule::Delta, key_heads: 2, key_size: 16, value_heads: 4, value_size: 40, taps: 4 };

fn small() -> (Plan, Vec<Token>) {
    let mut seed = Seed(11);
    let plan = hybrid(&mut seed, SMALL);
    let tokens = seed.tokens(120, &plan);
    (plan, tokens)
}

/// A stream that has read `tokens`, without the pages that it no longer sees.
fn prefix(backend: &mut dyn Backend, tokens: &[Token]) -> PrivateKv {
    let mut held = hold(backend, tokens.len());
    backend.forward(&[held.segment(0, tokens, 0)]).unwrap();
    held.trim(backend, tokens.len());
    held
}

fn pages(held: &PrivateKv) -> Vec<PageId> {
    held.pages.iter().flatten().flatten().copied().collect()
}

#[test]
fn a_hybrid_gives_the_token_by_token_reference_however_it_is_chunked() {
    let narrow = RecurrentLayer { key_heads: 1, key_size: 8, value_heads: 1, value_size: 8, taps: 2, ..SMALL };
    let wide = RecurrentLayer { key_size: 128, value_size: 64, taps: 8, ..SMALL };
    let kda = RecurrentLayer { rule: Rule::Kda, key_heads: 4, ..SMALL };
    let mamba2 = RecurrentLayer { rule: Rule::Mamba2, ..SMALL };
    let (short, sigmoid) =
        (RecurrentLayer::short_convolution(21, 3), RecurrentLayer { rule: Rule::SigmoidDelta, ..SMALL });
    let dilated = RecurrentLayer { rule: Rule::DilatedConvolution(5), ..short };
    for (index, layer) in [SMALL, narrow, wide, kda, mamba2, short, sigmoid, dilated].into_iter().enumerate() {
        let mut seed = Seed(index as u64);
        let plan = hybrid(&mut seed, layer);
        let tokens = seed.tokens(131, &plan);
        let expected = forward(&plan, &tokens).unwrap();
        for (threads, portable, chunk) in [(1, false, 128), (2, false, 1), (5, false, 2), (3, false, 7), (2, true, 50)]
        {
            let case = format!("{layer:?}, {threads} threads, portable {portable}, chunk {chunk}");
            assert_same_bits(&logits(&mut *load(&plan, threads, portable), &tokens, chunk), &expected, &case);
        }
    }
}

#[test]
fn a_sliding_pool_keeps_only_the_pages_in_its_window() {
    let (plan, tokens) = small();
    let held = prefix(&mut *load(&plan, 1, false), &tokens[..103]);
    let kept: Vec<Vec<bool>> = held.pages.iter().map(|pages| pages.iter().map(Option::is_some).collect()).collect();
    assert_eq!(kept, [[false, false, true, true], [true; 4]]);
}

#[test]
fn a_branch_shares_full_pages_and_copies_the_last_page_and_the_state() {
    let (plan, tokens) = small();
    let (mut backend, start) = (load(&plan, 2, false), 2 * PAGE_TOKENS + 11);
    let trunk = prefix(&mut *backend, &tokens[..start]);
    let mut branch = PrivateKv { state: backend.take_state(), ..trunk.clone() };
    backend.copy_state(trunk.state.unwrap(), branch.state.unwrap()).unwrap();
    for (pool, pages) in branch.pages.iter_mut().enumerate() {
        let shared = pages[2].replace(backend.take_page(pool).unwrap()).unwrap();
        backend.copy_page(shared, pages[2].unwrap()).unwrap();
    }

    let endings = [&tokens[start..][..5], &tokens[..2]];
    let ours = run(&mut *backend, &[trunk.segment(start, endings[0], 5), branch.segment(start, endings[1], 2)]);
    let expected = endings.map(|ending| forward(&plan, &[&tokens[..start], ending].concat()).unwrap().split_off(start));
    assert_same_bits(&ours, &expected.concat(), "two branches in one batch");
}

#[test]
fn a_stream_goes_on_from_its_bytes_in_another_back_end() {
    let (plan, tokens) = small();
    let ([mut first, mut second], start) = ([load(&plan, 1, false), load(&plan, 2, true)], 110);
    assert_eq!(first.arithmetic(), second.arithmetic());
    let (layout, old) = (plan.layout(), prefix(&mut *first, &tokens[..start]));
    let mut bytes = vec![0; 2 * layout.pools[0].page_bytes + 4 * layout.pools[1].page_bytes];
    let mut values = vec![0.0; layout.state_values()];
    first.read_pages(&pages(&old), &mut bytes).unwrap();
    first.read_state(old.state.unwrap(), &mut values).unwrap();

    let mut new = hold(&mut *second, start);
    new.trim(&mut *second, start);
    second.write_pages(&pages(&new), &bytes).unwrap();
    second.write_state(new.state.unwrap(), &values).unwrap();
    let ours = run(&mut *second, &[new.segment(start, &tokens[start..], 10)]);
    assert_same_bits(&ours, &forward(&plan, &tokens).unwrap()[start..], "moved");
}

#[test]
fn state_that_is_missing_shared_or_of_the_wrong_size_is_an_error() {
    let mut backend = load(&small().0, 1, false);
    let [first, second] = [(); 2].map(|()| hold(&mut *backend, 1));
    let (good, other, pages) = (first.segment(0, &[1], 1), second.segment(0, &[1], 1), pages(&first));
    let swapped = [first.pages[1].clone(), first.pages[0].clone()];
    assert!(backend.forward(&[Segment { state: None, ..good }]).is_err());
    assert!(backend.forward(&[Segment { pages: &swapped, ..good }]).is_err());
    assert!(backend.forward(&[good, Segment { state: good.state, ..other }]).is_err());
    assert!(backend.copy_page(pages[0], pages[1]).is_err());
    assert!(backend.read_pages(&pages, &mut [0; 7]).is_err());
    assert!(backend.write_state(first.state.unwrap(), &[0.0; 7]).is_err());
    backend.forward(&[good, other]).unwrap();
}

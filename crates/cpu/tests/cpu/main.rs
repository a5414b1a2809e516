//! The CPU back end against the scalar statement, on seeded models.

mod exactness;
mod faults;
mod models;

use dalsegno_cpu::{CpuBackend, CpuOptions};
use dalsegno_plan::{Backend, PAGE_TOKENS, PageId, Plan, Token, Window};

fn load(plan: &Plan, threads: usize, portable: bool) -> CpuBackend {
    CpuBackend::new(plan, CpuOptions { threads: Some(threads), portable, ..CpuOptions::default() }).unwrap()
}

fn take_pages(backend: &mut CpuBackend, tokens: usize) -> Vec<PageId> {
    (0..tokens.div_ceil(PAGE_TOKENS)).map(|_| backend.take_page().unwrap()).collect()
}

/// The logits after each token, computed `chunk` tokens at a time.
fn logits(backend: &mut CpuBackend, tokens: &[Token], chunk: usize) -> Vec<Vec<f32>> {
    let pages = take_pages(backend, tokens.len());
    let mut logits = Vec::new();
    for tokens in tokens.chunks(chunk) {
        backend.forward(&[Window { start: logits.len(), tokens, pages: &pages, outputs: tokens.len() }]).unwrap();
        logits.extend((0..tokens.len()).map(|row| backend.logits(row).unwrap()));
    }
    pages.into_iter().for_each(|page| backend.free_page(page));
    logits
}

#[track_caller]
fn assert_same_bits(ours: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    let bits = |row: &[f32]| row.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    assert_eq!(ours.len(), expected.len(), "{case}");
    for (row, (ours, expected)) in ours.iter().zip(expected).enumerate() {
        assert!(expected.iter().all(|value| value.is_finite()), "{case}: row {row} proves nothing");
        assert!(bits(ours) == bits(expected), "{case}: row {row} is {ours:?}, not {expected:?}");
    }
}

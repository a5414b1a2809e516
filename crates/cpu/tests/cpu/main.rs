//! The CPU back end against the reference implementation, on seeded models.

mod adapters;
mod adjustments;
mod definitions;
mod exactness;
mod experts;
mod faults;
mod instructions;
mod kv;
mod latent;
mod models;
mod paging;
mod selected;
mod state;

use dalsegno_conformance::support::{assert_same_bits, hold};
use dalsegno_cpu::{CpuOptions, Instructions};
use dalsegno_plan::{Backend, Plan, Token};

mod conformance {
    dalsegno_conformance::tests!(|plan| crate::load(plan, 2, false));
}

fn load(plan: &Plan, threads: usize, portable: bool) -> Box<dyn Backend> {
    load_on(plan, threads, portable.then_some(Instructions::Portable))
}

fn load_on(plan: &Plan, threads: usize, instructions: Option<Instructions>) -> Box<dyn Backend> {
    dalsegno_cpu::load(plan, CpuOptions { threads: Some(threads), instructions, ..CpuOptions::default() }).unwrap()
}

/// The logits after each token, computed `chunk` tokens at a time, without the pages behind the window.
fn logits(backend: &mut dyn Backend, tokens: &[Token], chunk: usize) -> Vec<Vec<f32>> {
    dalsegno_conformance::support::logits(backend, &[tokens], &[chunk]).remove(0)
}

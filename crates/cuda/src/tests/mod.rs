//! Tests that need NVRTC are named `nvrtc_*`, and those that need a card `gpu_*`. Both are ignored unless asked for.

mod compile;
mod forward;
mod plans;
mod sampling;

use dalsegno_plan::{Backend, PAGE_TOKENS, PageId, Plan, Token, Window};

use crate::{CudaBackend, CudaOptions, Gpu};

fn cuda(plan: &Plan, portable: bool) -> CudaBackend {
    let kernel_cache = Some(std::env::temp_dir().join("dalsegno-test-kernels"));
    CudaBackend::new(plan, &Gpu::probe().unwrap(), CudaOptions { kernel_cache, portable }).unwrap()
}

fn tokens(plan: &Plan, count: usize, seed: usize) -> Vec<Token> {
    (0..count).map(|index| ((index * index * 31 + index * 7 + seed * 101) % plan.vocabulary()) as Token).collect()
}

fn pages(backend: &mut dyn Backend, tokens: usize) -> Vec<PageId> {
    (0..tokens.div_ceil(PAGE_TOKENS)).map(|_| backend.take_page().unwrap()).collect()
}

/// The logits of every position of every stream. The streams advance together, by the chunk sizes in turn.
fn logits(backend: &mut dyn Backend, streams: &[&[Token]], chunks: &[usize]) -> Vec<Vec<Vec<f32>>> {
    let pages: Vec<_> = streams.iter().map(|tokens| pages(backend, tokens.len())).collect();
    let mut logits = vec![Vec::new(); streams.len()];
    let mut chunks = chunks.iter().cycle();
    loop {
        let (mut windows, mut owners) = (Vec::new(), Vec::new());
        for (stream, tokens) in streams.iter().enumerate() {
            let start = logits[stream].len();
            let outputs =
                (tokens.len() - start).min(*chunks.next().unwrap()).min(backend.limits().outputs - owners.len());
            if outputs > 0 {
                windows.push(Window { start, tokens: &tokens[start..start + outputs], pages: &pages[stream], outputs });
                owners.resize(owners.len() + outputs, stream);
            }
        }
        if windows.is_empty() {
            pages.iter().flatten().for_each(|&page| backend.free_page(page));
            return logits;
        }
        backend.forward(&windows).unwrap();
        for (output, stream) in owners.into_iter().enumerate() {
            logits[stream].push(backend.logits(output).unwrap());
        }
    }
}

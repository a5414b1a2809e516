//! Offloaded weights: the bits of a resident run, whatever the card has cached.

use dalsegno_plan::{Backend, ExpertProbe, ExpertUses, KvStore, Limits, Op, PAGE_TOKENS, Plan, Sampler, Selection};

use super::{cuda, cuda_with, first_difference, hold, latent, logits, mixtures, plans, tokens};
use crate::driver::{Context, DeviceMemory};
use crate::footprint::footprint;
use crate::program::Program;
use crate::{CudaBackend, CudaOptions, Gpu, OffloadCount, parallel};

fn offloaded(plan: &Plan, portable: bool, bytes: usize) -> CudaBackend {
    let limits = Some(Limits { rows: 1024, outputs: 256, bytes });
    cuda_with(plan, CudaOptions { portable, limits, placement: OffloadCount::ALL, ..CudaOptions::default() })
}

/// Tokens of the longest stream.
const LENGTH: usize = 900;

/// Between them, every kind of operation whose matrices can be offloaded, and every mixer that runs beside copies.
fn varied() -> Vec<(String, Plan)> {
    let firsts = [plans::odd(), plans::hybrids(), plans::gemma4(), latent::all()].map(|mut plans| plans.remove(0));
    // The first has ungated experts, and the second KDA.
    let mut variants = plans::variants();
    variants.retain(|(name, _)| ["Mamba2 with real heads, and latent experts", "GLM-5.3-Flash"].contains(&&**name));
    assert_eq!(variants.len(), 2);
    let selected = plans::changed("tiny-qwen4-exp", serde_json::json!({ "indexer_budget": 132 }), "q4_k_m");
    mixtures::all().into_iter().chain(firsts).chain(variants).chain([("Qwen3.8-Flash-Next".into(), selected)]).collect()
}

#[test]
fn every_stack_lies_apart_from_the_others_in_the_arena_or_on_the_host() {
    for (name, plan) in varied() {
        assert!(plan.context >= LENGTH, "{name}");
        let mut counts = Vec::new();
        for placement in [OffloadCount::default(), OffloadCount::ALL] {
            let (start, bytes) = (256, Program::dry_run(&plan, 128, placement).unwrap().arena.bytes());
            let program = Program::lower(&plan, 128, placement, start, &mut |_| Ok(1)).unwrap();
            let mut stacks = Vec::from_iter(program.stacks.iter().map(|(stack, &at)| (at, stack.bytes(&plan) as u64)));
            stacks.sort_unstable();
            let mut end = start;
            for (address, bytes) in stacks {
                // Only the experts of a layer follow each other with no gap.
                assert!(address == end || (address > end && address.is_multiple_of(1024)), "{name}");
                end = address + bytes;
            }
            assert!(end <= start + bytes as u64, "{name}");
            counts.push([program.stacks.len(), program.host.stacks.len()]);
        }
        assert!(counts[0][1] == 0 && counts[1][1] > 0 && counts[0][0] == counts[1][0] + counts[1][1], "{name}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_offloaded_weights_give_the_bits_of_resident_ones_as_their_cache_shrinks_and_grows() {
    let all: Vec<_> = varied().into_iter().enumerate().collect();
    let check = |(): &mut (), (index, (name, plan)): &(usize, (String, Plan))| {
        let (ours, other) = (tokens(plan, LENGTH, 0), tokens(plan, 200, 1));
        let plain = logits(&mut cuda(plan, false), &[&ours], &[200]).remove(0);
        let mut gpu = offloaded(plan, index % 2 == 0, 64 << 20);
        let all = gpu.offloaded().bytes;
        for budget in [all / 3, 0, all, all * 2 / 3, all - 1] {
            // The state of these small models is within the slack of the store, so the whole budget is the weights'.
            gpu.confine(budget);
            let batched = logits(&mut gpu, &[&other, &ours[..200]], &[1, 1, 3, 40, 1, 9, 100]).remove(1);
            assert_eq!(first_difference(&batched, &plain), None, "{name} with {budget} of {all} bytes");
            let held = hold(&mut gpu, ours.len());
            gpu.forward(&[held.segment(0, &ours, 1)]).unwrap();
            assert_eq!(first_difference(&[gpu.logits(0).unwrap()], &plain[LENGTH - 1..]), None, "{name} in one batch");
            held.release(&mut gpu);
            let cached = gpu.offloaded().cached;
            assert!(cached <= budget && (cached == all) == (budget == all), "{name}: {cached} of {budget} bytes");
        }
        Ok(())
    };
    parallel::map(&all, check).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_the_expert_cache_misses_as_often_as_a_list_in_order_of_use() {
    // Here a token names its two experts of seven, in each of two layers.
    let (_, plan) = mixtures::all().remove(2);
    let table = plan.trunk.ops.iter().find_map(|op| match op {
        Op::Route(routing) => {
            if let Selection::ByToken(table) = &routing.selection {
                Some(table.clone())
            } else {
                None
            }
        }
        _ => None,
    });
    let (table, sizes) = (table.unwrap(), footprint(&plan, 1024, OffloadCount::ALL).unwrap().weights);
    let mut gpu = offloaded(&plan, false, sizes.dense_bytes + sizes.expert_bytes / 7 * 3);
    let tokens = tokens(&plan, 200, 0);
    logits(&mut gpu, &[&tokens], &[1]);

    // Each entry is an expert's last use and its number. Of equally old ones, the highest goes first.
    let (mut cache, mut expected) = (vec![(0, 0), (0, 1), (0, 2)], ExpertUses::default());
    for (now, &token) in (1..).zip(&tokens) {
        let mut needed = table[2 * token as usize..][..2].to_vec();
        needed.dedup();
        expected.all += 2 * needed.len() as u64;
        expected.misses +=
            2 * needed.iter().filter(|&&expert| cache.iter().all(|entry| entry.1 != expert)).count() as u64;
        cache.retain(|entry| !needed.contains(&entry.1));
        cache.extend(needed.iter().map(|&expert| (now, expert)));
        cache.sort_by_key(|&(used, expert)| (std::cmp::Reverse(used), expert));
        cache.truncate(3);
    }
    assert!(0 < expected.misses && expected.misses < expected.all);
    assert_eq!(gpu.expert_uses().unwrap(), expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_cached_weights_give_way_to_pages_and_come_back() {
    let plan =
        plans::llama(serde_json::json!({ "intermediate_size": 32_768, "max_position_embeddings": 1 << 20 }), "f16");
    let (room, page) = (128 << 20, plan.layout().page_bytes());
    let mut gpu = offloaded(&plan, false, room);
    let cached_after_a_step = |gpu: &mut CudaBackend| {
        logits(gpu, &[&[1]], &[1]);
        gpu.offloaded().cached
    };
    let all = gpu.offloaded().bytes;
    assert_eq!(cached_after_a_step(&mut gpu), all);
    let pages = room / page * 5 / 4;
    let held = hold(&mut gpu, pages * PAGE_TOKENS);
    // Pages may pass the room by the store's slack of 64 MiB.
    assert!(gpu.offloaded().cached + pages * page <= room + (64 << 20) && all + pages * page > room + (64 << 20));
    held.release(&mut gpu);
    assert_eq!(cached_after_a_step(&mut gpu), all);
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn alone_cached_weights_give_way_to_pages_when_another_program_has_filled_the_card() {
    let changes = serde_json::json!({ "intermediate_size": 65_536, "max_position_embeddings": 1 << 20 });
    let plan = plans::llama(changes, "f16");
    let mut gpu = offloaded(&plan, false, 1 << 30);
    let plain = logits(&mut gpu, &[&[1, 2, 3]], &[1]).remove(0);
    let all = gpu.offloaded().bytes;
    assert_eq!(gpu.offloaded().cached, all);

    let (context, mut taken) = (Context::open(Gpu::probe().unwrap().device).unwrap(), Vec::new());
    for bytes in [1 << 30, 8 << 20] {
        taken.extend(std::iter::from_fn(|| DeviceMemory::new(&context, bytes).ok()));
    }
    let held = hold(&mut gpu, (100 << 20) / plan.layout().page_bytes() * PAGE_TOKENS);
    assert!(gpu.offloaded().cached < all);
    assert_eq!(first_difference(&logits(&mut gpu, &[&[1, 2, 3]], &[1]).remove(0), &plain), None);
    held.release(&mut gpu);
}

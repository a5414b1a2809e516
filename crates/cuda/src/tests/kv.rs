//! Quantized keys and values: as close to f16 as on the CPU, and bit-equal however they were batched.

use dalsegno_plan::reference::widened;
use dalsegno_plan::{KvType, Plan};

use super::forward::on_cpu;
use super::{cuda, error, first_difference, logits, plans, tokens};

/// Enough to cross a KV split of attention.
const LENGTH: usize = 140;

pub(super) fn check(name: &str, plan: &Plan) {
    let tokens = tokens(plan, LENGTH, 0);
    let exact = on_cpu(&widened(plan), &tokens);
    for plan in [KvType::Q8, KvType::Q4].map(|kv_type| Plan { kv_type, ..plan.clone() }) {
        let (mut gpu, name) = (cuda(&plan, false), format!("{name} in {}", plan.kv_type));
        let plain = logits(&mut gpu, &[&tokens], &[1, 5, 1, 16]).remove(0);
        let batched = logits(&mut gpu, &[&tokens[..40], &tokens], &[3, 17, 29, 110]).remove(1);
        assert_eq!(first_difference(&batched, &plain), None, "{name}");
        // A last bit can change a code, so the two back ends agree with each other only about as well as with f16.
        let [ours, theirs] = [&plain, &on_cpu(&widened(&plan), &tokens)].map(|logits| error(logits, &exact, 50));
        println!("{name}: {ours:.5} from f16 keys and values, and the CPU {theirs:.5}");
        assert!(ours > 0.7 * theirs && ours < 1.3 * theirs + 0.003, "{name}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_quantized_keys_and_values_match_the_cpu_and_themselves() {
    check("Qwen3", &plans::shape("tiny-qwen3", "q4_k_m"));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_quantized_heads_of_odd_sizes_and_windows_match_too() {
    let names = ["rows narrower than a unit", "heads of 80 in groups of 7", "heads of 256", "a window of 50"];
    let odd = plans::odd().into_iter().filter(|(name, _)| names.contains(&name.as_str()));
    odd.chain(plans::gemma4().into_iter().take(1)).for_each(|(name, plan)| check(&name, &plan));
}

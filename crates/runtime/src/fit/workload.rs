//! One usual request of an agent, by which devices are compared for a model that none of them holds whole.

use dalsegno_engine::Capacity;
use dalsegno_engine::bench::Case;
use dalsegno_plan::{Expert, MatrixId, Op, Plan, Workload};

/// Tokens: those that are cached already, the new ones of the prompt, and the reply.
const DEPTH: usize = 8192;
const PROMPT: usize = 2000;
const REPLY: usize = 400;
/// The context that it takes.
pub(super) const TURN_TOKENS: usize = DEPTH + PROMPT + REPLY;

pub(super) fn usual(plan: &Plan, capacity: &Capacity) -> Workload {
    let step_bytes = Case { streams: 1, prompt: DEPTH, generated: REPLY }.bytes_per_token(plan);
    Workload {
        prompt_tokens: PROMPT,
        prompt_flops: PROMPT as f64 * 2.0 * weights_per_token(plan),
        reply_tokens: REPLY,
        reply_bytes: REPLY as f64 * step_bytes,
        state_bytes: capacity.bytes(DEPTH.min(capacity.context)),
        expert_share: chosen_share(plan),
    }
}

/// The weights that one token of a prompt is multiplied by.
fn weights_per_token(plan: &Plan) -> f64 {
    let size = |id: &MatrixId| (plan[*id].rows * plan[*id].columns) as f64;
    let multiplied = plan.trunk.ops.iter().map(|op| match op {
        Op::Linear { weights, .. } | Op::Grouped { weights, .. } => weights.iter().map(size).sum(),
        Op::Gated { gate, .. } => 2.0 * size(gate),
        Op::Experts(op) => {
            let whole = |expert: &Expert| expert.matrices().map(|id| size(&id)).sum::<f64>();
            op.routed.len() as f64 * chosen_share(plan) * whole(&op.routed[0]) + op.shared.as_ref().map_or(0.0, whole)
        }
        _ => 0.0,
    });
    multiplied.sum()
}

/// The part of a layer's routed experts that one token runs.
fn chosen_share(plan: &Plan) -> f64 {
    let routing = plan.trunk.ops.iter().find_map(|op| if let Op::Route(routing) = op { Some(routing) } else { None });
    routing.map_or(0.0, |routing| routing.chosen as f64 / routing.factors.len() as f64)
}

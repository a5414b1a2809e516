//! One pass through a model that need not fit in memory: each operation's matrices are read just before it runs.

use dalsegno_plan::scalar::Precision;
use dalsegno_plan::{BackendError, Holding, Limits, Matrix, MatrixId, Op, Plan, Token};

use super::Loaded;
use crate::CpuOptions;
use crate::simd::{Simd, with_best};
use crate::weights::Weights;

/// The logits after each of `tokens`, end to end. Every quantized product takes its activations in two terms.
pub fn streamed_logits(plan: &Plan, tokens: &[Token], threads: Option<usize>) -> Result<Vec<f32>, BackendError> {
    with_best!(|simd| pass(simd, plan, tokens, threads))
}

fn pass<S: Simd>(simd: S, plan: &Plan, tokens: &[Token], threads: Option<usize>) -> Result<Vec<f32>, BackendError> {
    let (layout, rows) = (plan.layout(), tokens.len());
    let limits = Limits { rows, outputs: rows, bytes: layout.page_bytes() * rows + layout.state_bytes() };
    let options = CpuOptions { threads, limits: Some(limits), ..CpuOptions::default() };
    let mut loaded = Loaded::new(simd, &Plan { matrices: only(plan, &[]), ..plan.clone() }, &options, None)?;
    loaded.known_tokens = plan.known_tokens();
    let mut holding = Holding::default();
    if !holding.extend(&mut loaded, rows) {
        return Err(BackendError::Memory("there is no room for the text's keys and values".into()));
    }
    let windows = [holding.window(0, tokens, rows)];
    loaded.check(&windows)?;
    let state = &mut loaded.state;
    state.turn(plan, &windows);
    for op in plan.trunk.iter().chain(&plan.head) {
        for matrices in [Vec::new(), matrices_of(op)] {
            // The last operation's are let go of first.
            state.weights = Weights::load_whole(&only(plan, &matrices), &mut state.pool)?;
        }
        state.run(plan, std::slice::from_ref(op), tokens, &windows, &[], Precision::Double);
    }
    Ok(std::mem::take(&mut state.buffers[plan.logits.0]))
}

/// The plan's matrices, of which all but `kept` have no rows.
fn only(plan: &Plan, kept: &[MatrixId]) -> Vec<Matrix> {
    let mut matrices: Vec<_> = plan.matrices.iter().map(|matrix| Matrix { rows: 0, ..matrix.clone() }).collect();
    kept.iter().for_each(|&id| matrices[id.0].rows = plan[id].rows);
    matrices
}

fn matrices_of(op: &Op) -> Vec<MatrixId> {
    match op {
        Op::Embed { table, .. } => vec![*table],
        Op::Linear { weights, .. } | Op::Grouped { weights, .. } => weights.clone(),
        Op::Gated { gate, up, .. } => vec![*gate, *up],
        Op::Route(op) => op.stack(),
        Op::Experts(op) => op.routed.iter().chain(&op.shared).flat_map(|it| [it.gate, it.up, it.down]).collect(),
        Op::Norm { .. }
        | Op::Adjust { .. }
        | Op::Attend(_)
        | Op::Select(_)
        | Op::AttendLatent(_)
        | Op::Hyper(_)
        | Op::Recur(_) => Vec::new(),
    }
}

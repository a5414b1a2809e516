//! One pass through a model that need not fit in memory: each operation's matrices are read just before it runs.

use dalsegno_plan::Precision;
use dalsegno_plan::lowering::LoweredOp;
use dalsegno_plan::{Backend, BackendError, BufferId, Limits, Matrix, MatrixId, Op, Plan, PrivateKv, Signature, Token};

use super::Loaded;
use super::runner::Pass;
use crate::CpuOptions;
use crate::simd::{Simd, with_best};
use crate::weights::Weights;

/// The logits after each of `tokens`, end to end. Every quantized matmul takes its activations in two terms.
pub fn streamed_logits(plan: &Plan, tokens: &[Token], threads: Option<usize>) -> Result<Vec<f32>, BackendError> {
    with_best!(|simd| pass(simd, plan, tokens, threads, None))
}

/// For each of the plan's matrices, each column's share of its inputs' energy along `tokens`. That is empty for a
/// matrix whose inputs are not in a buffer of their own, such as an expert's way down.
pub fn streamed_energies(plan: &Plan, tokens: &[Token], threads: Option<usize>) -> Result<Vec<Vec<f32>>, BackendError> {
    let mut energies = vec![Vec::new(); plan.matrices.len()];
    with_best!(|simd| pass(simd, plan, tokens, threads, Some(&mut energies)))?;
    Ok(energies)
}

/// With `energies` it stops short of the logits.
fn pass<S: Simd>(
    simd: S,
    plan: &Plan,
    tokens: &[Token],
    threads: Option<usize>,
    mut energies: Option<&mut [Vec<f32>]>,
) -> Result<Vec<f32>, BackendError> {
    let (layout, rows) = (plan.layout(), tokens.len());
    let limits = Limits { rows, outputs: rows, bytes: layout.page_bytes() * rows + layout.state_bytes() };
    let options = CpuOptions { threads, limits: Some(limits), ..CpuOptions::default() };
    let mut loaded = Loaded::new(simd, &Plan { matrices: only(plan, &[]), ..plan.clone() }, &options, None)?;
    loaded.signature = Signature::of(plan);
    let mut kv = PrivateKv::default();
    if !kv.extend(&mut loaded, rows) {
        return Err(BackendError::Memory("there is no room for the text's keys and values".into()));
    }
    let segments = [kv.segment(0, tokens, rows)];
    let batch = loaded.batch(&segments)?;
    let (runner, logits) = (&mut loaded.runner, plan.head.outputs[0]);
    runner.fill_rope_tables(plan, &batch.rows);
    let graphs = [(&plan.trunk, &loaded.model.trunk), (&plan.head, &loaded.model.head)];
    for (graph, step) in graphs.into_iter().flat_map(|(graph, lowered)| lowered.steps.iter().map(move |it| (graph, it)))
    {
        let op = &graph.ops[step.op];
        if let (Some(energies), Some((input, readers))) = (&mut energies, readers_of(op)) {
            let width = plan[input].width;
            let energy = shares(&runner.buffers[input.0][..rows * width], width);
            readers.into_iter().for_each(|id| energies[id.0].clone_from(&energy));
            if step.writes == logits {
                break;
            }
        }
        for matrices in [Vec::new(), op.matrices()] {
            // The last operation's are let go of first.
            runner.weights = Weights::load_whole(&only(plan, &matrices), &mut runner.pool)?;
        }
        let step = LoweredOp { precision: Precision::Double, ..step.clone() };
        runner.run_steps(plan, graph, &[step], &Pass::whole(&batch))?;
    }
    Ok(std::mem::take(&mut runner.buffers[logits.0]))
}

/// The plan's matrices, of which all but `kept` have no rows.
fn only(plan: &Plan, kept: &[MatrixId]) -> Vec<Matrix> {
    let mut matrices: Vec<_> = plan.matrices.iter().map(|matrix| Matrix { rows: 0, ..matrix.clone() }).collect();
    kept.iter().for_each(|&id| matrices[id.0].rows = plan[id].rows);
    matrices
}

/// Rows count alike, since a first token's can be thousands of times the others.
fn shares(rows: &[f32], width: usize) -> Vec<f32> {
    let mut sums = vec![0.0; width];
    for row in rows.chunks_exact(width) {
        let total = row.iter().map(|x| x * x).sum::<f32>().max(f32::MIN_POSITIVE);
        sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x / total);
    }
    sums
}

/// An operation's input, and the matrices that it is multiplied with.
fn readers_of(op: &Op) -> Option<(BufferId, Vec<MatrixId>)> {
    match op {
        Op::Linear { input, .. } | Op::Gated { input, .. } => Some((*input, op.matrices())),
        Op::Experts(op) => Some((op.input, op.routed.iter().chain(&op.shared).flat_map(|it| it.inner()).collect())),
        _ => None,
    }
}

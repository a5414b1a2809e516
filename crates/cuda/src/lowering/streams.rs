//! Lowers the steps over residual streams.

use bytemuck::Zeroable;
use dalsegno_plan::{self as plan, HyperKind, LEAST_MATCH};

use super::Lowering;
use crate::driver::Result;
use crate::hyper::{GatedStreams, Hyper};
use crate::launch::Rows;
use crate::step::Step;

impl Lowering<'_> {
    pub(super) fn hyper(&mut self, op: &plan::Hyper, output: Rows) -> Result<()> {
        let width = (self.plan[op.input].width.max(self.plan[op.output].width) / op.streams) as u32;
        let (input, rows, count) = (self.input(op.input, None)?, self.rows(), op.streams);
        let mut mixed = Hyper { input: input.rows, output, rows, width, ..Hyper::zeroed() };
        if let Some(gates) = op.gates() {
            (mixed.gates, mixed.epsilon) = (self.buffer(gates.input)?, gates.epsilon);
            mixed.scales = self.vector(Some(gates.scales.clone()))?;
            mixed.bases = self.vector(Some(gates.bases.clone()))?;
        }
        let gated =
            GatedStreams { input: input.rows, source: input.source, output, rows, width, ..GatedStreams::zeroed() };
        let step = match op.step {
            HyperKind::Spread => Step::Hyper("SPREAD", count, mixed),
            HyperKind::Gather(_) => Step::Hyper("GATHER", count, mixed),
            HyperKind::Scatter { result, rounds, .. } => {
                Step::Hyper("SCATTER", count, Hyper { result: self.buffer(result)?, rounds: rounds as u32, ..mixed })
            }
            HyperKind::Normalize(ref norm) => {
                let weight = self.vector(Some(norm.weight.clone()))?;
                Step::GatedStreams("NORMALIZE", count, GatedStreams { weight, epsilon: norm.epsilon, ..gated })
            }
            HyperKind::Blend(gates) => {
                Step::GatedStreams("BLEND", count, GatedStreams { gates: self.buffer(gates)?, ..gated })
            }
            HyperKind::Inject { gates, result } => {
                let (start, gates, result) = (gates.start as u32, self.buffer(gates.buffer)?, self.buffer(result)?);
                Step::GatedStreams("INJECT", count, GatedStreams { gates, start, result, ..gated })
            }
            HyperKind::Recall { keys, value } => {
                let (gates, result) = (self.buffer(keys)?, self.buffer(value)?);
                Step::GatedStreams("RECALL", count, GatedStreams { gates, result, epsilon: LEAST_MATCH, ..gated })
            }
        };
        self.push(step);
        Ok(())
    }
}

//! A whole plan, run one row of one operation at a time with no pages, batches or threads.

use half::f16;

use super::adapter::adapt;
use super::kv::{encode, spread};
use super::{
    adjust, attend, encoder, experts, gate, hyper, latent, matmul, normalize, open_gates, place_head, recurrence,
    saturate,
};
use crate::Precision;
use crate::{
    Adapter, Attention, BackendError, Batch, BidirectionalAttention, Graph, GraphId, Layout, Limits, MatrixId, Op,
    Plan, ReadError, Row, Rows, Segment, Signature, Token,
};

/// The output after each of `tokens`. It holds every matrix unpacked, so it suits small models only.
pub fn forward(plan: &Plan, tokens: &[Token]) -> Result<Vec<Vec<f32>>, BackendError> {
    forward_adapted(plan, None, tokens)
}

/// [`forward`], with an adapter if there is one.
pub fn forward_adapted(
    plan: &Plan,
    adapter: Option<&Adapter>,
    tokens: &[Token],
) -> Result<Vec<Vec<f32>>, BackendError> {
    run(plan, Segment { tokens, adapter, ..Segment::default() })
}

/// The plan's first output for every row of a segment that starts at position 0. It needs no pages.
pub fn run(plan: &Plan, segment: Segment<'_>) -> Result<Vec<Vec<f32>>, BackendError> {
    let (segments, limits) = ([segment], Limits { rows: usize::MAX, outputs: usize::MAX, bytes: 0 });
    let batch = Batch::new(&segments, &Signature::of(plan), &Layout::default(), limits)?;
    let mut weights = vec![Rows::default(); plan.matrices.len()];
    for (matrix, rows) in plan.matrices.iter().zip(&mut weights) {
        matrix.source.read(0..matrix.rows, rows)?;
    }
    let buffers: Vec<_> = plan.buffers.iter().map(|buffer| vec![0.0; buffer.width]).collect();
    let mut stream = Stream {
        plan,
        adapter: segment.adapter,
        weights,
        rows: vec![buffers; batch.rows.len()],
        buffers: Vec::new(),
        state: vec![0.0; plan.layout().state_values()],
        history: vec![Vec::new(); plan.kv_layers.len()],
        latents: vec![Vec::new(); plan.latent_layers.len()],
        tokens: segment.tokens,
        position: 0,
    };
    for given in &batch.given {
        for (buffers, values) in stream.rows.iter_mut().zip(given.values.chunks(plan[given.buffer].width)) {
            buffers[given.buffer.0] = values.to_vec();
        }
    }
    for id in [GraphId::Trunk, GraphId::Head] {
        stream.run_graph(&plan[id], &batch.rows, id == GraphId::Trunk)?;
    }
    let output = plan.last_graph().outputs[0];
    Ok(stream.rows.into_iter().map(|mut buffers| buffers.swap_remove(output.0)).collect())
}

/// A head as the pages hold it, and its scale.
type Stored = (Vec<f32>, f32);

struct Stream<'a> {
    plan: &'a Plan,
    adapter: Option<&'a Adapter>,
    weights: Vec<Rows>,
    /// For each row, its buffers. Those of the row that is being computed are taken out, into `buffers`.
    rows: Vec<Vec<Vec<f32>>>,
    buffers: Vec<Vec<f32>>,
    state: Vec<f32>,
    /// For each layer and position: the key heads, then the value heads.
    history: Vec<Vec<Vec<Stored>>>,
    latents: Vec<Vec<Vec<f16>>>,
    tokens: &'a [Token],
    position: usize,
}

impl Stream<'_> {
    fn run_graph(&mut self, graph: &Graph, rows: &[Row], is_trunk: bool) -> Result<(), ReadError> {
        for (index, op) in graph.ops.iter().enumerate() {
            let precision =
                if graph.tail.is_some_and(|tail| index >= tail) { Precision::Double } else { graph.precision };
            for row in rows.iter().filter(|row| !(is_trunk && index == 0 && row.has_embedding)) {
                (self.position, self.buffers) = (row.position, std::mem::take(&mut self.rows[row.position]));
                self.run(op, row, precision)?;
                self.rows[row.position] = std::mem::take(&mut self.buffers);
            }
        }
        Ok(())
    }

    fn run(&mut self, op: &Op, given: &Row, precision: Precision) -> Result<(), ReadError> {
        let (output, mut row) = match op {
            Op::Embed { table, key, scale, output } => {
                let (table, index, mut rows) = (&self.plan[*table], given.key(*key), Rows::default());
                table.source.read(index..index + 1, &mut rows)?;
                (output, rows.values(&table.encoding).iter().map(|value| value * scale).collect())
            }
            Op::EmbedNgrams(op) => {
                let rows = op.rows(&self.tokens[op.earlier(self.position)], &[given.token]);
                (&op.output, rows.into_iter().map(|row| op.read(row)).collect::<Result<Vec<_>, _>>()?.concat())
            }
            Op::Norm { input, norm, output, .. } => {
                let mut row = self.buffers[input.0].clone();
                normalize(&mut row, norm);
                (output, row)
            }
            Op::Linear { input, weights, bias, output, .. } => {
                (output, self.stack(weights, bias.as_deref(), &self.buffers[input.0], precision))
            }
            Op::Gated { input, gate: gated, up, bias, activation, output } => {
                let both = self.stack(&[*gated, *up], bias.as_deref(), &self.buffers[input.0], precision);
                let (gates, ups) = both.split_at(both.len() / 2);
                (output, gates.iter().zip(ups).map(|(&value, &up)| gate(*activation, value, up)).collect())
            }
            Op::Adjust(op) => {
                let input = op.change.input().map(|id| self.buffers[id.0].clone()).unwrap_or_default();
                adjust(&op.change, given.position_id, &input, &mut self.buffers[op.output.0]);
                return Ok(());
            }
            Op::Attend(attention) => (&attention.output, self.attend(attention, given.position_id)),
            Op::AttendBidirectional(attention) => (&attention.output, self.attend_bidirectional(attention)),
            Op::Recur(op) => {
                let layer = &self.plan[op.layer];
                let state = &mut self.state[self.plan.recurrent_offset(op.layer)..][..layer.state_values()];
                (&op.output, recurrence::recur(op, layer, &self.buffers[op.input.0], state))
            }
            Op::Join { inputs, output } => {
                (output, inputs.iter().flat_map(|id| &self.buffers[id.0]).copied().collect())
            }
            Op::Grouped { input, weights, output } => {
                let groups = self.buffers[input.0].chunks_exact(self.plan[*input].width / weights.len());
                let each = groups.zip(weights).flat_map(|(group, &id)| {
                    let (multiplied, rest) = group.split_at(self.plan[id].columns);
                    [&self.stack(&[id], None, multiplied, precision), rest].concat()
                });
                (output, each.collect())
            }
            Op::Select(op) => (&op.output, self.latent().select(op)),
            Op::AttendLatent(op) => (&op.output, self.latent().attend(op)),
            Op::Hyper(op) => {
                let mut row = vec![0.0; self.plan[op.output].width];
                hyper::connect(op, |id| &self.buffers[id.0], &mut row);
                (&op.output, row)
            }
            Op::Route(op) => {
                let products = self.stack(&op.stack(), None, &self.buffers[op.input.0], Precision::Double);
                let mut choice = vec![0.0; self.plan[op.output].width];
                experts::route(op, given.token, &products, &mut choice);
                (&op.output, choice)
            }
            Op::Experts(op) => {
                let (input, choice) = (&self.buffers[op.input.0], &self.buffers[op.choice.0]);
                (
                    &op.output,
                    experts::mix(op, input, choice, |stack, bias, row| self.stack(stack, bias, row, precision)),
                )
            }
        };
        if op.inputs().contains(output) {
            add(&mut row, &self.buffers[output.0]);
        }
        self.buffers[output.0] = row;
        Ok(())
    }

    fn latent(&mut self) -> latent::TokenState<'_> {
        latent::TokenState {
            plan: self.plan,
            buffers: &self.buffers,
            latents: &mut self.latents,
            position: self.position,
        }
    }

    fn stack(&self, matrices: &[MatrixId], bias: Option<&[f32]>, input: &[f32], precision: Precision) -> Vec<f32> {
        let products =
            matrices.iter().flat_map(|&id| matmul(&self.weights[id.0], &self.plan[id].encoding, input, precision));
        let mut row: Vec<f32> = products.collect();
        add(&mut row, bias.unwrap_or_default());
        let mut start = 0;
        for &id in matrices {
            if let Some(update) = self.adapter.and_then(|adapter| adapter.update(id)) {
                adapt(update, input, &mut row[start..][..update.rows]);
            }
            start += self.plan[id].rows;
        }
        row
    }

    fn attend_bidirectional(&self, op: &BidirectionalAttention) -> Vec<f32> {
        let buffers_of = |row: usize| if row == self.position { &self.buffers } else { &self.rows[row] };
        let inputs: Vec<&[f32]> = (0..self.rows.len()).map(|row| &buffers_of(row)[op.input.0][..]).collect();
        encoder::attend(op, &inputs, self.position)
    }

    fn attend(&mut self, op: &Attention, position_id: usize) -> Vec<f32> {
        let (layer, rope, history) = (self.plan[op.kv], &self.plan[op.rope], &mut self.history[op.kv.0]);
        let (size, bits) = (layer.head_size, self.plan.kv_type.code_bits());
        let rope_table: Vec<_> = (0..rope.frequencies.len()).map(|pair| rope.cos_sin(position_id, pair)).collect();
        let (gates, heads) = self.buffers[op.input.0].split_at(if op.gated { op.heads * size } else { 0 });
        let mut row = heads.to_vec();
        for (index, head) in row.chunks_mut(size).take(op.heads + layer.heads).enumerate() {
            place_head(head, if index < op.heads { &op.query_norm } else { &op.key_norm }.as_ref(), &rope_table);
            if bits.is_some() {
                spread(head);
            }
        }
        let (queries, entry) = row.split_at(op.heads * size);
        if !op.borrows {
            history.push(entry.chunks(size).map(|head| stored(head, bits)).collect());
        }

        let seen = match op.selection {
            Some(selection) => selection.positions(self.position, &self.buffers[selection.buffer.0]),
            None => (0..=self.position).collect(),
        };
        let history = Vec::from_iter(seen.into_iter().map(|position| &history[position]));
        let column = |head: usize| history.iter().map(|entry| &entry[head].0[..]).collect::<Vec<_>>();
        let mut output: Vec<f32> = (queries.chunks(size).enumerate())
            .flat_map(|(head, query)| {
                let shared = head / (op.heads / layer.heads);
                let sink = op.sinks.as_ref().map(|sinks| sinks[head]);
                let scales = |position: usize| [shared, layer.heads + shared].map(|head| history[position][head].1);
                attend(query, &column(shared), &column(layer.heads + shared), scales, op.scale, layer.window, sink)
            })
            .collect();
        open_gates(&mut output, gates);
        output
    }
}

fn stored(head: &[f32], bits: Option<usize>) -> Stored {
    let Some(bits) = bits else {
        return (head.iter().map(|&value| f16::from_f32(saturate(value)).to_f32()).collect(), 1.0);
    };
    let mut codes = vec![0; head.len()];
    let scale = encode(head, bits, &mut codes);
    (codes.into_iter().map(f32::from).collect(), scale.to_f32())
}

fn add(row: &mut [f32], addends: &[f32]) {
    for (value, addend) in row.iter_mut().zip(addends) {
        *value += addend;
    }
}

//! Lowers a plan to steps, and lays out the memory that they use.
//!
//! Lowering needs no device: it asks a callback for addresses, so a dry run measures a program before it is placed.
//! A product reads 16-bit operands, which a norm, attention or recurrence writes directly if the product is its only reader.

use std::collections::{HashMap, HashSet};

use dalsegno_plan::{self as plan, BufferId, MatrixId, Norm, Op, Plan, RopeId, TENTATIVE_ROWS, Write};

use crate::attention::{Attention, Geometry};
use crate::batch::{TABLE_BYTES, Tables};
use crate::driver::{Address, Result};
use crate::gpu::Chip;
use crate::kernel::Kernel;
use crate::launch::{Bucket, Launch, Rows};
use crate::layout::{Format, TILE_ROWS};
use crate::product::{Finish, Part, ProductStep};
use crate::recurrence::{Recurrence, mixed_width};
use crate::sampler::Sampler;
use crate::step::{Embed, Prepare, Step, Turns};
use crate::weights::{STRIP_ROWS, Stack};

/// Slots of split attention for each row that a batch may hold.
const SLOTS_PER_ROW: usize = 4;

/// Steps that run as one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum List {
    Trunk,
    Head,
    /// Moves recurrent state past the accepted rows of tentative windows.
    Replay,
    /// Gathers the prediction head's input, from its own rows or else the model's.
    Carry {
        own: bool,
    },
    PredictionTrunk,
    PredictionHead,
}

impl List {
    /// Whether it runs over just the rows that need logits.
    fn is_head(self) -> bool {
        matches!(self, Self::Head | Self::PredictionHead)
    }
}

pub struct Program {
    /// Rows in a batch: a power of two, at least 128.
    pub rows: usize,
    /// Rows of logits.
    pub outputs: usize,
    pub tables: Tables,
    pub logits: Rows,
    /// Where each stack of weights belongs.
    pub stacks: HashMap<Stack, Address>,
    /// Norm weights, biases and frequencies, and where they belong.
    pub vectors: Vec<(Address, Vec<f32>)>,
    lists: HashMap<List, Vec<Step>>,
}

impl Program {
    /// `allocate` gives the address of so many bytes, which must start as zeros.
    pub fn lower(plan: &Plan, rows: usize, allocate: &mut dyn FnMut(usize) -> Result<Address>) -> Result<Self> {
        let mut geometries = Vec::new();
        for op in plan.trunk.iter().chain(plan.prediction.iter().flat_map(|prediction| &prediction.trunk)) {
            if let Op::Attend(attention) = op
                && !geometries.contains(&geometry(plan, attention))
            {
                geometries.push(geometry(plan, attention));
            }
        }
        let largest = |size: fn(&Geometry) -> usize| geometries.iter().map(size).max().unwrap_or(1);
        let widest = plan.matrices.iter().map(|matrix| Rows::padded(matrix.columns)).max().unwrap_or(1);
        let (outputs, slots) = (rows.min(256), rows * SLOTS_PER_ROW);
        let scratch = Scratch {
            operands: allocate(rows * widest * 2)?,
            scales: allocate(rows * 4)?,
            queries: allocate(rows * largest(|geometry| geometry.heads() * geometry.kv.head_size) * 2)?,
            sums: allocate(slots * largest(|geometry| geometry.heads() * geometry.padded()) * 4)?,
            weights: allocate(slots * largest(Geometry::heads) * 8)?,
            mixed: allocate(rows * plan.delta_layers.iter().map(mixed_width).max().unwrap_or(1) * 4)?,
        };
        let logits = Rows::plain(allocate(outputs * Rows::padded(plan.vocabulary()) * 4)?, plan.vocabulary());
        let tables = Tables { address: allocate(TABLE_BYTES)?, geometries, slots };
        let (stacks, vectors, lists) = Default::default();
        let mut lowering = Lowering {
            plan,
            allocate,
            program: Self { rows, outputs, tables, logits, stacks, vectors, lists },
            scratch,
            buffers: HashMap::from([(plan.logits, logits)]),
            turns: HashMap::new(),
            list: List::Trunk,
        };
        lowering.list(List::Trunk, &plan.trunk, plan.hidden)?;
        lowering.list(List::Head, &plan.head, plan.logits)?;
        if let Some(prediction) = &plan.prediction {
            for (own, norm) in [(false, &prediction.after_model), (true, &prediction.after_itself)] {
                let carry =
                    Op::Norm { input: plan.hidden, norm: norm.clone(), output: prediction.input, write: Write::Store };
                lowering.list(List::Carry { own }, &[carry], prediction.input)?;
            }
            lowering.list(List::PredictionTrunk, &prediction.trunk, plan.hidden)?;
            lowering.list(List::PredictionHead, &prediction.head, plan.logits)?;
        }
        Ok(lowering.program)
    }

    pub fn launches(&self, list: List, bucket: Bucket, chip: &Chip) -> Vec<Launch> {
        self.lists.get(&list).into_iter().flatten().flat_map(|step| step.launches(bucket, chip)).collect()
    }

    /// Every kernel that any batch may need, with the most shared memory that a launch gives it.
    pub fn kernels(&self, chip: &Chip) -> Vec<(Kernel, usize)> {
        let mut kernels = HashMap::from([(Sampler::kernel(), 0)]);
        for &list in self.lists.keys() {
            let most = if list.is_head() { self.outputs } else { self.rows };
            let buckets: HashSet<_> = (0..=most.ilog2()).map(|power| Bucket::holding(1 << power)).collect();
            for bucket in buckets {
                for launch in self.launches(list, Bucket { split: true, fold: true, ..bucket }, chip) {
                    let shared = kernels.entry(launch.kernel).or_default();
                    *shared = launch.grid.shared.max(*shared);
                }
            }
        }
        kernels.into_iter().collect()
    }
}

fn unsupported(what: &str) -> plan::BackendError {
    plan::BackendError::Device(format!("the CUDA back end cannot run {what}; use `--device cpu`"))
}

fn geometry(plan: &Plan, attention: &plan::Attention) -> Geometry {
    let kv = plan[attention.kv];
    let window = kv.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
    Geometry {
        kv,
        pool: plan.kv_place(attention.kv).pool,
        group: attention.heads / kv.heads,
        window,
        gated: attention.gated,
    }
}

/// Memory that one step after another reuses.
struct Scratch {
    operands: Address,
    scales: Address,
    queries: Address,
    sums: Address,
    weights: Address,
    mixed: Address,
}

struct Lowering<'a> {
    plan: &'a Plan,
    allocate: &'a mut dyn FnMut(usize) -> Result<Address>,
    program: Program,
    scratch: Scratch,
    buffers: HashMap<BufferId, Rows>,
    turns: HashMap<RopeId, Address>,
    list: List,
}

impl Lowering<'_> {
    fn list(&mut self, list: List, ops: &[Op], result: BufferId) -> Result<()> {
        self.list = list;
        self.turns.clear();
        // The operands that the previous operation left for this one.
        let mut ready = None;
        for (index, op) in ops.iter().enumerate() {
            let direct = self.direct_operands(op, &ops[index + 1..], result);
            let output = match direct {
                Some(operands) => operands,
                None => self.buffer(op.output())?,
            };
            match op {
                Op::Embed { table, scale, .. } => {
                    let weights = self.stack(&Stack::Joined(vec![*table]))?;
                    let (row, rows) = (self.program.tables.row(), self.rows());
                    let embed = Embed { weights, row, rows, output, scale: *scale, unused: 0 };
                    self.push(Step::Embed(Format(self.plan[*table].encoding), embed));
                }
                Op::Norm { input, norm, write, .. } => self.prepare(*input, Some(norm), output, *write)?,
                Op::Linear { input, weights, bias, write, .. } => {
                    let runs = weights.chunk_by(|&a, &b| self.plan[a].encoding == self.plan[b].encoding);
                    let stacks: Vec<_> = runs.map(|run| Stack::Joined(run.to_vec())).collect();
                    let finish = if *write == Write::Add { Finish::Add } else { Finish::Store };
                    self.products(*input, ready, &stacks, bias.as_deref(), output, finish)?;
                }
                Op::Gated { activation: plan::Activation::Clamped { .. }, .. } => {
                    return Err(unsupported("a clamped gate outside experts"));
                }
                Op::Gated { input, gate, up, bias, activation, .. } => {
                    if self.plan[*gate].encoding == self.plan[*up].encoding {
                        let stack = Stack::Gated([*gate, *up]);
                        self.products(*input, ready, &[stack], bias.as_deref(), output, Finish::Gate(*activation))?;
                    } else {
                        let halves = [(*gate, Finish::Store), (*up, Finish::GateOutput(*activation))];
                        for (half, (matrix, finish)) in halves.into_iter().enumerate() {
                            let bias = bias.as_ref().map(|bias| &bias[half * bias.len() / 2..]);
                            self.products(*input, ready, &[Stack::Joined(vec![matrix])], bias, output, finish)?;
                        }
                    }
                }
                Op::Route(_) | Op::Experts(_) => return Err(unsupported("a mixture of experts")),
                Op::Attend(plan::Attention { sinks: Some(_), .. }) => return Err(unsupported("attention sinks")),
                Op::Grouped { .. } | Op::Select(_) | Op::AttendLatent(_) | Op::Hyper(_) => {
                    return Err(unsupported("latent attention"));
                }
                Op::Attend(attention) => self.attend(attention, output)?,
                Op::Recur(recurrence) => self.recur(recurrence, output)?,
            }
            ready = direct;
        }
        Ok(())
    }

    /// The operands that `op` can write in place of its buffer, if the next operation is a product and its only reader.
    fn direct_operands(&self, op: &Op, rest: &[Op], result: BufferId) -> Option<Rows> {
        let (buffer, width) = (op.output(), self.plan[op.output()].width);
        // Attention and recurrence do not write a row's padding.
        let able = matches!(op, Op::Norm { write: Write::Store, .. })
            || matches!(op, Op::Attend(_) | Op::Recur(_)) && width == Rows::padded(width);
        let (next, later) = rest.split_first()?;
        let matrices: &[MatrixId] = match next {
            Op::Linear { weights, .. } => weights,
            Op::Gated { gate, up, .. } => &[*gate, *up],
            _ => return None,
        };
        let bf16 = |&id: &MatrixId| Format(self.plan[id].encoding).is_bf16();
        let alike = matrices.iter().all(|id| bf16(id) == bf16(&matrices[0]));
        let needed = match later.iter().find(|op| op.reads(buffer) || op.output() == buffer) {
            Some(op) => op.reads(buffer),
            None => buffer == result,
        };
        let only_input = next.reads(buffer) && next.output() != buffer;
        (able && only_input && alike && !needed).then(|| self.operands(buffer, bf16(&matrices[0])))
    }

    fn operands(&self, buffer: BufferId, bf16: bool) -> Rows {
        Rows::operands(self.scratch.operands, self.scratch.scales, self.plan[buffer].width, bf16)
    }

    fn prepare(&mut self, input: BufferId, norm: Option<&Norm>, output: Rows, write: Write) -> Result<()> {
        let source = match self.list {
            List::Carry { .. } => self.program.tables.source_row(),
            list if list.is_head() && input == self.plan.hidden => self.program.tables.output_row(),
            _ => 0,
        };
        let prepare = Prepare {
            input: self.buffer(input)?,
            output,
            rows: self.rows(),
            source,
            weight: self.vector(norm.map(|norm| norm.weight.clone()))?,
            width: self.plan[input].width as f32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        };
        self.push(Step::Prepare(prepare, write));
        Ok(())
    }

    /// Multiplies by stacks whose outputs lie side by side, two to a launch where they take the same operands.
    fn products(
        &mut self,
        input: BufferId,
        ready: Option<Rows>,
        stacks: &[Stack],
        bias: Option<&[f32]>,
        output: Rows,
        finish: Finish,
    ) -> Result<()> {
        let (plan, mut column) = (self.plan, 0);
        for alike in stacks.chunk_by(|a, b| a.format(plan).is_bf16() == b.format(plan).is_bf16()) {
            let operands = ready.unwrap_or(self.operands(input, alike[0].format(plan).is_bf16()));
            if ready.is_none() {
                self.prepare(input, None, operands, Write::Store)?;
            }
            for together in alike.chunks(2) {
                let mut parts = Vec::new();
                for stack in together {
                    let end = column + stack.outputs(plan);
                    let part = Part {
                        weights: self.stack(stack)?,
                        bias: self.vector(bias.map(|bias| stack.arrange(plan, &bias[column..])))?,
                        tiles: (stack.strips(plan) * STRIP_ROWS / TILE_ROWS) as u32,
                        column: column as u32,
                        end: end as u32,
                        unused: 0,
                    };
                    parts.push((stack.format(plan), part));
                    column = end;
                }
                self.push(Step::Product(ProductStep { parts, input: operands, output, rows: self.rows(), finish }));
            }
        }
        Ok(())
    }

    fn attend(&mut self, op: &plan::Attention, output: Rows) -> Result<()> {
        let geometry = geometry(self.plan, op);
        let index = self.program.tables.geometries.iter().take_while(|&&other| other != geometry).count();
        let epsilon = |norm: &Option<Norm>| norm.as_ref().map_or(0.0, |norm| norm.epsilon);
        let weight = |norm: &Option<Norm>| norm.as_ref().map(|norm| norm.weight.clone());
        let parameters = Attention {
            input: self.buffer(op.input)?,
            output,
            work: self.program.tables.work(index),
            turns: self.turns(op.rope)?,
            query_norm: self.vector(weight(&op.query_norm))?,
            key_norm: self.vector(weight(&op.key_norm))?,
            queries: self.scratch.queries,
            sums: self.scratch.sums,
            weights: self.scratch.weights,
            layer: self.plan.kv_place(op.kv).offset as u64,
            query_epsilon: epsilon(&op.query_norm),
            key_epsilon: epsilon(&op.key_norm),
            scale: op.scale * std::f32::consts::LOG2_E,
            pairs: self.plan[op.rope].frequencies.len() as u32,
            window: geometry.window as u32,
            unused: 0,
        };
        self.push(Step::Attend(geometry, parameters));
        Ok(())
    }

    fn recur(&mut self, op: &plan::Recurrence, output: Rows) -> Result<()> {
        let width = self.plan[op.input].width;
        let journal = (self.allocate)(TENTATIVE_ROWS * Rows::padded(width) * 4)?;
        let parameters = Recurrence {
            input: self.buffer(op.input)?,
            output,
            work: self.program.tables.recurrent(),
            rows: self.rows(),
            convolution: self.vector(Some(op.convolution.clone()))?,
            rates: self.vector(Some(op.rates.clone()))?,
            step_bias: self.vector(Some(op.step_bias.clone()))?,
            norm: self.vector(Some(op.norm.weight.clone()))?,
            mixed: self.scratch.mixed,
            journal,
            layer: self.plan.delta_offset(op.delta) as u64,
            epsilon: op.norm.epsilon,
            unused: 0,
        };
        self.push(Step::Recur(self.plan[op.delta], op.order, parameters));
        let replay = Step::Replay(
            self.plan[op.delta],
            op.order,
            Recurrence { input: Rows::plain(journal, width), ..parameters },
        );
        self.program.lists.entry(List::Replay).or_default().push(replay);
        Ok(())
    }

    /// The rows' turns under a rotation, which are computed ahead of its first use.
    fn turns(&mut self, id: RopeId) -> Result<Address> {
        if let Some(&address) = self.turns.get(&id) {
            return Ok(address);
        }
        let rope = &self.plan[id];
        let turns = Turns {
            frequencies: self.vector(Some(rope.frequencies.clone()))?,
            row: self.program.tables.row(),
            rows: self.rows(),
            output: (self.allocate)(self.program.rows * rope.frequencies.len().max(1) * 8)?,
            pairs: rope.frequencies.len() as u32,
            magnitude: rope.magnitude,
        };
        self.push(Step::Turns(turns));
        self.turns.insert(id, turns.output);
        Ok(turns.output)
    }

    fn push(&mut self, step: Step) {
        self.program.lists.entry(self.list).or_default().push(step);
    }

    /// Where the device finds the number of rows that this list runs over.
    fn rows(&self) -> Address {
        if self.list.is_head() { self.program.tables.outputs() } else { self.program.tables.rows() }
    }

    fn buffer(&mut self, id: BufferId) -> Result<Rows> {
        if !self.buffers.contains_key(&id) {
            let width = self.plan[id].width;
            let address = (self.allocate)(self.program.rows * Rows::padded(width) * 4)?;
            self.buffers.insert(id, Rows::plain(address, width));
        }
        Ok(self.buffers[&id])
    }

    fn stack(&mut self, stack: &Stack) -> Result<Address> {
        if !self.program.stacks.contains_key(stack) {
            let address = (self.allocate)(stack.strips(self.plan) * stack.strip_bytes(self.plan))?;
            self.program.stacks.insert(stack.clone(), address);
        }
        Ok(self.program.stacks[stack])
    }

    /// Places a vector, padded like a row. An absent one is null.
    fn vector(&mut self, values: Option<Vec<f32>>) -> Result<Address> {
        let Some(values) = values else { return Ok(0) };
        let address = (self.allocate)(Rows::padded(values.len().max(1)) * 4)?;
        self.program.vectors.push((address, values));
        Ok(address)
    }
}

//! Fits an adapter's files to a plan. Whatever file the base came from, the adapter speaks of transformers' tensors,
//! so its rows and columns are put in the order that the plan's matrices have.

use std::collections::HashMap;

use dalsegno_checkpoint::{AdapterFiles, Error, Oriented};
use dalsegno_plan::{Adapter, Encoding, HeadOrder, LowRank, Matrix, MatrixId, Op, Plan, Rows};

use crate::act_order::input_order;

const HEAD: &str = "lm_head";
const COMPARED_ROWS: usize = 64;

/// An adapter that is known to fit a plan. Its weights have not been read yet.
pub struct Fitted<'a> {
    files: &'a AdapterFiles,
    modules: Vec<Module<'a>>,
    /// Matrices that it holds whole, each with the base's own.
    copies: Vec<(&'a Matrix, Matrix)>,
}

struct Module<'a> {
    pair: Oriented<'a>,
    /// The plan's matrices that the tensor became, each with the tensor's row for each of its own.
    parts: Vec<(MatrixId, Vec<usize>)>,
    /// The tensor's column for each of theirs.
    columns: Vec<usize>,
}

/// Checks the names and shapes of an adapter's tensors against a plan.
pub fn fit<'a>(files: &'a AdapterFiles, plan: &Plan) -> Result<Fitted<'a>, Error> {
    let head = plan.head.ops.iter().rev().find_map(|op| match op {
        Op::Linear { weights, .. } => weights.first().copied(),
        _ => None,
    });
    let table = plan.trunk.ops.iter().find_map(|op| if let Op::Embed { table, .. } = op { Some(*table) } else { None });
    let mut copies = Vec::new();
    for copy in files.copies() {
        let Some(own) = if copy.name == HEAD { head } else { table }.map(|id| &plan[id]) else { continue };
        let (module, [theirs, ours]) = (&copy.name, [copy, own].map(|it| [it.rows, it.columns]));
        if theirs != ours {
            let problem = format!("it is for another base: its `{module}` is {theirs:?}, and this model's {ours:?}");
            return Err(files.refusal(problem));
        }
        copies.push((copy, own.clone()));
    }
    let adaptable = plan.adaptable();
    let modules = files.pairs().iter().map(|pair| {
        let module = pair.module.as_str();
        let is_named = |id: &MatrixId| plan[*id].name.strip_suffix(".weight") == Some(module);
        // A tied head has the embedding's name.
        let ids: Vec<_> = if module == HEAD {
            Vec::from_iter(head)
        } else {
            (0..plan.matrices.len()).map(MatrixId).filter(is_named).collect()
        };
        let Some(&first) = ids.first() else {
            return Err(files.refusal(format!("it is for another base: this model has no `{module}`")));
        };
        let part = |&id: &MatrixId| {
            let rows: Option<Vec<_>> = (0..plan[id].rows).map(|row| plan[id].source.tensor_row(row)).collect();
            Some((id, rows.filter(|_| adaptable.contains(&id) && (module == HEAD || Some(id) != head))?))
        };
        let parts = ids.iter().map(part).collect::<Option<Vec<_>>>();
        let (rows, mut parts) = parts.and_then(|parts| Some((tensor_rows(&parts)?, parts))).ok_or_else(|| {
            files.refusal(format!(
                "an adapter of `{module}` is not supported: embeddings, experts, routers and absorbed projections \
                 take none; merge the adapter into its base"
            ))
        })?;
        let mut columns: Vec<_> = match input_order(plan, first) {
            Some(order) => order.iter().map(|&column| column as usize).collect(),
            None => (0..plan[first].columns).collect(),
        };
        if let Some(tiling) = Tiling::of(plan) {
            tiling.undo(module, &mut parts[0].1, &mut columns);
        }
        let head_size = plan.kv_layers.first().map(|layer| layer.head_size);
        if let Some(size) = head_size.filter(|&size| pair.is_interleaved && rows.is_multiple_of(size)) {
            let rows = parts.iter_mut().flat_map(|(_, rows)| rows);
            rows.for_each(|row| *row = *row / size * size + *row % (size / 2) * 2 + *row % size / (size / 2));
        }
        let pair = files.orient(pair, rows, columns.len())?;
        Ok(Module { pair, parts, columns })
    });
    Ok(Fitted { files, modules: modules.collect::<Result<_, _>>()?, copies })
}

/// Whether every row is the base's, as nearly as the base stores it.
fn is_copy(copy: &Matrix, base: &Matrix) -> Result<bool, Error> {
    let bits = match base.encoding {
        Encoding::Float(_) => 8,
        Encoding::Fp8 { .. } => 5,
        Encoding::Quantized(scheme) => i32::from(scheme.bits),
        Encoding::Indexed(codebook) => codebook.geometry().octet_bits() as i32 / 8,
    };
    let (tolerance, mut rows) = (2f32.powi(3 - bits), Rows::default());
    for first in (0..base.rows).step_by(COMPARED_ROWS) {
        let mut read = |matrix: &Matrix| {
            let range = first..base.rows.min(first + COMPARED_ROWS);
            matrix.source.read(range, &mut rows).map(|()| rows.values(&matrix.encoding))
        };
        let (theirs, ours) = (read(copy)?, read(base)?);
        let is_near = |(theirs, ours): (&[f32], &[f32])| {
            let distance: f32 = theirs.iter().zip(ours).map(|(a, b)| (a - b) * (a - b)).sum();
            distance <= tolerance * tolerance * ours.iter().map(|b| b * b).sum::<f32>()
        };
        if !theirs.chunks(base.columns).zip(ours.chunks(base.columns)).all(is_near) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// How many rows the tensor has, unless the parts leave some out.
fn tensor_rows(parts: &[(MatrixId, Vec<usize>)]) -> Option<usize> {
    let mut rows: Vec<usize> = parts.iter().flat_map(|(_, rows)| rows).copied().collect();
    rows.sort_unstable();
    rows.dedup();
    rows.iter().copied().eq(0..rows.len()).then_some(rows.len())
}

impl Fitted<'_> {
    /// The [`Adapter::bytes`] that it will have.
    pub fn bytes(&self) -> usize {
        let bytes = |it: &Module<'_>| -> usize {
            it.parts.iter().map(|(_, rows)| LowRank::bytes(it.pair.rank, rows.len(), it.columns.len())).sum()
        };
        self.modules.iter().map(bytes).sum()
    }

    /// The rank of its update to each matrix that it has one for.
    pub fn ranks(&self) -> HashMap<MatrixId, usize> {
        self.modules.iter().flat_map(|module| module.parts.iter().map(|(id, _)| (*id, module.pair.rank))).collect()
    }

    /// Reads the weights, a module at a time.
    pub fn read(&self) -> Result<Adapter, Error> {
        for (copy, own) in &self.copies {
            if !is_copy(copy, own)? {
                let problem = format!("its `{}` differs from the base's; merge the adapter into its base", copy.name);
                return Err(self.files.refusal(problem));
            }
        }
        let mut updates = Vec::new();
        for Module { pair, parts, columns } in &self.modules {
            let [down, up] = pair.read()?;
            let down: Vec<_> = down.chunks(columns.len()).flat_map(|row| columns.iter().map(|&at| row[at])).collect();
            for (id, rows) in parts {
                let up: Vec<_> = rows.iter().flat_map(|row| &up[row * pair.rank..][..pair.rank]).copied().collect();
                updates.push(LowRank::new(*id, pair.rank, &down, &up, pair.scale));
            }
        }
        Ok(Adapter::new(updates))
    }
}

/// The delta layers of a GGUF file, which has their value heads in another order than transformers.
struct Tiling {
    key_heads: usize,
    value_heads: usize,
    value_size: usize,
}

impl Tiling {
    fn of(plan: &Plan) -> Option<Self> {
        plan.trunk.ops.iter().find_map(|op| match op {
            Op::Recur(op) if op.order == HeadOrder::Tiled => {
                let layer = plan[op.layer];
                Some(Self { key_heads: layer.key_heads, value_heads: layer.value_heads, value_size: layer.value_size })
            }
            _ => None,
        })
    }

    /// Turns a module's indices from the file's into those of transformers. The value heads are always the last.
    fn undo(&self, module: &str, rows: &mut [usize], columns: &mut [usize]) {
        let (indices, size) = match module.rsplit_once(".linear_attn.").map(|(_, part)| part) {
            Some("in_proj_qkv" | "in_proj_z") => (rows, self.value_size),
            Some("in_proj_a" | "in_proj_b") => (rows, 1),
            Some("out_proj") => (columns, self.value_size),
            _ => return,
        };
        let start = indices.len() - self.value_heads * size;
        for (offset, index) in indices[start..].iter_mut().enumerate() {
            let tiled = offset / size;
            let grouped = tiled % self.key_heads * (self.value_heads / self.key_heads) + tiled / self.key_heads;
            *index = start + grouped * size + offset % size;
        }
    }
}

//! Experts under the names that they have when stored one by one: `experts.7.gate_proj.weight`.
//!
//! Other writers stack all experts of a layer in one tensor, and may fuse the gate with the up matrix. An expert's
//! tensor is then a view of its part of the stack.

use dalsegno_plan::MAX_EXPERTS;

use crate::tensor::{Order, Storage, Tensor};
use crate::{Error, Stored};

/// What writers call the module that holds a layer's stacks.
const HOLDERS: [&str; 3] = [".experts.switch_glu.", ".switch_mlp.", ".experts."];
const FUSED: &str = "gate_up_proj";
const PARTS: [&str; 4] = [FUSED, "gate_proj", "up_proj", "down_proj"];

/// How a checkpoint lays out its stacks of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacking {
    /// A fused matrix is the gate's rows, then the up matrix's.
    Halves,
    /// The same, but matrices of floats or FP8 are transposed.
    TransposedHalves,
    /// The gate's rows alternate with the up matrix's, and float matrices are transposed.
    Alternating,
}

impl Stored {
    /// Replaces each stack of experts with their tensors. A stack whose shape is not that of one keeps its name.
    pub fn unstack_experts(&mut self, stacking: Stacking) -> Result<(), Error> {
        self.rewrite(|name, tensor| views(&name, &tensor, stacking).unwrap_or_else(|| vec![(name, tensor)]))
    }
}

fn views(name: &str, stack: &Tensor, stacking: Stacking) -> Option<Vec<(String, Tensor)>> {
    let (layer, rest) = HOLDERS.iter().find_map(|holder| name.split_once(holder)).filter(|_| stack.parameters() > 0)?;
    let (part, suffix) = PARTS.iter().find_map(|&part| Some((part, rest.strip_prefix(part)?)))?;
    let (kind, experts) = match (suffix, &stack.shape[..]) {
        ("" | ".weight", &[experts @ 1..=MAX_EXPERTS, _, _]) => ("weight", experts),
        ("_bias" | ".bias", &[experts @ 1..=MAX_EXPERTS, _]) => ("bias", experts),
        _ => return None,
    };
    let transposed = suffix.is_empty()
        && match stack.storage {
            Storage::Float(_) => stacking != Stacking::Halves,
            Storage::Fp8(_) => stacking == Stacking::TransposedHalves,
            _ => false,
        };
    let parts = if part == FUSED { &PARTS[1..3] } else { &[part] };
    let mut shape = stack.shape[1..].to_vec();
    if transposed {
        shape.reverse();
    }
    let rows = Some(shape[0] / parts.len()).filter(|rows| rows * parts.len() == shape[0])?;

    let mut views = Vec::new();
    for number in 0..experts {
        let whole = Tensor { shape: shape.clone(), ..stack.slice(number..number + 1) };
        for (first, part) in parts.iter().enumerate() {
            let view = match stacking {
                Stacking::TransposedHalves if transposed => Tensor {
                    shape: vec![rows, shape[1]],
                    order: Order::Columns { parts: parts.len(), part: first },
                    storage: match &whole.storage {
                        Storage::Fp8(scales) => Storage::Fp8(scales.transposed(shape[1], first * rows)?),
                        floats => floats.clone(),
                    },
                    ..whole.clone()
                },
                Stacking::Halves | Stacking::TransposedHalves => whole.slice(first * rows..(first + 1) * rows),
                Stacking::Alternating => Tensor {
                    shape: [&[rows], &shape[1..]].concat(),
                    order: Order::Strided { step: parts.len(), first, transposed },
                    ..whole.clone()
                },
            };
            views.push((format!("{layer}.experts.{number}.{part}.{kind}"), view));
        }
    }
    Some(views)
}

/// Whether a layer is a router. Those are small, and an error in one picks other experts, so they are never quantized.
pub(crate) fn is_router(layer: &str) -> bool {
    [".gate", ".router", ".router.proj", ".shared_expert_gate"].iter().any(|end| layer.ends_with(end))
}

//! The attention layer.

use dalsegno_plan::{Attention, KvLayer, Op, Rope, RopeId};

use super::Decoder;
use super::decoder::Projection;
use super::dimensions::Dimensions;
use crate::Error;
use crate::weights::alternate_heads;

/// What one layer's attention has, beyond its four matrices.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionParts {
    /// On queries, keys and values.
    pub input_bias: bool,
    pub output_bias: bool,
    /// On each query head and each key head.
    pub head_norms: bool,
    /// The query matrix has a gate after each head.
    pub gated: bool,
    /// Scores are divided by the root of this instead of the head's size.
    pub scalar: Option<f64>,
    pub window: Option<usize>,
    /// Queries and keys are not rotated.
    pub without_positions: bool,
    /// The name of the vector of its sinks, within the attention.
    pub sinks: Option<&'static str>,
}

impl Decoder<'_> {
    pub fn attention(&mut self, layer: usize, parts: AttentionParts) -> Result<(), Error> {
        let Dimensions { heads, kv_heads, head_size, .. } = self.size;
        let name = |part| format!("model.layers.{layer}.self_attn.{part}");
        let query_heads = if parts.gated { 2 * heads } else { heads };
        let input = self.buffer("queries, keys and values", (query_heads + 2 * kv_heads) * head_size);
        let output = self.buffer("attended", heads * head_size);

        let stack = [("q_proj", query_heads), ("k_proj", kv_heads), ("v_proj", kv_heads)];
        let mut projection =
            self.projection(stack.map(|(part, heads)| (name(part), heads * head_size)), parts.input_bias)?;
        if parts.gated {
            put_gates_first(&mut projection, head_size);
        }
        self.project_residual(layer, projection, input)?;

        let window = parts.window.filter(|&window| window < self.plan.context);
        let mut head_norm = |part| parts.head_norms.then(|| self.norm(&name(part), head_size)).transpose();
        let attention = Attention {
            query_norm: head_norm("q_norm")?,
            key_norm: head_norm("k_norm")?,
            input,
            kv: self.plan.add_kv_layer(KvLayer { heads: kv_heads, head_size, window }),
            heads,
            rope: self.rotation(&parts),
            scale: (1.0 / parts.scalar.unwrap_or(head_size as f64).sqrt()) as f32,
            sinks: parts.sinks.map(|part| self.weights.vector(&name(part), heads)).transpose()?,
            gated: parts.gated,
            output,
        };
        self.plan.trunk.push(Op::Attend(attention));
        let post_norm = self.style.post_norms.then(|| format!("model.layers.{layer}.post_attention_layernorm"));
        self.add_to_residual(name("o_proj"), output, parts.output_bias, post_norm)
    }

    fn rotation(&mut self, parts: &AttentionParts) -> RopeId {
        if !parts.without_positions {
            return if parts.window.is_some() { self.sliding_rope } else { self.rope };
        }
        let known = self.plan.ropes.iter().position(|rope| rope.frequencies.is_empty());
        known.map_or_else(|| self.plan.add_rope(Rope { frequencies: Vec::new(), magnitude: 1.0 }), RopeId)
    }
}

/// Parts the first matrix, whose heads are queries and gates in turn.
fn put_gates_first(Projection { matrices, bias }: &mut Projection, head_size: usize) {
    let both = matrices.remove(0);
    matrices.splice(..0, [1, 0].map(|first| alternate_heads(&both, head_size, first)));
    if let Some(bias) = bias {
        let heads = |first| bias[..both.rows].chunks(head_size).skip(first).step_by(2).flatten().copied();
        let parted: Vec<f32> = heads(1).chain(heads(0)).collect();
        bias[..both.rows].copy_from_slice(&parted);
    }
}

//! GGUF tensors under the names, and with the order of rows, that transformers gives them.

use dalsegno_checkpoint::{Error, Order};

use super::{Gguf, Renames};
use crate::blocks::Decoder;

const MODEL_NAMES: Renames =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

/// After `blk.N.`.
const LAYER_NAMES: Renames = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// Those of a family that also normalizes what its blocks add.
pub(crate) const POST_NORMS: Renames = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];

impl Gguf<'_> {
    /// Gives the tensors the names of transformers. The family's `own` names come before the usual ones, inside the
    /// layers and outside them. A tensor that has no other name keeps its own, and a family then refuses it by that.
    pub fn rename_tensors(&mut self, own: &[(&str, &str)]) -> Result<(), Error> {
        self.apply_factors(own)?;
        self.stored.rewrite(|name, mut tensor| {
            if name.contains(".ffn_gate_inp_shexp.") && tensor.shape.len() == 1 {
                tensor.shape.insert(0, 1);
            }
            [(rename(own, &name).unwrap_or(name), tensor)]
        })
    }

    /// For an architecture whose RoPE llama.cpp applies to neighbouring elements. Its converter moves the query and key
    /// rows that transformers pairs (`i` and `i + head / 2`) next to each other. This comes before the renaming.
    pub fn deinterleave_queries_and_keys(&mut self) {
        let Some(head) = self.count("head_dim").filter(|&size| size > 0 && size.is_multiple_of(2)) else { return };
        for (name, tensor) in &mut self.stored.tensors {
            // Rows that are not whole heads are left alone: no family will take that shape.
            let is_whole = tensor.shape.first().is_some_and(|rows| rows.is_multiple_of(head));
            if is_whole && (name.contains(".attn_q.") || name.contains(".attn_k.")) {
                tensor.order = Order::Interleaved(head);
            }
        }
    }

    /// An NVFP4 or FP8 tensor has its factor beside it, and one for quantizing activations, which we do not. A `.scale`
    /// that the family has a name for is a weight instead.
    fn apply_factors(&mut self, own: &[(&str, &str)]) -> Result<(), Error> {
        let tensors = &mut self.stored.tensors;
        tensors.retain(|name, _| !name.ends_with(".input_scale"));
        let unnamed = tensors.keys().filter(|name| rename(own, name).is_none());
        let layers: Vec<_> = unnamed.filter_map(|name| name.strip_suffix(".scale")).map(String::from).collect();
        for layer in layers {
            let (name, weight) = (format!("{layer}.scale"), format!("{layer}.weight"));
            let factors = tensors[&name].clone();
            if let Some(weight) =
                tensors.get_mut(&weight).filter(|weight| matches!(&*weight.type_name(), "NVFP4" | "FP8"))
                && weight.multiply(&factors, |factor| factor)?
            {
                tensors.remove(&name);
            }
        }
        Ok(())
    }
}

pub(super) fn rename(own: &[(&str, &str)], name: &str) -> Option<String> {
    let Some((layer, part)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        return look_up(own, name).or_else(|| look_up(MODEL_NAMES, name));
    };
    let part = look_up(own, part).or_else(|| look_up(LAYER_NAMES, part))?;
    Some(format!("{}.{part}", Decoder::layer(layer.parse().ok()?)))
}

/// An entry stands for a whole name, or for what precedes its `.weight` or `.bias`.
pub(crate) fn look_up(table: &[(&str, &str)], name: &str) -> Option<String> {
    table.iter().find_map(|(theirs, ours)| {
        let kind = name.strip_prefix(theirs).filter(|kind| ["", ".weight", ".bias"].contains(kind))?;
        Some(format!("{ours}{kind}"))
    })
}

//! GGUF tensors under the names, and with the order of rows, that transformers gives them.

use super::{Metadata, config};
use crate::tensor::Tensors;
use crate::{Config, Error};

const MODEL_PARTS: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_PARTS: [(&str, &str); 11] = [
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
];

/// A tensor that has no other name keeps its own, and a family then refuses it by that.
pub(super) fn translate(metadata: &Metadata, config: &Config, tensors: Tensors) -> Result<Tensors, Error> {
    // For this architecture llama.cpp rotates neighbouring elements, so its converter moves the query and key rows
    // that transformers pairs (`i` and `i + head / 2`) next to each other.
    let interleaves = config::architecture(metadata)? == "llama";
    let head = config.get("head_dim").and_then(|size| usize::try_from(size.as_u64()?).ok());
    let head = head.filter(|&size| interleaves && size > 0 && size.is_multiple_of(2));

    let mut translated = Tensors::new();
    for (name, mut tensor) in tensors {
        if name.contains(".attn_q.") || name.contains(".attn_k.") {
            // Rows that are not whole heads are left alone: no family will take that shape.
            tensor.interleaved = head.filter(|&head| tensor.shape.first().is_some_and(|rows| rows % head == 0));
        }
        let name = rename(&name).unwrap_or(name);
        if translated.insert(name.clone(), tensor).is_some() {
            return Err(Error::damaged(metadata.path(), format!("two of its tensors stand for `{name}`")));
        }
    }
    Ok(translated)
}

fn rename(name: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], part| Some(table.iter().find(|(theirs, _)| *theirs == part)?.1);
    match *name.split('.').collect::<Vec<_>>() {
        [part, kind] => Some(format!("{}.{kind}", find(&MODEL_PARTS, part)?)),
        ["blk", layer, part, kind] => Some(format!("model.layers.{layer}.{}.{kind}", find(&LAYER_PARTS, part)?)),
        _ => None,
    }
}

//! DeepSeek-V4's tensors under the names of transformers' modules.
//!
//! The published checkpoints have names of their own, and transformers turns most of its names back into those when it
//! saves. So a file may have any mixture of the two.

/// At the start of a name, after any `model.`.
const STARTS: [(&str, &str); 7] = [
    ("embed.", "model.embed_tokens."),
    ("head.", "lm_head."),
    ("hc_head_", "model.hc_head.hc_"),
    ("hc_head.", "model.hc_head."),
    ("embed_tokens.", "model.embed_tokens."),
    ("norm.", "model.norm."),
    ("layers.", "model.layers."),
];

/// Anywhere in the name of a layer's tensor, in this order.
const PARTS: [(&str, &str); 23] = [
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".hc_attn_", ".attn_hc."),
    (".hc_ffn_", ".ffn_hc."),
    (".indexer.compressor.", ".compressor.indexer."),
    (".self_attn.indexer.", ".self_attn.compressor.indexer."),
    (".indexer.weights_proj.", ".indexer.scorer.weights_proj."),
    (".attn_sink", ".sinks"),
    (".norm.", ".kv_norm."),
    (".q_norm.", ".q_a_norm."),
    (".ape", ".position_bias"),
    (".wq_a.", ".q_a_proj."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wgate.", ".gate_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

pub(super) fn rename(name: &str) -> String {
    let rest = name.strip_prefix("model.").unwrap_or(name);
    let started = STARTS.iter().find_map(|(theirs, ours)| Some([ours, rest.strip_prefix(theirs)?].concat()));
    match started {
        Some(name) if rest.starts_with("layers.") => {
            PARTS.iter().fold(name, |name, (theirs, ours)| name.replace(theirs, ours))
        }
        started => started.unwrap_or_else(|| name.into()),
    }
}

//! GGUF metadata as the config that transformers would have for the same model.
//!
//! Values are carried over, not judged: a family checks them as it checks any config. What llama.cpp learns from the
//! presence of a tensor (biases, a head of its own) becomes a key too.

use dalsegno_plan::{MAX_HEAD_SIZE, Rows};
use serde_json::{Value as Json, json};

use super::{Metadata, Value, gemma4, hybrids, latent, mixtures};
use crate::tensor::Tensors;
use crate::{Config, Error};

/// GGUF's keys, after the architecture's name, and ours.
const MODEL_KEYS: [(&str, &str); 12] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.causal", "is_causal"),
    ("attention.rope_pattern", "no_rope_layers"),
    ("attention.scale", "attention_multiplier"),
];

/// The same for `rope_parameters`. A later entry overrides an earlier one.
const ROPE_KEYS: [(&str, &str); 13] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.dimension_sections", "mrope_section"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.attn_factor", "attn_factor"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_ext_factor", "extrapolation_factor"),
    ("rope.scaling.yarn_log_multiplier", "yarn_log_multiplier"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

pub(super) fn architecture(metadata: &Metadata) -> Result<&str, Error> {
    let missing = || Error::not_a_model(metadata.path(), "its metadata names no `general.architecture`");
    metadata.string("general.architecture").ok_or_else(missing)
}

/// Also takes the one tensor that is really a setting out of `tensors`.
pub(super) fn translate(metadata: &Metadata, tensors: &mut Tensors) -> Result<Config, Error> {
    if let Some(kind @ ("adapter" | "mmproj" | "imatrix")) = metadata.string("general.type") {
        return Err(Error::not_a_model(metadata.path(), format!("it is an {kind} file, not a language model")));
    }
    if let Some((key, _)) = metadata.iter().find(|(key, _)| key.starts_with("prism.hadamard")) {
        return Err(Error::not_a_model(
            metadata.path(),
            format!("its weights are rotated (`{key}`), which is not supported"),
        ));
    }
    let architecture = architecture(metadata)?;
    let mut config = carry(metadata, architecture, &MODEL_KEYS);
    config.extend(carry(metadata, architecture, &mixtures::KEYS));
    config.insert("model_type".into(), architecture.into());
    // Mistral has no architecture of its own: it is a Llama with a window.
    if architecture == "llama"
        && let Some(window @ 1..) = metadata.integer("llama.attention.sliding_window")
    {
        config.insert("model_type".into(), "mistral".into());
        config.insert("sliding_window".into(), window.into());
    }
    if let Some(rows) = tensors.get("token_embd.weight").and_then(|table| table.shape.first()) {
        config.insert("vocab_size".into(), json!(rows));
    }
    config.insert("tie_word_embeddings".into(), json!(!tensors.contains_key("output.weight")));
    config.insert("attention_bias".into(), json!(tensors.keys().any(|name| name.ends_with(".attn_q.bias"))));
    config.insert("mlp_bias".into(), json!(tensors.contains_key("blk.0.ffn_up.bias")));

    // Families have defaults of their own for these two, which GGUF does not share.
    if let Some(heads) = config.get("num_attention_heads").cloned() {
        let width = config.get("hidden_size").and_then(Json::as_u64);
        let head_size = width.and_then(|width| width.checked_div(heads.as_u64()?));
        config.entry("head_dim").or_insert(json!(head_size));
        config.entry("num_key_value_heads").or_insert(heads);
    }
    let rope = rope(metadata, architecture, config.get("head_dim").and_then(Json::as_i64), tensors)?;
    config.insert("rope_parameters".into(), rope.into());
    match architecture {
        "qwen35" | "qwen35moe" => hybrids::qwen35(metadata, architecture, &mut config),
        "qwen3moe" => mixtures::qwen3moe(&mut config),
        "flint" => mixtures::flint(metadata, &mut config),
        "gpt-oss" => mixtures::gpt_oss(metadata, &mut config),
        "gemma4" => gemma4::translate(metadata, tensors, &mut config),
        "glm-dsa" => latent::glm(metadata, tensors, &mut config),
        "deepseek4" => latent::deepseek(metadata, &mut config),
        "gemma3" => hybrids::gemma3(metadata, &mut config),
        _ => {}
    }
    Ok(config)
}

fn rope(metadata: &Metadata, architecture: &str, head: Option<i64>, tensors: &mut Tensors) -> Result<Config, Error> {
    let mut rope = carry(metadata, architecture, &ROPE_KEYS);
    // A factor without a type is linear, and a factor of zero is no factor.
    let scaled = rope.get("factor").is_some_and(|factor| factor != 0.0);
    match rope.get("rope_type").and_then(Json::as_str) {
        None | Some("linear") if scaled => drop(rope.insert("rope_type".into(), "linear".into())),
        None | Some("linear" | "none") => drop(rope.insert("rope_type".into(), "default".into())),
        Some(_) => {}
    }
    // The converter writes two settings under one key. YaRN's own factor is at least one, so a smaller value is the
    // `attn_factor` that scales it down.
    if let Some(factor) = rope.get("attention_factor").and_then(Json::as_f64).filter(|&factor| factor < 1.0) {
        rope.remove("attention_factor");
        rope.insert("attn_factor".into(), json!(factor));
    }
    if let (Some(rotated), Some(head)) = (metadata.integer(&format!("{architecture}.rope.dimension_count")), head) {
        rope.insert("partial_rotary_factor".into(), json!(rotated as f64 / head as f64));
    }
    // The converter keeps only the outcome of llama3 scaling: what each frequency is divided by.
    const DIVISORS: &str = "rope_freqs.weight";
    if let Some(tensor) = tensors.remove(DIVISORS) {
        let &[len @ ..=MAX_HEAD_SIZE] = tensor.shape.as_slice() else {
            return Err(Error::damaged(metadata.path(), format!("`{DIVISORS}` has the shape {:?}", tensor.shape)));
        };
        let (column, mut rows) = (tensor.matrix(DIVISORS)?, Rows::default());
        column.source.read(0..len, &mut rows)?;
        rope.insert("frequency_divisors".into(), json!(rows.values(&column.encoding)));
    }
    Ok(rope)
}

/// Copies those of `keys` that the metadata has under `prefix`.
pub(super) fn carry(metadata: &Metadata, prefix: &str, keys: &[(&str, &str)]) -> Config {
    let entry = |&(theirs, ours): &(&str, &str)| {
        let value = match metadata.get(&format!("{prefix}.{theirs}"))? {
            Value::Integer(value) => json!(value),
            // JSON would turn it into `null`, which means "use the default".
            Value::Float(value) if !value.is_finite() => json!(value.to_string()),
            Value::Float(value) => json!(value),
            Value::Flag(value) => json!(value),
            Value::String(value) => json!(value),
            Value::Integers(values) => list(values),
            Value::Floats(values) => list(values),
            Value::Strings(values) => list(values),
        };
        Some((ours.into(), value))
    };
    keys.iter().filter_map(entry).collect()
}

/// A setting has at most an item for each layer. A longer list, which as JSON would take far more memory than it does
/// in the file, becomes a description that no family accepts.
fn list<T: Clone + Into<Json>>(items: &[T]) -> Json {
    const MAX_ITEMS: usize = 4096;
    if items.len() > MAX_ITEMS { format!("a list of {} items", items.len()).into() } else { items.into() }
}

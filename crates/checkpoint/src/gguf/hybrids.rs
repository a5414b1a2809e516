//! The settings of the architectures whose layers are of more than one kind: Qwen3.5 and Gemma 3.

use serde_json::{Value as Json, json};

use super::Metadata;
use super::config::carry;
use crate::Config;

const QWEN35_KEYS: [(&str, &str); 7] = [
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("full_attention_interval", "full_attention_interval"),
    ("attention.recurrent_layers", "layer_types"),
    ("nextn_predict_layers", "mtp_num_hidden_layers"),
];

const GEMMA3_KEYS: [(&str, &str); 3] = [
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];

/// The converter drops `query_pre_attn_scalar`. It is the head's size in every Gemma 3 but the 27B, which llama.cpp
/// knows by its number of layers.
const GEMMA3_27B_LAYERS: u64 = 62;

pub(super) fn qwen35(metadata: &Metadata, architecture: &str, config: &mut Config) {
    config.extend(carry(metadata, architecture, &QWEN35_KEYS));
    let values = metadata.integer(&format!("{architecture}.ssm.inner_size")).and_then(|size| u64::try_from(size).ok());
    let head_size = values.and_then(|values| values.checked_div(count(config, "linear_num_value_heads")?));
    config.insert("linear_value_head_dim".into(), json!(head_size));
    config.insert("model_type".into(), if architecture == "qwen35" { "qwen3_5" } else { "qwen3_5_moe" }.into());
    config.insert("linear_value_heads_tiled".into(), true.into());

    // The layers that predict further tokens come last, and count as blocks.
    let further = count(config, "mtp_num_hidden_layers").unwrap_or(0);
    if let Some(layers) = count(config, "num_hidden_layers").and_then(|blocks| blocks.checked_sub(further)) {
        config.insert("num_hidden_layers".into(), layers.into());
        if let Some(Json::Array(flags)) = config.get_mut("layer_types") {
            flags.truncate(layers as usize);
            name_layers(flags, "linear_attention");
        }
    }
}

pub(super) fn gemma3(metadata: &Metadata, config: &mut Config) {
    config.extend(carry(metadata, "gemma3", &GEMMA3_KEYS));
    config.insert("model_type".into(), "gemma3_text".into());
    if count(config, "sliding_window").unwrap_or(0) == 0 {
        config.insert("sliding_window_pattern".into(), 1.into());
    } else if let Some(Json::Array(flags)) = config.get_mut("sliding_window_pattern") {
        name_layers(flags, "sliding_attention");
        let types = config.remove("sliding_window_pattern");
        config.insert("layer_types".into(), json!(types));
    }
    let scalar = match (count(config, "num_hidden_layers"), count(config, "num_attention_heads")) {
        (Some(GEMMA3_27B_LAYERS), Some(heads)) => {
            count(config, "hidden_size").and_then(|width| width.checked_div(heads))
        }
        _ => count(config, "head_dim"),
    };
    config.insert("query_pre_attn_scalar".into(), json!(scalar));
    let full = config.remove("rope_parameters");
    config.insert("rope_parameters".into(), json!({ "full_attention": full }));
}

pub(super) fn count(config: &Config, key: &str) -> Option<u64> {
    config.get(key)?.as_u64()
}

/// Turns a flag for each layer into `layer_types`.
pub(super) fn name_layers(flags: &mut [Json], flagged: &str) {
    for flag in flags {
        *flag = if *flag == 0 { "full_attention" } else { flagged }.into();
    }
}

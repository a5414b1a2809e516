//! The quirks of Qwen3.8-Flash-Next's files.

use dalsegno_checkpoint::{Error, Restore, Stored, Tensor, Tensors};
use dalsegno_plan::Rows;
use serde_json::Value;

use crate::blocks::Decoder;
use crate::families::qwen3_5::import::{has_moved_convolutions, read_tiled_gguf};
use crate::import::gguf::{Gguf, Renames};
use crate::import::respell;

/// The published weights of the norms average about 0.2, and so about 1.2 once one has been added.
const LEAST_SHIFTED_MEAN: f32 = 0.7;

/// Some of mlx-vlm's conversions have one added to the norms' weights and some have not, which only the values tell.
pub(super) fn from_safetensors(stored: &mut Stored) -> Result<(), Error> {
    respell(stored, &[(".ngram_embedding.shards.", ".ngram_embedding.shard_")])?;
    share_table_scales(&mut stored.tensors);
    if has_moved_convolutions(&stored.tensors) && mean_of_norms(&stored.tensors)? > LEAST_SHIFTED_MEAN {
        unshift_norms(&mut stored.tensors);
    }
    Ok(())
}

/// In FP8, the shards of a table of n-grams have one scale between them. One that fits none of them is left over.
fn share_table_scales(tensors: &mut Tensors) {
    let is_scale = |name: &&String| name.ends_with(".ngram_embedding.weight_scale");
    for name in Vec::from_iter(tensors.keys().filter(is_scale).cloned()) {
        let (scale, start) = (tensors[&name].clone(), name.replace(".weight_scale", ".shard_"));
        let shards = tensors.iter().filter(|(name, _)| name.starts_with(&start));
        let scaled: Vec<_> =
            shards.filter_map(|(name, it)| Some((name.clone(), it.with_fp8_scales(&scale)?))).collect();
        if !scaled.is_empty() {
            tensors.remove(&name);
            tensors.extend(scaled);
        }
    }
}

/// Whether transformers adds one to this tensor.
fn is_offset_norm(name: &str) -> bool {
    name.contains("norm") && name.ends_with(".weight") && !name.ends_with("linear_attn.norm.weight")
}

fn unshift_norms(tensors: &mut Tensors) {
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| is_offset_norm(name)) {
        tensor.restore = Some(Restore::Shift);
    }
}

/// The mean of each one's mean.
fn mean_of_norms(tensors: &Tensors) -> Result<f32, Error> {
    /// Enough for a mean, whatever size a header claims.
    const MOST_VALUES: usize = 1 << 16;
    let (mut means, mut rows) = (Vec::new(), Rows::default());
    for (name, tensor) in tensors.iter().filter(|(name, it)| is_offset_norm(name) && it.shape.len() == 1) {
        let column = tensor.matrix(name)?;
        column.source.read(0..column.rows.min(MOST_VALUES), &mut rows)?;
        means.push(mean(&rows.values(&column.encoding)));
    }
    Ok(mean(&means))
}

fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len().max(1) as f32
}

const GGUF_KEYS: Renames = &[
    ("hyper_connection.count", "hc_count"),
    ("hyper_connection.low_rank", "hc_lowrank"),
    ("attention.indexer.head_count", "indexer_n_heads"),
    ("attention.indexer.key_length", "indexer_head_dim"),
    ("attention.indexer.top_k", "indexer_budget"),
    ("attention.compress_ratios", "indexer_compress_ratio"),
    ("ple.layers", "ple_layer_ids"),
    ("ple.ngram_size", "ngram_size"),
    ("ple.heads_per_ngram", "heads_per_ngram"),
    ("ple.conv_kernel", "ple_conv_kernel_size"),
    ("ple.eos_token_id", "eos_token_id"),
    ("ple.layer_multipliers", "layer_multipliers"),
    ("ple.head_offsets", "ngram_heads_offsets"),
    ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes"),
];

/// A connection's two matrices that read the streams, as newer converters store them.
const MERGED: &str = "down_and_inject.weight";
const TABLE: &str = "per_layer_token_embd.weight";

const GGUF_NAMES: Renames = &[
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_attn_down_inject", "attn_hyper_connection.down_and_inject"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("hc_ffn_down_inject", "mlp_hyper_connection.down_and_inject"),
    ("indexer.q_proj", "self_attn.indexer.q_proj"),
    ("indexer.k_proj", "self_attn.indexer.k_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
    ("nextn.hc_head_norm", "hyper_connection_mixer.hc_norm"),
    ("nextn.hc_head_down", "hyper_connection_mixer.input_mix_weight_down"),
    ("nextn.hc_head_up", "hyper_connection_mixer.input_mix_weight_up"),
];

pub(super) fn from_gguf(file: &mut Gguf<'_>) -> Result<(), Error> {
    file.set("model_type", "qwen4_exp");
    // The converter drops this setting, and llama.cpp takes the published one.
    file.set("output_gate_type", "sigmoid");
    file.carry(GGUF_KEYS);
    file.keep_largest("indexer_compress_ratio");
    read_tiled_gguf(file, GGUF_NAMES)?;
    respell(file.stored, &[("mtp.layers.0.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")])?;
    unshift_norms(&mut file.stored.tensors);
    place_table(file);
    let rank = file.count("hc_lowrank").unwrap_or(0);
    file.stored.rewrite(|name, it| unmerge(&name, &it, rank).unwrap_or_else(|| vec![(name, it)]))
}

/// A file has one table, outside the layer that it belongs to, and counts that layer from zero.
fn place_table(file: &mut Gguf<'_>) {
    let Some([layer]) = file.get("ple_layer_ids").and_then(Value::as_array).map(Vec::as_slice) else { return };
    let Some(layer) = layer.as_u64().map(|layer| layer as usize) else { return };
    file.set("ple_layer_ids", vec![layer + 1]);
    let Some(table) = file.stored.tensors.remove(TABLE) else { return };
    let heads = file.count("ngram_size").zip(file.count("heads_per_ngram"));
    let heads = heads.and_then(|(length, each)| length.checked_sub(1)?.checked_mul(each));
    file.set("ple_embed_dim", heads.and_then(|heads| heads.checked_mul(*table.shape.get(1)?)));
    file.stored.tensors.insert(format!("{}.ple.ple_embedding.ngram_embedding.weight", Decoder::layer(layer)), table);
}

fn unmerge(name: &str, tensor: &Tensor, rank: usize) -> Option<Vec<(String, Tensor)>> {
    let connection = name.strip_suffix(MERGED)?;
    let names = ["input_mix_weight_down", "block_inject_weight"].map(|part| format!("{connection}{part}.weight"));
    Some(names.into_iter().zip(tensor.split(rank)?).collect())
}

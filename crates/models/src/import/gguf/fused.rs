//! Queries, keys and values in one tensor, as llama.cpp's `--fuse-qkv` and Ollama's first gpt-oss store them.

use std::collections::BTreeMap;

use dalsegno_checkpoint::gguf::Value;
use dalsegno_checkpoint::{Error, Tensor};

use super::Gguf;

/// A delta layer has an `attn_qkv` too, but neither of these.
const OUTPUTS: [&str; 2] = ["attn_output", "attn_out"];

impl Gguf<'_> {
    /// Gives each attention layer its three tensors. One that cannot be cut keeps its name, and is refused by that.
    pub(super) fn split_fused_attention(&mut self) -> Result<(), Error> {
        let split = |(name, tensor): (&String, &Tensor)| Some((name.clone(), self.split_qkv(name, tensor)?));
        let mut parts: BTreeMap<_, _> = self.stored.tensors.iter().filter_map(split).collect();
        self.stored.rewrite(|name, tensor| parts.remove(&name).unwrap_or_else(|| vec![(name, tensor)]))
    }

    /// The cuts are counted from the end, since the queries may have a gate among their rows.
    fn split_qkv(&self, name: &str, tensor: &Tensor) -> Option<Vec<(String, Tensor)>> {
        let (layer, kind) = name.strip_prefix("blk.")?.split_once(".attn_qkv.")?;
        let kv_rows = self.kv_rows(layer.parse().ok()?)?;
        let [queries, rest] = tensor.split(tensor.shape.first()?.checked_sub(kv_rows)?.checked_sub(kv_rows)?)?;
        let [keys, values] = rest.split(kv_rows)?;
        let parts = [("q", queries), ("k", keys), ("v", values)];
        Some(parts.map(|(part, tensor)| (format!("blk.{layer}.attn_{part}.{kind}"), tensor)).into())
    }

    /// Both the number of heads and their size may differ by layer.
    fn kv_rows(&self, layer: usize) -> Option<usize> {
        let count = |key: &str| {
            let count = match self.metadata.get(&format!("{}.attention.{key}", self.architecture))? {
                Value::Integer(count) => count,
                Value::Integers(counts) => counts.get(layer)?,
                _ => return None,
            };
            usize::try_from(*count).ok().filter(|&count| count > 0)
        };
        let output = OUTPUTS.iter().find_map(|name| self.stored.tensors.get(&format!("blk.{layer}.{name}.weight")))?;
        let heads = count("head_count")?;
        (output.shape.get(1)? / heads).checked_mul(count("head_count_kv").unwrap_or(heads))
    }
}

//! The modules that the tensors of a GGUF adapter stand for.

use dalsegno_checkpoint::GgufModule;

use super::names::rename;

/// The architectures whose linear layers have the usual names, and whether their converters interleave the rows of
/// queries and keys.
const ARCHITECTURES: [(&str, bool); 9] = [
    ("gemma3", false),
    ("granite", true),
    ("llama", true),
    ("mistral3", true),
    ("olmo2", false),
    ("qwen2", false),
    ("qwen3", false),
    ("qwen3moe", false),
    ("smollm3", true),
];

pub(in crate::import) fn module(architecture: &str, tensor: &str) -> Result<GgufModule, String> {
    let (_, interleaves) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture).ok_or_else(|| {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        format!("GGUF adapters are read for {known}, not for {architecture:?}; use its PEFT folder instead")
    })?;
    let name = rename(&[], tensor).and_then(|name| Some(name.strip_suffix(".weight")?.to_owned()));
    Ok(GgufModule {
        name: name.ok_or_else(|| format!("`{tensor}` is no linear layer of {architecture}"))?,
        is_interleaved: *interleaves && (tensor.contains(".attn_q.") || tensor.contains(".attn_k.")),
    })
}

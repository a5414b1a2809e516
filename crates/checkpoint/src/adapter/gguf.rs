//! LoRA adapters in one GGUF file, as llama.cpp and Ollama keep them: `TENSOR.lora_a` and `TENSOR.lora_b` for each
//! tensor of the base that they change.

use std::path::Path;

use super::settings::Settings;
use super::{AdapterFiles, Pair, foreign};
use crate::gguf::{self, Value};
use crate::{Error, Tensor};

/// What one tensor of a GGUF model is to transformers.
pub struct GgufModule {
    /// The module whose weight it is.
    pub name: String,
    /// Whether the two halves of each head's rows are interleaved.
    pub is_interleaved: bool,
}

impl AdapterFiles {
    /// Opens a GGUF file. `module` is given its architecture and the name of a tensor of its base, and may refuse them.
    pub fn open_gguf(path: &Path, module: fn(&str, &str) -> Result<GgufModule, String>) -> Result<Self, Error> {
        let refuse = |problem: String| Error::not_a_model(path, problem);
        let (metadata, tensors) = gguf::read(path)?;
        if metadata.string("adapter.type") != Some("lora") {
            return Err(refuse("it is a GGUF file, but not of a LoRA adapter".into()));
        }
        if metadata.get("adapter.alora.invocation_tokens").is_some() {
            return Err(refuse("it is an aLoRA adapter, which is not supported; merge it into its base".into()));
        }
        let alpha = match metadata.get("adapter.lora.alpha") {
            None => 0.0,
            Some(&Value::Float(alpha)) if (alpha as f32).is_finite() => alpha,
            Some(_) => return Err(refuse("its `adapter.lora.alpha` is not a finite number".into())),
        };
        let architecture = metadata.string("general.architecture").unwrap_or_default();
        let half = |name: String| match tensors.get(&name) {
            Some(tensor @ Tensor { shape, .. }) if shape.len() == 2 => tensor.matrix(&name),
            Some(_) => Err(refuse(format!("`{name}` is no matrix, and experts take no adapter"))),
            None => Err(refuse(format!("it has half a pair: `{name}` is missing"))),
        };
        let mut pairs = Vec::new();
        for name in tensors.keys() {
            let (base, letter) = name.rsplit_once(".lora_").ok_or_else(|| refuse(foreign(name)))?;
            let halves = [half(format!("{base}.lora_a"))?, half(format!("{base}.lora_b"))?];
            if letter == "a" {
                let GgufModule { name: module, is_interleaved } = module(architecture, base).map_err(refuse)?;
                pairs.push(Pair { key: module.clone(), module, halves, lower_case: false, is_interleaved });
            }
        }
        if pairs.is_empty() {
            return Err(refuse("it has no LoRA tensors".into()));
        }
        pairs.sort_by(|a, b| a.module.cmp(&b.module));
        Ok(Self { folder: path.into(), settings: Settings::of_gguf(alpha), pairs, copies: Vec::new() })
    }
}

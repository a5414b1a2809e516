//! The text model of a checkpoint, under the names and with the values that transformers gives a text-only one.

use std::path::Path;

use serde_json::Value;

use super::deepseek;
use crate::tensor::{Restore, Tensors};
use crate::{Config, Error};

/// Where transformers 5, and transformers 4 or MLX, keep the text model, and what each prefix becomes.
const PREFIXES: [(&str, &str); 3] =
    [("model.language_model.", "model."), ("language_model.", ""), ("model.mtp.", "mtp.")];
/// The parts that read images and sound, with or without `model.` before them.
const OTHER_MEDIA: [&str; 10] = [
    "aligner.",
    "image_",
    "vision.",
    "visual.",
    "vision_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "vision_embedder.",
    "audio_tower.",
    "embed_audio.",
];
/// Settings of the whole checkpoint that hold for its text model.
const OUTER_KEYS: [&str; 3] = ["model_type", "quantization", "quantization_config"];

/// The config's `text_config`, if it has one.
pub(super) fn config(mut whole: Config) -> Config {
    let Some(Value::Object(mut text)) = whole.remove("text_config") else { return whole };
    text.extend(OUTER_KEYS.iter().filter_map(|key| whole.remove_entry(*key)));
    // Writers disagree on where this belongs, and put their default in the other place.
    if let Some((key, Value::Bool(true))) = whole.remove_entry("tie_word_embeddings") {
        text.insert(key, true.into());
    }
    text
}

/// A tensor's name in the text model. `None` if it is no part of that.
pub(crate) fn name(stored: &str) -> Option<String> {
    let part = stored.strip_prefix("model.").unwrap_or(stored);
    let renamed = PREFIXES.iter().find_map(|(theirs, ours)| Some(format!("{ours}{}", stored.strip_prefix(theirs)?)));
    (!OTHER_MEDIA.iter().any(|prefix| part.starts_with(prefix))).then(|| renamed.unwrap_or_else(|| stored.into()))
}

pub(super) fn tensors(folder: &Path, config: &Config, whole: Tensors) -> Result<Tensors, Error> {
    let mut text = Tensors::new();
    let is_deepseek = config.get("model_type").is_some_and(|family| family == "deepseek_v4");
    for (stored, mut tensor) in whole {
        let Some(name) = name(&stored) else { continue };
        let name = if is_deepseek { deepseek::rename(&stored) } else { name };
        tensor.join_heads(&name);
        if text.insert(name.clone(), tensor).is_some() {
            return Err(Error::damaged(folder, format!("two of its tensors stand for `{name}`")));
        }
    }
    flatten_convolutions(&mut text);
    Ok(text)
}

/// A decoder that embeds is often saved bare: without `model.` before its names, and without the head that its config
/// speaks of.
pub(super) fn clothe(folder: &Path, mut config: Config, mut tensors: Tensors) -> (Config, Tensors) {
    if tensors.contains_key("embed_tokens.weight") && folder.join("modules.json").exists() {
        config.insert("tie_word_embeddings".into(), true.into());
        tensors = tensors.into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor)).collect();
    }
    (config, tensors)
}

/// Gives a delta layer's convolution the shape `[channels, taps]`. MLX moves its axis of length one to the end, and
/// takes that as the sign that it has also added one to the norms' weights.
fn flatten_convolutions(tensors: &mut Tensors) {
    let mut norms_are_shifted = false;
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with("linear_attn.conv1d.weight")) {
        if let [channels, 1, taps] | [channels, taps, 1] = tensor.shape[..] {
            norms_are_shifted |= tensor.shape[2] == 1;
            tensor.shape = vec![channels, taps];
        }
    }
    if norms_are_shifted {
        tensors.iter_mut().for_each(|(name, tensor)| tensor.restore = Restore::of_shifted_norm(name));
    }
}

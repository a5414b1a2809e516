//! How many keys each layer's queries see. `None` is all of them.

use serde_json::Value;

use crate::Error;
use crate::settings::Settings;

/// Mistral's rule: every layer slides, unless `layer_types` says otherwise.
pub(crate) fn mistral(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    by_layer(settings, layers, size(settings)?, |_| true)
}

/// Qwen's rule: if `use_sliding_window`, the layers from `max_window_layers` on slide, unless `layer_types` says
/// otherwise.
pub(crate) fn qwen(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    if !settings.is_on("use_sliding_window")? {
        return by_layer(settings, layers, None, |_| false);
    }
    let first = settings.count("max_window_layers", 0..=u32::MAX as usize)?;
    by_layer(settings, layers, size(settings)?, |layer| layer >= first.unwrap_or(layers))
}

/// Qwen3-MoE's rule: every layer slides if `use_sliding_window`.
pub(crate) fn qwen_moe(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    let window = if settings.is_on("use_sliding_window")? { size(settings)? } else { None };
    let kind = if window.is_some() { "sliding_attention" } else { "full_attention" };
    settings.require_neutral("layer_types", |types| {
        types.as_array().is_some_and(|types| types.iter().all(|stated| stated == kind))
    })?;
    Ok(vec![window; layers])
}

/// Flint's rule: the first two layers, every fourth after them and the last see all keys, unless `layer_types` says
/// otherwise.
pub(crate) fn flint(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    let window = Some(size(settings)?.ok_or_else(|| settings.missing("sliding_window"))?);
    by_layer(settings, layers, window, |layer| layer >= 2 && layer % 4 != 1 && layer + 1 != layers)
}

/// Gemma's rule: all layers slide but every `sliding_window_pattern`th, unless `layer_types` says otherwise.
pub(crate) fn gemma(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    let window = || size(settings)?.ok_or_else(|| settings.missing("sliding_window"));
    let full = full_layers(settings, layers, "sliding_attention", "sliding_window_pattern")?;
    full.into_iter().map(|full| (!full).then(window).transpose()).collect()
}

/// Whether each layer is `full_attention` and not of the `other` type. Without `layer_types`, the last of every so many
/// is, as the setting `period` says.
pub(crate) fn full_layers(settings: &Settings, layers: usize, other: &str, period: &str) -> Result<Vec<bool>, Error> {
    let items = format!("of \"full_attention\" or \"{other}\"");
    let is_full = |kind: &Value| (kind == "full_attention" || kind == other).then(|| kind != other);
    if let Some(stated) = settings.list("layer_types", layers, &items, is_full)? {
        return Ok(stated);
    }
    let period = settings.required_count(period, 1..=u32::MAX as usize)?;
    Ok((1..=layers).map(|count| count.is_multiple_of(period)).collect())
}

fn size(settings: &Settings) -> Result<Option<usize>, Error> {
    settings.count("sliding_window", 1..=u32::MAX as usize)
}

fn by_layer(
    settings: &Settings,
    layers: usize,
    size: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>, Error> {
    let items = "of \"full_attention\" or, with a sliding window in use, \"sliding_attention\"";
    let stated = settings.list("layer_types", layers, items, |kind| match kind.as_str()? {
        "full_attention" => Some(None),
        "sliding_attention" => size.map(Some),
        _ => None,
    })?;
    Ok(stated.unwrap_or_else(|| (0..layers).map(|layer| size.filter(|_| slides(layer))).collect()))
}

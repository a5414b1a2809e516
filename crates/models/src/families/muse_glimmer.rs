//! Muse Glimmer: gated attention between norms, whose full layers have no positions. Its embeddings, queries and keys
//! pass norms without weights.

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Restore, Spread};
use dalsegno_plan::{Change, Plan};
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::{AttentionParts, Decoder, Style, windows};
use crate::import::gguf::{Gguf, POST_NORMS, Renames};
use crate::settings::Settings;
use crate::synthetic::{changed, logit_norm};

pub(super) const FAMILY: Family = Family {
    model_types: &[("muse_glimmer", plan), ("muse_glimmer_text", plan)],
    gguf: &[("muse-glimmer", from_gguf)],
    shapes: &[("tiny-muse-glimmer", tiny_muse_glimmer)],
    style: STYLE,
    spread,
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 5] = [
    ("max_position_embeddings", 131_072),
    ("num_key_value_heads", 2),
    ("head_dim", 128),
    ("sliding_window", 2048),
    ("final_logit_softcapping", 20),
];
const DEFAULT_LOGIT_SCALE: f64 = 0.196_116_135_138_184_04;
const STYLE: Style = Style { norm_offset: 1.0, post_norms: true, ..Style::LLAMA };

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_default("rms_norm_eps", 1e-5);
    settings.require_neutral("hidden_activation", |name| name == "silu")?;
    let mut decoder = Decoder::styled(checkpoint, &settings.clone().without(&["final_logit_softcapping"]), STYLE)?;
    decoder.post_epsilon = settings.positive("post_norm_eps")?.unwrap_or(1e-8) as f32;
    decoder.logit_scale = Some(settings.positive("output_multiplier")?.unwrap_or(DEFAULT_LOGIT_SCALE) as f32);
    let (bias, factor) = (settings.is_on("attention_bias")?, settings.positive("qk_scale_factor")?.unwrap_or(3.87));
    let parts = AttentionParts {
        input_bias: bias,
        output_bias: bias,
        head_norms: settings.is_on("use_qk_norm")?,
        bare_head_norms: true,
        gates_apart: true,
        scalar: Some(decoder.size.head_size as f64 / (factor * factor)),
        ..Default::default()
    };

    let (layers, width) = (decoder.layers(), decoder.size.width);
    decoder.adjust(decoder.residual, Change::Normalize(0..width, decoder.bare_norm(width)));
    // The last layer is full, and every fourth before it.
    let slides = |layer: usize| !(layers.len() - 1 - layer).is_multiple_of(4);
    let windows = windows::by_layer(&settings, layers.len(), windows::size(&settings)?, slides)?;
    let rotates = settings.list("layer_rope_theta", layers.len(), "numbers", |theta| Some(theta.as_f64()? != 0.0))?;
    let rotates = rotates.unwrap_or_else(|| (0..layers.len()).map(slides).collect());
    for ((layer, window), rotates) in layers.iter().zip(windows).zip(rotates) {
        decoder.attention(layer, AttentionParts { window, without_positions: !rotates, ..parts })?;
        decoder.mlp(layer, false)?;
    }
    // The last norm is stored as it is used.
    decoder.style.norm_offset = 0.0;
    decoder.finish_capped(&settings)
}

const GGUF_NAMES: Renames = &[("attn_gate", "self_attn.gate_proj")];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "muse_glimmer");
    file.carry(&[("logit_scale", "output_multiplier")]);
    file.read_windows();
    // As in llama.cpp, just the sliding layers have positions.
    if let Some(types) = file.get("layer_types").and_then(|types| types.as_array()) {
        let thetas = Vec::from_iter(types.iter().map(|kind| u8::from(kind == "sliding_attention")));
        file.set("layer_rope_theta", thetas);
    }
    // The converter gives those norms weights: `qk_scale_factor` for the queries, and one for the keys.
    file.set("use_qk_norm", true);
    file.set("qk_scale_factor", 1);
    file.deinterleave_queries_and_keys();
    file.rename_tensors(&[GGUF_NAMES, POST_NORMS].concat())?;
    let is_layer_norm = |name: &str| name.starts_with("model.layers.") && name.ends_with("norm.weight");
    for (_, tensor) in file.stored.tensors.iter_mut().filter(|(name, _)| is_layer_norm(name)) {
        tensor.restore = Some(Restore::Shift);
    }
    Ok(())
}

/// The last norm has no offset.
fn spread(name: &str, shape: &[usize]) -> Option<Spread> {
    (name == "model.norm.weight").then(|| logit_norm(shape[0]))
}

fn tiny_muse_glimmer() -> Value {
    let changes = json!({
        "model_type": "muse_glimmer", "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64,
        "sliding_window": 72, "qk_scale_factor": 2, "output_multiplier": 0.8,
    });
    changed(llama::tiny_llama(), changes)
}

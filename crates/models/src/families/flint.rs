//! Flint: Qwen3 with experts under a sigmoid router, a shared expert, and a sink for each head. Its full layers have
//! no positions.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Plan, Score};

use crate::Error;
use crate::blocks::experts::{COUNT_KEYS, layer_numbers, sparse_layers};
use crate::blocks::{AttentionParts, Decoder, ExpertParts, Shared, windows};
use crate::settings::Settings;

const DEFAULTS: [(&str, usize); 8] = [
    ("intermediate_size", 6144),
    ("max_position_embeddings", 262_144),
    ("num_key_value_heads", 4),
    ("head_dim", 128),
    ("sliding_window", 513),
    ("num_experts_per_tok", 6),
    ("moe_intermediate_size", 512),
    ("shared_expert_intermediate_size", 1024),
];
const DEFAULT_EXPERTS: usize = 256;
const DEFAULT_DENSE_LAYERS: [usize; 2] = [0, 1];

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    settings.require_neutral("attention_sink", |value| value == true)?;
    settings.require_neutral("softmax_type", |value| value == "learnable")?;
    settings.require_neutral("router_expert_bias", |value| value == false)?;
    let experts = ExpertParts {
        normalize: settings.flag("norm_topk_prob")?.unwrap_or(true),
        shared: Some(Shared::read(&settings, false)?),
        ..ExpertParts::read(
            &settings,
            DEFAULT_EXPERTS,
            ["num_experts_per_tok", "moe_intermediate_size"],
            Score::Sigmoid,
        )?
    };

    let mut decoder = Decoder::new(checkpoint, &settings.clone().without(&COUNT_KEYS))?;
    // Transformers can also save the sinks under its own name for them.
    let sinks = Some(if decoder.stores("model.layers.0.self_attn.sinks") { "sinks" } else { "softmax_offset" });
    let bias = settings.is_on("attention_bias")?;
    let attention =
        AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, sinks, ..Default::default() };
    let windows = windows::flint(&settings, decoder.layers())?;
    require_unrotated_full_layers(&settings, &windows)?;
    let sparse = sparse_layers(&settings, decoder.layers(), &DEFAULT_DENSE_LAYERS)?;
    for (layer, window) in windows.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, without_positions: window.is_none(), ..attention })?;
        if sparse[layer] { decoder.experts(layer, &experts) } else { decoder.mlp(layer, false) }?;
        // It counts only under `router_expert_bias`.
        decoder.leave_out(&format!("model.layers.{layer}.mlp.gate.expert_bias"));
    }
    decoder.finish()
}

/// Flint's own engines go by this list and transformers by the layers' types, so the two must agree.
fn require_unrotated_full_layers(settings: &Settings, windows: &[Option<usize>]) -> Result<(), Error> {
    const KEY: &str = "no_rope_layer_indices";
    match layer_numbers(settings, KEY)? {
        Some(stated)
            if windows.iter().enumerate().any(|(layer, window)| window.is_none() != stated.contains(&layer)) =>
        {
            Err(settings.invalid(KEY, "the numbers of the \"full_attention\" layers"))
        }
        _ => Ok(()),
    }
}

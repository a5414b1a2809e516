//! Qwen3.5, 3.6 and 3.8: most layers are gated delta layers, and the others attend, with a gate on each head and only a
//! part of it rotated. Their models with experts have them in every layer, beside a shared one with a gate.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Plan, Score};

use crate::Error;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Decoder, DeltaParts, ExpertParts, PredictionParts, Shared, Style, rope, windows};
use crate::settings::Settings;

const DEFAULTS: [(&str, usize); 9] = [
    ("max_position_embeddings", 32_768),
    ("num_key_value_heads", 4),
    ("head_dim", 256),
    ("full_attention_interval", 4),
    ("linear_conv_kernel_dim", 4),
    ("linear_key_head_dim", 128),
    ("linear_value_head_dim", 128),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 32),
];

/// Before those of the dense models.
const EXPERT_DEFAULTS: [(&str, usize); 4] = [
    ("num_key_value_heads", 2),
    ("num_experts_per_tok", 8),
    ("moe_intermediate_size", 512),
    ("shared_expert_intermediate_size", 512),
];
const DEFAULT_EXPERTS: usize = 256;

const STYLE: Style = Style { norm_offset: 1.0, rotations: rope::partial, ..Style::LLAMA };

const PREDICTION: PredictionParts<'_> = PredictionParts {
    layer: "mtp.layers.0.",
    embedding_norm: "mtp.pre_fc_norm_embedding",
    hidden_norm: "mtp.pre_fc_norm_hidden",
    join: "mtp.fc",
    output_norm: "mtp.norm",
};

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    layers(checkpoint, Settings::new(checkpoint.config()), None)
}

pub(super) fn with_experts(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&EXPERT_DEFAULTS);
    settings.require_neutral("norm_topk_prob", |value| value == true)?;
    settings.require_neutral("decoder_sparse_step", |value| value == 1)?;
    settings.require_neutral("mlp_only_layers", |value| value.as_array().is_some_and(Vec::is_empty))?;
    let experts = ExpertParts {
        shared: Some(Shared::read(&settings, true)?),
        ..ExpertParts::read(
            &settings,
            DEFAULT_EXPERTS,
            ["num_experts_per_tok", "moe_intermediate_size"],
            Score::Softmax,
        )?
    };
    layers(checkpoint, settings.without(&COUNT_KEYS), Some(experts))
}

fn layers(checkpoint: &Checkpoint, settings: Settings, experts: Option<ExpertParts>) -> Result<Plan, Error> {
    let settings = settings.with_defaults(&DEFAULTS);
    settings.require_neutral("attn_output_gate", |value| value == true)?;
    settings.require_neutral("output_gate_type", |value| value == "swish" || value == "silu")?;
    let (delta, bias) = (DeltaParts::read(&settings)?, settings.is_on("attention_bias")?);
    let attention =
        AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, gated: true, ..Default::default() };

    let mut decoder = Decoder::styled(checkpoint, &settings, STYLE)?;
    decoder.leave_out("mtp.");
    let full = windows::full_layers(&settings, decoder.layers(), "linear_attention", "full_attention_interval")?;
    let add_layer = |decoder: &mut Decoder<'_>, layer, attends| {
        if attends { decoder.attention(layer, attention) } else { decoder.delta(layer, delta) }?;
        match &experts {
            Some(experts) => decoder.experts(layer, experts),
            None => decoder.mlp(layer, false),
        }
    };
    for (layer, attends) in full.into_iter().enumerate() {
        add_layer(&mut decoder, layer, attends)?;
    }
    decoder.finish_predicting(&PREDICTION, |decoder, layer| add_layer(decoder, layer, true))
}

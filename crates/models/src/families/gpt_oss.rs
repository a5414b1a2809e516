//! gpt-oss: sliding and full layers in turn, with a sink for each head, and experts with biases and a clamped gate.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Activation, Plan, Score};
use serde_json::json;

use crate::Error;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Decoder, ExpertParts, Style, windows};
use crate::settings::Settings;

const DEFAULTS: [(&str, usize); 7] = [
    ("max_position_embeddings", 131_072),
    ("num_key_value_heads", 8),
    ("head_dim", 64),
    ("rope_theta", 150_000),
    ("sliding_window", 128),
    ("sliding_window_pattern", 2),
    ("num_experts_per_tok", 4),
];
const DEFAULT_EXPERTS: usize = 128;

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let settings = Settings::new(checkpoint.config())
        .with_defaults(&DEFAULTS)
        .with_default("rms_norm_eps", 1e-5)
        .or_else("rope_parameters", yarn);
    let activation = Activation::Clamped {
        slope: settings.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: settings.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
        shift: 1.0,
    };
    let bias = settings.flag("attention_bias")?.unwrap_or(true);
    let attention = AttentionParts { input_bias: bias, output_bias: bias, sinks: Some("sinks"), ..Default::default() };
    let experts = ExpertParts {
        biased: true,
        router: "mlp.router",
        ..ExpertParts::read(&settings, DEFAULT_EXPERTS, ["num_experts_per_tok", "intermediate_size"], Score::Softmax)?
    };

    let style = Style { activation, ..Style::LLAMA };
    let mut decoder = Decoder::styled(checkpoint, &settings.clone().without(&COUNT_KEYS), style)?;
    for (layer, window) in windows::gemma(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, ..attention })?;
        decoder.experts(layer, &experts)?;
    }
    decoder.finish()
}

//! Qwen3 with experts: the attention of Qwen3, and a softmax router.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Plan, Score};

use crate::Error;
use crate::blocks::experts::{COUNT_KEYS, sparse_layers};
use crate::blocks::{AttentionParts, Decoder, ExpertParts, windows};
use crate::settings::Settings;

const DEFAULTS: [(&str, usize); 6] = [
    ("intermediate_size", 6144),
    ("max_position_embeddings", 32_768),
    ("num_key_value_heads", 4),
    ("sliding_window", 4096),
    ("num_experts_per_tok", 8),
    ("moe_intermediate_size", 768),
];
const DEFAULT_EXPERTS: usize = 128;

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    let bias = settings.is_on("attention_bias")?;
    let attention = AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, ..Default::default() };
    let experts = ExpertParts {
        normalize: settings.is_on("norm_topk_prob")?,
        ..ExpertParts::read(
            &settings,
            DEFAULT_EXPERTS,
            ["num_experts_per_tok", "moe_intermediate_size"],
            Score::Softmax,
        )?
    };

    let mut decoder = Decoder::new(checkpoint, &settings.clone().without(&COUNT_KEYS))?;
    let sparse = sparse_layers(&settings, decoder.layers(), &[])?;
    for (layer, window) in windows::qwen_moe(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, ..attention })?;
        if sparse[layer] { decoder.experts(layer, &experts) } else { decoder.mlp(layer, false) }?;
    }
    decoder.finish()
}

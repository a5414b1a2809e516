//! Gemma 3: most layers slide, with a rotation of their own, and what attention and the MLP add is normalized too.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Activation, Plan};

use crate::Error;
use crate::blocks::{AttentionParts, Decoder, Style, rope, windows};
use crate::settings::Settings;

/// Published multimodal configs leave out whatever equals these.
const DEFAULTS: [(&str, usize); 11] = [
    ("vocab_size", 262_208),
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("num_hidden_layers", 26),
    ("num_attention_heads", 8),
    ("num_key_value_heads", 4),
    ("head_dim", 256),
    ("max_position_embeddings", 131_072),
    ("query_pre_attn_scalar", 256),
    ("sliding_window", 4096),
    ("sliding_window_pattern", 6),
];

const STYLE: Style = Style {
    activation: Activation::Gelu,
    norm_offset: 1.0,
    post_norms: true,
    scaled_embedding: true,
    rotations: rope::by_layer_type,
};

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    let (bias, scalar) =
        (settings.is_on("attention_bias")?, Some(settings.required_positive("query_pre_attn_scalar")?));
    let parts = AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, scalar, ..Default::default() };

    let rest = settings.clone().without(&["final_logit_softcapping"]);
    let mut decoder = Decoder::styled(checkpoint, &rest, STYLE)?;
    for (layer, window) in windows::gemma(&settings, decoder.layers())?.into_iter().enumerate() {
        decoder.attention(layer, AttentionParts { window, ..parts })?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish_capped(&settings)
}

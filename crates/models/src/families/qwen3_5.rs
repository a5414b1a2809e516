//! Dense Qwen3.5, 3.6 and 3.8: most layers are gated delta layers, and the others attend, with a gate on each head and
//! only a part of it rotated.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;

use crate::Error;
use crate::blocks::{AttentionParts, Decoder, DeltaParts, Style, rope, windows};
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

const STYLE: Style = Style { norm_offset: 1.0, rotations: rope::partial, ..Style::LLAMA };

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    settings.require_neutral("attn_output_gate", |value| value == true)?;
    settings.require_neutral("output_gate_type", |value| value == "swish" || value == "silu")?;
    let (delta, bias) = (DeltaParts::read(&settings)?, settings.is_on("attention_bias")?);
    let attention =
        AttentionParts { input_bias: bias, output_bias: bias, head_norms: true, gated: true, ..Default::default() };

    let mut decoder = Decoder::styled(checkpoint, &settings, STYLE)?;
    // The head that predicts further tokens plays no part in the next one.
    decoder.leave_out("mtp.");
    let full = windows::full_layers(&settings, decoder.layers(), "linear_attention", "full_attention_interval")?;
    for (layer, attends) in full.into_iter().enumerate() {
        if attends { decoder.attention(layer, attention) } else { decoder.delta(layer, delta) }?;
        decoder.mlp(layer, false)?;
    }
    decoder.finish()
}

//! DeepSeek-V4: compressed attention and experts between hyper-connections. The first layers' experts follow from the
//! token alone.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Activation, Plan, Score, Write};

use crate::Error;
use crate::blocks::{Choice, CompressedParts, Compression, Decoder, ExpertParts, Strands, Style, rope};
use crate::settings::Settings;

const DEFAULTS: [(&str, usize); 16] = [
    ("moe_intermediate_size", 2048),
    ("n_shared_experts", 1),
    ("num_experts_per_tok", 6),
    ("num_hash_layers", 3),
    ("swiglu_limit", 10),
    ("head_dim", 512),
    ("q_lora_rank", 1024),
    ("sliding_window", 128),
    ("o_groups", 8),
    ("o_lora_rank", 1024),
    ("index_topk", 512),
    ("index_head_dim", 128),
    ("index_n_heads", 64),
    ("hc_mult", 4),
    ("hc_sinkhorn_iters", 20),
    ("max_position_embeddings", 1 << 20),
];
const SCORES: [(&str, Score); 2] = [("sqrtsoftplus", Score::SqrtSoftplus), ("sigmoid", Score::Sigmoid)];

pub(super) fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings =
        Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_default("routed_scaling_factor", 1.5);
    refuse_variants(&settings)?;
    let (attention, experts) = (CompressedParts::read(&settings)?, ExpertParts::corrected(&settings, &SCORES)?);
    let limit = settings.required_positive("swiglu_limit")? as f32;
    let activation = Activation::Clamped { slope: 1.0, limit, shift: 0.0 };
    let style = Style { activation, rotations: rope::main_and_compressed, ..Style::LLAMA };

    let mut decoder = Decoder::latent(checkpoint, &settings, style, attention.rotated)?;
    // The head that predicts further tokens plays no part in the next one.
    decoder.leave_out("mtp.");
    let (layers, mut strands) = (decoder.layers(), Strands::spread(&mut decoder, &settings)?);
    let hashed = settings.required_count("num_hash_layers", 0..=u32::MAX as usize)?;
    let by_token = settings.either("mlp_layer_types", layers, ["hash_moe", "moe"])?;
    for (layer, kind) in Compression::of_layers(&settings, layers)?.into_iter().enumerate() {
        let by_token = by_token.as_ref().map_or(layer < hashed, |by_token| by_token[layer]);
        let choice = if by_token { Choice::ByToken } else { Choice::Corrected };
        strands.around(&mut decoder, &format!("model.layers.{layer}.attn_hc."), |decoder| {
            decoder.compressed_attention(layer, &attention, kind)
        })?;
        strands.around(&mut decoder, &format!("model.layers.{layer}.ffn_hc."), |decoder| {
            decoder.corrected_experts(layer, &experts, choice, Write::Store)
        })?;
    }
    strands.finish(&mut decoder, "model.hc_head.hc_")?;
    decoder.finish()
}

fn refuse_variants(settings: &Settings) -> Result<(), Error> {
    for key in ["attention_bias", "mlp_bias"] {
        settings.require_neutral(key, |value| value == false)?;
    }
    for key in ["num_key_value_heads", "n_shared_experts"] {
        settings.require_neutral(key, |value| value == 1)?;
    }
    settings.require_neutral("norm_topk_prob", |value| value == true)
}

//! Nomic's BERT: RoPE in place of learned positions, a gated MLP, and no biases but those of its norms.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Change, EmbedKey, Op};
use serde_json::{Value, json};

use super::Encoder;
use super::builder::{Builder, Gating, MAX_POSITIONS, MAX_SIZE, MAX_TOKEN_TYPES, SIZE_KEYS, adjust};
use crate::Error;
use crate::blocks::rope::{self, RopeTables};
use crate::settings::Settings;

pub(super) const MODEL_TYPE: &str = "nomic_bert";

/// Each key of transformers, the one that Nomic's own code has for it, and the default.
const KEYS: [(&str, &str, f64); 7] = [
    ("hidden_size", "n_embd", 768.0),
    ("num_attention_heads", "n_head", 12.0),
    ("num_hidden_layers", "n_layer", 12.0),
    ("intermediate_size", "n_inner", 3072.0),
    ("layer_norm_eps", "layer_norm_epsilon", 1e-12),
    ("max_position_embeddings", "max_trained_positions", 2048.0),
    ("rope_theta", "rotary_emb_base", 1000.0),
];

/// With these Nomic's own code builds other models, such as its mixture of experts.
const OFF: [&str; 10] = [
    "causal",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "moe_every_n_layers",
    "parallel_block",
    "prenorm",
    "qkv_proj_bias",
    "rotary_emb_interleaved",
    "rotary_emb_scale_base",
    "use_rms_norm",
];

pub(super) fn encoder(checkpoint: &Checkpoint, classifies: bool) -> Result<Encoder, Error> {
    let mut settings = Settings::new(checkpoint.config()).with_default("hidden_act", "silu");
    for (key, own, default) in KEYS {
        let value = settings.get(own).cloned().unwrap_or(default.into());
        settings = settings.or_else(key, value);
    }
    OFF.iter().try_for_each(|key| settings.require_neutral(key, |value| value == false || value == 0))?;
    settings.require_neutral("rotary_emb_fraction", |share| share == 1.0)?;
    settings.require_neutral("activation_function", |name| name == "swiglu")?;
    settings.require_neutral("architectures", |_| !classifies)?;

    let mut nomic = Builder::new(checkpoint, &settings, SIZE_KEYS, settings.required_positive("layer_norm_eps")?)?;
    let RopeTables { full: rope, context, .. } = rope_table(&settings, nomic.rotated_head_size(&settings)?)?;
    let (gating, prefix) = (Gating::read(&settings, "hidden_act")?, nomic.prefix(&["nomic_bert.", "bert."]));

    // Nomic's own code rounds the vocabulary up, and its first configs do not.
    let multiple = settings.count("pad_vocab_size_multiple", 1..=MAX_SIZE)?.unwrap_or(1);
    let tokens = settings.required_count("vocab_size", 1..=MAX_SIZE)?.next_multiple_of(multiple);
    let token_types = settings.count("type_vocab_size", 1..=MAX_TOKEN_TYPES)?.unwrap_or(2);
    nomic.embed(&format!("{prefix}embeddings.word_embeddings"), EmbedKey::Token, tokens)?;
    nomic.embed(&format!("{prefix}embeddings.token_type_embeddings"), EmbedKey::TokenType, token_types)?;
    let norm = nomic.norm(&format!("{prefix}emb_ln"), true)?;
    nomic.plan.trunk.push(norm);

    let Builder { width, hidden, addend, projected, inner, .. } = nomic;
    let shape = [nomic.plan[inner].width, width];
    for layer in 0..nomic.layers {
        let name = |part| format!("{prefix}encoder.layers.{layer}.{part}");
        let mut ops = vec![
            nomic.linear(&[name("attn.Wqkv")], false, hidden, projected)?,
            adjust(projected, Change::Rotate(0..2 * width, rope.clone())),
            Op::AttendBidirectional(nomic.attention()),
            nomic.linear(&[name("attn.out_proj")], false, addend, hidden)?,
            nomic.norm(&name("norm1"), true)?,
        ];
        let pair = [nomic.load(&name("mlp.fc12"), shape, false)?, nomic.load(&name("mlp.fc11"), shape, false)?];
        ops.extend(nomic.gated(pair, gating, hidden));
        ops.extend([nomic.linear(&[name("mlp.fc2")], false, inner, hidden)?, nomic.norm(&name("norm2"), true)?]);
        nomic.plan.trunk.start_layer();
        nomic.plan.trunk.extend(ops);
    }
    Ok(Encoder::of(nomic.finish(&["cls.", &format!("{prefix}pooler.")], context)?))
}

/// Dynamic scaling starts past the trained positions, so a model that has it ends there. Others reach `n_positions`.
fn rope_table(settings: &Settings, head_size: usize) -> Result<RopeTables, Error> {
    let mut scaling = rope::parameters(settings)?;
    let is_dynamic = ["rope_type", "type"].iter().any(|key| scaling.get(key) == Some(&json!("dynamic")));
    if is_dynamic {
        scaling = scaling.without(&["rope_type", "type", "factor"]);
    }
    let tables = rope::read(settings, &scaling, head_size, ("rope_theta", 1000.0))?;
    let is_scaled = is_dynamic || settings.get("rotary_scaling_factor").is_some_and(Value::is_number);
    let reach = settings.count("n_positions", 1..=MAX_POSITIONS)?.filter(|_| !is_scaled);
    Ok(RopeTables { context: reach.unwrap_or(tables.context).min(MAX_POSITIONS), ..tables })
}

//! ModernBERT: layer norms before its blocks, a gated MLP, and mostly sliding layers, with a RoPE table of their own.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{BidirectionalAttention, Change, EmbedKey, Op};

use super::builder::{Builder, Gating, Linear, MAX_POSITIONS, MAX_SIZE, SIZE_KEYS, activation, adjust};
use super::readout::Layers;
use super::{Encoder, Pooling};
use crate::Error;
use crate::blocks::rope::{self, DEFAULT_THETA, RopeTables};
use crate::settings::Settings;
use crate::views::slice;

pub(super) const MODEL_TYPE: &str = "modernbert";

const DEFAULTS: [(&str, usize); 8] = [
    ("vocab_size", 50_368),
    ("hidden_size", 768),
    ("intermediate_size", 1152),
    ("num_hidden_layers", 22),
    ("num_attention_heads", 12),
    ("max_position_embeddings", 8192),
    ("local_attention", 128),
    ("global_attn_every_n_layers", 3),
];
const GLOBAL_THETA: f64 = 160_000.0;

pub(super) fn encoder(checkpoint: &Checkpoint, classifies: bool) -> Result<Encoder, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    settings.require_neutral("is_causal", |flag| flag == false)?;
    let mut modern = Builder::new(checkpoint, &settings, SIZE_KEYS, settings.positive("norm_eps")?.unwrap_or(1e-5))?;
    let RopeTables { full, sliding, context } = rope_tables(&settings, modern.rotated_head_size(&settings)?)?;
    let (gating, prefix) = (Gating::read(&settings, "hidden_activation")?, modern.prefix(&["model."]));
    let [attention_bias, mlp_bias, norm_bias] =
        [settings.is_on("attention_bias")?, settings.is_on("mlp_bias")?, settings.is_on("norm_bias")?];

    let tokens = settings.required_count("vocab_size", 1..=MAX_SIZE)?;
    modern.embed(&format!("{prefix}embeddings.tok_embeddings"), EmbedKey::Token, tokens)?;
    let norm = modern.norm(&format!("{prefix}embeddings.norm"), norm_bias)?;
    modern.plan.trunk.push(norm);

    let Builder { width, hidden, addend, projected, inner, .. } = modern;
    let normed = |change| [Op::Join { inputs: vec![hidden], output: addend }, adjust(addend, change)];
    for (layer, radius) in radii(&settings, modern.layers)?.into_iter().enumerate() {
        let name = |part| format!("{prefix}layers.{layer}.{part}");
        let mut ops = Vec::new();
        // The first layer reads what the embedding's norm made.
        if layer > 0 {
            ops.extend(normed(modern.layer_norm(&name("attn_norm"), norm_bias)?));
        }
        let rope = sliding.as_ref().filter(|_| radius.is_some()).unwrap_or(&full);
        ops.extend([
            modern.linear(&[name("attn.Wqkv")], attention_bias, if layer > 0 { addend } else { hidden }, projected)?,
            adjust(projected, Change::Rotate(0..2 * width, rope.clone())),
            Op::AttendBidirectional(BidirectionalAttention { radius, ..modern.attention() }),
            modern.linear(&[name("attn.Wo")], attention_bias, addend, hidden)?,
        ]);
        ops.extend(normed(modern.layer_norm(&name("mlp_norm"), norm_bias)?));
        let both = modern.load(&name("mlp.Wi"), [2 * modern.plan[inner].width, width], mlp_bias)?;
        ops.extend(modern.gated(halves(&both), gating, addend));
        ops.push(modern.linear(&[name("mlp.Wo")], mlp_bias, inner, hidden)?);
        modern.plan.trunk.start_layer();
        modern.plan.trunk.extend(ops);
    }
    let norm = modern.norm(&format!("{prefix}final_norm"), norm_bias)?;
    modern.plan.trunk.push(norm);

    let mut layers = Layers::default();
    if classifies {
        layers.push_linear(modern.load("head.dense", [width; 2], settings.is_on("classifier_bias")?)?);
        layers.push_change(Change::Activate(activation(&settings, "classifier_activation")?));
        layers.push_change(modern.layer_norm("head.norm", norm_bias)?);
        layers.push_linear(modern.load("classifier", [1, width], true)?);
    }
    let plan = modern.finish(&["head.", "decoder.", "classifier."], context.min(MAX_POSITIONS))?;
    Ok(Encoder { layers, ..Encoder::of(plan) })
}

/// What its classifier reads.
pub(super) fn classifier_pooling(settings: &Settings) -> Result<Pooling, Error> {
    match settings.text("classifier_pooling")? {
        None | Some("cls") => Ok(Pooling::First),
        Some("mean") => Ok(Pooling::Mean),
        Some(_) => Err(settings.unknown("classifier_pooling")),
    }
}

/// A local theta of `null` is the global one.
fn rope_tables(settings: &Settings, head_size: usize) -> Result<RopeTables, Error> {
    settings.require_neutral("rope_scaling", |_| false)?;
    let global = settings.positive("global_rope_theta")?.unwrap_or(GLOBAL_THETA);
    let settings = settings.clone().with_default("local_rope_theta", DEFAULT_THETA);
    rope::by_layer_type(&settings, head_size, [("global_rope_theta", global), ("local_rope_theta", global)])
}

/// All layers slide but the first of every so many, unless `layer_types` says otherwise.
fn radii(settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>, Error> {
    let radius = settings.required_count("local_attention", 1..=u32::MAX as usize)? / 2;
    let slides = match settings.either("layer_types", layers, ["sliding_attention", "full_attention"])? {
        Some(stated) => stated,
        None => {
            let period = settings.required_count("global_attn_every_n_layers", 1..=u32::MAX as usize)?;
            (0..layers).map(|layer| !layer.is_multiple_of(period)).collect()
        }
    };
    Ok(slides.into_iter().map(|slides| slides.then_some(radius)).collect())
}

fn halves((matrix, bias): &Linear) -> [Linear; 2] {
    let middle = matrix.rows / 2;
    [0..middle, middle..matrix.rows]
        .map(|rows| (slice(matrix, rows.clone()), bias.as_ref().map(|bias| bias[rows].into())))
}

//! Granite 3 and 4: a Llama with four multipliers. Some models have experts, and in Granite 4's hybrids most layers are
//! Mamba2 and the others have no positions.

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Stored};
use dalsegno_plan::{MAX_EXPERTS, Plan, Score};
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::dimensions::{MAX_HEADS, MAX_MLP_WIDTH};
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Decoder, ExpertParts, MambaKeys, MambaParts, Shared, Style, rope};
use crate::import::gguf::{Gguf, Renames, mamba};
use crate::import::respell;
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("granite", dense), ("granitemoehybrid", hybrid)],
    safetensors: from_safetensors,
    gguf: &[("granite", from_gguf), ("granitemoe", from_gguf), ("granitehybrid", from_gguf)],
    shapes: &[("tiny-granite", tiny_granite)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 5] = [
    ("max_position_embeddings", 2048),
    ("embedding_multiplier", 1),
    ("residual_multiplier", 1),
    ("attention_multiplier", 1),
    ("logits_scaling", 1),
];

const HYBRID_DEFAULTS: [(&str, usize); 7] = [
    ("num_experts_per_tok", 2),
    ("shared_intermediate_size", 1024),
    ("mamba_n_heads", 128),
    ("mamba_n_groups", 1),
    ("mamba_d_state", 256),
    ("mamba_d_conv", 4),
    ("mamba_expand", 2),
];
const DEFAULT_EXPERTS: usize = 8;

const MAMBA_KEYS: MambaKeys = MambaKeys {
    heads: "mamba_n_heads",
    head_size: "mamba_d_head",
    groups: "mamba_n_groups",
    state_size: "mamba_d_state",
    taps: "mamba_d_conv",
    bias: "mamba_proj_bias",
    convolution_bias: "mamba_conv_bias",
};

fn dense(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    let (mut decoder, attention) = start(checkpoint, &settings, Style::LLAMA)?;
    for layer in &decoder.layers() {
        decoder.attention(layer, attention)?;
        decoder.mlp(layer, settings.is_on("mlp_bias")?)?;
    }
    decoder.finish()
}

fn hybrid(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_defaults(&HYBRID_DEFAULTS);
    settings.require_neutral("normalization_function", |name| name == "rmsnorm")?;
    settings.require_neutral("position_embedding_type", |kind| kind == "rope" || kind == "nope")?;
    let rotates = settings.text("position_embedding_type")? == Some("rope");
    let style = Style { rope: if rotates { rope::whole } else { rope::none }, ..Style::LLAMA };
    let (mut decoder, attention) = start(checkpoint, &settings.clone().without(&COUNT_KEYS), style)?;

    let layers = decoder.layers();
    let attends =
        settings.list("layer_types", layers.len(), "of \"attention\" or \"mamba\"", |kind| match kind.as_str()? {
            "attention" | "full_attention" => Some(true),
            "mamba" | "linear_attention" => Some(false),
            _ => None,
        })?;
    let attends = attends.ok_or_else(|| settings.missing("layer_types"))?;
    let mamba = attends.contains(&false).then(|| mamba_parts(&settings, decoder.size.width)).transpose()?;
    let width = settings.required_count("shared_intermediate_size", 0..=MAX_MLP_WIDTH)?;
    let experts = experts(&settings, width)?;
    for (layer, attends) in layers.iter().zip(attends) {
        match mamba.filter(|_| !attends) {
            Some(mamba) => decoder.mamba(layer, &mamba),
            None => decoder.attention(layer, attention),
        }?;
        match &experts {
            Some(experts) => decoder.experts(layer, experts),
            None => decoder.mlp_of_width(layer, width, false),
        }?;
    }
    decoder.finish()
}

/// Applies the multipliers. That of what each block adds costs nothing if the whole residual is divided by it instead,
/// since only norms read the residual, and a norm's epsilon can make up for a factor.
fn start<'a>(
    checkpoint: &'a Checkpoint,
    settings: &Settings,
    style: Style,
) -> Result<(Decoder<'a>, AttentionParts), Error> {
    let mut decoder = Decoder::styled(checkpoint, &settings.clone().without(&["attention_multiplier"]), style)?;
    let residual = settings.required_positive("residual_multiplier")?;
    decoder.scale_embedding((settings.required_positive("embedding_multiplier")? / residual) as f32);
    decoder.epsilon = (f64::from(decoder.epsilon) / (residual * residual)) as f32;
    decoder.logit_scale = Some(settings.required_positive("logits_scaling")?.recip() as f32);

    let (bias, scale) = (settings.is_on("attention_bias")?, settings.required_positive("attention_multiplier")?);
    let scalar = Some((scale * scale).recip());
    Ok((decoder, AttentionParts { input_bias: bias, output_bias: bias, scalar, ..Default::default() }))
}

fn mamba_parts(settings: &Settings, width: usize) -> Result<MambaParts, Error> {
    let inner = width * settings.required_count("mamba_expand", 1..=MAX_HEADS)?;
    let head_size = inner / settings.required_count(MAMBA_KEYS.heads, 1..=MAX_HEADS)?;
    let is_auto = settings.get(MAMBA_KEYS.head_size).is_some_and(|size| size == "auto");
    let settings = if is_auto { settings.clone().without(&[MAMBA_KEYS.head_size]) } else { settings.clone() };
    let epsilon = settings.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32;
    MambaParts::read(&settings.with_default(MAMBA_KEYS.head_size, head_size), &MAMBA_KEYS, epsilon)
}

/// With experts, the MLP of this width is the shared one.
fn experts(settings: &Settings, width: usize) -> Result<Option<ExpertParts>, Error> {
    if settings.count("num_local_experts", 0..=MAX_EXPERTS)? == Some(0) {
        return Ok(None);
    }
    let shared = (width > 0).then_some(Shared { name: "mlp.shared_expert", width, gated: false });
    Ok(Some(ExpertParts {
        shared,
        ..ExpertParts::read(settings, DEFAULT_EXPERTS, "intermediate_size", Score::Softmax)?
    }))
}

fn from_safetensors(stored: &mut Stored) -> Result<(), FileError> {
    let is_dense = stored.config.get("num_local_experts").is_some_and(|count| count == 0);
    let names = [
        (".shared_mlp.", if is_dense { ".mlp." } else { ".mlp.shared_expert." }),
        (".block_sparse_moe.input_linear.", ".mlp.experts.gate_up_proj."),
        (".block_sparse_moe.output_linear.", ".mlp.experts.down_proj."),
        (".block_sparse_moe.router.layer.", ".mlp.gate."),
        (".block_sparse_moe.router.", ".mlp.gate."),
        (".block_sparse_moe.", ".mlp."),
        (".output_linear.", ".down_proj."),
    ];
    respell(stored, &names)?;
    stored.rewrite(|name, tensor| {
        let halves = tensor.shape.first().and_then(|rows| tensor.split(rows / 2));
        match name.strip_suffix("input_linear.weight").zip(halves) {
            Some((mlp, [gate, up])) => {
                vec![(format!("{mlp}gate_proj.weight"), gate), (format!("{mlp}up_proj.weight"), up)]
            }
            None => vec![(name, tensor)],
        }
    })
}

const GGUF_KEYS: Renames = &[
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

/// All three architectures are special cases of the hybrid.
fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "granitemoehybrid");
    file.carry(GGUF_KEYS);
    file.read_mamba(&MAMBA_KEYS);
    file.set("layer_types", file.layer_kinds(&[("ssm_in", "mamba")], "attention"));
    // llama.cpp has borrowed this key as its switch.
    let rotates = file.metadata.flag(&format!("{}.rope.scaling.finetuned", file.architecture)).unwrap_or(true);
    file.set("position_embedding_type", if rotates { "rope" } else { "nope" });
    file.set_default("num_local_experts", 0);
    let width = file.rows("blk.0.ffn_up_shexp.weight").or(file.rows("blk.0.ffn_up.weight"));
    file.set("shared_intermediate_size", width.unwrap_or(0));
    file.deinterleave_queries_and_keys();
    file.rename_tensors(mamba::NAMES)
}

fn tiny_granite() -> Value {
    let changes = json!({
        "model_type": "granitemoehybrid", "intermediate_size": 256, "num_key_value_heads": 2,
        "layer_types": ["mamba", "attention"], "mamba_expand": 1, "mamba_n_heads": 4, "mamba_d_state": 32,
        "num_local_experts": 4, "shared_intermediate_size": 256, "embedding_multiplier": 0.75,
        "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 1.25,
    });
    changed(llama::tiny_llama(), changes)
}

//! Phi-3 and Phi-4: a Llama with fused matrices, and in some models LongRoPE over a part of each head.

use dalsegno_checkpoint::{Checkpoint, Config, Error as FileError};
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::{Family, llama};
use crate::Error;
use crate::blocks::rope::{self, DEFAULT_THETA, ORIGINAL_CONTEXT, RopeTables, SHARE};
use crate::blocks::{AttentionParts, Decoder, MAX_CONTEXT, Style, windows};
use crate::import::gguf::{Gguf, Renames};
use crate::settings::{Settings, positive};
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("phi3", plan)],
    gguf: &[("phi3", from_gguf)],
    within,
    shapes: &[("tiny-phi3", tiny_phi3)],
    style: STYLE,
    ..Family::PLAIN
};

const DEFAULT_CONTEXT: usize = 4096;
const DEFAULTS: [(&str, usize); 2] =
    [("max_position_embeddings", DEFAULT_CONTEXT), (ORIGINAL_CONTEXT, DEFAULT_CONTEXT)];
/// Our own key, which says that no sequence will pass the original context.
const STAYS_SHORT: &str = "within_original_context";
const STYLE: Style = Style { fused: true, rope: rope_tables, ..Style::LLAMA };

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS).with_default("rms_norm_eps", 1e-5);
    let parts = AttentionParts { window: windows::size(&settings)?, ..Default::default() };

    let mut decoder = Decoder::styled(checkpoint, &settings, STYLE)?;
    for layer in &decoder.layers() {
        decoder.attention(layer, parts)?;
        decoder.mlp(layer, false)?;
    }
    let mut plan = decoder.finish()?;
    if settings.is_on(STAYS_SHORT)? {
        plan.context = plan.context.min(settings.required_count(ORIGINAL_CONTEXT, 2..=MAX_CONTEXT)?);
    }
    Ok(plan)
}

fn within(config: &mut Config, context: usize) {
    if context as u64 <= config.get(ORIGINAL_CONTEXT).and_then(Value::as_u64).unwrap_or(DEFAULT_CONTEXT as u64) {
        config.insert(STAYS_SHORT.into(), true.into());
    }
}

/// LongRoPE has one set of divisors for sequences within the original context, and one for longer ones. Transformers
/// changes sets as a sequence grows, which would void its KV cache. So we take the set that suits the context in use.
fn rope_tables(model: &Settings, head_size: usize) -> Result<RopeTables, Error> {
    let scaling = rope::parameters(model)?;
    let kind = scaling.text("rope_type")?.or(scaling.text("type")?);
    // Early configs have the other two names.
    if !matches!(kind, Some("longrope" | "su" | "yarn")) {
        return rope::partial(model, head_size);
    }
    let rotated = rope::rotated_values(model, &scaling, head_size)?;
    let count = |key| model.required_count(key, 2..=MAX_CONTEXT).map(|count| count as f64);
    let (context, original) = (count("max_position_embeddings")?, count(ORIGINAL_CONTEXT)?);
    let key = if context > original && !model.is_on(STAYS_SHORT)? { "long_factor" } else { "short_factor" };
    let divisors =
        scaling.list(key, rotated / 2, "numbers above zero", positive)?.ok_or_else(|| scaling.missing(key))?;
    let factor = scaling.positive("factor")?.unwrap_or(context / original).max(1.0);
    let magnitude =
        scaling.positive("attention_factor")?.unwrap_or((1.0 + libm::log(factor) / libm::log(original)).sqrt());

    let plain = scaling
        .without(&["rope_type", "type", SHARE, "long_factor", "short_factor"])
        .with_default("frequency_divisors", divisors)
        .with_default("attn_factor", magnitude);
    rope::read(model, &plain, rotated, ("rope_theta", DEFAULT_THETA))
}

const GGUF_NAMES: Renames = &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.carry(&[("rope.scaling.original_context_length", ORIGINAL_CONTEXT)]);
    file.set("sliding_window", file.integer("attention.sliding_window").filter(|&window| window != 0));
    for (tensor, key) in [("rope_factors_long.weight", "long_factor"), ("rope_factors_short.weight", "short_factor")] {
        if let Some(divisors) = file.take_vector(tensor)?.filter(|divisors| !divisors.is_empty()) {
            file.rope().extend([(key.into(), divisors.into()), ("rope_type".into(), "longrope".into())]);
        }
    }
    file.rename_tensors(GGUF_NAMES)
}

fn tiny_phi3() -> Value {
    let divisors = Vec::from_iter(1..=24);
    let changes = json!({
        "model_type": "phi3", "intermediate_size": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "long_factor": divisors},
    });
    changed(llama::tiny_llama(), changes)
}

//! Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, whose delta layers have two input matrices in place of four.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;
use serde_json::{Value, json};

use super::Family;
use super::qwen3_5::{self, import};
use crate::Error;
use crate::settings::Settings;
use crate::synthetic::changed;

pub(super) const FAMILY: Family = Family {
    model_types: &[("qwen3_next", plan)],
    safetensors: import::from_safetensors,
    gguf: &[("qwen3next", import::next_from_gguf)],
    shapes: &[("tiny-qwen3-next", tiny_qwen3_next)],
    style: qwen3_5::STYLE,
    ..Family::PLAIN
};

/// Before those of Qwen3.5.
const DEFAULTS: [(&str, usize); 1] = [("num_experts_per_tok", 10)];
const DEFAULT_EXPERTS: usize = 512;

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    qwen3_5::sparse_layers(checkpoint, settings, DEFAULT_EXPERTS, true)
}

fn tiny_qwen3_next() -> Value {
    changed(qwen3_5::tiny_qwen3_5_moe(), json!({"model_type": "qwen3_next", "num_hidden_layers": 2, "num_experts": 4}))
}

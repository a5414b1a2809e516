//! The registry. A new family is a file here, a line below and a fixture from `tools/family_fixtures.py`.

mod deepseek_v4;
mod flint;
mod gemma3;
mod gemma4;
mod glm_moe_dsa;
mod gpt_oss;
mod llama;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::Plan;

use crate::Error;

type Family = fn(&Checkpoint) -> Result<Plan, Error>;

/// Each `model_type` and what plans it.
pub(crate) const FAMILIES: &[(&str, Family)] = &[
    ("deepseek_v4", deepseek_v4::plan),
    ("flint", flint::plan),
    ("gemma3", gemma3::plan),
    ("gemma3_text", gemma3::plan),
    ("gemma4", gemma4::plan),
    ("gemma4_text", gemma4::plan),
    ("gemma4_unified", gemma4::plan),
    ("gemma4_unified_text", gemma4::plan),
    ("glm_moe_dsa", glm_moe_dsa::plan),
    ("gpt_oss", gpt_oss::plan),
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("ministral", llama::mistral),
    ("qwen2", qwen2::plan),
    ("qwen3", qwen3::plan),
    ("qwen3_5", qwen3_5::plan),
    ("qwen3_5_moe", qwen3_5::with_experts),
    ("qwen3_5_moe_text", qwen3_5::with_experts),
    ("qwen3_5_text", qwen3_5::plan),
    ("qwen3_moe", qwen3_moe::plan),
];

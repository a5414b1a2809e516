//! Small seeded models that between them reach every path of the kernels.

use std::ops::Range;
use std::sync::Arc;

use dalsegno_checkpoint::{Checkpoint, weight_names};
use dalsegno_plan::{Encoding, Float, Matrix, Op, Plan, ReadError, RowSource, Rows};
use serde_json::{Value, json};

pub fn shape(name: &str, weights: &str) -> Plan {
    dalsegno_models::plan(&Checkpoint::shape(name, weights).unwrap()).unwrap()
}

pub fn llama(changes: Value, weights: &str) -> Plan {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 1003, "num_hidden_layers": 2, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 8192, "rope_theta": 10_000, "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    dalsegno_models::plan(&Checkpoint::synthetic(config, weights).unwrap()).unwrap()
}

/// Every family with every weight type.
pub fn families() -> Vec<(String, Plan)> {
    let shapes = ["tiny-llama", "tiny-qwen2", "tiny-qwen3"];
    let with = |weights: String| shapes.map(|name| (format!("{name} {weights}"), shape(name, &weights)));
    weight_names().into_iter().flat_map(with).collect()
}

/// Sizes that need padding, and settings that the families' shapes leave out.
pub fn odd() -> Vec<(String, Plan)> {
    let heads = |heads: usize, kv_heads: usize, size: usize| json!({ "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size });
    let narrow =
        json!({ "hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1 });
    let padded =
        json!({ "hidden_size": 576, "intermediate_size": 1568, "num_attention_heads": 9, "num_key_value_heads": 3 });
    let long = json!({ "hidden_size": 2304, "intermediate_size": 4352, "head_dim": 64, "num_hidden_layers": 1 });
    let biases = json!({ "attention_bias": true, "mlp_bias": true });
    let plans = [
        ("rows narrower than a unit", llama(narrow, "f32")),
        ("rows that end inside a unit", llama(padded, "q4_0")),
        ("eight uneven segments", llama(long, "q4_k_m")),
        ("heads of 80 in groups of 7", llama(heads(7, 1, 80), "f16")),
        ("heads of 256", llama(heads(2, 1, 256), "q8_0")),
        ("heads of 16 in groups of 24", llama(heads(24, 1, 16), "bf16")),
        ("a window of 50", llama(json!({ "model_type": "mistral", "sliding_window": 50 }), "q5_k")),
        ("a window of 200", llama(json!({ "model_type": "mistral", "sliding_window": 200 }), "mlx4")),
        ("biases", llama(biases.clone(), "q4_1")),
        ("mixed encodings", mixed(&["q4_k", "bf16", "mlx6", "q8_0", "f16"].map(|kind| llama(biases.clone(), kind)))),
        ("activations past f16", magnified(shape("tiny-llama", "q4_0"))),
    ];
    plans.map(|(name, plan)| (name.to_owned(), plan)).into()
}

/// Takes its matrices from each of the plans in turn.
fn mixed(plans: &[Plan]) -> Plan {
    let matrices = (0..plans[0].matrices.len()).map(|index| plans[index % plans.len()].matrices[index].clone());
    Plan { matrices: matrices.collect(), ..plans[0].clone() }
}

/// Scales the input of every MLP until it, and far more so the MLP's inner rows, pass 65,504.
fn magnified(mut plan: Plan) -> Plan {
    for index in 1..plan.trunk.len() {
        if let [Op::Norm { norm, .. }, Op::Gated { .. }] = &mut plan.trunk[index - 1..=index] {
            norm.weight.iter_mut().for_each(|weight| *weight *= 1e5);
        }
    }
    plan
}

struct Widened(Matrix);

impl RowSource for Widened {
    fn read(&self, rows: Range<usize>, out: &mut Rows) -> Result<(), ReadError> {
        self.0.source.read(rows, out)?;
        let data = out.values(&self.0.encoding).into_iter().flat_map(f32::to_le_bytes).collect();
        *out = Rows { data, ..Rows::default() };
        Ok(())
    }
}

/// The same weights as f32, which the CPU multiplies without quantizing its activations.
pub fn widened(plan: &Plan) -> Plan {
    let widen = |matrix: &Matrix| Matrix {
        encoding: Encoding::Float(Float::F32),
        source: Arc::new(Widened(matrix.clone())),
        ..matrix.clone()
    };
    Plan { matrices: plan.matrices.iter().map(widen).collect(), ..plan.clone() }
}

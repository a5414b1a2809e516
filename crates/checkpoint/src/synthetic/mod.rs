//! Seeded random weights in real layouts, for benchmarks and for comparing back ends without a download.
//!
//! The model that they make must be well-conditioned, or a comparison would show nothing: its logits are spread like
//! a real model's, its attention is neither flat nor fixed on one key, and rounding errors do not grow with depth.

mod latent;
mod rows;
mod shapes;
mod weights;

use std::sync::Arc;

use dalsegno_plan::Matrix;

use crate::tensor::require_whole_blocks;
use crate::{Config, Error};
pub(crate) use rows::indices;
use rows::{RandomRows, Spread};
pub(crate) use shapes::shape;
pub use shapes::shape_names;
pub use weights::weight_names;
use weights::{Kind, Mix};

const LOGIT_DEVIATION: f32 = 2.5;
/// Of queries and of keys, so attention scores have its square.
const QUERY_DEVIATION: f32 = 1.4;
const BIAS_DEVIATION: f32 = 0.1;
/// As a share of the weight's mean.
const NORM_DEVIATION: f32 = 0.15;
/// A delta layer's heads then remember from a few tokens to several hundred.
const DECAY_RATE_LOG: Spread = Spread { mean: -3.5, deviation: 1.6 };
/// About as large as the better scores of a head.
const SINK: Spread = Spread { mean: 2.0, deviation: 1.0 };

#[derive(Debug)]
pub(crate) struct Synthetic {
    mix: Mix,
    layers: usize,
    tied: bool,
    /// The family adds one to the weights of its norms.
    offset_norms: bool,
    /// The family scales its embeddings up, and normalizes what each layer adds.
    post_norms: bool,
    /// The family does not divide attention scores by the root of the head's size.
    unscaled_scores: bool,
}

impl Synthetic {
    pub fn new(config: &Config, weights: &str) -> Result<Self, Error> {
        let family = config.get("model_type").and_then(|name| name.as_str()).unwrap_or_default();
        Ok(Self {
            mix: Mix::named(weights)?,
            layers: config.get("num_hidden_layers").and_then(|layers| layers.as_u64()).unwrap_or(1).max(1) as usize,
            tied: config.get("tie_word_embeddings").is_some_and(|tied| tied == true),
            offset_norms: family.starts_with("gemma3") || family.starts_with("qwen3_5"),
            post_norms: family.starts_with("gemma"),
            unscaled_scores: family.starts_with("gemma4"),
        })
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Matrix, Error> {
        let (rows, columns, kind, spread) = match *shape {
            [rows, columns] => {
                let is_head = name == "lm_head.weight" || self.tied && name == "model.embed_tokens.weight";
                let is_small = ["conv1d.weight", "position_bias", "fn"].iter().any(|end| name.ends_with(end));
                let kind = if is_small { Kind::VECTOR } else { self.mix.kind(name, is_head, self.layers, columns) };
                (rows, columns, kind, Spread::around_zero(self.matrix_deviation(name, columns)))
            }
            _ => (shape[0], 1, Kind::VECTOR, self.vector_spread(name, shape[0])),
        };
        require_whole_blocks(name, columns, &kind.encoding, "this weight type")?;
        let source = Arc::new(RandomRows::new(name, columns, kind, spread));
        Ok(Matrix { name: name.into(), rows, columns, encoding: kind.encoding, source })
    }

    fn matrix_deviation(&self, name: &str, columns: usize) -> f32 {
        let gain = match name.rsplit('.').nth(1) {
            Some("embed_tokens" | "lm_head") => return 1.0,
            Some("embed_tokens_per_layer") => return 0.1,
            Some("q_proj" | "k_proj") => QUERY_DEVIATION,
            // However many layers there are, together they add about as much to the residual as the embedding did.
            Some("o_proj" | "o_b_proj" | "out_proj" | "down_proj") => (2.0 / self.layers as f32).sqrt(),
            _ => 1.0,
        };
        gain / (columns as f32).sqrt()
    }

    fn vector_spread(&self, name: &str, len: usize) -> Spread {
        let around = |mean: f32| Spread { mean, deviation: mean * NORM_DEVIATION };
        let norm = match name.rsplit('.').nth(1) {
            _ if name.ends_with("bias") => return Spread::around_zero(BIAS_DEVIATION),
            _ if name.ends_with("sinks") || name.ends_with("softmax_offset") => return SINK,
            _ if name.ends_with("router.scale") => return around((len as f32).sqrt()),
            _ if name.ends_with("A_log") => return DECAY_RATE_LOG,
            _ if name.ends_with("linear_attn.norm.weight") => return around(1.0),
            // The last norm sets the logits' spread. Its mixed signs keep a tied head from always repeating its input.
            Some("norm") => Spread::around_zero(LOGIT_DEVIATION / (len as f32).sqrt()),
            Some("q_norm") if self.unscaled_scores => around(QUERY_DEVIATION / (len as f32).sqrt()),
            Some("q_norm" | "k_norm") => around(QUERY_DEVIATION),
            Some("post_attention_layernorm" | "post_feedforward_layernorm") if self.post_norms => {
                around((len as f32 / 2.0 / self.layers as f32).sqrt())
            }
            _ => around(1.0),
        };
        Spread { mean: norm.mean - f32::from(u8::from(self.offset_norms)), ..norm }
    }
}

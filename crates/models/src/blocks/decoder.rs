//! The pre-norm decoder: an embedding, layers of attention and a gated MLP, a last norm and a head.
//!
//! Every layer adds into one residual and reuses the same few buffers. Back ends fuse the sequence that it emits:
//! norm, stacked linear, attend, linear added to the residual; then norm, gated, linear added to the residual.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_plan::{Activation, Attention, Buffer, BufferId, KvLayer, MatrixId, Norm, Op, Plan, RopeId, Write};
use serde_json::Value;

use super::dimensions::Dimensions;
use super::rope;
use crate::Error;
use crate::settings::Settings;
use crate::weights::{Weights, same_weights};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const DEFAULT_EPSILON: f64 = 1e-6;

/// Keys with which other decoders change the arithmetic, and which turn up in configs that claim to be one of these.
const FOREIGN_KEYS: [&str; 11] = [
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "rope_interleaved",
    "rope_traditional",
    "use_bidirectional_attention",
];

/// What one layer's attention has, beyond its four matrices.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionParts {
    /// On queries, keys and values.
    pub input_bias: bool,
    pub output_bias: bool,
    /// On each query head and each key head.
    pub head_norms: bool,
    pub window: Option<usize>,
}

/// A plan in the making.
pub(crate) struct Decoder<'a> {
    plan: Plan,
    weights: Weights<'a>,
    size: Dimensions,
    epsilon: f32,
    tied: bool,
    embedding: MatrixId,
    rope: RopeId,
    normed: BufferId,
    projected: BufferId,
    attended: BufferId,
    gated: BufferId,
}

impl<'a> Decoder<'a> {
    /// Starts the trunk with the embedding.
    pub fn new(checkpoint: &'a Checkpoint, settings: &Settings) -> Result<Self, Error> {
        refuse_foreign_settings(settings)?;
        let size = Dimensions::read(settings)?;
        let (rope, context) = rope::read(settings, size.head_size)?;
        let epsilon = settings.positive("rms_norm_eps")?.unwrap_or(DEFAULT_EPSILON) as f32;
        let headless = checkpoint.stores(EMBEDDING) && !checkpoint.stores(HEAD);
        let tied = settings.flag("tie_word_embeddings")?.unwrap_or(headless);

        let mut plan = Plan { context, ..Plan::default() };
        let [hidden, normed, projected, attended, gated, logits] = [
            ("residual", size.width),
            ("normed", size.width),
            ("queries, keys and values", (size.heads + 2 * size.kv_heads) * size.head_size),
            ("attended", size.heads * size.head_size),
            ("gated", size.mlp_width),
            ("logits", size.vocabulary),
        ]
        .map(|(name, width)| plan.add_buffer(Buffer { name, width }));
        (plan.hidden, plan.logits) = (hidden, logits);

        let mut weights = Weights::new(checkpoint);
        // Of two tied tensors, a file may keep either.
        let table = if tied && checkpoint.stores(HEAD) && !checkpoint.stores(EMBEDDING) { HEAD } else { EMBEDDING };
        let embedding = plan.add_matrix(weights.matrix(table, size.vocabulary, size.width)?);
        plan.trunk.push(Op::Embed { table: embedding, scale: 1.0, output: hidden });
        let rope = plan.add_rope(rope);
        Ok(Self { plan, weights, size, epsilon, tied, embedding, rope, normed, projected, attended, gated })
    }

    pub fn layers(&self) -> usize {
        self.size.layers
    }

    pub fn attention(&mut self, layer: usize, parts: AttentionParts) -> Result<(), Error> {
        let Dimensions { width, heads, kv_heads, head_size, .. } = self.size;
        let name = |part| format!("model.layers.{layer}.self_attn.{part}");
        let norm = self.norm_residual(&format!("model.layers.{layer}.input_layernorm"))?;

        let stack = [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)];
        let (weights, bias) =
            self.stack(stack.map(|(part, heads)| (name(part), heads * head_size)), width, parts.input_bias)?;
        let project = Op::Linear {
            input: self.normed,
            weights: weights.into(),
            bias,
            output: self.projected,
            write: Write::Store,
        };

        let window = parts.window.filter(|&window| window < self.plan.context);
        let mut head_norm = |part| parts.head_norms.then(|| self.norm(&name(part), head_size)).transpose();
        let attend = Op::Attend(Attention {
            query_norm: head_norm("q_norm")?,
            key_norm: head_norm("k_norm")?,
            input: self.projected,
            kv: self.plan.add_kv_layer(KvLayer { heads: kv_heads, head_size, window }),
            heads,
            rope: self.rope,
            scale: (1.0 / (head_size as f64).sqrt()) as f32,
            gated: false,
            output: self.attended,
        });
        let add = self.add_to_residual(name("o_proj"), self.attended, parts.output_bias)?;
        self.plan.trunk.extend([norm, project, attend, add]);
        Ok(())
    }

    pub fn mlp(&mut self, layer: usize, biased: bool) -> Result<(), Error> {
        let Dimensions { width, mlp_width, .. } = self.size;
        let name = |part| format!("model.layers.{layer}.mlp.{part}");
        let norm = self.norm_residual(&format!("model.layers.{layer}.post_attention_layernorm"))?;
        let ([gate, up], bias) =
            self.stack(["gate_proj", "up_proj"].map(|part| (name(part), mlp_width)), width, biased)?;
        let gated = Op::Gated { input: self.normed, gate, up, bias, activation: Activation::Silu, output: self.gated };
        let add = self.add_to_residual(name("down_proj"), self.gated, biased)?;
        self.plan.trunk.extend([norm, gated, add]);
        Ok(())
    }

    /// Adds the head, and checks that no tensor is left over.
    pub fn finish(mut self) -> Result<Plan, Error> {
        let norm = self.norm_residual("model.norm")?;
        let weights = vec![self.head_matrix()?];
        let score =
            Op::Linear { input: self.normed, weights, bias: None, output: self.plan.logits, write: Write::Store };
        self.plan.head = vec![norm, score];
        self.weights.require_all_taken()?;
        Ok(self.plan)
    }

    /// A tied checkpoint may store its head all the same. As in transformers, it is used if it really differs.
    fn head_matrix(&mut self) -> Result<MatrixId, Error> {
        if self.tied && ![EMBEDDING, HEAD].iter().all(|name| self.weights.checkpoint.stores(name)) {
            return Ok(self.embedding);
        }
        let head = self.weights.matrix(HEAD, self.size.vocabulary, self.size.width)?;
        if self.tied && same_weights(&head, &self.plan[self.embedding])? {
            return Ok(self.embedding);
        }
        Ok(self.plan.add_matrix(head))
    }

    fn norm(&mut self, name: &str, len: usize) -> Result<Norm, Error> {
        Ok(Norm { weight: self.weights.vector(&format!("{name}.weight"), len)?, epsilon: self.epsilon })
    }

    fn norm_residual(&mut self, name: &str) -> Result<Op, Error> {
        Ok(Op::Norm {
            input: self.plan.hidden,
            norm: self.norm(name, self.size.width)?,
            output: self.normed,
            write: Write::Store,
        })
    }

    fn add_to_residual(&mut self, name: String, input: BufferId, biased: bool) -> Result<Op, Error> {
        let (weights, bias) = self.stack([(name, self.size.width)], self.plan[input].width, biased)?;
        Ok(Op::Linear { input, weights: weights.into(), bias, output: self.plan.hidden, write: Write::Add })
    }

    /// The matrices of linear layers that share an input, given their names and rows, and their biases end to end.
    fn stack<const N: usize>(
        &mut self,
        layers: [(String, usize); N],
        columns: usize,
        biased: bool,
    ) -> Result<([MatrixId; N], Option<Vec<f32>>), Error> {
        let (mut matrices, mut biases) = ([MatrixId::default(); N], biased.then(Vec::new));
        for (matrix, (name, rows)) in matrices.iter_mut().zip(layers) {
            *matrix = self.plan.add_matrix(self.weights.matrix(&format!("{name}.weight"), rows, columns)?);
            if let Some(biases) = &mut biases {
                biases.extend(self.weights.vector(&format!("{name}.bias"), rows)?);
            }
        }
        Ok((matrices, biases))
    }
}

fn refuse_foreign_settings(settings: &Settings) -> Result<(), Error> {
    if !matches!(settings.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(settings.invalid("hidden_act", "\"silu\""));
    }
    settings.require_neutral("is_causal", |value| value == true)?;
    let is_off = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => value == false || value == 0.0,
    };
    FOREIGN_KEYS.iter().try_for_each(|key| settings.require_neutral(key, is_off))
}

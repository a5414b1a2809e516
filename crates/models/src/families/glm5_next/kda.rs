//! Kimi Delta Attention (KDA): a delta layer whose gates and steps come through low-rank projections.

use dalsegno_plan::{MAX_RECURRENT_HEAD_SIZE, MAX_TAPS, Op, Recurrence, RecurrentLayer, Rule};

use crate::Error;
use crate::blocks::Decoder;
use crate::blocks::dimensions::{MAX_HEADS, head_size};
use crate::settings::Settings;

const DEFAULT_DECAY_BOUND: f64 = -5.0;

/// What all KDA layers of a model have in common.
pub(super) struct KdaParts {
    size: RecurrentLayer,
    decay_bound: f32,
}

impl KdaParts {
    /// Published configs have a section for these. Its keys come before those of transformers.
    pub fn read(settings: &Settings) -> Result<Self, Error> {
        let section = settings.section("linear_attn_config")?.unwrap_or_default();
        section.require_neutral("safe_gate", |value| value == true)?;
        let owner = |own, other| if section.get(own).is_some() { (&section, own) } else { (settings, other) };
        let count = |(owner, key): (&Settings, &str), range| owner.required_count(key, range);
        let heads = count(owner("num_heads", "linear_num_heads"), 1..=MAX_HEADS)?;
        let taps = count(owner("short_conv_kernel_size", "linear_conv_kernel_dim"), 2..=MAX_TAPS)?;
        let (sized, key) = owner("head_dim", "linear_head_dim");
        let head = head_size(sized, key, None, MAX_RECURRENT_HEAD_SIZE)?;
        let (bounded, key) = owner("gate_lower_bound", "linear_lower_bound");
        let bound = bounded
            .read(key, "a number below zero", |bound| bound.as_f64().filter(|bound| (-1e6..0.0).contains(bound)))?;
        Ok(Self {
            size: RecurrentLayer {
                rule: Rule::Kda,
                key_heads: heads,
                key_size: head,
                value_heads: heads,
                value_size: head,
                taps,
            },
            decay_bound: bound.ok_or_else(|| bounded.missing(key))? as f32,
        })
    }

    pub fn with_defaults(settings: Settings) -> Settings {
        let sizes = [("linear_num_heads", 64), ("linear_head_dim", 128), ("linear_conv_kernel_dim", 4)];
        settings.with_defaults(&sizes).with_default("linear_lower_bound", DEFAULT_DECAY_BOUND)
    }
}

impl Decoder<'_> {
    pub(super) fn kda(&mut self, layer: &str, &KdaParts { size, decay_bound }: &KdaParts) -> Result<(), Error> {
        let name = |part: &str| format!("{layer}.self_attn.{part}");
        let (heads, head, inner) = (size.value_heads, size.value_size, size.output_width());
        let normed = self.block_input(&format!("{layer}.input_layernorm"))?;
        let channels =
            self.project(normed, ["q_proj", "k_proj", "v_proj"].map(|part| (name(part), inner)), false, "channels")?;
        let betas = self.project(normed, [(name("b_proj"), heads)], false, "betas")?;
        let mut in_two_steps = |[first, second]: [&str; 2], output| {
            let low_rank = self.project(normed, [(name(first), head)], false, "low-rank gates")?;
            self.project(low_rank, [(name(second), inner)], false, output)
        };
        let gates = in_two_steps(["g_a_proj", "g_b_proj"], "output gates")?;
        let steps = in_two_steps(["f_a_proj", "f_b_proj"], "steps")?;
        let (input, output) =
            (self.join(vec![channels, gates, betas, steps], "delta inputs"), self.buffer("recalled", inner));

        let (third, order) = (RecurrentLayer::short_convolution(inner, size.taps), Vec::from_iter(0..inner));
        let thirds =
            ["q_conv1d", "k_conv1d", "v_conv1d"].into_iter().map(|part| self.convolution(&name(part), &third, &order));
        let thirds: Vec<_> = thirds.collect::<Result<_, _>>()?;
        let of_tap = |tap: usize| thirds.iter().flat_map(move |third| &third[tap * inner..][..inner]);
        let recurrence = Recurrence {
            input,
            layer: self.plan.add_recurrent_layer(size),
            convolution: (0..size.taps).flat_map(of_tap).copied().collect(),
            rates: self.decay_rates(&name("A_log"), heads)?,
            step_bias: self.weights.vector(&name("dt_bias"), inner)?,
            decay_bound,
            norm: Some(self.norm(&name("o_norm"), head)?),
            output,
            ..Recurrence::default()
        };
        self.mix_positions(Op::Recur(recurrence));
        self.add_to_residual(name("o_proj"), output, false, None)
    }
}

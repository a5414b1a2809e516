//! The gated delta layer, which transformers calls linear attention.

use dalsegno_plan::{HeadOrder, MAX_RECURRENT_HEAD_SIZE, MAX_TAPS, Norm, Op, Recurrence, RecurrentLayer, Rule};

use super::Decoder;
use super::decoder::{Projection, interleaved};
use super::dimensions::{MAX_HEADS, head_size};
use crate::Error;
use crate::settings::Settings;

/// What all delta layers of a model have in common.
#[derive(Clone, Copy)]
pub(crate) struct DeltaParts {
    size: RecurrentLayer,
    order: HeadOrder,
    by_key_head: bool,
}

impl DeltaParts {
    /// If `by_key_head`, its input matrices are `in_proj_qkvz` and `in_proj_ba`, whose rows go by key head.
    pub fn read(settings: &Settings, by_key_head: bool) -> Result<Self, Error> {
        let head = |key| head_size(settings, key, None, MAX_RECURRENT_HEAD_SIZE);
        let size = RecurrentLayer {
            rule: Rule::Delta,
            key_heads: settings.required_count("linear_num_key_heads", 1..=MAX_HEADS)?,
            key_size: head("linear_key_head_dim")?,
            value_heads: settings.required_count("linear_num_value_heads", 1..=MAX_HEADS)?,
            value_size: head("linear_value_head_dim")?,
            taps: settings.required_count("linear_conv_kernel_dim", 2..=MAX_TAPS)?,
        };
        if !size.value_heads.is_multiple_of(size.key_heads) {
            let expected = format!("a divisor of the {} value heads", size.value_heads);
            return Err(settings.invalid("linear_num_key_heads", expected));
        }
        // A quantized matrix's columns cannot be put back in another order, so a checkpoint may state its own.
        let order = if settings.is_on("linear_value_heads_tiled")? { HeadOrder::Tiled } else { HeadOrder::Grouped };
        Ok(Self { size, order, by_key_head })
    }

    /// With the sigmoid of its gates in place of their SiLU.
    pub fn with_sigmoid_gates(self) -> Self {
        Self { size: RecurrentLayer { rule: Rule::SigmoidDelta, ..self.size }, ..self }
    }
}

impl Decoder<'_> {
    pub fn delta(&mut self, layer: &str, DeltaParts { size, order, by_key_head }: DeltaParts) -> Result<(), Error> {
        let name = |part: &str| format!("{layer}.linear_attn.{part}");
        let (channels, heads, values) = (size.channels(), size.value_heads, size.output_width());
        let input = self.buffer("delta inputs", size.input_width());
        let output = self.buffer("recalled", values);

        let projection = if by_key_head {
            self.inputs_by_key_head(name, &size)?
        } else {
            let stack = [("in_proj_qkv", channels), ("in_proj_z", values), ("in_proj_b", heads), ("in_proj_a", heads)];
            self.projection(stack.map(|(part, rows)| (name(part), rows)), false)?
        };
        self.project_residual(layer, projection, input)?;

        let recurrence = Recurrence {
            input,
            layer: self.plan.add_recurrent_layer(size),
            order,
            convolution: self.convolution(&name("conv1d"), &size, &Vec::from_iter(0..channels))?,
            rates: self.decay_rates(&name("A_log"), heads)?,
            step_bias: self.weights.vector(&name("dt_bias"), heads)?,
            // Unlike the model's other norms, this one is stored as it is used.
            norm: Some(Norm {
                weight: self.weights.vector(&name("norm.weight"), size.value_size)?,
                epsilon: self.epsilon,
            }),
            output,
            ..Recurrence::default()
        };
        self.mix_positions(Op::Recur(recurrence));
        self.add_to_residual(name("out_proj"), output, false, None)
    }

    fn inputs_by_key_head(
        &mut self,
        name: impl Fn(&str) -> String,
        size: &RecurrentLayer,
    ) -> Result<Projection, Error> {
        let (channels, values, sharing) = (size.channels(), size.output_width(), size.value_heads / size.key_heads);
        // llama.cpp's converter puts the larger of the two in order.
        let mut all = if self.stores(&name("in_proj_qkv.weight")) {
            self.projection([(name("in_proj_qkv"), channels), (name("in_proj_z"), values)], false)?
        } else {
            let mut fused = self.projection([(name("in_proj_qkvz"), channels + values)], false)?;
            let (key, value) = (size.key_size, sharing * size.value_size);
            fused.regroup(&[interleaved(size.key_heads, [key, key, value, value]).concat()]);
            fused
        };
        let mut scalars = self.projection([(name("in_proj_ba"), 2 * size.value_heads)], false)?;
        scalars.regroup(&[interleaved(size.key_heads, [sharing; 2]).concat()]);
        all.matrices.extend(scalars.matrices);
        Ok(all)
    }
}

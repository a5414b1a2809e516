//! Gated residual streams. A block reads their mean, after a norm and a gate for each value, and its result is added to
//! each under a gate of its own. The decoder's residual only carries a block's input and its result.

use std::mem::{replace, take};

use dalsegno_plan::{BufferId, Change, Columns, Hyper, HyperKind, MAX_RESIDUAL_STREAMS, Norm, Op, Unary};

use crate::Error;
use crate::blocks::Decoder;
use crate::blocks::latent::rank;
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub(super) struct GatedStreams {
    pub count: usize,
    /// Of the projection that makes the gates.
    rank: usize,
    /// Where the streams are between layers.
    pub buffer: BufferId,
}

impl GatedStreams {
    pub fn read(settings: &Settings, decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        let count = settings.required_count("hc_count", 2..=MAX_RESIDUAL_STREAMS)?;
        let buffer = decoder.buffer("streams", count * decoder.size.width);
        Ok(Self { count, rank: rank(settings, "hc_lowrank")?, buffer })
    }

    /// A buffer that is as wide as the streams.
    pub fn like(&self, decoder: &mut Decoder<'_>, name: &'static str) -> BufferId {
        decoder.buffer(name, self.count * decoder.size.width)
    }

    pub fn step(&self, decoder: &mut Decoder<'_>, input: BufferId, step: HyperKind, output: BufferId) {
        decoder.plan.trunk.push(Op::Hyper(Hyper { streams: self.count, input, step, output }));
    }

    /// Copies the decoder's residual to each stream of `output`.
    pub fn spread(&self, decoder: &mut Decoder<'_>, output: BufferId) {
        self.step(decoder, decoder.residual, HyperKind::Spread, output);
    }

    /// Passes each stream through the norm `name`, into the buffer `output`.
    pub fn normalize(
        &self,
        decoder: &mut Decoder<'_>,
        input: BufferId,
        name: &str,
        output: &'static str,
    ) -> Result<BufferId, Error> {
        let (norm, output) = (decoder.norm(name, decoder.plan[input].width)?, self.like(decoder, output));
        self.step(decoder, input, HyperKind::Normalize(norm), output);
        Ok(output)
    }

    /// Adds a layer's two blocks, which leave their results in the decoder's residual. The first reads that too, and the
    /// second reads the normalized residual.
    pub fn around(
        &self,
        decoder: &mut Decoder<'_>,
        layer: &str,
        mix: impl FnOnce(&mut Decoder<'_>) -> Result<(), Error>,
        mlp: impl FnOnce(&mut Decoder<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (between, result) = (self.like(decoder, "other streams"), decoder.residual);
        let gates = self.blend(decoder, &format!("{layer}.attn_hyper_connection"), self.buffer, result, true)?;
        mix(decoder)?;
        self.step(decoder, self.buffer, HyperKind::Inject { gates, result }, between);
        let gates = self.blend(decoder, &format!("{layer}.mlp_hyper_connection"), between, decoder.normed, true)?;
        mlp(decoder)?;
        self.step(decoder, between, HyperKind::Inject { gates, result }, self.buffer);
        Ok(())
    }

    /// The operations with which a head makes the normalized residual of the streams.
    pub fn mixer(&self, decoder: &mut Decoder<'_>, name: &str) -> Result<Vec<Op>, Error> {
        let trunk = take(&mut decoder.plan.trunk);
        self.blend(decoder, name, self.buffer, decoder.normed, false)?;
        Ok(replace(&mut decoder.plan.trunk, trunk).ops)
    }

    /// Makes a block's input. If it `injects`, the columns that it gives hold the gates for the block's result.
    fn blend(
        &self,
        decoder: &mut Decoder<'_>,
        prefix: &str,
        input: BufferId,
        output: BufferId,
        injects: bool,
    ) -> Result<Columns, Error> {
        let (name, width) = (|part: &str| format!("{prefix}.{part}"), decoder.plan[input].width);
        // The mean and both matmuls each divide by the number of streams, which the norm does for them.
        let Norm { weight, epsilon } = decoder.norm(&name("hc_norm"), width)?;
        let norm = Norm { weight: weight.into_iter().map(|weight| weight / self.count as f32).collect(), epsilon };
        let normed = self.like(decoder, "normed streams");
        self.step(decoder, input, HyperKind::Normalize(norm), normed);

        let (down, low_rank) =
            ((name("input_mix_weight_down"), self.rank), decoder.buffer("low-rank gates", self.rank));
        let products = if injects {
            let stack = [down, (name("block_inject_weight"), self.count)];
            let both = decoder.project(normed, stack, false, "low-rank gates, and those of the result")?;
            decoder.adjust(low_rank, Change::Gather(both, (0..self.rank as u32).collect()));
            both
        } else {
            decoder.project(normed, [down], false, "low-rank gates")?
        };
        decoder.adjust(low_rank, Change::Activate(Unary::Silu));
        let gates = decoder.project(low_rank, [(name("input_mix_weight_up"), width)], false, "gates of the streams")?;
        self.step(decoder, normed, HyperKind::Blend(gates), output);
        Ok(Columns { buffer: products, start: self.rank })
    }
}

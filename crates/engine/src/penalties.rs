//! A stream's table of logit adjustments. Each generated token changes one entry, so a step never rebuilds it.

use std::collections::HashMap;

use dalsegno_plan::Token;
use dalsegno_plan::sampling::Adjustment;

use crate::{Penalties, Request};

#[derive(Clone)]
pub(crate) struct PenaltyTable {
    penalties: Penalties,
    /// At most one for each token.
    adjustments: Vec<Adjustment>,
    /// A token's index in `adjustments`, and how often it is in the reply.
    entries: HashMap<Token, (usize, u32)>,
}

impl PenaltyTable {
    pub(crate) fn new(request: &Request) -> Self {
        let mut table = Self { penalties: request.penalties, adjustments: Vec::new(), entries: HashMap::new() };
        for &(token, bias) in &request.logit_bias {
            table.entry(token).0.bias = bias;
        }
        if request.penalties.repetition != 1.0 {
            for &token in &request.prompt {
                table.entry(token).0.repetition = request.penalties.repetition;
            }
        }
        table
    }

    pub(crate) fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }

    /// The adjustments that would hold after each of `drafts`. Empty if no token can change them.
    pub(crate) fn after(&self, drafts: &[Token]) -> Vec<Vec<Adjustment>> {
        if self.penalties == Penalties::default() {
            return Vec::new();
        }
        let mut table = self.clone();
        let after = |&token: &Token| {
            table.record(token);
            table.adjustments.clone()
        };
        drafts.iter().map(after).collect()
    }

    /// Counts a generated token.
    pub(crate) fn record(&mut self, token: Token) {
        let penalties = self.penalties;
        if penalties != Penalties::default() {
            let (adjustment, count) = self.entry(token);
            *count += 1;
            adjustment.repetition = penalties.repetition;
            adjustment.penalty = penalties.presence + penalties.frequency * *count as f32;
        }
    }

    fn entry(&mut self, token: Token) -> (&mut Adjustment, &mut u32) {
        let (index, count) = self.entries.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment { token, bias: 0.0, repetition: 1.0, penalty: 0.0 });
            (self.adjustments.len() - 1, 0)
        });
        (&mut self.adjustments[*index], count)
    }
}

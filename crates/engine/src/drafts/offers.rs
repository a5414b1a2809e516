//! What each drafter offers one stream, and how often such offers have come true in it.
//!
//! A drafter gives each token a grade, such as the length of a match. Every offer is held against the reply, whether or
//! not it was tried, so a drafter that has fallen out of favour comes back at no cost.

use super::Source;
use crate::Token;

/// A grade's prior counts as this many tokens.
const PRIOR_WEIGHT: f32 = 4.0;
/// What is left of a tally's past after each token.
const MEMORY: f32 = 0.96;
/// The chance of a token of unknown grade, before any has been seen.
pub(super) const FIRST_CHANCE: f32 = 0.7;
const GRADES: usize = 6;

impl Source {
    const ALL: [Self; 5] = [Self::Script, Self::Constraint, Self::Lookup, Self::Head, Self::Model];

    /// For each grade, the chance that a token is right if those before it were.
    fn priors(self) -> &'static [f32] {
        match self {
            Self::Script | Self::Constraint => &[0.85],
            Self::Lookup => &[0.2, 0.3, 0.45, 0.65, 0.8, 0.93],
            Self::Head | Self::Model => &[0.35, 0.5, 0.65, 0.8, 0.93],
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    hits: f32,
    tries: f32,
}

impl Tally {
    fn record(&mut self, is_hit: bool) {
        *self = Self { hits: self.hits * MEMORY + f32::from(is_hit), tries: self.tries * MEMORY + 1.0 };
    }

    fn chance(self, prior: f32) -> f32 {
        (self.hits + prior * PRIOR_WEIGHT) / (self.tries + PRIOR_WEIGHT)
    }
}

#[derive(Default)]
struct Offer {
    /// They follow the stream's newest token.
    tokens: Vec<Token>,
    grades: Vec<usize>,
    by_grade: [Tally; GRADES],
    overall: Tally,
}

/// By [`Source`].
#[derive(Default)]
pub(crate) struct Offers([Offer; Source::ALL.len()]);

impl Offers {
    pub(super) fn clear(&mut self) {
        for offer in &mut self.0 {
            offer.tokens.clear();
            offer.grades.clear();
        }
    }

    pub(super) fn push(&mut self, source: Source, token: Token, grade: usize) {
        self.0[source as usize].tokens.push(token);
        self.0[source as usize].grades.push(grade);
    }

    pub(crate) fn tokens(&self, source: Source) -> &[Token] {
        &self.0[source as usize].tokens
    }

    /// For each token of an offer, the chance that it is right up to there.
    pub(crate) fn chances(&self, source: Source) -> impl Iterator<Item = f32> {
        let offer = &self.0[source as usize];
        offer.grades.iter().scan(1.0, move |chance, &grade| {
            *chance *= offer.by_grade[grade].chance(source.priors()[grade]);
            Some(*chance)
        })
    }

    /// The chance of a token that has yet to be drafted, if those before it are right.
    pub(super) fn next_chance(&self, source: Source) -> f32 {
        self.0[source as usize].overall.chance(FIRST_CHANCE)
    }

    /// The source that is likely to give the most tokens. Long shots count for little, as they are seldom tried.
    pub(crate) fn best(&self) -> Source {
        let worth = |source| self.chances(source).map(|chance| chance * chance).sum::<f32>();
        Source::ALL
            .into_iter()
            .fold(Source::Script, |best, other| if worth(other) > worth(best) { other } else { best })
    }

    /// Holds the offers against the stream's next token, and moves them past it.
    pub(crate) fn observe(&mut self, token: Token) {
        for offer in self.0.iter_mut().filter(|offer| !offer.tokens.is_empty()) {
            let is_hit = offer.tokens[0] == token;
            offer.by_grade[offer.grades[0]].record(is_hit);
            offer.overall.record(is_hit);
            let spent = if is_hit { 1 } else { offer.tokens.len() };
            offer.tokens.drain(..spent);
            offer.grades.drain(..spent);
        }
    }
}

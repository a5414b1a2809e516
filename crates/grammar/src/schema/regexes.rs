//! Questions about a regular expression, answered by llguidance's own engine with a bound on the work.

use std::collections::BTreeMap;

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::keywords::{ascii_classes, check_pattern};
use crate::error::brief;

/// For one question, in derivre's units.
const MAX_FUEL: u64 = 300_000;

/// The strings in which a schema's `pattern` is found.
pub(super) fn search(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))
}

/// The same as a pattern for Lark, which matches whole texts. An error is the reason.
pub(crate) fn whole_text_pattern(pattern: &str) -> Result<String, String> {
    check_pattern(pattern)?;
    let hir = regex_syntax::parse(&ascii_classes(pattern)).map_err(brief)?;
    Ok(ascii_classes(&padded(&hir, true, true)))
}

/// `hir` with any text before it if it is at the `start`, and after it if it is at the `end`, except past an anchor.
fn padded(hir: &Hir, start: bool, end: bool) -> String {
    let any = |is_wanted| if is_wanted { "(?s:.*)" } else { "" };
    match hir.kind() {
        HirKind::Look(Look::Start) if start => any(end).into(),
        HirKind::Look(Look::End) if end => any(start).into(),
        HirKind::Capture(capture) => padded(&capture.sub, start, end),
        HirKind::Alternation(branches) => {
            format!("(?:{})", Vec::from_iter(branches.iter().map(|branch| padded(branch, start, end))).join("|"))
        }
        HirKind::Concat(parts) => {
            let part = |(index, part)| padded(part, start && index == 0, end && index == parts.len() - 1);
            parts.iter().enumerate().map(part).collect()
        }
        _ => format!("{}(?:{hir}){}", any(start), any(end)),
    }
}

/// Its answers are `None` if they are too much work.
pub(super) struct Regex {
    expressions: ExprSet,
    start: ExprRef,
    derivatives: DerivCache,
    /// The cost of `expressions` when the fuel was last taken.
    taken: u64,
}

impl Regex {
    pub(super) fn new(ast: &RegexAst) -> Result<Self, String> {
        let mut builder = RegexBuilder::new();
        let start = builder.mk(ast).map_err(brief)?;
        Ok(Self { expressions: builder.into_exprset(), start, derivatives: DerivCache::new(), taken: 0 })
    }

    /// The work since the last call.
    pub(super) fn take_fuel(&mut self) -> usize {
        let before = std::mem::replace(&mut self.taken, self.expressions.cost());
        (self.taken - before) as usize
    }

    pub(super) fn is_match(&mut self, text: &str) -> Option<bool> {
        let end = text.bytes().try_fold(self.start, |state, byte| self.after(state, byte))?;
        Some(self.expressions.is_nullable(end))
    }

    /// How many texts match at least, up to `most`.
    pub(super) fn count(&mut self, most: usize) -> Option<usize> {
        let mut relevance = RelevanceCache::new();
        // Prefixes of one length, by the state that they lead to. Each that can be finished stands for another text.
        let (mut prefixes, mut finished) = (BTreeMap::from([(self.start.as_u32(), 1)]), 0);
        for _ in 0..MAX_FUEL / 256 {
            let mut live = Vec::new();
            for (state, count) in prefixes {
                let (state, fuel) = (ExprRef::new(state), self.fuel_left()?);
                let is_live = relevance.is_non_empty_limited(&mut self.expressions, state, fuel).ok()?;
                live.extend(is_live.then_some((state, count)));
            }
            let known = finished + live.iter().map(|(_, count)| count).sum::<usize>();
            if known >= most || live.is_empty() {
                return Some(known.min(most));
            }
            prefixes = BTreeMap::new();
            for (state, count) in live {
                finished += if self.expressions.is_nullable(state) { count } else { 0 };
                for byte in 0..=u8::MAX {
                    *prefixes.entry(self.after(state, byte)?.as_u32()).or_insert(0) += count;
                }
            }
        }
        None
    }

    fn after(&mut self, state: ExprRef, byte: u8) -> Option<ExprRef> {
        self.fuel_left().map(|_| self.derivatives.derivative(&mut self.expressions, state, byte))
    }

    fn fuel_left(&self) -> Option<u64> {
        MAX_FUEL.checked_sub(self.expressions.cost() - self.taken)
    }
}

//! A compiled grammar as the engine sees it.
//!
//! Every reply starts from a deep copy of an untouched parser. Replies so share no lexer state, and a grammar's work
//! limits are reached at the same token whether or not it was used before.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use dalsegno_engine::{Constraint, Cursor, Token};
use llguidance::toktrie::TokenizerEnv;

use crate::jump_forward::{Spacing, jump_forward};
use crate::matcher::Matcher;
use crate::thinking::ThinkingBudget;
use crate::vocabulary::Trie;

pub(crate) struct Compiled {
    pub(crate) trie: Arc<Trie>,
    /// Absent if only the reasoning is limited.
    pub(crate) matcher: Option<Mutex<Matcher>>,
    pub(crate) budget: Option<ThinkingBudget>,
}

impl fmt::Debug for Compiled {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Compiled").finish_non_exhaustive()
    }
}

impl Constraint for Compiled {
    fn start(&self) -> Result<Box<dyn Cursor>, String> {
        let copy = |matcher: &Mutex<Matcher>| matcher.lock().unwrap_or_else(PoisonError::into_inner).deep_clone();
        let (matcher, budget) = (self.matcher.as_ref().map(copy), self.budget.clone());
        let opener = budget.as_ref().and_then(|budget| budget.opener).filter(|_| matcher.is_none());
        Ok(Box::new(GrammarCursor {
            trie: Arc::clone(&self.trie),
            matcher,
            budget,
            opener,
            spacing: Spacing::default(),
        }))
    }
}

/// A clone shares the lexer's state.
#[derive(Clone)]
struct GrammarCursor {
    trie: Arc<Trie>,
    matcher: Option<Matcher>,
    budget: Option<ThinkingBudget>,
    /// The token that would open a block which the budget no longer follows.
    opener: Option<Token>,
    spacing: Spacing,
}

impl Cursor for GrammarCursor {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let grammar = self.matcher.as_mut().map(Matcher::mask).transpose()?;
        let closing_mask = self.budget.as_ref().and_then(|budget| budget.closing_mask(self.trie.tok_trie()));
        let no_reopening = self.opener.filter(|_| self.budget.is_none()).map(|opener| {
            let mut mask = self.trie.tok_trie().alloc_token_set();
            mask.set_all(true);
            mask.disallow_token(opener);
            mask
        });
        let intersection = grammar.into_iter().chain(closing_mask).chain(no_reopening).reduce(|mut mask, other| {
            mask.and(&other);
            mask
        });
        Ok(intersection.map(|mask| mask.as_slice().to_vec()))
    }

    fn advance(&mut self, token: Token) -> Result<(), String> {
        self.budget = self.budget.take().and_then(|budget| budget.advance(self.trie.tok_trie().token(token)));
        self.spacing.read(self.trie.tok_trie().token(token));
        self.matcher.as_mut().map_or(Ok(()), |matcher| matcher.consume(&[token]))
    }

    fn fork(&self) -> Box<dyn Cursor> {
        Box::new(self.clone())
    }

    fn jump_forward(&self) -> Vec<Token> {
        self.matcher
            .as_ref()
            .map(Matcher::for_guessing)
            .map_or(Vec::new(), |matcher| jump_forward(matcher, self.spacing.clone(), self.trie.tok_trie()))
    }
}

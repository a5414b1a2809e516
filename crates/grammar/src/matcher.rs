//! A place in a compiled grammar: llguidance's parser, held to `uniqueItems` where the grammar has any.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use dalsegno_engine::Token;
use llguidance::toktrie::{Recognizer, SimpleVob, TokenizerEnv};
use llguidance::{TokenParser, panic_utils};

use crate::error::brief;
use crate::unique::{self, Scanner};
use crate::vocabulary::Trie;

/// A clone shares the lexer's state. After an error, it gives only that.
#[derive(Clone)]
pub(crate) struct Matcher {
    trie: Arc<Trie>,
    parser: Result<TokenParser, String>,
    scanner: Option<Scanner>,
}

impl Matcher {
    pub(crate) fn new(mut parser: TokenParser, trie: Arc<Trie>, has_unique_items: bool) -> Self {
        parser.start_without_prompt();
        Self { trie, parser: Ok(parser), scanner: has_unique_items.then(Scanner::default) }
    }

    /// A copy that shares nothing that changes.
    pub(crate) fn deep_clone(&self) -> Self {
        let parser = self.parser.as_ref().map(TokenParser::deep_clone).map_err(String::clone);
        Self { trie: Arc::clone(&self.trie), parser, scanner: self.scanner.clone() }
    }

    /// The tokens that may come next. Once the reply is complete, those are the stop tokens.
    pub(crate) fn mask(&mut self) -> Result<SimpleVob, String> {
        self.run(|parser, scanner, trie| {
            if parser.stopped() {
                return Ok(trie.tok_trie().eos_token_set());
            }
            let mut mask = parser.compute_mask().map_err(brief)?;
            if let Some(scanner) = scanner {
                speculate(parser, |grammar| unique::narrow(&mut mask, scanner, grammar, trie))?;
            }
            Ok(mask)
        })
    }

    pub(crate) fn consume(&mut self, tokens: &[Token]) -> Result<(), String> {
        self.run(|parser, scanner, trie| {
            for &token in tokens {
                if let Some(scanner) = scanner {
                    speculate(parser, |grammar| unique::advance(scanner, token, grammar, trie))?;
                }
                parser.consume_token(token).map_err(brief)?;
            }
            parser.check_stop().map(drop).map_err(brief)
        })
    }

    /// Whether the grammar alone takes this token next.
    pub(crate) fn may_take(&mut self, token: Token) -> bool {
        self.run(|parser, _, _| parser.validate_tokens_raw(&[token]).map_err(brief)) == Ok(1)
    }

    /// The bytes that have to come next. After this, only those may be consumed and no mask may be asked for.
    pub(crate) fn force_bytes(&mut self) -> Vec<u8> {
        self.run(|parser, _, _| Ok(parser.force_bytes())).unwrap_or_default()
    }

    fn run<T>(
        &mut self,
        work: impl FnOnce(&mut TokenParser, &mut Option<Scanner>, &Trie) -> Result<T, String>,
    ) -> Result<T, String> {
        let parser = self.parser.as_mut().map_err(|error| error.clone())?;
        let caught = panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(work(parser, &mut self.scanner, &self.trie))));
        caught.map_err(brief).flatten().inspect_err(|error| self.parser = Err(error.clone()))
    }

    /// A copy to guess with, which follows the grammar alone.
    pub(crate) fn for_guessing(&self) -> Self {
        Self { trie: Arc::clone(&self.trie), parser: self.parser.clone(), scanner: None }
    }
}

/// Lets `work` try bytes on the parser, which then forgets them.
fn speculate<T>(parser: &mut TokenParser, work: impl FnOnce(&mut dyn Recognizer) -> T) -> T {
    parser.parser.with_recognizer(|grammar| {
        grammar.trie_started("uniqueItems");
        let result = work(grammar);
        grammar.trie_finished();
        result
    })
}

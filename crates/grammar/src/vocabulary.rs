//! A model's tokens, as llguidance reads them.
//!
//! In the trie a control token's bytes begin with 0xFF, which no UTF-8 text holds. So no string, pattern or free text
//! can produce a control token, and no spelling can stand in for one.

use std::cmp::Reverse;

use dalsegno_engine::Token;
use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::{Problem, unique};

/// What a [`Compiler`](crate::Compiler) has to know of a model.
#[derive(Clone, Debug, Default)]
pub struct Vocabulary {
    /// The bytes of each token that the model scores. A token without bytes is never allowed.
    pub tokens: Vec<Vec<u8>>,
    /// The tokens that are markup and not text.
    pub controls: Vec<Token>,
    /// The tokens that end a reply. They count as control tokens.
    pub stops: Vec<Token>,
}

/// A stretch of a template's text.
pub(crate) enum TextOrToken<'a> {
    Text(&'a str),
    Control(Token),
}

pub(crate) struct Trie {
    trie: TokTrie,
    /// With their spellings, longest first.
    controls: Vec<(Token, String)>,
    boundaries: Vec<Token>,
}

impl Trie {
    pub(crate) fn new(Vocabulary { mut tokens, mut controls, mut stops }: Vocabulary) -> Result<Self, Problem> {
        stops.retain(|&token| (token as usize) < tokens.len());
        let Some(&stop) = stops.first() else {
            return Err(Problem::Invalid("the model names no end-of-text token, so a reply could never end".into()));
        };
        controls.extend(&stops);
        controls.sort_unstable();
        controls.dedup();
        let mut spelled = Vec::new();
        for token in controls {
            let Some(bytes) = tokens.get_mut(token as usize).filter(|bytes| !bytes.is_empty()) else { continue };
            spelled.push((token, String::from_utf8_lossy(bytes).into_owned()));
            bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        }
        spelled.sort_by_key(|(_, text)| Reverse(text.len()));
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, stop), &tokens).with_eos_tokens(&stops);
        let boundaries = (0..).zip(&tokens).filter(|(_, bytes)| unique::is_boundary(bytes)).map(|(id, _)| id).collect();
        Ok(Self { trie, controls: spelled, boundaries })
    }

    /// The tokens for which [`unique::is_boundary`] holds.
    pub(crate) fn boundaries(&self) -> &[Token] {
        &self.boundaries
    }

    /// Cuts a template's text at the control tokens that it spells.
    pub(crate) fn pieces<'a>(&self, mut text: &'a str) -> Vec<TextOrToken<'a>> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let found = self.controls.iter().filter_map(|(token, name)| Some((text.find(name)?, *token, name.len())));
            let (piece, length) = match found.min_by_key(|&(at, ..)| at) {
                Some((0, token, length)) => (TextOrToken::Control(token), length),
                Some((at, ..)) => (TextOrToken::Text(&text[..at]), at),
                None => (TextOrToken::Text(text), text.len()),
            };
            pieces.push(piece);
            text = &text[length..];
        }
        pieces
    }

    /// A template's text as the trie's bytes.
    pub(crate) fn bytes(&self, text: &str) -> Vec<u8> {
        let bytes = |piece| match piece {
            TextOrToken::Text(text) => text.as_bytes(),
            TextOrToken::Control(token) => self.trie.token(token),
        };
        self.pieces(text).into_iter().flat_map(bytes).copied().collect()
    }
}

impl TokenizerEnv for Trie {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        self.trie.greedy_tokenize(bytes)
    }

    /// So a mask holds every token that fits, and the model chooses how fixed text is cut.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

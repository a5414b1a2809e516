//! Enforces `uniqueItems`, which no context-free grammar can, by narrowing the grammar's masks.
//!
//! Wherever an item of such an array may begin, the grammar also takes [`PROBE`]. Trying that byte tells which arrays
//! these are, in any format and any branch of a union, so nothing here reads a schema. A token stays in a mask only if
//! the grammar has a way on from it to an item that the array does not hold yet. With the solver's check that there are
//! enough values for `minItems`, a reply so never meets a dead end.

mod scanner;

use std::collections::HashMap;

use dalsegno_engine::Token;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie, TokenizerEnv, TrieNode};

pub(crate) use self::scanner::Scanner;
use crate::vocabulary::Trie;

/// No UTF-8 text holds it, and no mask lets it through.
pub(crate) const PROBE: u8 = 0xFE;

/// Bytes that are tried for one mask, and that are looked ahead.
const MAX_STEPS: usize = 20_000_000;
const MAX_LOOK_AHEAD: usize = 16 << 10;

const TOO_MUCH_WORK: &str = "keeping the items of an array distinct is too much work";

/// What may stand outside strings, less white space. Those that end a value come first, and those that nest last.
const STRUCTURE: &[u8] = b"]},:\"0123456789-.truefalsnE+[{";

/// Whether a token can begin or end an item, or holds the probe. Any other only goes on with the current item.
pub(crate) fn is_boundary(token: &[u8]) -> bool {
    token.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER)
        && token.iter().any(|byte| [b',', b']', b'}', PROBE].contains(byte))
}

/// Takes out of the grammar's `mask` the tokens that repeat an item, or leave no other choice.
pub(crate) fn narrow(
    mask: &mut SimpleVob,
    scanner: &Scanner,
    grammar: &mut dyn Recognizer,
    trie: &Trie,
) -> Result<(), String> {
    let mut search = Search { grammar, trie: trie.tok_trie(), steps: 0, known: HashMap::new() };
    if scanner.may_repeat() {
        search.walk(mask, Some(scanner), trie.tok_trie().root())?;
    }
    for &token in trie.boundaries() {
        let bytes = trie.tok_trie().token(token);
        if mask.is_allowed(token) && scanner.may_object_to(bytes) && search.after(scanner, bytes)?.is_none() {
            mask.disallow_token(token);
        }
    }
    Ok(())
}

/// Moves `scanner` past a token, before the grammar is.
pub(crate) fn advance(
    scanner: &mut Scanner,
    token: Token,
    grammar: &mut dyn Recognizer,
    trie: &Trie,
) -> Result<(), String> {
    let bytes = trie.tok_trie().token(token);
    if bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
        *scanner = Scanner::default();
    } else if scanner.is_in_array() || bytes.contains(&b'[') || bytes.contains(&PROBE) {
        let mut search = Search { grammar, trie: trie.tok_trie(), steps: 0, known: HashMap::new() };
        *scanner = search.after(scanner, bytes)?.ok_or("the token does not fit, or repeats an item")?;
        scanner.settle();
    }
    Ok(())
}

/// Each method leaves the grammar where it found it.
struct Search<'a> {
    grammar: &'a mut dyn Recognizer,
    trie: &'a TokTrie,
    steps: usize,
    /// Whether there is a way on, by [`Scanner::place`].
    known: HashMap<u64, bool>,
}

impl Search<'_> {
    /// Checks the tokens below `node` for as long as they follow an earlier item. Without a scanner, none is allowed.
    fn walk(&mut self, mask: &mut SimpleVob, scanner: Option<&Scanner>, node: &TrieNode) -> Result<(), String> {
        let trie = self.trie;
        for child in trie.node_children(node).filter(|child| child.byte() != TokTrie::SPECIAL_TOKEN_MARKER) {
            if !self.push(child.byte())? {
                continue;
            }
            let next = scanner.and_then(|scanner| self.read(scanner.clone(), child.byte()));
            if next.as_ref().is_none_or(Scanner::may_repeat) {
                if let Some(token) = child.token_id()
                    && !next.as_ref().map_or(Ok(false), |next| self.has_way_on(next, 0))?
                {
                    mask.disallow_token(token);
                }
                self.walk(mask, next.as_ref(), child)?;
            }
            self.grammar.pop_bytes(1);
        }
        Ok(())
    }

    /// The scanner after `bytes`, if they may come.
    fn after(&mut self, scanner: &Scanner, bytes: &[u8]) -> Result<Option<Scanner>, String> {
        let (mut next, mut pushed) = (Some(scanner.clone()), 0);
        for &byte in bytes {
            let Some(scanner) = next.take() else { break };
            if self.push(byte)? {
                pushed += 1;
                next = self.read(scanner, byte);
            }
        }
        let has_way_on = next.as_ref().map_or(Ok(false), |next| self.has_way_on(next, 0))?;
        self.grammar.pop_bytes(pushed);
        Ok(next.filter(|_| has_way_on))
    }

    /// Whether the items that are being written can all end up new.
    fn has_way_on(&mut self, scanner: &Scanner, depth: usize) -> Result<bool, String> {
        if !scanner.may_repeat() {
            return Ok(true);
        }
        if let Some(&known) = self.known.get(&scanner.place()) {
            return Ok(known);
        }
        if depth == MAX_LOOK_AHEAD {
            return Err(TOO_MUCH_WORK.into());
        }
        let bytes = if scanner.is_in_string() { Vec::from_iter(b' '..PROBE) } else { STRUCTURE.into() };
        let (mut open, mut is_found) = (Vec::new(), false);
        for byte in bytes {
            if self.push(byte)? {
                let next = self.trie.token_id(&[byte]).and_then(|_| self.read(scanner.clone(), byte));
                self.grammar.pop_bytes(1);
                is_found = next.as_ref().is_some_and(|next| !next.may_repeat());
                open.extend(next.map(|next| (byte, next)));
            }
            if is_found {
                break;
            }
        }
        for (byte, next) in open {
            if !is_found && self.push(byte)? {
                is_found = self.has_way_on(&next, depth + 1)?;
                self.grammar.pop_bytes(1);
            }
        }
        self.known.insert(scanner.place(), is_found);
        Ok(is_found)
    }

    fn push(&mut self, byte: u8) -> Result<bool, String> {
        self.steps += 1;
        if self.steps > MAX_STEPS { Err(TOO_MUCH_WORK.into()) } else { Ok(self.grammar.try_push_byte(byte)) }
    }

    /// The scanner after a byte that was just pushed, unless that repeats an item.
    fn read(&mut self, mut scanner: Scanner, byte: u8) -> Option<Scanner> {
        self.steps += scanner.size();
        let is_unique = b"[,".contains(&byte) && self.grammar.byte_allowed(PROBE);
        (byte != PROBE && scanner.read(byte, is_unique)).then_some(scanner)
    }
}

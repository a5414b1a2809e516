//! Jump-forward decoding: the text that a grammar leaves no real choice about. The engine verifies it as drafts.
//!
//! JSON may have white space between any two of its tokens, so few of its bytes are strictly forced. Where white space
//! is the only choice, the proposal takes what the reply has used in such places before.

use std::collections::HashMap;

use dalsegno_engine::Token;
use llguidance::toktrie::TokTrie;

use crate::matcher::Matcher;

/// No step has room for the tokens of more.
const MAX_BYTES: usize = 64;

/// The white space that a reply puts between the parts of its JSON.
#[derive(Clone, Default)]
pub(crate) struct Spacing {
    /// Open brackets. Those inside strings count too, which does no harm while they are paired.
    depth: i32,
    /// The last two bytes that were not white space, and what has come since.
    last: [u8; 2],
    gap: Vec<u8>,
    after_key: Option<Vec<u8>>,
    /// Before a string, by depth and by the mark before it.
    before_item: HashMap<(i32, u8), Vec<u8>>,
}

impl Spacing {
    pub(crate) fn read(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte.is_ascii_whitespace() {
                self.gap.extend((self.gap.len() < MAX_BYTES).then_some(byte));
                continue;
            }
            let gap = std::mem::take(&mut self.gap);
            match (self.last, byte) {
                ([b'"', b':'], _) => self.after_key = Some(gap),
                ([_, mark @ (b'{' | b'[' | b',')], b'"') => drop(self.before_item.insert((self.depth, mark), gap)),
                _ => {}
            }
            self.depth += i32::from(b"{[".contains(&byte)) - i32::from(b"}]".contains(&byte));
            self.last = [self.last[1], byte];
        }
    }

    /// What is still to come of the white space before `next`, which may be unknown.
    fn before(&self, next: Option<u8>) -> &[u8] {
        let item = |depth, mark| self.before_item.get(&(depth, mark)).map(Vec::as_slice);
        let line = |depth| item(depth, b'{').filter(|gap| gap.contains(&b'\n'));
        let whole = match (self.last, next) {
            ([b'"', b':'], _) => self.after_key.as_deref().unwrap_or(b" "),
            ([_, b','], _) => item(self.depth, b',').or(line(self.depth)).unwrap_or(b" "),
            ([_, mark @ (b'{' | b'[')], Some(b'"')) => item(self.depth, mark).unwrap_or_default(),
            (_, Some(b'}')) if line(self.depth).is_some() => line(self.depth - 1).unwrap_or(b"\n"),
            _ => b"",
        };
        whole.strip_prefix(&self.gap[..]).unwrap_or_default()
    }
}

/// The tokens that are likely to follow. `matcher` and `spacing` are copies, which this uses up.
pub(crate) fn jump_forward(mut matcher: Matcher, mut spacing: Spacing, trie: &TokTrie) -> Vec<Token> {
    let mut text = Vec::new();
    while text.len() < MAX_BYTES {
        let mut bytes = matcher.force_bytes();
        let text_bytes = bytes.iter().take_while(|&&byte| byte != TokTrie::SPECIAL_TOKEN_MARKER).count();
        bytes.truncate(text_bytes.min(MAX_BYTES));
        if bytes.is_empty() {
            let mut allows = |byte: &u8| trie.token_id(&[*byte]).is_some_and(|token| matcher.may_take(token));
            // Only free text has room for this byte, and white space there is no matter of habit.
            if allows(&b'~') {
                break;
            }
            let mut choices = (b'!'..b'~').filter(allows);
            let only = choices.next().filter(|_| choices.next().is_none());
            bytes.extend(spacing.before(only).iter().copied().chain(only));
        }
        let tokens: Option<Vec<Token>> = bytes.iter().map(|&byte| trie.token_id(&[byte])).collect();
        if bytes.is_empty() || tokens.is_none_or(|tokens| matcher.consume(&tokens).is_err()) {
            break;
        }
        spacing.read(&bytes);
        text.extend(bytes);
    }
    tokenize(&text, trie)
}

/// Tokenizers join a space to what follows it. Otherwise they mostly take the longest token.
fn tokenize(text: &[u8], trie: &TokTrie) -> Vec<Token> {
    let starts =
        (1..text.len().saturating_sub(1)).filter(|&at| text[at] == b' ' && !text[at + 1].is_ascii_whitespace());
    let edges: Vec<usize> = [0].into_iter().chain(starts).chain([text.len()]).collect();
    edges.array_windows().flat_map(|&[start, end]| trie.greedy_tokenize(&text[start..end])).collect()
}

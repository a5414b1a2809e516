//! Look-aheads at the start of a pattern, as zod and pydantic write them. Each is a pattern of its own.

use serde_json::{Value, json};

use super::keywords::check_pattern;

/// Schemas that together say what `pattern` does. `None` if it has no such look-ahead, or a fault elsewhere.
pub(super) fn split(pattern: &str) -> Option<Vec<Value>> {
    let mut parts = Vec::new();
    let mut rest = pattern.strip_prefix('^')?;
    // A line at no place of which something begins.
    let repeated = ["(", "(?:"].iter().find_map(|open| rest.strip_prefix(open)?.strip_suffix(".)*$"));
    if let Some((false, inner, "")) = repeated.and_then(lookahead) {
        parts.push((false, format!("(?:{inner})")));
        rest = ".*$";
    }
    while let Some((is_positive, inner, after)) = lookahead(rest) {
        parts.push((is_positive, format!("^(?:{inner})")));
        rest = after;
    }
    if parts.is_empty() || rest.starts_with(['*', '+', '?', '{']) || outermost(rest).any(|(_, mark)| mark == '|') {
        return None;
    }
    parts.push((true, format!("^{rest}")));
    let schema = |(is_positive, pattern): (bool, String)| {
        check_pattern(&pattern).ok()?;
        Some(if is_positive {
            json!({ "pattern": pattern })
        } else {
            json!({ "not": { "type": "string", "pattern": pattern } })
        })
    };
    parts.into_iter().rev().map(schema).collect()
}

/// Whether the look-ahead that `pattern` begins with is positive, what it holds, and what follows it.
fn lookahead(pattern: &str) -> Option<(bool, &str, &str)> {
    let inside = pattern.strip_prefix("(?=").or_else(|| pattern.strip_prefix("(?!"))?;
    let (end, _) = outermost(inside).find(|&(_, mark)| mark == ')')?;
    Some((pattern.starts_with("(?="), &inside[..end], &inside[end + 1..]))
}

/// The characters that are in no group, class or escape, with their offsets.
fn outermost(pattern: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut depth, mut is_escaped, mut is_in_class) = (0, false, false);
    pattern.char_indices().filter(move |&(_, character)| {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            _ if is_in_class => is_in_class = character != ']',
            '[' => is_in_class = true,
            '(' => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ => return depth == 0,
        }
        false
    })
}

//! Changes what the lexemes of a compiled grammar match.

use std::mem;

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use llguidance::earley::lexerspec::{LexemeClass, LexemeSpec, LexerSpec};

use crate::error::brief;

/// Replaces each lexeme for which `change` has a regular expression. They keep their places, since the parser's rules
/// know them by index. Literals and white space are passed over.
pub(crate) fn rewrite(
    lexer: &mut LexerSpec,
    mut change: impl FnMut(&RegexBuilder, LexemeClass, ExprRef) -> Option<RegexAst>,
) -> Result<(), String> {
    let (current_class, mut lexemes) = (lexer.current_class, mem::take(&mut lexer.lexemes));
    // A new lexeme is numbered by the count of those before it, unless one of them is like it. White space is not.
    let Some(filler) = lexemes.first().cloned() else { return Ok(()) };
    for lexeme in &mut lexemes {
        if let Some(regex) = expression(lexeme).and_then(|old| change(&lexer.regex_builder, lexeme.class(), old)) {
            let regex = RegexAst::ExprRef(lexer.regex_builder.mk(&regex).map_err(brief)?);
            lexer.current_class = lexeme.class();
            let index =
                lexer.add_greedy_lexeme(String::new(), regex, false, None, lexeme.max_tokens()).map_err(brief)?;
            *lexeme = lexer.lexemes.remove(index.as_usize());
        }
        lexer.lexemes.push(filler.clone());
    }
    (lexer.current_class, lexer.lexemes) = (current_class, lexemes);
    Ok(())
}

/// What a lexeme matches, unless it is a literal or white space. Only its description tells: `[3] name  (ExprRef 12)`.
fn expression(lexeme: &LexemeSpec) -> Option<ExprRef> {
    let description = lexeme.to_string(usize::MAX, None);
    let (_, id) = description.strip_suffix(')')?.rsplit_once("(ExprRef ")?;
    id.parse().ok().map(ExprRef::new)
}

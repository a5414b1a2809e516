//! Ends the digits and the exponent of every JSON number where a double's do.
//!
//! llguidance lets a number run on for ever, and no keyword of a schema bounds its spelling. So each lexeme of a JSON
//! part that can be a number is intersected with the spellings of doubles. The lexer then never enters a number that it
//! cannot finish, and digits in strings and in clients' own terminals stay free.

use llguidance::api::{GrammarWithLexer, SkipSpec};
use llguidance::derivre::raw::DerivCache;
use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::lexerspec::LexerSpec;
use serde_json::{Deserializer, Value};

use crate::error::brief;
use crate::lexer::rewrite;
use crate::schema::WHITESPACE;

/// Digits before the point: enough for every integer of 64 bits.
const WHOLE_DIGITS: usize = 20;

/// Significant digits that tell all doubles apart.
const ROUND_TRIP_DIGITS: usize = 17;

/// Significant digits with which no two decimals round to one double, so that none rounds onto an exclusive bound.
const DISTINCT_DIGITS: usize = 15;

/// Exponents after one whole digit, and after several, that leave the number finite.
const EXPONENT: &str = r"[eE](?:\+?(?:[0-2]?[0-9]{1,2}|30[0-7])|-(?:[0-2]?[0-9]{1,2}|3[01][0-9]|32[0-4]))";
const SHORT_EXPONENT: &str = "[eE][+-]?[0-9]{1,2}";

/// The numbers from 1e308 on, up to the digits of the largest double.
const LARGEST: &str = r"1(?:\.(?:[0-6][0-9]{0,15}|7|7[0-8][0-9]{0,14}|7976931348623157))?[eE]\+?308";

/// What llguidance skips in a `%json` rule of a client's Lark grammar.
const EMBEDDED_WHITESPACE: &str = r"[\x20\x0A\x0D\x09]+";

/// How long the fractions in one grammar may be.
#[derive(Default)]
pub(crate) struct Precision {
    has_embedded_schema: bool,
    has_exclusive_bound: bool,
    /// The most that a constant in a schema needs: significant digits, and zeros between the point and them.
    digits: usize,
    zeros: usize,
}

impl Precision {
    /// `None` if no part is JSON.
    pub(crate) fn of(grammars: &[GrammarWithLexer]) -> Option<Self> {
        let rules =
            grammars.iter().flat_map(|grammar| &grammar.lark_grammar).flat_map(|lark| lark.split("%json").skip(1));
        let embedded: Vec<Value> =
            rules.filter_map(|rule| Deserializer::from_str(rule).into_iter().next()?.ok()).collect();
        let mut open: Vec<_> = grammars.iter().flat_map(|grammar| &grammar.json_schema).chain(&embedded).collect();
        let mut precision =
            (!open.is_empty()).then(|| Self { has_embedded_schema: !embedded.is_empty(), ..Self::default() })?;
        while let Some(value) = open.pop() {
            match value {
                Value::Array(items) => open.extend(items),
                Value::Object(members) => {
                    precision.has_exclusive_bound |= members.keys().any(|key| key.starts_with("exclusiveM"));
                    open.extend(members.values());
                }
                _ => value.as_f64().into_iter().for_each(|constant| precision.make_room(constant)),
            }
        }
        Some(precision)
    }

    fn make_room(&mut self, constant: f64) {
        let text = constant.abs().to_string();
        let Some((whole, fraction)) = text.split_once('.') else { return };
        let significant = if whole == "0" { fraction.trim_start_matches('0').len() } else { text.len() - 1 };
        self.digits = self.digits.max(significant);
        self.zeros = self.zeros.max(fraction.len().saturating_sub(significant));
    }

    fn pattern(&self) -> String {
        let digits = self.digits.max(if self.has_exclusive_bound { DISTINCT_DIGITS } else { ROUND_TRIP_DIGITS });
        // One more than a bound has, for the numbers below it.
        let zeros = digits.max(self.zeros + 1);
        let fraction = |whole: usize| match digits.saturating_sub(whole) {
            0 => String::new(),
            rest => format!(r"(?:\.[0-9]{{1,{rest}}})?"),
        };
        let small = format!(r"0(?:\.(?:0{{1,{zeros}}}|0{{0,{zeros}}}[1-9][0-9]{{0,{}}}))?", digits - 1);
        let large: Vec<_> =
            (2..=WHOLE_DIGITS).map(|whole| format!("[1-9][0-9]{{{}}}{}", whole - 1, fraction(whole))).collect();
        let (unit, large) = (fraction(1), large.join("|"));
        format!("-?(?:(?:{small}|[1-9]{unit})(?:{EXPONENT})?|(?:{large})(?:{SHORT_EXPONENT})?|{LARGEST})")
    }

    /// Narrows the lexemes that can be numbers.
    pub(crate) fn bound(&self, lexer: &mut LexerSpec) -> Result<(), String> {
        let current_class = lexer.current_class;
        // The JSON parts are the grammars that skip this white space.
        let skips = [WHITESPACE].into_iter().chain(self.has_embedded_schema.then_some(EMBEDDED_WHITESPACE));
        let json = skips.map(|skip| lexer.setup_lexeme_class_with_skip(SkipSpec::once(RegexAst::Regex(skip.into()))));
        let json = json.collect::<Result<Vec<_>, _>>().map_err(brief)?;
        let no_number = [RegexAst::Regex("[^0-9-]".into()), RegexAst::ExprRef(ExprRef::ANY_BYTE_STRING)];
        let allowed = RegexAst::Or(vec![RegexAst::Regex(self.pattern()), RegexAst::Concat(no_number.into())]);
        let allowed = lexer.regex_builder.mk(&allowed).map_err(brief)?;

        let (mut expressions, mut derivatives) = (lexer.regex_builder.exprset().clone(), DerivCache::new());
        lexer.current_class = current_class;
        rewrite(lexer, |_, class, lexeme| {
            let mut may_begin_with =
                |&byte| derivatives.derivative(&mut expressions, lexeme, byte) != ExprRef::NO_MATCH;
            let may_be_number = json.contains(&class) && b"-0123456789".iter().any(&mut may_begin_with);
            may_be_number.then(|| RegexAst::And(vec![RegexAst::ExprRef(lexeme), RegexAst::ExprRef(allowed)]))
        })
    }
}

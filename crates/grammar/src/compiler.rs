//! One model's grammar compiler, and the grammars that it has compiled lately.
//!
//! Every limit counts work and not time, so a grammar that is taken once is always taken.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

use dalsegno_engine::Constraint;
use llguidance::api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{InferenceCapabilities, TokEnv};
use llguidance::{Logger, ParserFactory, panic_utils};

use crate::cursor::Compiled;
use crate::error::brief;
use crate::grammar::part_name;
use crate::matcher::Matcher;
use crate::numbers::Precision;
use crate::schema::Replacements;
use crate::thinking::ThinkingBudget;
use crate::vocabulary::Trie;
use crate::{Error, Grammar, Part, Problem, Thinking, Vocabulary, lark};

/// The most compiled grammars that are kept.
const KEPT: usize = 32;

/// llguidance recurses along chains of rules, references and properties. The size limits keep that well below this.
const STACK_BYTES: usize = 256 << 20;

/// A string with a `maxLength` takes new states for each character that it has.
const MAX_LEXER_STATES: usize = 1_000_000;

/// Each part sets up its own strings and numbers, so the work that lexers may take to build grows with their count.
const LEXER_FUEL_PER_PART: u64 = 5_000;

/// How llguidance says that a grammar has more than 2^16 symbols.
const TOO_MANY_SYMBOLS: &str = "CSymIdx out of range";

/// The most recently used last, each under its source and with its bytes.
type Recent = VecDeque<(String, Arc<Compiled>, usize)>;

/// Turns grammars into constraints, from any number of threads.
pub struct Compiler {
    trie: Arc<Trie>,
    factory: ParserFactory,
    recent: Mutex<Recent>,
    most_kept_bytes: usize,
    /// The latest that was too large to keep, for as long as a request has it.
    oversized: Mutex<(String, Weak<Compiled>)>,
}

impl Compiler {
    /// Builds the token trie, which takes long enough to put off until a request needs it. Compiled grammars are kept
    /// in `most_kept_bytes`.
    pub fn new(vocabulary: Vocabulary, most_kept_bytes: usize) -> Result<Self, Error> {
        let trie = Arc::new(Trie::new(vocabulary)?);
        let tokens: TokEnv = trie.clone();
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| Problem::Invalid(brief(error)))?;
        // A slow mask delays only its own stream, so the limits on one step are ten times llguidance's.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 20_000,
            step_max_items: 500_000,
            step_lexer_fuel: 2_000_000,
            max_lexer_states: MAX_LEXER_STATES,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { trie, factory, recent: Mutex::default(), most_kept_bytes, oversized: Mutex::default() })
    }

    /// What the grammars that it keeps take, by [`Grammar::compiled_bytes`].
    pub fn kept_bytes(&self) -> usize {
        total_bytes(&self.recent())
    }

    /// The constraint of a reply that reasons as `thinking` says and then gives an `answer`. Without one, the answer
    /// is free. This may take a second, so it belongs on a thread that may block.
    pub fn compile(&self, answer: Option<&Grammar>, thinking: Option<&Thinking>) -> Result<Arc<dyn Constraint>, Error> {
        if let Some(compiled) = self.kept(answer, thinking) {
            return Ok(compiled);
        }
        let key = key(answer, thinking);
        let matcher = answer.map(|answer| on_large_stack(|| self.matcher(answer, thinking))).transpose()?;
        let budget = thinking.and_then(|thinking| ThinkingBudget::new(thinking, &self.trie));
        let compiled = Arc::new(Compiled { trie: Arc::clone(&self.trie), matcher: matcher.map(Mutex::new), budget });
        let (mut recent, bytes) = (self.recent(), answer.map_or(0, Grammar::compiled_bytes));
        if bytes <= self.most_kept_bytes {
            recent.push_back((key, Arc::clone(&compiled), bytes));
        } else {
            *self.oversized() = (key, Arc::downgrade(&compiled));
        }
        while recent.len() > KEPT || total_bytes(&recent) > self.most_kept_bytes {
            recent.pop_front();
        }
        Ok(compiled)
    }

    /// The same, if it is compiled already.
    fn kept(&self, answer: Option<&Grammar>, thinking: Option<&Thinking>) -> Option<Arc<dyn Constraint>> {
        let (key, mut recent) = (key(answer, thinking), self.recent());
        let index = recent.iter().position(|(other, ..)| *other == key);
        let entry = index.and_then(|index| recent.remove(index)).inspect(|entry| recent.push_back(entry.clone()));
        let shared = || Some(self.oversized()).filter(|latest| latest.0 == key)?.1.upgrade();
        Some(entry.map(|entry| entry.1).or_else(shared)?)
    }

    fn oversized(&self) -> MutexGuard<'_, (String, Weak<Compiled>)> {
        self.oversized.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tries the parts as they are, then each checked and mended alone, then with only the strict ones enforced.
    fn matcher(&self, answer: &Grammar, thinking: Option<&Thinking>) -> Result<Matcher, Error> {
        let reply = lark::reply(answer, thinking, &self.trie);
        let attempt = |translate: &dyn Fn(&Part) -> Result<GrammarWithLexer, Error>| {
            let (mut reply, mut grammars, mut names) = (reply.clone(), Vec::new(), HashMap::new());
            for (index, part) in answer.parts.iter().enumerate() {
                // Parts that come to the same grammar share it, since llguidance has only 2^16 symbols.
                let grammar = translate(part)?;
                let source = (grammar.json_schema.as_ref().map(ToString::to_string), grammar.lark_grammar.clone());
                let name = names.entry(source).or_insert_with(|| {
                    grammars.push(GrammarWithLexer { name: Some(part_name(index)), ..grammar });
                    part_name(index)
                });
                reply += &format!("{}: @{name}\n", part_name(index));
            }
            grammars.insert(0, GrammarWithLexer::from_lark(reply));
            Ok::<_, Error>(self.build(grammars))
        };
        let is_too_large = match attempt(&|part| part.translate(None))? {
            Ok(matcher) => return Ok(matcher),
            Err(reason) => reason.contains(TOO_MANY_SYMBOLS),
        };
        // Parts that are too large only together have no keyword to drop.
        if !is_too_large || answer.parts.len() == 1 {
            let probe = |grammar| self.build(vec![grammar]).map(drop);
            if let Ok(matcher) = attempt(&|part| part.translate(Some(&probe)))? {
                return Ok(matcher);
            }
        }
        let last = attempt(&|part| if part.strict { part.translate(None) } else { Ok(part.loosest()) })?;
        Ok(last.map_err(Problem::Invalid)?)
    }

    fn build(&self, grammars: Vec<GrammarWithLexer>) -> Result<Matcher, String> {
        let (precision, replacements) = (Precision::of(&grammars), Replacements::of(&grammars));
        let mut limits = self.factory.limits().clone();
        limits.initial_lexer_fuel += LEXER_FUEL_PER_PART * grammars.len() as u64;
        let source = GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None });
        let translate = || source.to_internal(Some(self.factory.tok_env().clone()), limits.clone());
        let (rules, mut lexer) = panic_utils::catch_unwind(AssertUnwindSafe(translate)).map_err(brief)?;
        replacements.apply(&mut lexer)?;
        if let Some(precision) = precision {
            precision.bound(&mut lexer)?;
        }
        let (grammar, silence) = (GrammarInit::Internal(rules, lexer), Logger::new(0, 0));
        let parser =
            self.factory.create_parser_from_init_ext(grammar, silence, InferenceCapabilities::default(), limits);
        let parser = parser.map_err(brief)?;
        let mut matcher = Matcher::new(parser, Arc::clone(&self.trie), replacements.has_probe());
        matcher.mask().map_err(|reason| format!("no reply can begin under it ({reason})"))?;
        Ok(matcher)
    }
}

/// Unlike equality of JSON values, this text tells apart schemas whose properties differ only in order.
fn key(answer: Option<&Grammar>, thinking: Option<&Thinking>) -> String {
    format!("{answer:?} {thinking:?}")
}

fn total_bytes(recent: &Recent) -> usize {
    recent.iter().map(|(.., bytes)| bytes).sum()
}

pub(crate) fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let worker = worker.map_err(|error| Problem::Invalid(format!("there is no thread to compile it: {error}")))?;
        worker.join().unwrap_or_else(|_| Err(Problem::Invalid("its compiler panicked".into()).into()))
    })
}

//! From a request's texts to what an encoder reads. Long texts are cut as in sentence-transformers.

use std::borrow::Cow;

use dalsegno_chat::{PairWrapper, PromptError};
use dalsegno_plan::Token;

use super::{Encoder, Wrapping};

/// Of a text, this much is tokenized for each token of the context. If that does not fill it, more is, up to a limit.
const BYTES_PER_TOKEN: usize = 128;
const MOST_BYTES: usize = 1 << 20;

/// The memory for a byte of the text that is being tokenized: its copies in the template, and its tokens.
const TEXT_BYTES: usize = 16;
/// The same in the template of a pair, where every byte may need an escape.
const ESCAPED_TEXT_BYTES: usize = 64;

/// A text to embed.
#[derive(Clone, Debug)]
pub enum Input {
    /// It gets the prompt and the special tokens.
    Text(String),
    /// They are read as they are.
    Tokens(Vec<Token>),
}

/// How texts are prepared.
#[derive(Clone, Debug)]
pub struct InputOptions {
    /// Whether a text that is too long is cut, and not refused.
    pub truncate: bool,
    /// One of the model's named prompts, in place of its default.
    pub prompt: Option<String>,
}

/// A text or a pair of texts as a model reads it, special tokens included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text {
    /// At least one.
    pub tokens: Vec<Token>,
    /// For each token, which text of the pair it belongs to.
    pub token_types: Vec<u8>,
}

/// Texts that are ready to run.
#[derive(Default)]
pub struct Inputs {
    /// In the order given.
    pub texts: Vec<Text>,
    /// For each, whether it was cut.
    pub truncated: Vec<bool>,
    /// The memory that they take.
    pub bytes: usize,
    /// The most that they and the work on them may take.
    allowance: usize,
}

/// Why texts cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    /// One has more tokens than the context.
    #[error("text {index} has at least {tokens} tokens, and the model reads at most {context}")]
    TooLong {
        /// Counted from zero.
        index: usize,
        /// With the special ones.
        tokens: usize,
        /// The most that it may have.
        context: usize,
    },
    /// A reranker's template and the query leave no room for a document.
    #[error("the query has at least {tokens} tokens in the model's template, and the model reads at most {context}")]
    LongQuery {
        /// With the template's.
        tokens: usize,
        /// The most that a pair may have.
        context: usize,
    },
    /// One cannot be used for another reason.
    #[error("text {0} {1}")]
    Text(usize, String),
    /// They have to be prepared again, with an allowance of at least so many bytes.
    #[error("preparing the texts needs {0} bytes of memory")]
    NeedsMemory(usize),
    /// The model has no prompt of the name that was asked for. It has these.
    #[error("must be one of the model's prompts: {0:?}")]
    Prompt(Vec<String>),
}

/// A text's own tokens, and whether some of its bytes were passed over.
type Bare = (Vec<Token>, bool);

impl Encoder {
    /// Prepares texts for embedding, in at most `allowance` bytes of memory.
    pub fn inputs(&self, inputs: &[Input], options: &InputOptions, allowance: usize) -> Result<Inputs, InputError> {
        let (prompt, mut all) = (self.prompt(options.prompt.as_ref())?, Inputs { allowance, ..Inputs::default() });
        for input in inputs {
            match input {
                Input::Text(text) => {
                    let bare = self.bare(&all, prompt, text)?;
                    self.add(&mut all, &[&bare], options.truncate)?;
                }
                Input::Tokens(given) => {
                    let tokens = given[..given.len().min(self.context)].to_vec();
                    let text = Text { token_types: vec![0; tokens.len()], tokens };
                    self.admit(&mut all, text, given.len(), options.truncate)?;
                }
            }
        }
        Ok(all)
    }

    /// Prepares a query and its documents. For a cross-encoder these are pairs. For an embedding model they are the
    /// documents and then the query, each with the model's prompt for its kind.
    pub fn ranking(
        &self,
        query: &str,
        documents: &[String],
        options: &InputOptions,
        allowance: usize,
    ) -> Result<Inputs, InputError> {
        let (usual, truncate) = (self.prompt(options.prompt.as_ref())?, options.truncate);
        let mut all = Inputs { allowance, ..Inputs::default() };
        if let Wrapping::Pair(wrapper) = &self.wrapping {
            self.add_wrapped_pairs(&mut all, wrapper, [usual, query], documents, truncate)?;
            return Ok(all);
        }
        let named = |name: &str| self.recipe.prompts.get(name).map_or(usual, String::as_str);
        let is_pair = self.recipe.scores();
        let query = self.bare(&all, if is_pair || options.prompt.is_some() { usual } else { named("query") }, query)?;
        for document in documents {
            let document = self.bare(&all, if is_pair { "" } else { named("document") }, document)?;
            self.add(&mut all, &[&query, &document][usize::from(!is_pair)..], truncate)?;
        }
        if !is_pair {
            self.add(&mut all, &[&query], truncate)?;
        }
        Ok(all)
    }

    /// A pair that is too long loses the end of its document, so a query must leave room for some of that.
    fn add_wrapped_pairs(
        &self,
        all: &mut Inputs,
        wrapper: &PairWrapper,
        [prompt, query]: [&str; 2],
        documents: &[String],
        truncate: bool,
    ) -> Result<(), InputError> {
        let encode = |all: &Inputs, pair: [&str; 2]| {
            let copies = (pair[0].len() + pair[1].len()) * ESCAPED_TEXT_BYTES;
            within(all, copies, |left| wrapper.encode(&self.framer, prompt, pair, left))
        };
        let (alone, is_cut) = self.enough_of(query, |query| encode(all, [query, ""]))?;
        if is_cut || alone.len() >= self.context {
            return Err(InputError::LongQuery { tokens: alone.len(), context: self.context });
        }
        for document in documents {
            let whole = self.enough_of(document, |document| encode(all, [query, document]))?;
            self.add_wrapped(all, &whole, wrapper.tail(), truncate)?;
        }
        Ok(())
    }

    fn prompt(&self, name: Option<&String>) -> Result<&str, InputError> {
        let Some(name) = name.or(self.recipe.default_prompt.as_ref()) else { return Ok("") };
        let prompts = &self.recipe.prompts;
        prompts.get(name).map(String::as_str).ok_or_else(|| InputError::Prompt(prompts.keys().cloned().collect()))
    }

    /// The tokens of the text that comes after `all`.
    fn bare(&self, all: &Inputs, prompt: &str, text: &str) -> Result<Bare, InputError> {
        self.enough_of(text, |read| within(all, read.len() * TEXT_BYTES, |left| self.tokenize(prompt, read, left)))
    }

    /// The tokens of as much of a text as fills the context.
    fn enough_of(
        &self,
        text: &str,
        tokenize: impl Fn(&str) -> Result<Vec<Token>, InputError>,
    ) -> Result<Bare, InputError> {
        let mut bytes = self.context * BYTES_PER_TOKEN;
        loop {
            let read = match self.recipe.cuts_start {
                true => &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..],
                false => &text[..text.floor_char_boundary(bytes)],
            };
            let tokens = tokenize(read)?;
            if read.len() == text.len() || tokens.len() > 2 * self.context || bytes >= MOST_BYTES {
                return Ok((tokens, read.len() < text.len()));
            }
            bytes = MOST_BYTES.min(4 * bytes);
        }
    }

    fn tokenize(&self, prompt: &str, text: &str, allowance: usize) -> Result<Vec<Token>, PromptError> {
        let whole = match &self.wrapping {
            Wrapping::Single(wrapper) => wrapper.wrap(prompt, text)?.into(),
            _ if prompt.is_empty() => Cow::from(text),
            _ => [prompt, text].concat().into(),
        };
        let whole = if self.recipe.lowercases { whole.to_lowercase().into() } else { whole };
        self.framer.encode(&whole, allowance)
    }

    fn cut<'a>(&self, tokens: &'a [Token], most: usize) -> &'a [Token] {
        if self.recipe.cuts_start {
            &tokens[tokens.len().saturating_sub(most)..]
        } else {
            &tokens[..tokens.len().min(most)]
        }
    }

    /// Adds one text or a pair. Of a pair, the longer text is cut first.
    fn add(&self, all: &mut Inputs, parts: &[&Bare], truncate: bool) -> Result<(), InputError> {
        if let (Wrapping::Single(wrapper), [whole]) = (&self.wrapping, parts) {
            return self.add_wrapped(all, whole, wrapper.tail(), truncate);
        }
        let overhead = self.framer.overhead(parts.len());
        let (room, mut kept) =
            (self.context.saturating_sub(overhead), Vec::from_iter(parts.iter().map(|it| &it.0[..])));
        let length = overhead + kept.iter().map(|tokens| tokens.len()).sum::<usize>();
        let mut left = room;
        if let [first, second] = &mut kept[..] {
            let shorter = if first.len() > second.len() { second } else { first };
            *shorter = self.cut(shorter, room / 2);
            left -= shorter.len();
        }
        kept.iter_mut().for_each(|tokens| *tokens = self.cut(tokens, left));
        let (tokens, token_types) = self.framer.frame(&kept);
        self.admit(all, Text { tokens, token_types }, self.uncut_length(parts, length), truncate)
    }

    /// Adds what a template made. If it is cut, it still ends with the template's `tail`.
    fn add_wrapped(&self, all: &mut Inputs, whole: &Bare, tail: &[Token], truncate: bool) -> Result<(), InputError> {
        let mut tokens = self.cut(&whole.0, self.context).to_vec();
        if whole.0.len() > self.context {
            tokens.iter_mut().rev().zip(tail.iter().rev()).for_each(|(token, tail)| *token = *tail);
        }
        let text = Text { token_types: vec![0; tokens.len()], tokens };
        self.admit(all, text, self.uncut_length(&[whole], whole.0.len()), truncate)
    }

    /// The least length of parts of which so many tokens were `read`.
    fn uncut_length(&self, parts: &[&Bare], read: usize) -> usize {
        if parts.iter().any(|part| part.1) { read.max(self.context + 1) } else { read }
    }

    /// `length` is what the text had before it was cut.
    fn admit(&self, all: &mut Inputs, text: Text, length: usize, truncate: bool) -> Result<(), InputError> {
        let (index, context) = (all.texts.len(), self.context);
        if text.tokens.len() > context || length > context && !truncate {
            return Err(InputError::TooLong { index, tokens: length, context });
        }
        if text.tokens.is_empty() {
            return Err(InputError::Text(index, "has no tokens".into()));
        }
        if let Some(token) = text.tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            return Err(InputError::Text(index, format!("has the token {token}, which is outside the vocabulary")));
        }
        all.bytes += 2 * size_of::<Text>() + text.tokens.capacity() * size_of::<Token>() + text.token_types.capacity();
        if all.bytes > all.allowance {
            return Err(InputError::NeedsMemory(all.bytes));
        }
        all.texts.push(text);
        all.truncated.push(length > context);
        Ok(())
    }
}

/// Tokenizes the text that comes after `all`, in the memory that is left beside so many bytes of `copies` of it.
fn within(
    all: &Inputs,
    copies: usize,
    tokenize: impl FnOnce(usize) -> Result<Vec<Token>, PromptError>,
) -> Result<Vec<Token>, InputError> {
    let held = all.bytes + copies;
    tokenize(all.allowance.checked_sub(held).ok_or(InputError::NeedsMemory(held))?).map_err(|error| match error {
        PromptError::NeedsMemory(more) => InputError::NeedsMemory(held + more),
        _ => InputError::Text(all.texts.len(), format!("cannot be read: {error}")),
    })
}

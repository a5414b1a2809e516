//! Fill-in-the-middle (FIM): the prompt that has a code model write what lies between a prefix and a suffix.
//!
//! It is made of the model's own FIM tokens, which are known by their spellings. The code between them stays text.

use dalsegno_plan::Token;

use crate::control::Author;
use crate::{Chat, PromptError, Tokenizer};

/// The tokens before the prefix, the suffix and the middle, as each line of models spells them.
const SPELLINGS: [[&str; 3]; 8] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
];
/// Mistral's tokens before the prefix and the suffix. The suffix comes first, and the middle continues the prefix.
const SUFFIX_FIRST: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
/// The tokens before a repository's name, and before each of its files.
const REPOSITORY: [&str; 2] = ["<|repo_name|>", "<|file_sep|>"];
/// What else ends a middle. A chat model's own stop tokens end turns, and may be none of these.
const ENDS: [&str; 7] =
    ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<file_sep>", "<|file_separator|>", "▁<EOT>"];

/// Code with a gap in it.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    /// Other code for the model to read. What matters least comes first.
    pub files: Vec<SourceFile>,
    /// The code before the gap.
    pub prefix: String,
    /// The code after it.
    pub suffix: String,
}

/// A file, or a part of one.
#[derive(Clone, Debug)]
pub struct SourceFile {
    /// Its path in its repository.
    pub name: String,
    /// Its code.
    pub text: String,
}

impl Infill {
    /// The bytes of all its text.
    pub fn bytes(&self) -> usize {
        // Even an empty file takes a token or two.
        let files: usize = self.files.iter().map(|file| file.name.len() + file.text.len() + 2).sum();
        files + self.prefix.len() + self.suffix.len()
    }
}

/// A model's FIM tokens.
pub(crate) struct FimTokens {
    prefix: Token,
    suffix: Token,
    /// `None` if the suffix comes first.
    middle: Option<Token>,
    repository: Option<[Token; 2]>,
    /// All of the above, and those that only end a middle. Each has the text by which code would spell it.
    markers: Vec<(Token, &'static str)>,
}

impl FimTokens {
    pub fn find(tokenizer: &Tokenizer) -> Option<Self> {
        let known = |spelling: &&'static str| Some((tokenizer.token_id(spelling)?, spelling.trim_start_matches('▁')));
        let whole = |spellings: &[&'static str]| spellings.iter().map(known).collect::<Option<Vec<_>>>();
        let own = SPELLINGS.iter().find_map(|spellings| whole(spellings)).or_else(|| whole(&SUFFIX_FIRST))?;
        let repository = whole(&REPOSITORY);
        Some(Self {
            prefix: own[0].0,
            suffix: own[1].0,
            middle: own.get(2).map(|&(token, _)| token),
            repository: repository.as_ref().map(|tokens| [tokens[0].0, tokens[1].0]),
            markers: own
                .into_iter()
                .chain(repository.into_iter().flatten())
                .chain(ENDS.iter().filter_map(known))
                .collect(),
        })
    }
}

impl Chat {
    /// Whether the model has FIM tokens.
    pub fn can_infill(&self) -> bool {
        self.fim.is_some()
    }

    /// Where the prefix ends in a FIM prompt, which an editor may also have written itself. `None` for any other prompt.
    pub fn cursor(&self, prompt: &[Token]) -> Option<usize> {
        let fim = self.fim.as_ref()?;
        let prefix = prompt.iter().rposition(|&token| token == fim.prefix)?;
        let suffix = prompt.iter().rposition(|&token| token == fim.suffix)?;
        let suffix_is_last = suffix > prefix && prompt.last().copied() == fim.middle;
        Some(if suffix_is_last { suffix } else { prompt.len() })
    }

    /// The tokens that end a middle, beside the model's stop tokens.
    pub fn infill_stop_tokens(&self) -> impl Iterator<Item = Token> {
        self.fim.iter().flat_map(|fim| &fim.markers).map(|&(token, _)| token)
    }

    /// The prompt for `infill`, without as many of its first files as would take it past `most_tokens`. It takes at most
    /// `allowance` bytes of memory beside the tokens.
    pub fn infill(&self, infill: &Infill, most_tokens: usize, allowance: usize) -> Result<Vec<Token>, PromptError> {
        let fim = self.fim.as_ref().ok_or(PromptError::NoInfill)?;
        let encoder = CodeEncoder { chat: self, fim, allowance };
        let prefix = [vec![fim.prefix], encoder.start(&infill.prefix)?].concat();
        let suffix = [vec![fim.suffix], encoder.continuation(&infill.suffix)?].concat();
        let gap = match fim.middle {
            Some(middle) => [prefix, suffix, vec![middle]].concat(),
            None => [suffix, prefix].concat(),
        };
        let mut tokens = encoder.files(&infill.files, most_tokens.saturating_sub(gap.len()))?;
        tokens.extend(gap);
        self.tokenizer.add_prefix(&mut tokens);
        Ok(tokens)
    }
}

/// Tokenizes code so that it spells no control token and no FIM token.
struct CodeEncoder<'a> {
    chat: &'a Chat,
    fim: &'a FimTokens,
    allowance: usize,
}

impl CodeEncoder<'_> {
    fn start(&self, code: &str) -> Result<Vec<Token>, PromptError> {
        let (controls, markers) = (&self.chat.controls, &self.fim.markers);
        let mut escaped_at = controls.unescape(&controls.escape(code, Author::Client)).escaped_at;
        escaped_at.extend(markers.iter().flat_map(|(_, text)| code.match_indices(text)).map(|(at, _)| at));
        escaped_at.sort_unstable();
        let is_control = |token| controls.contains(token) || markers.iter().any(|&(marker, _)| marker == token);
        self.chat.tokenizer.encode_escaped(code, &escaped_at, is_control, self.allowance)
    }

    /// SentencePiece puts a space before a text, which would change the indentation. A line break takes it instead.
    fn continuation(&self, code: &str) -> Result<Vec<Token>, PromptError> {
        if self.chat.tokenizer.has_prefix_space()
            && let Some(tokens) = self.start(&format!("\n{code}"))?.strip_prefix(&self.start("\n")?[..])
        {
            return Ok(tokens.to_vec());
        }
        self.start(code)
    }

    /// The last of `files` that fit in `room` tokens, in the repository-level form of Qwen2.5-Coder if the model has it.
    fn files(&self, files: &[SourceFile], room: usize) -> Result<Vec<Token>, PromptError> {
        let headed = |marker, text: &str| self.continuation(text).map(|tokens| [vec![marker], tokens].concat());
        // Editors name neither their project nor the file that is being edited. These are llama.cpp's names for them.
        let (opening, closing) = match self.fim.repository {
            Some([repository, file]) => (headed(repository, "myproject\n")?, headed(file, "filename\n")?),
            None => (Vec::new(), Vec::new()),
        };
        let (mut kept, mut length) = (Vec::new(), opening.len() + closing.len());
        for SourceFile { name, text } in files.iter().rev() {
            let tokens = match self.fim.repository {
                Some([_, file]) => headed(file, &format!("{name}\n{text}"))?,
                None => self.continuation(&format!("{text}\n\n"))?,
            };
            length += tokens.len();
            if length > room {
                break;
            }
            kept.push(tokens);
        }
        if kept.is_empty() {
            return Ok(Vec::new());
        }
        Ok(opening.into_iter().chain(kept.into_iter().rev().flatten()).chain(closing).collect())
    }
}

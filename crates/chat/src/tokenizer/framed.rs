//! An encoder's tokenizer, which frames a text or a pair of texts in special tokens.

use dalsegno_checkpoint::{Checkpoint, Source};
use dalsegno_plan::Token;
use serde_json::Value;

use super::json::{self, step};
use super::{Tokenizer, gguf, word_piece};
use crate::folder::ModelFolder;
use crate::{LoadError, PromptError};

/// Texts to the tokens that an encoder reads.
#[derive(Debug)]
pub struct Framer {
    pub(super) tokenizer: Tokenizer,
    /// For one text, and for two.
    frames: [Frame; 2],
}

/// Parts in order, each with its token type.
type Frame = Vec<(FramePart, u8)>;

#[derive(Clone, Copy, Debug)]
enum FramePart {
    Special(Token),
    /// The first text or the second.
    Text(usize),
}

impl Framer {
    /// Whether the tokenizer is of the Unigram kind, whose trie takes several times the memory of a vocabulary.
    pub fn is_unigram(checkpoint: &Checkpoint) -> bool {
        let Source::Folder(path) = checkpoint.source() else { return false };
        ModelFolder::open(path).is_ok_and(|folder| json::is_unigram(&folder) == Some(true))
    }

    /// Reads the tokenizer that comes with `checkpoint`.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        match checkpoint.source() {
            Source::Folder(path) => {
                let folder = ModelFolder::open(path)?;
                let (tokenizer, processor) = json::load_with_processor(&folder)?;
                let unknown = || LoadError::invalid(folder.origin(json::FILE), "its post-processor cannot be read");
                Ok(Self { tokenizer, frames: frames(&processor).ok_or_else(unknown)? })
            }
            Source::Gguf(metadata) if metadata.string("tokenizer.ggml.model") == Some("bert") => {
                let (tokenizer, ends) = word_piece::load(metadata)?;
                let [start, end] = ends.map(FramePart::Special);
                Ok(Self { tokenizer, frames: [vec![(start, 0), (FramePart::Text(0), 0), (end, 0)], Vec::new()] })
            }
            Source::Gguf(metadata) => {
                let tokenizer = gguf::load(metadata)?;
                let end = tokenizer.eos().filter(|_| metadata.flag("tokenizer.ggml.add_eos_token") == Some(true));
                let start = tokenizer.0.traits.prefix.iter().copied().map(FramePart::Special);
                let ended = |text| [FramePart::Text(text)].into_iter().chain(end.map(FramePart::Special));
                let frames =
                    [1, 2].map(|texts| start.clone().chain((0..texts).flat_map(ended)).map(|part| (part, 0)).collect());
                Ok(Self { tokenizer, frames })
            }
            Source::Synthetic => Err(LoadError::Synthetic),
        }
    }

    /// A text's own tokens. As in transformers, special tokens that it spells are read as such. It takes at most
    /// `allowance` bytes of memory beside them.
    pub fn encode(&self, text: &str, allowance: usize) -> Result<Vec<Token>, PromptError> {
        self.tokenizer.encode_escaped(text, &[], |_| false, allowance)
    }

    /// The special tokens around one text or two.
    pub fn overhead(&self, texts: usize) -> usize {
        self.frames[texts - 1].iter().filter(|(part, _)| matches!(part, FramePart::Special(_))).count()
    }

    /// One text or two in their frame: each token with its token type.
    pub fn frame(&self, texts: &[&[Token]]) -> (Vec<Token>, Vec<u8>) {
        let (mut tokens, mut token_types) = (Vec::new(), Vec::new());
        for &(part, token_type) in &self.frames[texts.len() - 1] {
            match part {
                FramePart::Special(token) => tokens.push(token),
                FramePart::Text(index) => tokens.extend_from_slice(texts.get(index).copied().unwrap_or_default()),
            }
            token_types.resize(tokens.len(), token_type);
        }
        (tokens, token_types)
    }
}

fn frames(processor: &Value) -> Option<[Frame; 2]> {
    let special = |id: &Value| id.as_u64()?.try_into().ok().map(FramePart::Special);
    let (first, second) = (FramePart::Text(0), FramePart::Text(1));
    if let Some(template) = step(processor, "TemplateProcessing") {
        let frame = |key: &str| {
            let mut frame = Frame::new();
            for (kind, part) in template[key].as_array()?.iter().filter_map(Value::as_object).flatten() {
                let (name, token_type) = (part["id"].as_str()?, part["type_id"].as_u64()?.try_into().ok()?);
                if kind == "Sequence" {
                    frame.push((if name == "A" { first } else { second }, token_type));
                    continue;
                }
                for id in template["special_tokens"][name]["ids"].as_array()? {
                    frame.push((special(id)?, token_type));
                }
            }
            Some(frame)
        };
        return Some([frame("single")?, frame("pair")?]);
    }
    let bert = step(processor, "BertProcessing");
    let Some(ends) = bert.or(step(processor, "RobertaProcessing")) else {
        return Some([vec![(first, 0)], vec![(first, 0), (second, 1)]]);
    };
    let (start, end) = (special(&ends["cls"][1])?, special(&ends["sep"][1])?);
    let single = vec![(start, 0), (first, 0), (end, 0)];
    let rest = if bert.is_some() { vec![(second, 1), (end, 1)] } else { vec![(end, 0), (second, 0), (end, 0)] };
    Some([single.clone(), [single, rest].concat()])
}

//! A tokenizer built in memory from GGUF metadata: byte-level BPE (`gpt2`), or SentencePiece with scores (`llama`) or
//! with merges (`gemma4`).

use std::collections::BTreeMap;
use std::fmt::Display;

use dalsegno_checkpoint::gguf::Metadata;
use dalsegno_plan::Token;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence};

use super::bytes::{SPACE, Spelling};
use super::splits::Splits;
use super::{Tokenizer, Traits, bpe};
use crate::LoadError;

// The values of `token_type` that are not ordinary tokens or bytes.
pub(super) const UNKNOWN: i64 = 2;
pub(super) const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// Each template variable, and the key of its token's id.
const NAMED: [(&str, &str); 6] = [
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("eot_token", "eot_token_id"),
    ("eom_token", "eom_token_id"),
    ("unk_token", "unknown_token_id"),
    ("pad_token", "padding_token_id"),
];

struct Keys<'a> {
    metadata: &'a Metadata,
    tokens: &'a [String],
}

pub(super) fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

fn invalid(metadata: &Metadata, name: &str, problem: impl Display) -> LoadError {
    LoadError::invalid(format_args!("{}: {}", metadata.path().display(), key(name)), problem)
}

pub(super) fn damaged(metadata: &Metadata, name: &str, problem: impl Display) -> LoadError {
    invalid(metadata, name, format_args!("{problem}; download or convert the model again"))
}

pub(crate) fn load(metadata: &Metadata) -> Result<Tokenizer, LoadError> {
    let missing = |name| damaged(metadata, name, "it is missing");
    let model = metadata.string(&key("model")).ok_or_else(|| missing("model"))?;
    let keys = Keys { metadata, tokens: metadata.strings(&key("tokens")).ok_or_else(|| missing("tokens"))? };
    let types = keys.per_token("token_type", metadata.integers(&key("token_type")))?;
    let named = keys.named()?;

    let (mut stages, spelling, prefix_space, bos) = match model {
        "gpt2" => {
            let splits = keys.splits()?;
            let stages = keys.byte_level(splits).map_err(|error| damaged(metadata, "merges", error))?;
            (stages, Spelling::ByteLevel, false, splits.bos)
        }
        "llama" | "gemma4" => {
            let scores = keys.per_token("scores", metadata.floats(&key("scores")))?;
            let prefix_space = metadata.flag(&key("add_space_prefix")).unwrap_or(model == "llama");
            let unknown = named.get("unk_token").map(String::as_str);
            let merges = match model {
                "llama" => keys.merges_from(scores),
                _ => keys.merges().map_err(|error| damaged(metadata, "merges", error))?,
            };
            let stages = keys.sentence_piece(merges, unknown, prefix_space);
            (stages.map_err(|error| damaged(metadata, "tokens", error))?, Spelling::Pieces, prefix_space, true)
        }
        other => {
            return Err(invalid(
                metadata,
                "model",
                format_args!("{other:?} is not supported; gpt2, llama and gemma4 are"),
            ));
        }
    };

    // GGUF does not record that Phi-3's turn markers swallow the white space after them.
    let is_phi3 = model == "llama" && metadata.string("general.architecture") == Some("phi3");
    // Nor that ModernBERT's mask swallows that before it.
    let is_modernbert = metadata.string(&key("pre")) == Some("modern-bert");
    let added = keys.tokens.iter().enumerate().filter_map(|(id, text)| {
        // Converters have often left turn markers unflagged. Padding may be any ordinary token.
        let is_named = named.iter().any(|(name, named)| name != "pad_token" && named == text);
        let is_marker = text.starts_with("<|") && text.ends_with("|>");
        let special = match types.get(id) {
            Some(&(UNKNOWN | CONTROL)) => true,
            Some(&USER_DEFINED) => is_named,
            Some(&UNUSED) => return None,
            _ if is_named || is_marker => true,
            _ => return None,
        };
        Some(
            AddedToken::from(text.as_str(), special)
                .normalized(false)
                .lstrip(is_modernbert && text == "[MASK]")
                .rstrip(is_phi3 && is_marker && text != "<|endoftext|>"),
        )
    });
    stages.add_tokens(added).map_err(|error| damaged(metadata, "tokens", error))?;

    // Gemma 4 needs one, although early files say otherwise.
    let adds_bos = model == "gemma4" || metadata.flag(&key("add_bos_token")).unwrap_or(bos);
    let prefix = named.get("bos_token").filter(|_| adds_bos).and_then(|text| stages.token_to_id(text));
    let unused = (0..).zip(types).filter(|&(_, &kind)| kind == UNUSED).map(|(id, _)| id).collect();
    let traits = Traits { spelling, prefix_space, prefix: prefix.into_iter().collect(), named, unused };
    Tokenizer::new(stages, traits).map_err(|error| damaged(metadata, "tokens", error))
}

impl Keys<'_> {
    /// An array with an entry for each token, which is empty if the file has none.
    fn per_token<'a, T>(&self, name: &str, values: Option<&'a [T]>) -> Result<&'a [T], LoadError> {
        match values {
            Some(values) if values.len() != self.tokens.len() => {
                let problem = format!("it has {} entries for {} tokens", values.len(), self.tokens.len());
                Err(damaged(self.metadata, name, problem))
            }
            values => Ok(values.unwrap_or_default()),
        }
    }

    fn named(&self) -> Result<BTreeMap<String, String>, LoadError> {
        let mut named = BTreeMap::new();
        if self.metadata.string(&key("model")) == Some("llama") {
            let defaults = ["unk_token", "bos_token", "eos_token"].into_iter().zip(self.tokens);
            named.extend(
                defaults.filter(|(_, text)| text.starts_with('<')).map(|(name, text)| (name.into(), text.clone())),
            );
        }
        for (variable, name) in NAMED {
            // Writers say "none" with -1, signed or not.
            let id = self.metadata.integer(&key(name)).and_then(|id| Token::try_from(id).ok());
            if let Some(id) = id.filter(|&id| id != Token::MAX) {
                let past = || damaged(self.metadata, name, format_args!("{id} is past the last token"));
                named.insert(variable.to_owned(), self.tokens.get(id as usize).ok_or_else(past)?.clone());
            }
        }
        Ok(named)
    }

    fn vocab(&self) -> Vocab {
        self.tokens.iter().cloned().zip(0..).collect()
    }

    fn splits(&self) -> Result<&'static Splits, LoadError> {
        let stated = self.metadata.string(&key("pre")).filter(|name| !name.is_empty());
        // Converters that did not know a tokenizer have written "default".
        let name = stated.filter(|&name| name != "default").or_else(|| Splits::recognize(self.tokens)).or(stated);
        let name = name.ok_or_else(|| {
            damaged(self.metadata, "pre", "it is missing, so there is no telling how the model cuts text into words")
        })?;
        Splits::named(name).ok_or_else(|| {
            let problem = format!("the pre-tokenizer {name:?} is not supported; these are: {}", Splits::names());
            invalid(self.metadata, "pre", problem)
        })
    }

    fn merges(&self) -> tokenizers::Result<Merges> {
        let merges = self.metadata.strings(&key("merges")).ok_or("it is missing")?;
        merges.iter().map(|merge| bpe::split_merge(merge)).collect()
    }

    fn merges_from(&self, scores: &[f32]) -> Merges {
        let scores = scores.iter().copied().chain(std::iter::repeat(0.0));
        bpe::merges_from_scores(self.tokens.iter().map(String::as_str).zip(scores), &self.vocab())
    }

    fn byte_level(&self, splits: &Splits) -> tokenizers::Result<tokenizers::Tokenizer> {
        let model = bpe::build(BPE::builder().ignore_merges(splits.whole_words), self.vocab(), self.merges()?)?;
        let mut stages = tokenizers::Tokenizer::new(model);
        stages.with_normalizer(splits.nfc.then_some(NFC))?;
        stages.with_pre_tokenizer(Some(splits.pre_tokenizer()?));
        Ok(stages)
    }

    /// Each run of text between added tokens gets the prefix space, as in llama.cpp.
    fn sentence_piece(
        &self,
        merges: Merges,
        unknown: Option<&str>,
        prefix_space: bool,
    ) -> tokenizers::Result<tokenizers::Tokenizer> {
        let mut builder = BPE::builder().byte_fallback(true).fuse_unk(true);
        if let Some(unknown) = unknown {
            builder = builder.unk_token(unknown.to_owned());
        }
        let mut stages = tokenizers::Tokenizer::new(bpe::build(builder, self.vocab(), merges)?);
        let prepend = prefix_space.then(|| Prepend::new(SPACE.to_owned()).into());
        let steps = prepend.into_iter().chain([Replace::new(" ", SPACE)?.into()]);
        stages.with_normalizer(Some(Sequence::new(steps.collect())))?;
        Ok(stages)
    }
}

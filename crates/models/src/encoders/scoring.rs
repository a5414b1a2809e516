//! Where a reranker's score comes from.

use std::path::Path;

use dalsegno_checkpoint::{Checkpoint, Config, Source};
use dalsegno_plan::Token;
use serde_json::Value;

use super::model_type;
use crate::Error;
use crate::settings::Settings;

/// What Qwen3-Reranker was trained on, with its usual instruction.
pub(super) const QWEN3_FORMAT: &str = "<|im_start|>system\n\
    Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
    Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
    <|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n\
    <Query>: {query}\n\
    <Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scoring {
    /// The family's head for classifying a sequence.
    Classifier,
    /// The same with two labels, of which the second is subtracted.
    YesAndNo,
    /// The last of the Dense modules.
    Modules,
    /// A decoder's logit for one answer, less that for any second.
    Logits(Vec<Answer>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Token(usize),
    Word(&'static str),
}

impl Scoring {
    pub fn yes_or_no() -> Self {
        Self::Logits(vec![Answer::Word("yes"), Answer::Word("no")])
    }

    /// From the config of a `LogitScore` module.
    pub fn logits(settings: &Settings) -> Result<Self, Error> {
        let ids = 0..=Token::MAX as usize;
        let (wanted, other) =
            (settings.required_count("true_token_id", ids.clone())?, settings.count("false_token_id", ids)?);
        Ok(Self::Logits([wanted].into_iter().chain(other).map(Answer::Token).collect()))
    }
}

impl Answer {
    /// Its row in a head that has so many.
    pub fn token(&self, token_of: &dyn Fn(&str) -> Option<Token>, rows: usize) -> Result<usize, Error> {
        let (token, name) = match *self {
            Self::Token(token) => (Some(token), token.to_string()),
            Self::Word(word) => (token_of(word).map(|token| token as usize), format!("{word:?}")),
        };
        token
            .filter(|&token| token < rows)
            .ok_or_else(|| Error::Recipe(format!("it has no token {name} to answer with")))
    }
}

pub(super) fn is_classifier(config: &Config) -> bool {
    let architecture = config.get("architectures").and_then(|names| names[0].as_str());
    architecture.is_some_and(|name| name.ends_with("ForSequenceClassification"))
}

/// Most conversions of Qwen3-Reranker keep nothing but its name to tell it from a Qwen3 that chats.
pub(super) fn is_qwen3_reranker(checkpoint: &Checkpoint) -> bool {
    let says_so = |name: &str| name.to_lowercase().replace([' ', '_'], "-").contains("qwen3-reranker");
    let is_named = |path: &Path| path.file_name().is_some_and(|name| says_so(&name.to_string_lossy()));
    model_type(checkpoint.config()) == "qwen3"
        && match checkpoint.source() {
            // The hub's cache has `models--ORG--NAME/snapshots/COMMIT`.
            Source::Folder(folder) => std::path::absolute(folder).is_ok_and(|folder| {
                let snapshots = folder.parent().filter(|parent| parent.ends_with("snapshots"));
                is_named(snapshots.and_then(Path::parent).unwrap_or(&folder))
            }),
            Source::Gguf(metadata) => is_named(metadata.path()) || metadata.string("general.name").is_some_and(says_so),
            Source::Synthetic => false,
        }
}

/// Whether a score passes through a sigmoid. Each generation of sentence-transformers says so in another place.
pub(super) fn squashes(own: &Settings, config: &Settings) -> Result<bool, Error> {
    let section = config.section("sentence_transformers")?.unwrap_or_default();
    let places =
        [(own, "activation_fn"), (&section, "activation_fn"), (config, "sbert_ce_default_activation_function")];
    let Some((settings, key)) = places.into_iter().find(|(settings, key)| settings.get(key).is_some()) else {
        return Ok(true);
    };
    match settings.text(key)?.and_then(|name| name.rsplit('.').next()) {
        Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        _ => Err(settings.unknown(key)),
    }
}

pub(super) fn require_one_label(config: &Settings) -> Result<(), Error> {
    match config.get("id2label").and_then(Value::as_object) {
        Some(labels) if labels.len() != 1 => Err(config.invalid("id2label", "one label, as a reranker has")),
        _ => Ok(()),
    }
}

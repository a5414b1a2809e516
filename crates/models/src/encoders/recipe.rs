//! What sentence-transformers does around a model, read from the files that it saves beside the weights, or from what a
//! GGUF file keeps of them.

use std::collections::BTreeMap;
use std::path::Path;

use dalsegno_checkpoint::gguf::Metadata;
use dalsegno_checkpoint::{Checkpoint, Config, Source, read_json};
use serde_json::Value;

use super::modules::{self, Module};
use super::scoring::{QWEN3_FORMAT, Scoring, is_classifier, is_qwen3_reranker, require_one_label, squashes};
use super::{Pooling, is_bidirectional, model_type, modernbert, names};
use crate::Error;
use crate::families::is_embedding_gemma;
use crate::settings::Settings;

/// GGUF's `pooling_type` of a reranker.
const RANK: i64 = 4;
/// EmbeddingGemma's for retrieval, which its GGUF files lack.
const GEMMA_PROMPTS: [(&str, &str); 2] =
    [("query", "task: search result | query: "), ("document", "title: none | text: ")];

/// Each mode's name, and its flag in older files.
const MODES: [(&str, &str, Pooling); 6] = [
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("max", "pooling_mode_max_tokens", Pooling::Max),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::MeanRoot),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
];

/// How a model's rows become its result.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// Their results lie side by side. There are none if the plan's head gives the result.
    pub pooling: Vec<Pooling>,
    pub(super) scoring: Option<Scoring>,
    /// The vector has length one.
    pub normalizes: bool,
    /// A cross-encoder's score passes through a sigmoid.
    pub squashes: bool,
    /// Texts are put in lower case before they are tokenized.
    pub lowercases: bool,
    /// The most tokens in a text, if the files say.
    pub context: Option<usize>,
    /// A text that is too long loses its start, not its end.
    pub cuts_start: bool,
    /// The values that are kept of a vector, if not all.
    pub dimensions: Option<usize>,
    /// If present, texts are messages in the chat template, which gets these variables.
    pub template_variables: Option<Config>,
    /// Otherwise a pair may take the places of `{query}` and `{document}` in this.
    pub pair_format: Option<String>,
    /// What may go before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// The one that does unless another is asked for.
    pub default_prompt: Option<String>,
}

impl Recipe {
    /// `None` for a model that generates text.
    pub fn read(checkpoint: &Checkpoint) -> Result<Option<Self>, Error> {
        let mut recipe = match checkpoint.source() {
            Source::Folder(folder) => Self::of_folder(checkpoint, folder)?,
            Source::Gguf(metadata) => Self::of_gguf(checkpoint, metadata)?,
            Source::Synthetic => Self::of_config(checkpoint)?,
        };
        if is_qwen3_reranker(checkpoint) && (recipe.scores() || recipe.pooling.is_empty()) {
            if !recipe.scores() {
                (recipe.scoring, recipe.pooling, recipe.squashes) =
                    (Some(Scoring::yes_or_no()), vec![Pooling::Last], true);
            }
            recipe.pair_format.get_or_insert(QWEN3_FORMAT.into());
        }
        match (recipe.scores() || !recipe.pooling.is_empty(), modules::configs(checkpoint).is_empty()) {
            (true, _) => Ok(Some(recipe)),
            (false, true) => Ok(None),
            (false, false) => {
                Err(Error::Recipe("it has layers that follow a pooling, but does not say how it pools".into()))
            }
        }
    }

    /// Whether it scores a query and a document together.
    pub fn scores(&self) -> bool {
        self.scoring.is_some()
    }

    /// What a model does if nothing but its config is known.
    fn of_config(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let mut recipe = Self::default();
        if is_classifier(checkpoint.config()) {
            require_one_label(&Settings::new(checkpoint.config()))?;
            recipe.classify(checkpoint)?;
        } else if is_bidirectional(checkpoint.config()) {
            recipe.pooling.push(Pooling::Mean);
        }
        Ok(recipe)
    }

    fn classify(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.pooling = match model_type(checkpoint.config()) {
            name if names::family(name).is_some() => Vec::new(),
            modernbert::MODEL_TYPE => vec![modernbert::classifier_pooling(&Settings::new(checkpoint.config()))?],
            _ => vec![Pooling::Last],
        };
        (self.scoring, self.squashes) = (Some(Scoring::Classifier), true);
        Ok(())
    }

    fn of_gguf(checkpoint: &Checkpoint, metadata: &Metadata) -> Result<Self, Error> {
        let key = |name| format!("{}.{name}", metadata.string("general.architecture").unwrap_or_default());
        let mut recipe = Self::default();
        let pooling = match metadata.integer(&key("pooling_type")) {
            stated if stated == Some(RANK) || checkpoint.stores("classifier.weight") => {
                recipe.classify(checkpoint)?;
                if metadata.strings(&key("classifier.output_labels")).is_some_and(|labels| labels == ["yes", "no"]) {
                    recipe.scoring = Some(Scoring::YesAndNo);
                }
                recipe.pair_format = metadata.string("tokenizer.chat_template.rerank").map(String::from);
                return Ok(recipe);
            }
            None | Some(..=0) if !is_bidirectional(checkpoint.config()) => return Ok(recipe),
            None | Some(..=1) => Pooling::Mean,
            Some(2) => Pooling::First,
            Some(3) => Pooling::Last,
            Some(other) => return Err(Error::UnknownSetting { key: key("pooling_type"), value: other.to_string() }),
        };
        if is_embedding_gemma(checkpoint.config()) {
            recipe.prompts.extend(GEMMA_PROMPTS.map(|(name, prompt)| (name.into(), prompt.into())));
        }
        Ok(Self { pooling: vec![pooling], normalizes: true, ..recipe })
    }

    fn of_folder(checkpoint: &Checkpoint, folder: &Path) -> Result<Self, Error> {
        let (modules, mut recipe) = (Module::list(folder)?, Self::default());
        if modules.is_empty() && !is_bidirectional(checkpoint.config()) && !is_classifier(checkpoint.config()) {
            return Ok(recipe);
        }
        let (own, transformer) = (file(folder, "config_sentence_transformers")?, file(folder, "sentence_bert_config")?);
        recipe.read_prompts(&own)?;
        recipe.read_modules(checkpoint, &modules)?;
        if recipe.pooling.is_empty() {
            let Self { pooling, scoring, .. } = Self::of_config(checkpoint)?;
            (recipe.pooling, recipe.scoring) = (pooling, scoring);
        }
        // A decoder that scores messages with images is left to generate text.
        let has_media = matches!(recipe.scoring, Some(Scoring::Logits(_))) && is_structured(&transformer);
        if has_media || recipe.pooling.is_empty() && !recipe.scores() {
            return Ok(Self::default());
        }
        recipe.dimensions = own.count("truncate_dim", 1..=usize::MAX)?;
        recipe.read_tokenizing(&transformer, &file(folder, "tokenizer_config")?)?;
        recipe.squashes = recipe.scores() && squashes(&own, &Settings::new(checkpoint.config()))?;
        Ok(recipe)
    }

    fn read_tokenizing(&mut self, transformer: &Settings, tokenizer: &Settings) -> Result<(), Error> {
        self.lowercases = transformer.is_on("do_lower_case")?;
        self.cuts_start = tokenizer.text("truncation_side")? == Some("left");
        let stated = tokenizer.get("model_max_length").and_then(Value::as_f64);
        let stated = stated.filter(|&length| length >= 1.0).map(|length| length as usize);
        self.context = transformer.count("max_seq_length", 1..=usize::MAX)?.or(stated);

        let processing = transformer.section("processing_kwargs")?.unwrap_or_default();
        for name in ["common", "text"] {
            let arguments = processing.section(name)?.unwrap_or_default();
            self.context = arguments.count("max_length", 1..=usize::MAX)?.or(self.context);
            arguments.require_neutral("truncation", |how| how == true || how == "longest_first")?;
            // Padding never shows in a result.
            let is_known = |key: &&str| ["max_length", "truncation"].contains(key) || key.starts_with("pad");
            if let Some(key) = arguments.keys().find(|key| !is_known(key)) {
                return Err(arguments.unknown(key));
            }
        }
        if transformer.get("modality_config").is_some_and(|modalities| modalities.get("message").is_some()) {
            transformer.require_neutral("modality_config", |_| !is_structured(transformer))?;
            let variables = processing.get("chat_template").and_then(Value::as_object);
            self.template_variables = Some(variables.cloned().unwrap_or_default());
        }
        Ok(())
    }

    fn read_prompts(&mut self, own: &Settings) -> Result<(), Error> {
        let prompts = own.section("prompts")?.unwrap_or_default();
        for name in prompts.keys() {
            self.prompts.insert(name.into(), prompts.text(name)?.unwrap_or_default().into());
        }
        self.default_prompt = own.text("default_prompt_name")?.map(String::from);
        match &self.default_prompt {
            Some(name) if !self.prompts.contains_key(name) => {
                Err(own.invalid("default_prompt_name", "a prompt's name"))
            }
            _ => Ok(()),
        }
    }

    fn read_modules(&mut self, checkpoint: &Checkpoint, modules: &[Module]) -> Result<(), Error> {
        let read = |path: &Path| read_json(path).map(|config| Settings::new(&config));
        for module in modules {
            match (module.kind(), module.file("config.json"), &module.folder) {
                ("Transformer", ..) if module.is_at_top => {}
                ("Pooling", None, _) if is_embedding_gemma(checkpoint.config()) => self.pooling = vec![Pooling::Mean],
                ("Pooling", _, Some(folder)) => self.read_pooling(&read(&folder.join("config.json"))?)?,
                ("LogitScore", Some(path), _) if !is_bidirectional(checkpoint.config()) => {
                    (self.scoring, self.pooling) = (Some(Scoring::logits(&read(&path)?)?), vec![Pooling::Last]);
                }
                // Without its tokens, the model is a decoder like any other.
                ("LogitScore", None, _) => {}
                ("Normalize", ..) => self.normalizes = true,
                _ if module.has_weights() && !self.pooling.is_empty() && !self.normalizes => {}
                _ => {
                    let known = "Transformer, then Pooling, Dense, LayerNorm and Normalize or else LogitScore are";
                    return Err(Error::Recipe(format!(
                        "`{:.120}` in modules.json is not supported there; {known}",
                        module.class
                    )));
                }
            }
        }
        let configs = modules::configs(checkpoint);
        if configs.len() < modules.iter().filter(|module| module.has_weights()).count() {
            return Err(Error::Recipe(
                "the folder of a module in modules.json is missing; download the model again".into(),
            ));
        }
        if configs.last().is_some_and(|last| last.get("module_output_name").is_some_and(|name| name == "scores")) {
            self.scoring = Some(Scoring::Modules);
        }
        Ok(())
    }

    fn read_pooling(&mut self, settings: &Settings) -> Result<(), Error> {
        let has_prompt = self.prompts.values().any(|prompt| !prompt.is_empty());
        settings.require_neutral("include_prompt", |flag| flag == true || !has_prompt)?;
        let named = |name: &Value| MODES.iter().find(|mode| name == mode.0).map(|mode| mode.2);
        let listed = settings.read("pooling_mode", "one or more modes of pooling", |modes| match modes {
            Value::Array(names) => names.iter().map(named).collect(),
            name => Some(vec![named(name)?]),
        })?;
        let flagged = MODES.iter().filter(|mode| settings.get(mode.1).is_some_and(|flag| flag == true));
        self.pooling = listed.unwrap_or_else(|| flagged.map(|mode| mode.2).collect());
        if self.pooling.is_empty() { Err(settings.missing("pooling_mode")) } else { Ok(()) }
    }
}

/// Whether messages are lists of parts.
fn is_structured(transformer: &Settings) -> bool {
    transformer.get("modality_config").is_some_and(|all| all["message"]["format"] == "structured")
}

/// Empty if there is no such file.
fn file(folder: &Path, stem: &str) -> Result<Settings, Error> {
    let path = folder.join(stem).with_extension("json");
    Ok(Settings::new(&if path.exists() { read_json(&path)? } else { Config::new() }))
}

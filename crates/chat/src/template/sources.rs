//! Where checkpoints keep their chat templates.

use dalsegno_checkpoint::gguf::Metadata;
use serde_json::Value;

use super::go;
use crate::LoadError;
use crate::folder::{CONFIG, ModelFolder};

pub(super) const DEFAULT: &str = "default";
/// The name of a second template, for conversations with tools.
pub(super) const TOOL_USE: &str = "tool_use";

pub(crate) struct TemplateSource {
    pub(super) name: &'static str,
    /// The file or key, for messages.
    pub(super) origin: String,
    pub(super) text: String,
}

/// Which template a model chats with. A given one is Jinja, or Go's as in an Ollama Modelfile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TemplateChoice {
    /// That of its files.
    #[default]
    Own,
    /// This one.
    Given(String),
    /// That of its files, and this one if they have none.
    Fallback(String),
}

impl TemplateChoice {
    /// Refuses a given template that does not compile.
    pub fn check(&self) -> Result<(), LoadError> {
        super::Template::compile(self.sources(|| Ok(Vec::new()))?, &Default::default()).map(drop)
    }

    pub(crate) fn sources(
        &self,
        own: impl FnOnce() -> Result<Vec<TemplateSource>, LoadError>,
    ) -> Result<Vec<TemplateSource>, LoadError> {
        match self {
            Self::Own => own(),
            Self::Given(text) => given(text),
            Self::Fallback(text) => own().and_then(|own| if own.is_empty() { given(text) } else { Ok(own) }),
        }
    }
}

pub(super) fn given(text: &str) -> Result<Vec<TemplateSource>, LoadError> {
    let origin = String::from("the given template");
    let refuse = |problem| LoadError::Template { origin: origin.clone(), problem };
    let text = if go::is_go_template(text) { go::translate(text).map_err(refuse)? } else { text.into() };
    Ok(vec![TemplateSource { name: DEFAULT, origin, text }])
}

/// Files of their own come first, as in transformers; then the tokenizer's config; then the processor's file.
pub(crate) fn from_folder(folder: &ModelFolder) -> Result<Vec<TemplateSource>, LoadError> {
    let mut sources = Vec::new();
    for (name, file) in [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")] {
        sources.extend(folder.text(file)?.map(|text| TemplateSource { name, origin: folder.origin(file), text }));
    }
    if sources.is_empty() {
        sources = from_field(folder, CONFIG, folder.config.get("chat_template"))?;
    }
    if sources.is_empty() {
        let file = "chat_template.json";
        sources = from_field(folder, file, folder.object(file)?.get("chat_template"))?;
    }
    Ok(sources)
}

/// `chat_template` is one template, or several by name.
fn from_field(folder: &ModelFolder, file: &str, field: Option<&Value>) -> Result<Vec<TemplateSource>, LoadError> {
    let text = |name: &str| match field? {
        Value::String(text) => (name == DEFAULT).then_some(text.as_str()),
        Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        by_name => by_name[name].as_str(),
    };
    if field.is_some_and(|field| !field.is_null()) && text(DEFAULT).or(text(TOOL_USE)).is_none() {
        let problem = "chat_template must be a string, or a list with a template named \"default\"";
        return Err(LoadError::invalid(folder.origin(file), problem));
    }
    let source = |name| {
        let text = text(name).filter(|text| !text.is_empty())?;
        Some(TemplateSource { name, origin: folder.origin(file), text: text.to_owned() })
    };
    Ok([DEFAULT, TOOL_USE].into_iter().filter_map(source).collect())
}

/// A file that has none, as many of Ollama's do not, takes one that lies beside it.
pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Vec<TemplateSource>, LoadError> {
    let source = |(name, key)| {
        let text = metadata.string(key).filter(|text| !text.is_empty())?;
        Some(TemplateSource { name, origin: format!("{}: {key}", metadata.path().display()), text: text.to_owned() })
    };
    let keys = [(DEFAULT, "tokenizer.chat_template"), (TOOL_USE, "tokenizer.chat_template.tool_use")];
    let sources: Vec<_> = keys.into_iter().filter_map(source).collect();
    match metadata.path().parent() {
        Some(folder) if sources.is_empty() && folder.join("chat_template.jinja").exists() => {
            from_folder(&ModelFolder::open(folder)?)
        }
        _ => Ok(sources),
    }
}

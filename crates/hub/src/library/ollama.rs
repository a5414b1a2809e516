//! Ollama's library.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG    JSON that lists a model's layers
//! blobs/sha256-HASH                     one layer, which models may share
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::listing::{SHA256_DIGITS, is_hex};

const LAYER_PREFIX: &str = "application/vnd.ollama.image.";
/// Of a manifest, or of a layer that is text.
const MAX_TEXT_BYTES: u64 = 4 << 20;
/// The template of a model that has none, or whose prompts Ollama writes in code.
const NO_TEMPLATE: &str = "{{ .Prompt }}";

/// One manifest.
#[derive(Clone, Debug)]
pub struct OllamaModel {
    /// As `ollama list` shows it, with its tag.
    pub name: String,
    /// The file.
    pub manifest: PathBuf,
    /// What it lists, or why that cannot be used.
    pub layers: Result<OllamaLayers, String>,
}

/// What a Modelfile has become.
#[derive(Clone, Debug, Default)]
pub struct OllamaLayers {
    /// A GGUF file.
    pub weights: PathBuf,
    /// A LoRA adapter's GGUF file.
    pub adapter: Option<PathBuf>,
    /// A vision projector's.
    pub projector: Option<PathBuf>,
    /// In Go's syntax.
    pub template: Option<String>,
    /// The system message.
    pub system: Option<String>,
    /// As the `options` of a request.
    pub parameters: Map<String, Value>,
    /// The turns that every conversation starts with.
    pub messages: Vec<Value>,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
    size: u64,
}

pub(super) fn list(library: &Path) -> Vec<OllamaModel> {
    let below = |(parts, folder): (Vec<String>, PathBuf)| {
        let names =
            folder.read_dir().into_iter().flatten().flatten().filter_map(|it| it.file_name().into_string().ok());
        let visible = names.filter(|name| !name.starts_with('.') && !name.contains(char::is_control));
        visible.map(move |name| (parts.iter().cloned().chain([name.clone()]).collect(), folder.join(name)))
    };
    let top = (Vec::new(), library.join("manifests"));
    let manifests = below(top).flat_map(below).flat_map(below).flat_map(below);
    manifests
        .map(|(parts, manifest)| OllamaModel { name: name(&parts), layers: read(library, &manifest), manifest })
        .collect()
}

fn name(parts: &[String]) -> String {
    let usual = parts.iter().zip(["registry.ollama.ai", "library"]).take_while(|(part, usual)| part == usual).count();
    format!("{}:{}", parts[usual..3].join("/"), parts[3])
}

fn read(library: &Path, manifest: &Path) -> Result<OllamaLayers, String> {
    let Manifest { layers } = json(manifest, "manifest")?;
    let (mut found, mut weights) = (OllamaLayers::default(), None);
    for layer in layers.unwrap_or_default() {
        let kind = layer.media_type.strip_prefix(LAYER_PREFIX).unwrap_or_default();
        let blob = || layer.blob(library, kind);
        match kind {
            "model" => weights = Some(blob()?),
            "adapter" if found.adapter.is_some() => return Err("it has several adapters, and one is supported".into()),
            "adapter" => found.adapter = Some(blob()?),
            "projector" => found.projector = blob().ok(),
            "template" | "prompt" => found.template = Some(text(&blob()?, kind)?).filter(|it| it.trim() != NO_TEMPLATE),
            "system" => found.system = Some(text(&blob()?, kind)?),
            "params" => found.parameters = json(&blob()?, kind)?,
            "messages" => found.messages = json(&blob()?, kind)?,
            "tensor" => return Err("it has a file for each tensor, as Ollama's MLX engine keeps them".into()),
            _ => {}
        }
    }
    let weights = weights.ok_or("it has no weights on this machine, like the models of Ollama's cloud")?;
    Ok(OllamaLayers { weights, ..found })
}

impl Layer {
    fn blob(&self, library: &Path, kind: &str) -> Result<PathBuf, String> {
        let hash = self.digest.strip_prefix("sha256:").filter(|hash| is_hex(hash, SHA256_DIGITS));
        let hash = hash.ok_or_else(|| format!("its manifest is damaged: the {kind} layer has no valid digest"))?;
        let path = library.join(format!("blobs/sha256-{hash}"));
        let problem = match path.metadata() {
            Ok(file) if file.len() == self.size => return Ok(path),
            Ok(file) => format!("has {} bytes instead of {}", file.len(), self.size),
            Err(error) => format!("cannot be read: {error}"),
        };
        Err(format!("its {kind} layer (sha256-{hash:.12}) {problem}; pull or create it again in Ollama"))
    }
}

fn text(path: &Path, kind: &str) -> Result<String, String> {
    let unreadable = |error| format!("its {kind} cannot be read: {error}");
    if !path.metadata().map(|file| file.is_file() && file.len() <= MAX_TEXT_BYTES).map_err(unreadable)? {
        return Err(format!("its {kind} is no file of at most {} MiB", MAX_TEXT_BYTES >> 20));
    }
    fs::read_to_string(path).map_err(unreadable)
}

fn json<T: DeserializeOwned>(path: &Path, kind: &str) -> Result<T, String> {
    serde_json::from_str(&text(path, kind)?).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        format!("its {kind} is damaged at line {line}, column {column}; pull or create it again in Ollama")
    })
}

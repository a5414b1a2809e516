//! The modules of sentence-transformers that have weights: `Dense` and `LayerNorm`.
//!
//! Each format keeps them in its own place. A checkpoint shows their tensors as `dense.N.weight` and `dense.N.bias`, as
//! MLX's and Ollama's files do, and lists their configs under [`KEY`]. A decoder's classifier counts as one of them.

use std::path::{Component, Path, PathBuf};

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Stored, read_json, read_json_list, read_safetensors};
use dalsegno_plan::reference::LANES;
use dalsegno_plan::{Change, Norm, Unary};
use serde_json::{Value, json};

use super::builder::MAX_SIZE;
use super::readout::Layers;
use super::scoring::is_classifier;
use crate::Error;
use crate::families::is_embedding_gemma;
use crate::settings::Settings;
use crate::weights::Weights;

pub(crate) const KEY: &str = "after_pooling";
pub(crate) const PREFIX: &str = "dense.";
/// Far more than any model has.
const MAX_MODULES: usize = 64;

/// An entry of `modules.json`.
pub(super) struct Module {
    /// As the file has it.
    pub class: String,
    /// `None` if it lies outside the model's.
    pub folder: Option<PathBuf>,
    pub is_at_top: bool,
}

impl Module {
    /// Empty if the folder has no `modules.json`.
    pub fn list(folder: &Path) -> Result<Vec<Self>, FileError> {
        let path = folder.join("modules.json");
        let module = |entry: &Value| {
            let [class, place] = ["type", "path"].map(|key| entry[key].as_str().unwrap_or_default());
            let stays_inside = Path::new(place).components().all(|part| matches!(part, Component::Normal(_)));
            Self { class: class.into(), folder: stays_inside.then(|| folder.join(place)), is_at_top: place.is_empty() }
        };
        let entries = if path.exists() { read_json_list(&path)? } else { Vec::new() };
        if entries.len() > MAX_MODULES {
            return Err(FileError::not_a_model(&path, format!("it lists more than {MAX_MODULES} modules")));
        }
        Ok(entries.iter().map(module).collect())
    }

    /// The name of its class, if that is one of sentence-transformers.
    pub fn kind(&self) -> &str {
        self.class.strip_prefix("sentence_transformers.").and_then(|name| name.rsplit('.').next()).unwrap_or_default()
    }

    pub fn has_weights(&self) -> bool {
        ["Dense", "LayerNorm"].contains(&self.kind()) && !self.is_at_top
    }

    /// A file of its folder, if it is there. Converters often copy only the top of a model's folder.
    pub fn file(&self, name: &str) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.join(name)).filter(|path| path.exists())
    }
}

pub(crate) fn from_folder(stored: &mut Stored) -> Result<(), FileError> {
    stored.config.remove(KEY);
    let (modules, mut configs) = (Module::list(&stored.path)?, Vec::new());
    for module in modules.iter().filter(|module| module.has_weights()) {
        let Some(path) = module.file("config.json") else { break };
        let (mut config, index) = (read_json(&path)?, configs.len());
        config.insert("type".into(), module.kind().into());
        configs.push(Value::Object(config));
        let tensors = module.file("model.safetensors").map(|path| read_safetensors(&path)).transpose()?;
        for (name, tensor) in tensors.unwrap_or_default() {
            let part = ["linear.", "norm."].iter().find_map(|start| name.strip_prefix(start)).unwrap_or(&name);
            stored.tensors.entry(format!("{PREFIX}{index}.{part}")).or_insert(tensor);
        }
    }
    if !configs.is_empty() {
        stored.config.insert(KEY.into(), configs.into());
    } else if is_classifier(&stored.config) && stored.tensors.contains_key("score.weight") {
        stored.config.insert("tie_word_embeddings".into(), true.into());
        describe(stored, &["score"])?;
    } else if !modules.is_empty() || is_embedding_gemma(&stored.config) {
        describe(stored, &[])?;
    }
    Ok(())
}

pub(crate) fn from_gguf(stored: &mut Stored) -> Result<(), FileError> {
    describe(stored, &["dense_2", "dense_3", "cls.output"])
}

/// For matrices that come without configs, and so have no activation. Those that are named follow any numbered ones.
fn describe(stored: &mut Stored, named: &[&str]) -> Result<(), FileError> {
    let mut named = named.iter();
    let mut configs = Vec::new();
    while configs.len() < MAX_MODULES {
        let name = format!("{PREFIX}{}.weight", configs.len());
        let own = stored.tensors.remove(&name);
        let Some(tensor) = own.or_else(|| named.find_map(|other| stored.tensors.remove(&format!("{other}.weight"))))
        else {
            break;
        };
        let [rows, columns] = tensor.shape[..] else {
            return Err(FileError::damaged(&stored.path, format!("`{name}` has the shape {:?}", tensor.shape)));
        };
        let bias = stored.tensors.contains_key(&name.replace("weight", "bias"));
        configs.push(
            json!({"in_features": columns, "out_features": rows, "bias": bias, "activation_function": "Identity"}),
        );
        stored.tensors.insert(name, tensor);
    }
    stored.config.extend((!configs.is_empty()).then(|| (KEY.into(), configs.into())));
    Ok(())
}

/// The config of each.
pub(super) fn configs(checkpoint: &Checkpoint) -> Vec<Settings> {
    let listed = checkpoint.config().get(KEY).and_then(Value::as_array).into_iter().flatten();
    listed.filter_map(Value::as_object).map(Settings::new).collect()
}

/// Adds them to `layers`, which so far give `width` values.
pub(super) fn add_layers(checkpoint: &Checkpoint, mut width: usize, layers: &mut Layers) -> Result<(), Error> {
    let mut weights = Weights::new(checkpoint);
    for (index, settings) in configs(checkpoint).iter().enumerate() {
        let [weight, bias] = ["weight", "bias"].map(|part| format!("{PREFIX}{index}.{part}"));
        if !checkpoint.stores(&weight) {
            return Err(Error::Recipe("a module in modules.json has no model.safetensors".into()));
        }
        if settings.text("type")? == Some("LayerNorm") {
            if !width.is_multiple_of(LANES) {
                return Err(settings.invalid("dimension", format!("a multiple of {LANES}")));
            }
            let norm = Norm { weight: weights.vector(&weight, width)?, epsilon: 1e-5 };
            layers.push_change(Change::LayerNorm(norm, weights.vector(&bias, width)?));
            continue;
        }
        settings.require_neutral("use_residual", |flag| flag == false)?;
        settings.require_neutral("module_input_name", |name| name == "sentence_embedding")?;
        if checkpoint.column_order(&weight)?.is_some() {
            return Err(Error::ActOrder { name: weight });
        }
        let rows = settings.required_count("out_features", 1..=MAX_SIZE)?;
        let bias = settings.flag("bias")?.unwrap_or(true).then(|| weights.vector(&bias, rows)).transpose()?;
        layers.push_linear((weights.matrix(&weight, rows, width)?, bias));
        match settings.text("activation_function")?.and_then(|name| name.rsplit('.').next()) {
            Some("Identity") => {}
            None | Some("Tanh") => layers.push_change(Change::Activate(Unary::Tanh)),
            Some("GELU") => layers.push_change(Change::Activate(Unary::Gelu)),
            Some("ReLU") => layers.push_change(Change::Activate(Unary::Relu)),
            Some(_) => return Err(settings.unknown("activation_function")),
        }
        width = rows;
    }
    Ok(())
}

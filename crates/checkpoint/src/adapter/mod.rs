//! LoRA adapters as PEFT and mlx-lm save them: `adapter_config.json` beside one safetensors file. `gguf` reads
//! llama.cpp's.
//!
//! Whatever would make the adapter compute something else than a scaled low-rank product is refused by its name.

mod gguf;
mod settings;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dalsegno_plan::{MAX_RANK, Matrix, Rows};

pub use self::gguf::GgufModule;
use self::settings::Settings;
use crate::file::ModelFile;
use crate::safetensors::read_header;
use crate::tensor::{Storage, Tensor};
use crate::{Error, read_json};

const CONFIG: &str = "adapter_config.json";
/// PEFT's and mlx-lm's.
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapters.safetensors"];
/// PEFT may save these whole, whether or not they were trained.
const COPIED: [&str; 2] = ["lm_head", "model.embed_tokens"];

/// An adapter's folder, of which only the config and the header have been read.
#[derive(Debug)]
pub struct AdapterFiles {
    folder: PathBuf,
    settings: Settings,
    pairs: Vec<Pair>,
    copies: Vec<Matrix>,
}

/// The two halves of the update to one module.
#[derive(Debug)]
pub struct Pair {
    /// As a text-only checkpoint of transformers names it.
    pub module: String,
    /// As the config's patterns see it.
    key: String,
    halves: [Matrix; 2],
    /// Whether it is `lora_a`, as in mlx-lm, and not `lora_A`.
    lower_case: bool,
    /// See [`GgufModule::is_interleaved`].
    pub is_interleaved: bool,
}

/// A pair whose layout and scale are known.
#[derive(Debug)]
pub struct Oriented<'a> {
    files: &'a AdapterFiles,
    pair: &'a Pair,
    /// mlx-lm's layout, `[input][rank]` and `[rank][output]`.
    transposed: bool,
    /// From 1 to [`MAX_RANK`].
    pub rank: usize,
    /// Multiplies the product.
    pub scale: f32,
}

impl AdapterFiles {
    /// Opens a folder. `text_name` gives a tensor's name in the text model, unless it is no part of that.
    pub fn open(folder: &Path, text_name: fn(&str) -> Option<String>) -> Result<Self, Error> {
        let refuse = |problem: String| Error::not_a_model(folder, problem);
        if !folder.join(CONFIG).exists() {
            let problem = if folder.is_dir() { format!("it has no {CONFIG}") } else { "it is not a folder".into() };
            return Err(refuse(format!("{problem}; name the folder of a PEFT or mlx-lm adapter, or a GGUF file")));
        }
        let settings = Settings::read(&read_json(&folder.join(CONFIG))?).map_err(refuse)?;
        let path = WEIGHTS.iter().map(|name| folder.join(name)).find(|path| path.exists());
        let path = path.ok_or_else(|| refuse(format!("it has neither {}", WEIGHTS.join(" nor "))))?;

        let (mut modules, mut copies) = (BTreeMap::<_, (String, [Option<(Matrix, bool)>; 2])>::new(), Vec::new());
        for (name, tensor) in read_header(&ModelFile::open(&path)?)? {
            let key = name.strip_prefix("base_model.model.").unwrap_or(&name);
            let Some(text) = text_name(key) else { continue };
            let copied = text.strip_suffix(".base_layer.weight").or(text.strip_suffix(".weight"));
            if let Some(module) = copied.filter(|module| COPIED.contains(module)) {
                let copy = float_matrix(&name, &tensor).ok_or_else(|| refuse(foreign(&name)))?;
                copies.push(Matrix { name: module.into(), ..copy });
                continue;
            }
            let ((module, letter), (key, _)) = half(&text).zip(half(key)).ok_or_else(|| refuse(foreign(&name)))?;
            let matrix = float_matrix(&name, &tensor).ok_or_else(|| {
                let (kind, shape) = (tensor.type_name(), &tensor.shape);
                refuse(format!("`{name}` is {kind} {shape:?}, but only float matrices are supported, and no experts"))
            })?;
            let (_, halves) = modules.entry(module.to_owned()).or_insert_with(|| (key.to_owned(), [None, None]));
            let slot = &mut halves[usize::from(letter.eq_ignore_ascii_case("b"))];
            if let Some((other, _)) = slot.replace((matrix, ["a", "b"].contains(&letter))) {
                return Err(refuse(format!("`{}` and `{name}` stand for the same matrix", other.name)));
            }
        }
        let pairs = modules.into_iter().map(|(module, (key, halves))| match halves {
            [Some((a, lower_case)), Some((b, _))] => {
                Ok(Pair { module, key, halves: [a, b], lower_case, is_interleaved: false })
            }
            [Some((it, _)), _] | [_, Some((it, _))] => {
                Err(refuse(format!("`{}` is half a pair: its other half is missing", it.name)))
            }
            [None, None] => unreachable!("a module is entered with a half"),
        });
        match pairs.collect::<Result<Vec<_>, _>>()? {
            pairs if pairs.is_empty() => Err(refuse("it has no LoRA tensors for a text model".into())),
            pairs => Ok(Self { folder: folder.into(), settings, pairs, copies }),
        }
    }

    /// The model that its config says it was trained on.
    pub fn base(&self) -> Option<&str> {
        self.settings.base.as_deref()
    }

    /// At least one, by the names of their modules.
    pub fn pairs(&self) -> &[Pair] {
        &self.pairs
    }

    /// The modules of the base that it holds copies of, each named after its module.
    pub fn copies(&self) -> &[Matrix] {
        &self.copies
    }

    /// An error that names the folder.
    pub fn refusal(&self, problem: impl Into<String>) -> Error {
        Error::not_a_model(&self.folder, problem)
    }

    /// Tells a pair's layout from the shape of the module's matrix, or from its spelling if all are square.
    pub fn orient<'a>(&'a self, pair: &'a Pair, rows: usize, columns: usize) -> Result<Oriented<'a>, Error> {
        let (Pair { module, halves: [a, b], .. }, refuse) = (pair, |problem| self.refusal(problem));
        let fits_peft = (a.columns, b.rows, a.rows) == (columns, rows, b.columns);
        let fits_mlx = (a.rows, b.columns, a.columns) == (columns, rows, b.rows);
        if !fits_peft && !fits_mlx {
            let [a, b] = [a, b].map(|half| [half.rows, half.columns]);
            return Err(refuse(format!(
                "it is for another base: its matrices for `{module}` are {a:?} and {b:?}, but this model's has \
                 {columns} inputs and {rows} outputs"
            )));
        }
        let transposed = fits_mlx && (pair.lower_case || !fits_peft);
        let rank = if transposed { a.columns } else { a.rows };
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(refuse(format!("`{module}` has rank {rank}, but ranks are supported from 1 to {MAX_RANK}")));
        }
        let scale = self.settings.scale(&pair.key, rank, pair.lower_case).map_err(refuse)?;
        Ok(Oriented { files: self, pair, transposed, rank, scale })
    }
}

impl Oriented<'_> {
    /// Reads the halves, as `[rank][input]` and `[output][rank]`.
    pub fn read(&self) -> Result<[Vec<f32>; 2], Error> {
        let read = |half: &Matrix| {
            let mut rows = Rows::default();
            half.source.read(0..half.rows, &mut rows)?;
            let values = rows.values(&half.encoding);
            if !values.iter().all(|value| value.is_finite()) {
                return Err(self.files.refusal(format!("`{}` holds values that are not finite", half.name)));
            }
            let turned = (0..half.columns).flat_map(|column| values[column..].iter().step_by(half.columns));
            Ok(if self.transposed { turned.copied().collect() } else { values })
        };
        Ok([read(&self.pair.halves[0])?, read(&self.pair.halves[1])?])
    }
}

/// The module and the letter of `MODULE.lora_A`, which `.weight` or `.ADAPTER.weight` may follow.
fn half(name: &str) -> Option<(&str, &str)> {
    let (module, rest) = name.rsplit_once(".lora_")?;
    match rest.split('.').collect::<Vec<_>>()[..] {
        [letter @ ("A" | "B" | "a" | "b"), ref rest @ ..] if matches!(rest, [] | ["weight"] | [_, "weight"]) => {
            Some((module, letter))
        }
        _ => None,
    }
}

fn float_matrix(name: &str, tensor: &Tensor) -> Option<Matrix> {
    (tensor.shape.len() == 2 && matches!(tensor.storage, Storage::Float(_))).then(|| tensor.matrix(name).ok())?
}

/// Why a tensor that is not half of a pair is refused.
fn foreign(name: &str) -> String {
    let variant = match name.rsplit_once('.') {
        _ if name.contains("lora_magnitude_vector") => "DoRA",
        _ if name.contains("lora_embedding_") => "an adapter of the embedding",
        Some((_, "m")) => "DoRA",
        Some((_, "bias")) => "a trained bias",
        _ => "a tensor outside the low-rank pairs",
    };
    format!("`{name}` belongs to {variant}, which is not supported; merge the adapter into its base")
}

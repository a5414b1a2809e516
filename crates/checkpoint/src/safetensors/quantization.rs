//! Which quantization a folder's config states. Each stores a layer as several tensors, which become one here.
//!
//! The config is asked only for what tensors cannot tell, and for forms that must be refused although their tensors look
//! like others. Which type a layer has follows from its own tensors.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{fp4, fp8, integers, mlx};
use crate::tensor::{Tensor, Tensors};
use crate::unpack::Packing;
use crate::{Config, Error, read_json};

/// Where configs keep their quantization. MLX writes both keys; other tools write only the second.
const KEYS: [&str; 2] = ["quantization", "quantization_config"];
/// Where older versions of ModelOpt keep theirs.
const MODELOPT_FILE: &str = "hf_quant_config.json";
const SUPPORTED: [&str; 10] = [
    "unquantized safetensors",
    "MLX affine",
    "AWQ",
    "GPTQ",
    "AutoRound",
    "compressed-tensors",
    "FP8",
    "MXFP4",
    "NVFP4",
    "GGUF",
];
/// AutoRound's `packing_format`s. Its others differ in their zero points, or are not integers.
const AUTO_ROUND_FORMATS: [(&str, Packing); 2] =
    [("auto_round:auto_gptq", Packing::Gptq { version: 1 }), ("auto_round:auto_awq", Packing::Awq)];

const COMPRESSED_FORMATS: [&str; 9] = [
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
];
/// Its other algorithms scale a layer's input first, or pack integers in a way of their own.
const MODELOPT_ALGORITHMS: [&str; 9] = [
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "W8A16",
    "MIXED_PRECISION",
];
/// The ends of the names of tensors that serve to quantize activations, keys or values, which we do not.
const UNUSED: [&str; 10] = [
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    "activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
];

fn settings(config: &Config) -> Option<&Config> {
    let own = KEYS.iter().find_map(|key| config.get(*key)?.as_object()).filter(|settings| !settings.is_empty());
    own.or_else(|| settings(config.get("text_config")?.as_object()?))
}

/// ModelOpt has not always named itself.
fn method(settings: &Config) -> Option<Value> {
    stated(settings, "quant_method").cloned().or_else(|| settings.contains_key("quant_algo").then(|| "modelopt".into()))
}

fn stated<'a>(settings: &'a Config, key: &str) -> Option<&'a Value> {
    settings.get(key).filter(|value| !value.is_null())
}

/// Whether the config is that of a quantized MLX model.
pub(crate) fn is_mlx(config: &Config) -> bool {
    settings(config).is_some_and(|settings| method(settings).is_none())
}

pub(super) enum Method<'a> {
    Unquantized,
    Mlx(&'a Config),
    /// Transformers' own MXFP4.
    Blocks,
    /// GPTQ and AWQ.
    Transposed(&'a Config, Packing),
    /// Each layer is floats, integers, FP8 or FP4, with its scales beside it.
    Mixed(&'a Config),
}

impl<'a> Method<'a> {
    /// That of the config at `path`. One that we cannot read is refused.
    pub fn of(path: &Path, config: &'a Config) -> Result<Self, Error> {
        let Some(settings) = settings(config) else {
            let path = path.with_file_name(MODELOPT_FILE);
            if !path.is_file() {
                return Ok(Self::Unquantized);
            }
            return Keys { path: path.clone(), settings: &read_json(&path)? }.modelopt().map(|()| Self::Mixed(config));
        };
        let Some(method) = method(settings) else { return Ok(Self::Mlx(settings)) };
        let keys = Keys { path: path.into(), settings };
        match method.as_str().map(str::to_lowercase).as_deref() {
            Some("mxfp4") => Ok(Self::Blocks),
            Some("fp8" | "fbgemm_fp8") => Ok(Self::Mixed(settings)),
            Some("modelopt") => keys.modelopt().map(|()| Self::Mixed(settings)),
            Some("compressed-tensors") => keys.compressed_tensors().map(|()| Self::Mixed(settings)),
            Some("gptq") => Ok(Self::Transposed(settings, keys.gptq()?)),
            Some("awq") => keys.awq().map(|()| Self::Transposed(settings, Packing::Awq)),
            Some("auto-round" | "auto_round") => Ok(Self::Transposed(settings, keys.auto_round()?)),
            _ => Err(Error::unsupported(format!("the quantization method {method} in {}", path.display()), SUPPORTED)),
        }
    }

    /// Replaces each quantized layer's tensors with one.
    pub fn join(&self, path: &Path, tensors: &mut Tensors) -> Result<(), Error> {
        match *self {
            Self::Unquantized => Ok(()),
            Self::Mlx(settings) => mlx::Quantization { path, settings }.join(tensors),
            Self::Blocks => fp4::BLOCKS.join(path, tensors),
            Self::Transposed(settings, packing) => integers::join_transposed(path, settings, packing, tensors),
            Self::Mixed(settings) => {
                tensors.retain(|name, _| !UNUSED.iter().any(|end| name.ends_with(end)));
                integers::join_row_major(path, settings, tensors)?;
                fp4::COMPRESSED_TENSORS.join(path, tensors)?;
                fp4::MODELOPT.join(path, tensors)?;
                fp8::join(path, settings, tensors)
            }
        }
    }
}

/// Settings, and the file that they are from.
struct Keys<'a> {
    path: PathBuf,
    settings: &'a Config,
}

impl Keys<'_> {
    fn gptq(&self) -> Result<Packing, Error> {
        const FORMATS: [&str; 2] = ["checkpoint_format", "format"];
        FORMATS.iter().try_for_each(|key| self.require(self.settings, key, &["gptq", "gptq_v2"]))?;
        self.require(self.settings, "pack_dtype", &["int32"])?;
        self.refuse_rotation("rotation")?;
        let format = FORMATS.iter().find_map(|key| stated(self.settings, key)?.as_str());
        Ok(Packing::Gptq { version: if format.is_some_and(|name| name.ends_with('2')) { 2 } else { 1 } })
    }

    fn awq(&self) -> Result<(), Error> {
        let mut keys = ["version", "checkpoint_format", "format"].into_iter();
        keys.try_for_each(|key| self.require(self.settings, key, &["gemm"]))?;
        match stated(self.settings, "backend").filter(|backend| *backend == "llm-awq") {
            Some(_) => self.require(self.settings, "backend", &["autoawq"]),
            None => Ok(()),
        }
    }

    fn auto_round(&self) -> Result<Packing, Error> {
        self.require(self.settings, "data_type", &["int"])?;
        self.refuse_rotation("rotation_config")?;
        let format = stated(self.settings, "packing_format").unwrap_or(&Value::Null);
        AUTO_ROUND_FORMATS.iter().find(|(name, _)| format == name).map(|&(_, packing)| packing).ok_or_else(|| {
            let what = format!("the quantization `packing_format` {format} in {}", self.path.display());
            Error::unsupported(what, AUTO_ROUND_FORMATS.map(|(name, _)| name))
        })
    }

    fn compressed_tensors(&self) -> Result<(), Error> {
        for settings in [self.settings].into_iter().chain(sections(self.settings, "config_groups")) {
            self.require(settings, "format", &COMPRESSED_FORMATS)?;
        }
        if let Some(sparsity) = self.settings.get("sparsity_config").and_then(Value::as_object) {
            self.require(sparsity, "format", &["dense"])?;
        }
        self.refuse_rotation("transform_config")
    }

    fn modelopt(&self) -> Result<(), Error> {
        let settings = self.settings.get("quantization").and_then(Value::as_object).unwrap_or(self.settings);
        let mut all = [settings].into_iter().chain(sections(settings, "quantized_layers"));
        all.try_for_each(|settings| self.require(settings, "quant_algo", &MODELOPT_ALGORITHMS))
    }

    /// `key` is one of `allowed`, in any case, if `settings` state it.
    fn require(&self, settings: &Config, key: &str, allowed: &[&str]) -> Result<(), Error> {
        let is_allowed = |value: &str| allowed.iter().any(|name| name.eq_ignore_ascii_case(value));
        match stated(settings, key).filter(|value| !value.as_str().is_some_and(is_allowed)) {
            Some(value) => {
                Err(Error::unsupported(format!("the quantization `{key}` {value} in {}", self.path.display()), allowed))
            }
            None => Ok(()),
        }
    }

    fn refuse_rotation(&self, key: &str) -> Result<(), Error> {
        match stated(self.settings, key).filter(|value| !value.as_object().is_some_and(Config::is_empty)) {
            Some(_) => Err(Error::not_a_model(
                &self.path,
                format!("its weights are rotated (`{key}`), which is not supported"),
            )),
            None => Ok(()),
        }
    }
}

/// The objects that are the values of the object `key`.
fn sections<'a>(settings: &'a Config, key: &str) -> impl Iterator<Item = &'a Config> {
    settings.get(key).and_then(Value::as_object).into_iter().flat_map(Config::values).filter_map(Value::as_object)
}

/// The layers that have a tensor whose name ends so.
pub(super) fn layers_with(tensors: &Tensors, end: &str) -> Vec<String> {
    tensors.keys().filter_map(|name| name.strip_suffix(end)).map(String::from).collect()
}

/// Removes a tensor that must be there.
pub(super) fn take(tensors: &mut Tensors, name: String) -> Result<Tensor, Error> {
    tensors.remove(&name).ok_or(Error::MissingTensor { name })
}

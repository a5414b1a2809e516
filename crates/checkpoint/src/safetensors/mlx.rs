//! MLX checkpoints, where a quantized layer is three tensors: `weight` (codes in `U32`s), `scales` and `biases`.
//!
//! The config gives the bits and group size for the whole model, and for any layer that differs under that layer's
//! name. Shapes alone cannot tell 4 bits in groups of 64 from 8 bits in groups of 32, so they only check the config.

use std::path::Path;

use serde_json::Value;

use crate::tensor::{Storage, Tensor, Tensors, count};
use crate::unpack::Affine;
use crate::{Config, Error};

/// Where configs keep their quantization. MLX writes both keys; other tools write only the second.
const KEYS: [&str; 2] = ["quantization", "quantization_config"];

fn settings(config: &Config) -> Option<&Config> {
    KEYS.iter().find_map(|key| config.get(*key)?.as_object()).filter(|settings| !settings.is_empty())
}

/// Whether the config of a checkpoint that opened is that of a quantized MLX model.
pub(crate) fn is_mlx(config: &Config) -> bool {
    settings(config).is_some()
}

pub(super) struct Quantization<'a> {
    path: &'a Path,
    settings: &'a Config,
}

impl<'a> Quantization<'a> {
    /// The MLX quantization that the config at `path` states. Every other method is refused.
    pub fn of(path: &'a Path, config: &'a Config) -> Result<Option<Self>, Error> {
        let Some(settings) = settings(config) else { return Ok(None) };
        if let Some(method) = settings.get("quant_method").filter(|method| !method.is_null()) {
            let what = format!("the quantization method {method} in {}", path.display());
            return Err(Error::unsupported(what, ["unquantized safetensors", "MLX affine", "GGUF"]));
        }
        let quantization = Self { path, settings };
        quantization.require_affine(settings)?;
        Ok(Some(quantization))
    }

    /// Replaces each quantized layer's three tensors with one, under the name of its weight.
    pub fn join(&self, tensors: &mut Tensors) -> Result<(), Error> {
        let layers: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(".scales")).map(String::from).collect();
        for layer in layers {
            let (bits, group) = self.bits_and_group(&layer)?;
            let mut take = |part| {
                let name = format!("{layer}.{part}");
                tensors.remove(&name).ok_or(Error::MissingTensor { name })
            };
            let (codes, scales, biases) = (take("weight")?, take("scales")?, take("biases")?);
            let joined = join(&codes, &scales, &biases, bits, group).ok_or_else(|| {
                let describe = |tensor: &Tensor| format!("{} {:?}", tensor.type_name(), tensor.shape);
                let [codes, scales, biases] = [&codes, &scales, &biases].map(describe);
                let problem = format!(
                    "it gives `{layer}` {bits} bits in groups of {group}, which does not fit that layer's weight \
                     ({codes}), scales ({scales}) and biases ({biases})"
                );
                Error::damaged(self.path, problem)
            })?;
            tensors.insert(format!("{layer}.weight"), joined);
        }
        Ok(())
    }

    fn require_affine(&self, settings: &Config) -> Result<(), Error> {
        match settings.get("mode") {
            Some(mode) if !mode.is_null() && mode != "affine" => {
                let what = format!("the MLX quantization mode {mode} in {}", self.path.display());
                Err(Error::unsupported(what, ["affine"]))
            }
            _ => Ok(()),
        }
    }

    fn bits_and_group(&self, layer: &str) -> Result<(u8, usize), Error> {
        let own = self.settings.get(layer).and_then(Value::as_object).unwrap_or(self.settings);
        self.require_affine(own)?;
        let choose = |key: &str, allowed: &[usize]| {
            let stated = |settings: &'a Config| settings.get(key).filter(|value| !value.is_null());
            let value = stated(own).or(stated(self.settings)).unwrap_or(&Value::Null);
            allowed.iter().copied().find(|number| value == number).ok_or_else(|| {
                Error::unsupported(format!("`{key}` = {value} for `{layer}` in {}", self.path.display()), allowed)
            })
        };
        Ok((choose("bits", &Affine::BITS.map(usize::from))? as u8, choose("group_size", &Affine::GROUPS)?))
    }
}

/// `None` unless the three tensors' types and shapes agree with the bits and the group size.
fn join(codes: &Tensor, scales: &Tensor, biases: &Tensor, bits: u8, group: usize) -> Option<Tensor> {
    let (&Storage::Float(float), &Storage::Float(bias_float)) = (&scales.storage, &biases.storage) else { return None };
    let (&groups, outer) = scales.shape.split_last()?;
    let columns = groups.checked_mul(group)?;
    let words = columns / 32 * usize::from(bits);
    let agree = codes.type_name() == "U32"
        && codes.shape == [outer, &[words]].concat()
        && count(&codes.shape).checked_mul(4) == Some(codes.data.len)
        && (bias_float, &biases.shape) == (float, &scales.shape);
    agree.then(|| Tensor {
        shape: [outer, &[columns]].concat(),
        storage: Storage::Mlx {
            affine: Affine { bits, group, scales: float },
            scales: scales.data.clone(),
            biases: biases.data.clone(),
        },
        data: codes.data.clone(),
        interleaved: None,
        restore: None,
    })
}

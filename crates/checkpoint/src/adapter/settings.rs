//! `adapter_config.json`, in PEFT's keys or mlx-lm's. Errors are sentences about the adapter.

use regex::Regex;
use serde_json::Value;

use crate::Config;

/// Keys that turn on something else than plain LoRA. So does any of PEFT's `use_*` but `use_rslora`.
const VARIANTS: [&str; 10] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
];
/// The others, such as PiSSA and OLoRA, take their start out of the base's weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Debug)]
pub(super) struct Settings {
    pub base: Option<String>,
    /// Absent where modules may differ.
    rank: Option<f64>,
    /// mlx-lm's, which is final.
    scale: Option<f64>,
    alpha: Option<f64>,
    /// The first that matches a module replaces `alpha`.
    alphas: Vec<(Regex, f64)>,
    rank_stabilized: bool,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self, String> {
        if let Some((key, value)) = config.iter().find(|(key, value)| is_variant(config, key, value)) {
            return Err(format!(
                "`{key}` is {value} in its config, but only plain LoRA and rsLoRA are supported; merge the adapter \
                 into its base"
            ));
        }
        let mlx = config.get("lora_parameters").and_then(Value::as_object);
        let find = |peft_key: &'static str, mlx_key: &'static str| {
            let found = [(peft_key, config.get(peft_key)), (mlx_key, mlx.and_then(|mlx| mlx.get(mlx_key)))];
            found.into_iter().find_map(|(key, value)| Some((key, value.filter(|value| !value.is_null())?)))
        };
        let read = |peft_key, mlx_key| find(peft_key, mlx_key).map(|(key, value)| number(key, value)).transpose();
        let patterns = config.get("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
        let alphas = patterns.map(|(pattern, alpha)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                .map_err(|_| format!("{pattern:?} in its `alpha_pattern` is not a supported regular expression"))?;
            Ok((regex, number("alpha_pattern", alpha)?))
        });
        let base = ["base_model_name_or_path", "model"].iter().find_map(|key| config.get(*key)?.as_str());
        Ok(Self {
            base: base.filter(|base| !base.is_empty()).map(String::from),
            rank: read("r", "rank")?.filter(|_| !config.get("rank_pattern").is_some_and(is_on)),
            scale: read("scale", "scale")?,
            alpha: read("lora_alpha", "alpha")?,
            alphas: alphas.collect::<Result<_, String>>()?,
            rank_stabilized: match find("use_rslora", "use_rslora") {
                Some((key, value)) => value.as_bool().ok_or(format!("`{key}` in its config is {value}, not a flag"))?,
                None => false,
            },
        })
    }

    /// In llama.cpp, an alpha of zero leaves the product as it is.
    pub fn of_gguf(alpha: f64) -> Self {
        let alpha = Some(alpha).filter(|&alpha| alpha != 0.0);
        Self { base: None, rank: None, scale: Some(1.0), alpha, alphas: Vec::new(), rank_stabilized: false }
    }

    /// What multiplies a module's product. Where a config has both kinds of keys, the tensors' spelling decides.
    pub fn scale(&self, module: &str, rank: usize, mlx_spelling: bool) -> Result<f32, String> {
        if let Some(stated) = self.rank.filter(|&stated| stated != rank as f64) {
            return Err(format!("its config states rank {stated}, but `{module}` has rank {rank}"));
        }
        let alpha = self.alphas.iter().find(|(pattern, _)| pattern.is_match(module)).map(|&(_, alpha)| alpha);
        let divisor = if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        let derived = alpha.or(self.alpha).map(|alpha| alpha / divisor);
        let scale = if mlx_spelling { self.scale.or(derived) } else { derived.or(self.scale) };
        scale.map(|scale| scale as f32).ok_or_else(|| "its config has neither `lora_alpha` nor a `scale`".into())
    }
}

fn is_variant(config: &Config, key: &str, value: &Value) -> bool {
    let is_other_than = |names: &[&str]| value.as_str().is_some_and(|name| !names.contains(&name));
    match key {
        "peft_type" => is_other_than(&["LORA"]),
        "fine_tune_type" => is_other_than(&["lora"]),
        "init_lora_weights" => is_other_than(&PLAIN_STARTS),
        "use_rslora" => false,
        _ => (VARIANTS.contains(&key) || key.starts_with("use_") && config.contains_key("peft_type")) && is_on(value),
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => !value.is_null() && value != false,
    }
}

fn number(key: &str, value: &Value) -> Result<f64, String> {
    let finite = value.as_f64().filter(|&number| (number as f32).is_finite());
    finite.ok_or_else(|| format!("`{key}` in its config is {value}, but must be a finite number"))
}

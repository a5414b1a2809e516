//! A profile as the parameters of a Modelfile, which are the `options` of Ollama's requests too.

use serde_json::{Map, Value, json};

use super::{InvalidSetting, Profile, read_value};

/// Ollama's name for each parameter that means something here, and ours.
const PARAMETERS: [(&str, &str); 12] = [
    ("num_ctx", "context"),
    ("num_predict", "max_tokens"),
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "repetition_penalty"),
    ("repeat_last_n", "repeat_last_n"),
    ("presence_penalty", "presence_penalty"),
    ("frequency_penalty", "frequency_penalty"),
    ("seed", "seed"),
    ("stop", "stop"),
];
/// The tokens that Ollama's `repeat_penalty` counts, unless told otherwise.
const USUAL_REPEAT_WINDOW: u32 = 64;

impl Profile {
    /// Our key for one of Ollama's parameters. Any other name stays as it is.
    pub fn key_of(parameter: &str) -> &str {
        PARAMETERS.iter().find(|(theirs, _)| *theirs == parameter).map_or(parameter, |(_, ours)| ours)
    }

    /// Whether a parameter has a key here.
    pub fn knows_parameter(name: &str) -> bool {
        PARAMETERS.iter().any(|(theirs, _)| *theirs == name)
    }

    /// Reads a Modelfile's parameters, without those that have no key here, and its messages.
    pub fn from_modelfile(parameters: &Map<String, Value>, messages: &[Value]) -> Result<Self, InvalidSetting> {
        let is_set = |key: &str, value: &Value| match (key, value.as_f64()) {
            ("context" | "max_tokens" | "repetition_penalty", Some(number)) => number > 0.0,
            ("top_k" | "repeat_last_n", Some(number)) => number >= 0.0,
            _ => true,
        };
        let given = PARAMETERS.iter().filter_map(|&(theirs, ours)| Some((ours, parameters.get(theirs)?.clone())));
        let mut keys: Value = given.filter(|(key, value)| is_set(key, value)).collect();
        keys["messages"] = messages.iter().map(|it| json!({"role": it["role"], "content": it["content"]})).collect();
        let mut profile: Self = read_value(keys).map_err(|error| {
            let theirs = PARAMETERS.iter().find(|(_, ours)| *ours == error.key).map(|(theirs, _)| theirs.to_string());
            InvalidSetting { key: theirs.unwrap_or(error.key), problem: error.problem }
        })?;
        if profile.repetition_penalty.is_some() && !parameters.contains_key("repeat_last_n") {
            profile.repeat_last_n = Some(USUAL_REPEAT_WINDOW);
        }
        Ok(profile)
    }

    /// Those of its keys that are set and are parameters, by Ollama's names.
    pub fn parameters(&self) -> Map<String, Value> {
        let mut keys = json!(self);
        let all = PARAMETERS.iter().map(|&(theirs, ours)| (theirs.into(), keys[ours].take()));
        all.filter(|(_, value)| !value.is_null() && *value != json!([])).collect()
    }
}

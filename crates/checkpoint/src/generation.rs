//! How a checkpoint's makers say it should be sampled.

use std::ops::RangeInclusive;
use std::path::Path;

use dalsegno_plan::Token;
use serde_json::Value;

use crate::{Config, Error};

/// Stop tokens and sampling defaults. `None` means that the checkpoint does not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// The tokens that end a reply, in ascending order.
    pub stop_tokens: Vec<Token>,
    /// Zero if the checkpoint asks for greedy decoding.
    pub temperature: Option<f32>,
    /// Zero keeps all tokens.
    pub top_k: Option<u32>,
    /// From zero to one.
    pub top_p: Option<f32>,
    /// From zero to one.
    pub min_p: Option<f32>,
    /// Above zero.
    pub repetition_penalty: Option<f32>,
}

impl Generation {
    /// Reads the keys of transformers' generation config from `settings`, which came from `path`.
    pub(crate) fn read(path: &Path, settings: &Config) -> Result<Self, Error> {
        let number = |key: &str, range: RangeInclusive<f32>, expected| {
            let Some(value) = settings.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
            match value.as_f64().map(|number| number as f32) {
                Some(number) if range.contains(&number) => Ok(Some(number)),
                _ => Err(Error::Setting { path: path.into(), key: key.into(), value: value.to_string(), expected }),
            }
        };
        let greedy = settings.get("do_sample") == Some(&Value::Bool(false));
        let mut generation = Self {
            stop_tokens: Vec::new(),
            temperature: if greedy { Some(0.0) } else { number("temperature", 0.0..=f32::MAX, "at least 0")? },
            // Some makers write -1 for "no limit", which the cast turns into zero.
            top_k: number("top_k", -1.0..=f32::MAX, "a count")?.map(|count| count as u32),
            top_p: number("top_p", 0.0..=1.0, "from 0 to 1")?,
            min_p: number("min_p", 0.0..=1.0, "from 0 to 1")?,
            repetition_penalty: number("repetition_penalty", f32::MIN_POSITIVE..=f32::MAX, "above 0")?,
        };
        generation.add_stop_tokens(path, settings)?;
        Ok(generation)
    }

    pub(crate) fn add_stop_tokens(&mut self, path: &Path, settings: &Config) -> Result<(), Error> {
        const KEY: &str = "eos_token_id";
        let ids = match settings.get(KEY) {
            None | Some(Value::Null) => &[],
            Some(Value::Array(ids)) => ids.as_slice(),
            Some(id) => std::slice::from_ref(id),
        };
        for id in ids {
            let id = id.as_i64().ok_or_else(|| Error::Setting {
                path: path.into(),
                key: KEY.into(),
                value: id.to_string(),
                expected: "a token id or a list of them",
            })?;
            // A negative id stands for no token.
            self.stop_tokens.extend(Token::try_from(id));
        }
        self.stop_tokens.sort_unstable();
        self.stop_tokens.dedup();
        Ok(())
    }
}

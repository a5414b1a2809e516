//! `/v1/completions`: raw prompts, as text or token ids, which are neither templated nor escaped.

use std::sync::Arc;

use dalsegno_runtime::{Block, Event, MAX_TOP_LOGPROBS, Model, Output, Prompt, Step, Token};
use serde_json::{Map, Value, json};

use super::reply::Route;
use super::request::{self, Form};
use crate::error::ApiError;
use crate::generation::{Ask, MAX_CHOICES};
use crate::json::Field;
use crate::lazy::Lazy;
use crate::options;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Completions;

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const WHOLE: (&str, &str) = ("text_completion", "text");
    const CHUNK: (&str, &str) = Self::WHOLE;

    fn parse(body: &Field) -> Result<(Ask, Form), ApiError> {
        let logprobs = body.get("logprobs")?;
        let alternatives = match logprobs.value() {
            Value::Bool(wanted) => wanted.then_some(0),
            _ => logprobs.count(0, MAX_TOP_LOGPROBS)?,
        };
        let (mut ask, form) = request::parse(body, prompts(&body.get("prompt")?)?, alternatives)?;
        ask.options.echo = body.get("echo")?.flag()?;
        ask.default_max_tokens = Some(DEFAULT_MAX_TOKENS);

        let suffix = body.get("suffix")?;
        if suffix.string()?.is_some_and(|suffix| !suffix.is_empty()) {
            return Err(suffix.unsupported("write the model's fill-in-the-middle tokens in the prompt instead"));
        }
        let best_of = body.get("best_of")?;
        if best_of.count(1, usize::MAX)?.is_some_and(|best_of| best_of > ask.choices) {
            return Err(best_of.unsupported("ask for `n` choices with `logprobs` and pick among them"));
        }
        Ok((ask, form))
    }

    fn content(output: &Output, _: &Form) -> Value {
        (output.prompt.text.clone() + &output.text()).into()
    }

    fn opening() -> Option<Value> {
        None
    }

    fn delta(event: &Event, _: &Block, _: &Form) -> Option<Value> {
        match event {
            Event::Prompt(delta) | Event::Text(delta) => Some(delta.text.as_str().into()),
            _ => None,
        }
    }

    fn nothing() -> Value {
        "".into()
    }

    fn logprobs(model: Arc<Model>, steps: Vec<Step>) -> Lazy {
        let steps = Arc::new(steps);
        let column = |cell: fn(&Model, &Step) -> Value| {
            let (model, steps) = (model.clone(), steps.clone());
            Lazy::array((0..steps.len()).map(move |index| cell(&model, &steps[index])))
        };
        let columns = [
            ("tokens", column(|model, step| spell(model, step.token).into())),
            ("token_logprobs", column(|_, step| step.logprobs.as_ref().map(|logprobs| logprobs.chosen).into())),
            ("top_logprobs", column(|model, step| alternatives(model, step).into())),
            ("text_offset", column(|_, step| step.offset.into())),
        ];
        Lazy::object(&json!({}), columns)
    }
}

fn alternatives(model: &Model, step: &Step) -> Option<Map<String, Value>> {
    let logprobs = step.logprobs.as_ref()?;
    let mut top = Map::new();
    for &(token, logprob) in logprobs.top.iter().chain([&(step.token, logprobs.chosen)]) {
        top.entry(spell(model, token)).or_insert(logprob.into());
    }
    Some(top)
}

/// A token's text. One that is not whole characters is spelled in bytes, as OpenAI does, so that keys stay distinct.
fn spell(model: &Model, token: Token) -> String {
    let bytes = model.token_bytes(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}

fn prompts(field: &Field) -> Result<Vec<(String, Prompt)>, ApiError> {
    let named = |field: &Field| Ok((field.path().into(), prompt(field)?));
    match field.value() {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => {
            if items.len() > MAX_CHOICES {
                return Err(field.invalid(format_args!("must hold at most {MAX_CHOICES} prompts")));
            }
            field.items()?.map(|item| named(&item)).collect()
        }
        _ => Ok(vec![named(field)?]),
    }
}

fn prompt(field: &Field) -> Result<Prompt, ApiError> {
    match field.value() {
        Value::Null => Err(field.missing()),
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => Ok(Prompt::Tokens(options::tokens(field)?)),
        _ => Err(field.expected("a string or an array of token ids")),
    }
}

//! `/v1/completions`: raw prompts, as text or token ids, which are neither templated nor escaped.

use std::mem;
use std::sync::Arc;

use dalsegno_runtime::{Block, Event, Infill, Model, Output, OutputToken, Prompt, Token};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::reply::Route;
use super::request::{CompletionFields, Form};
use crate::error::ApiError;
use crate::generation_request::{GenerationRequest, MAX_CHOICES};
use crate::lazy::Lazy;
use crate::options::{Positive, TextOrTokens, Texts, TopLogprobs};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
pub struct CompletionBody {
    /// Text may spell control tokens, and gets the model's BOS once.
    prompt: Texts,
    /// Reports log-probabilities, with this many alternatives beside the chosen token.
    logprobs: Option<CompletionLogprobs>,
    /// Puts the prompt before the reply. With `logprobs` it scores the prompt, whose first token gets `null`.
    #[serde(default)]
    echo: bool,
    /// Unless it is empty, the reply is the code between one text in `prompt` and this. Neither spells control tokens.
    #[serde(default)]
    suffix: String,
    /// Refused if it is above `n`.
    best_of: Option<Positive>,
    #[serde(rename = "..")]
    shared: CompletionFields,
}

#[derive(Deserialize, ToSchema)]
enum CompletionLogprobs {
    Number(TopLogprobs),
    Bool(bool),
}

pub struct Completions;

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const WHOLE: (&str, &str) = ("text_completion", "text");
    const CHUNK: (&str, &str) = Self::WHOLE;

    type Body = CompletionBody;

    fn parse(body: CompletionBody) -> Result<(GenerationRequest, Form), ApiError> {
        let alternatives = body.logprobs.and_then(|logprobs| match logprobs {
            CompletionLogprobs::Number(alternatives) => Some(alternatives.count()),
            CompletionLogprobs::Bool(wanted) => wanted.then_some(0),
        });
        let (mut ask, form) = body.shared.complete(prompts(body.prompt)?, alternatives)?;
        ask.options.echo = body.echo;
        ask.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
        if !body.suffix.is_empty() {
            let ([(_, prompt)], false) = (&mut ask.prompts[..], body.echo) else {
                return Err(ApiError::unsupported("suffix", "it takes one prompt, and no `echo`"));
            };
            let Prompt::Text(prefix) = prompt else {
                return Err(ApiError::unsupported("suffix", "send the prompt as text, not as tokens"));
            };
            *prompt = Prompt::Infill(Infill { files: Vec::new(), prefix: mem::take(prefix), suffix: body.suffix });
        }
        if body.best_of.is_some_and(|best_of| best_of.count() > ask.choices) {
            return Err(ApiError::unsupported("best_of", "ask for `n` choices with `logprobs` and pick among them"));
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

    fn logprobs(model: Arc<Model>, steps: Vec<OutputToken>) -> Lazy {
        let steps = Arc::new(steps);
        let column = |cell: fn(&Model, &OutputToken) -> Value| {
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

fn alternatives(model: &Model, step: &OutputToken) -> Option<Map<String, Value>> {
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

/// Each with its path.
fn prompts(texts: Texts) -> Result<Vec<(String, Prompt)>, ApiError> {
    let only = |prompt| Ok(vec![("prompt".into(), prompt)]);
    let listed = |(index, text)| match text {
        TextOrTokens::String(text) => (format!("prompt[{index}]"), Prompt::Text(text)),
        TextOrTokens::Array(tokens) => (format!("prompt[{index}]"), Prompt::Tokens(tokens)),
    };
    match texts {
        Texts::String(text) => only(Prompt::Text(text)),
        Texts::Numbers(tokens) => only(Prompt::Tokens(tokens)),
        Texts::Array(list) if list.is_empty() => only(Prompt::Tokens(Vec::new())),
        Texts::Array(list) if list.len() > MAX_CHOICES => {
            Err(ApiError::invalid("prompt", format_args!("must hold at most {MAX_CHOICES} prompts")))
        }
        Texts::Array(list) => Ok(list.into_iter().enumerate().map(listed).collect()),
    }
}

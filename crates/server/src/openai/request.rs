//! The fields that chat and text completions share. Types are checked here, and ranges by the runtime.

use dalsegno_runtime::{Options, Prompt, Token, draw_seed};
use serde_json::{Number, Value};

use crate::error::ApiError;
use crate::format;
use crate::generation::{Ask, MAX_CHOICES};
use crate::json::Field;

/// How the client wants its reply written.
pub struct Form {
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
    /// As the client gave it, or as drawn.
    pub seed: Number,
}

/// Completes a request whose route has read its prompts and how many alternatives to report with each token.
pub fn parse(body: &Field, prompts: Vec<(String, Prompt)>, logprobs: Option<usize>) -> Result<(Ask, Form), ApiError> {
    // These can only ever change speed.
    body.get("cache_prompt")?.flag()?;
    body.get("cache_salt")?.string()?;
    body.get("draft")?.flag()?;
    body.get("prediction")?.object()?;

    let n = body.get("n")?;
    let choices = n.count(1, MAX_CHOICES)?.unwrap_or(1);
    if choices * prompts.len() > MAX_CHOICES {
        return Err(n.invalid(format_args!("times the number of prompts must be at most {MAX_CHOICES}")));
    }
    // -1 asks for a drawn seed, as in llama.cpp and vLLM. Other negative seeds stand for their two's complement.
    let seed = body.get("seed")?.integer(i64::MIN.into(), u64::MAX.into())?.filter(|&seed| seed != -1);
    let seed = seed.unwrap_or_else(|| draw_seed().into());
    let max_tokens = body.get("max_tokens")?.count(0, usize::MAX)?;
    let options = Options {
        max_tokens: body.get("max_completion_tokens")?.count(0, usize::MAX)?.or(max_tokens),
        temperature: body.get("temperature")?.float()?,
        top_k: body.get("top_k")?.integer(-1, i128::MAX)?.map(|top_k| top_k.clamp(0, u32::MAX.into()) as u32),
        top_p: body.get("top_p")?.float()?,
        min_p: body.get("min_p")?.float()?,
        repetition_penalty: body.get("repetition_penalty")?.float()?,
        presence_penalty: body.get("presence_penalty")?.float()?,
        frequency_penalty: body.get("frequency_penalty")?.float()?,
        logit_bias: logit_bias(&body.get("logit_bias")?)?,
        seed: Some(seed as u64),
        stop: stop(&body.get("stop")?)?,
        format: format::read(body)?,
        ignore_eos: body.get("ignore_eos")?.flag()?,
        logprobs,
        echo: false,
    };
    let form = Form {
        stream: body.get("stream")?.flag()?,
        include_usage: body.get("stream_options")?.get("include_usage")?.flag()?,
        logprobs: logprobs.is_some(),
        token_ids: body.get("return_token_ids")?.flag()?,
        seed: if seed < 0 { (seed as i64).into() } else { (seed as u64).into() },
    };
    let model = body.get("model")?.string()?.map(String::from);
    Ok((Ask { model, prompts, choices, options }, form))
}

fn stop(field: &Field) -> Result<Vec<String>, ApiError> {
    match field.value() {
        Value::String(stop) => Ok(vec![stop.clone()]),
        Value::Null | Value::Array(_) => field.items()?.map(|stop| stop.required_string().map(String::from)).collect(),
        _ => Err(field.expected("a string or an array of strings")),
    }
}

fn logit_bias(field: &Field) -> Result<Vec<(Token, f32)>, ApiError> {
    let mut biases = Vec::new();
    for key in field.object()?.into_iter().flat_map(|object| object.keys()) {
        let token = key.parse().map_err(|_| field.invalid(format_args!("has the key `{key:.40}`, not a token id")))?;
        biases.extend(field.get(key)?.float()?.map(|bias| (token, bias)));
    }
    Ok(biases)
}

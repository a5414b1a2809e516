//! llama.cpp's `/infill`, from which editors' plugins get their completions.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use dalsegno_runtime::{End, Event, Finish, Infill, OutputToken, Prompt, SourceFile};
use serde::Deserialize;
use serde_json::{Number, Value, json};
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::ApiError;
use crate::generation::Generation;
use crate::generation_request::GenerationRequest;
use crate::openai::{Decoding, error_body, timings};
use crate::options::TokenLimit;
use crate::stream::{self, Frames, SSE, Writer};
use crate::support::new_id;

/// More than a reply has, and few enough to keep while a request waits.
const MAX_RESPONSE_FIELDS_BYTES: usize = 4 << 10;

#[derive(Deserialize, ToSchema)]
pub struct InfillBody {
    /// A name from `/v1/models`. It may be left out if there is only one.
    model: Option<String>,
    /// The code before the cursor.
    input_prefix: String,
    /// The code after the cursor.
    input_suffix: String,
    /// Continues `input_prefix`.
    #[serde(default)]
    prompt: String,
    /// Other code for the model to read. The first ones are left out as far as the context has no room for them.
    #[serde(default)]
    input_extra: Vec<InfillChunk>,
    /// The most tokens in the reply. -1 is no limit, as is the default. 0 only puts the prompt in the cache.
    n_predict: Option<TokenLimit>,
    /// The reply ends at a line that begins with fewer spaces and tabs.
    #[serde(default)]
    n_indent: usize,
    /// llama.cpp's name for `repetition_penalty`.
    repeat_penalty: Option<f32>,
    /// Refused, unless it is 0.
    #[serde(default)]
    n_probs: usize,
    /// Sends the reply as server-sent events.
    #[serde(default)]
    stream: bool,
    /// Fills `tokens` of a reply that is not streamed.
    #[serde(default)]
    return_tokens: bool,
    /// Gives only these fields of the last object, each under its path, such as `timings/prompt_n`.
    #[serde(default)]
    response_fields: Vec<String>,
    #[serde(rename = "..")]
    decoding: Decoding,
}

#[derive(Deserialize, ToSchema)]
struct InfillChunk {
    filename: Option<String>,
    text: String,
}

/// Writes a reply in the form that its client asked for.
struct InfillWriter {
    id: String,
    stream: bool,
    return_tokens: bool,
    /// The client only wants its prompt cached. That takes a reply of one token, which it does not get.
    is_warm_up: bool,
    fields: Vec<String>,
    seed: Number,
}

fn parse(body: InfillBody) -> Result<(GenerationRequest, InfillWriter), ApiError> {
    if body.n_probs > 0 {
        return Err(ApiError::unsupported("n_probs", "send `suffix` and `logprobs` to /v1/completions instead"));
    }
    let mut fields = body.response_fields;
    if fields.iter().map(|field| size_of::<String>() + field.len()).sum::<usize>() > MAX_RESPONSE_FIELDS_BYTES {
        return Err(ApiError::invalid("response_fields", "names more fields than a reply has"));
    }
    fields.shrink_to_fit();
    let (mut options, seed) = body.decoding.into_options(None)?;
    options.max_tokens = body.n_predict.map(TokenLimit::count).or(options.max_tokens);
    let is_warm_up = options.max_tokens == Some(0);
    options.max_tokens = options.max_tokens.map(|most| most.max(1));
    options.repetition_penalty = body.repeat_penalty.or(options.repetition_penalty);
    options.min_indent = body.n_indent;
    let file = |InfillChunk { filename, text }| SourceFile { name: filename.unwrap_or_else(|| "tmp".into()), text };
    let infill = Infill {
        files: body.input_extra.into_iter().map(file).collect(),
        prefix: body.input_prefix + &body.prompt,
        suffix: body.input_suffix,
    };
    let writer = InfillWriter {
        id: new_id("infill-"),
        stream: body.stream,
        return_tokens: body.return_tokens,
        is_warm_up,
        fields,
        seed,
    };
    Ok((GenerationRequest::one(body.model, "input_prefix", Prompt::Infill(infill), options), writer))
}

pub async fn infill(call: Call, body: Body) -> Result<Response, ApiError> {
    let (ask, writer) = call.read(body, parse).await?;
    if writer.stream {
        return stream::respond(call, writer.id.clone(), ask, writer).await;
    }
    let mut generation = Generation::start(call, writer.id.clone(), ask).await?;
    let output = generation.outputs().await?.remove(0);
    let steps = if writer.return_tokens { &output.steps[..] } else { &[] };
    let end = output.end.as_ref().ok_or_else(ApiError::internal)?;
    Ok(Json(writer.last(&generation, &output.text(), steps, end)).into_response())
}

impl InfillWriter {
    fn partial(&self, content: &str, steps: &[OutputToken]) -> Value {
        let (content, steps) = if self.is_warm_up { ("", &[][..]) } else { (content, steps) };
        let tokens = Vec::from_iter(steps.iter().map(|step| step.token));
        json!({"id": self.id, "index": 0, "content": content, "tokens": tokens, "stop": false})
    }

    fn last(&self, generation: &Generation, content: &str, steps: &[OutputToken], end: &End) -> Value {
        let (mut object, usage) = (self.partial(content, steps), generation.usage());
        let rate = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        object["stop"] = true.into();
        object["stop_type"] = match end.finish {
            Finish::StopToken | Finish::ToolCalls => "eos",
            Finish::StopString => "word",
            Finish::Length => "limit",
            Finish::Cancelled => "none",
        }
        .into();
        object["stopping_word"] = end.stop.as_deref().unwrap_or_default().into();
        object["model"] = generation.name().into();
        object["seed"] = generation.profile_seed().unwrap_or(&self.seed).clone().into();
        object["truncated"] = false.into();
        object["tokens_evaluated"] = usage.prompt_tokens.into();
        object["tokens_cached"] = usage.cached_tokens.into();
        object["tokens_predicted"] = usage.completion_tokens.into();
        object["timings"] = timings(usage);
        object["timings"]["prompt_per_second"] =
            rate(usage.prompt_tokens - usage.cached_tokens, usage.prompt_time.as_secs_f64()).into();
        object["timings"]["predicted_per_second"] =
            rate(usage.completion_tokens, usage.completion_time.as_secs_f64()).into();
        if self.fields.is_empty() {
            return object;
        }
        self.fields.iter().filter_map(|path| Some((path, object.pointer(&format!("/{path}"))?.clone()))).collect()
    }
}

impl Writer for InfillWriter {
    const CONTENT_TYPE: &str = SSE;

    fn open(&mut self, _: &Generation, _: &mut Frames) {}

    async fn event(
        &mut self,
        generation: &Generation,
        _: usize,
        event: Event,
        out: &mut Frames,
    ) -> Result<(), ApiError> {
        match event {
            Event::Text(delta) => out.data(self.partial(&delta.text, &delta.steps)),
            Event::End(end) => out.data(self.last(generation, "", &end.steps, &end)),
            _ => {}
        }
        Ok(())
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.comment("keep-alive");
    }

    fn error(&mut self, error: &ApiError, out: &mut Frames) {
        out.data(error_body(error));
    }
}

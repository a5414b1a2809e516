//! The table of operations. A test holds it to the router.

use utoipa::ToSchema;

use super::schema::Schemas;
use super::{Operation, Rights};
use crate::admin::{AdapterBody, AliasBody, MarkdownBody, ModelBody, NameBody, ProfileBody, SettingsBody};
use crate::anthropic::MessageBody;
use crate::infill::InfillBody;
use crate::jobs;
use crate::ollama::{
    CopyBody, CreateBody, OllamaChatBody, OllamaEmbedBody, OllamaEmbeddingBody, OllamaGenerateBody, OllamaModelName,
    PullBody,
};
use crate::openai::{ChatBody, ClientMessage, CompletionBody, EmbeddingBody, ResponseBody};
use crate::rerank::RerankBody;
use crate::tokens::{DetokenizeBody, TokenizeBody};

const JSON: &str = "application/json";
const EVENTS: &[&str] = &[JSON, crate::stream::SSE];
const LINES: &[&str] = &[JSON, "application/x-ndjson"];

const fn op(route: &'static str, summary: &'static str) -> Operation {
    Operation { route, summary, body: None, message: None, answers: &[JSON], rights: Rights::AnyKey }
}

const fn admin(route: &'static str, summary: &'static str) -> Operation {
    Operation { rights: Rights::Admin, ..op(route, summary) }
}

const fn unsupported(route: &'static str) -> Operation {
    op(route, "Not supported: always 501").gives(&[])
}

impl Operation {
    const fn takes<T: ToSchema>(self) -> Self {
        Self { body: Some(Schemas::of::<T>), ..self }
    }

    const fn opens_socket<T: ToSchema>(self) -> Self {
        Self { message: Some(Schemas::of::<T>), ..self.gives(&[]) }
    }

    const fn gives(self, answers: &'static [&'static str]) -> Self {
        Self { answers, ..self }
    }
}

/// By tag.
pub const OPERATIONS: &[(&str, &[Operation])] =
    &[("OpenAI", OPENAI), ("Anthropic", ANTHROPIC), ("Ollama", OLLAMA), ("Server", SERVER), ("Admin", ADMIN)];

const OPENAI: &[Operation] = &[
    op("POST /v1/chat/completions", "The next turn of a conversation").takes::<ChatBody>().gives(EVENTS),
    op("POST /v1/completions", "Continue or score a raw prompt").takes::<CompletionBody>().gives(EVENTS),
    op("POST /v1/responses", "The next turn as a list of items").takes::<ResponseBody>().gives(EVENTS),
    op("GET /v1/responses", "Responses over a WebSocket").opens_socket::<ClientMessage>(),
    op("POST /v1/responses/compact", "Shorten a conversation to a summary").takes::<ResponseBody>(),
    op("POST /v1/responses/input_tokens", "Count the tokens of a response's prompt").takes::<ResponseBody>(),
    op("GET /v1/responses/{id}", "A stored response"),
    op("DELETE /v1/responses/{id}", "Erase a stored response"),
    op("GET /v1/responses/{id}/input_items", "The conversation before a stored response"),
    op("POST /v1/embeddings", "The embeddings of texts").takes::<EmbeddingBody>(),
    op("GET /v1/models", "List the models"),
    op("GET /v1/models/{id}", "One model, with its context"),
];

const ANTHROPIC: &[Operation] = &[
    op("POST /v1/messages", "The next turn of a conversation").takes::<MessageBody>().gives(EVENTS),
    op("POST /v1/messages/count_tokens", "Count the tokens of a prompt").takes::<MessageBody>(),
];

const OLLAMA: &[Operation] = &[
    op("POST /api/chat", "The next turn of a conversation").takes::<OllamaChatBody>().gives(LINES),
    op("POST /api/generate", "Answer one prompt").takes::<OllamaGenerateBody>().gives(LINES),
    op("POST /api/embed", "The embeddings of texts").takes::<OllamaEmbedBody>(),
    op("POST /api/embeddings", "The embedding of one text").takes::<OllamaEmbeddingBody>(),
    op("GET /api/tags", "List the models"),
    op("GET /api/ps", "List the loaded models"),
    op("POST /api/show", "Describe a model").takes::<OllamaModelName>(),
    op("GET /api/version", "The Ollama release whose fields are read"),
    admin("POST /api/pull", "Download a model").takes::<PullBody>().gives(LINES),
    admin("DELETE /api/delete", "Remove a model or a preset").takes::<OllamaModelName>(),
    admin("POST /api/create", "Make a preset, or a model of uploaded files").takes::<CreateBody>().gives(LINES),
    admin("POST /api/copy", "Give a model a further name").takes::<CopyBody>(),
    admin("POST /api/blobs/{digest}", "Upload a file for /api/create; the answer is 201").gives(&[]),
    admin("HEAD /api/blobs/{digest}", "Whether that file is there: 200 or 404").gives(&[]),
    unsupported("POST /api/push"),
];

const SERVER: &[Operation] = &[
    Operation { rights: Rights::None, ..op("GET /health", "Whether the named models can serve") },
    op("GET /openapi.json", "This document"),
    op("POST /v1/rerank", "Order documents by how well they answer a query").takes::<RerankBody>(),
    op("POST /v2/rerank", "The same, at the path of Cohere's second version").takes::<RerankBody>(),
    op("POST /infill", "The code between a prefix and a suffix").takes::<InfillBody>().gives(EVENTS),
    op("GET /props", "The context and the template of the `model` in the query"),
    op("GET /tokenizer_info", "The special tokens and the template of the `model` in the query"),
    op("DELETE /v1/cache/conversations/{id}", "Erase what a conversation has left in the cache"),
    op("POST /tokenize", "The tokens of a text or a chat").takes::<TokenizeBody>(),
    op("POST /detokenize", "The text of tokens").takes::<DetokenizeBody>(),
];

const ADMIN: &[Operation] = &[
    admin("GET /metrics", "Counters and gauges for Prometheus").gives(&["text/plain"]),
    admin("GET /admin/stats", "Rates of the last five minutes, and usage totals"),
    admin("GET /admin/requests", "Running and recent requests"),
    admin("POST /v1/requests/{id}/cancel", "End a running or waiting request"),
    admin("GET /admin/cache", "The cache of each loaded model"),
    admin("GET /admin/memory", "The limits on memory, and what takes it"),
    admin("GET /admin/models", "Every model, with its fit and state"),
    admin("POST /admin/models/load", "Load a model").takes::<ModelBody>(),
    admin("POST /admin/models/unload", "Unload a model once it is idle").takes::<ModelBody>(),
    admin("POST /admin/models/settings", "Change a model's settings").takes::<SettingsBody>(),
    admin("POST /admin/models/remove", "Delete a model's files").takes::<ModelBody>(),
    admin("POST /admin/downloads/remove", "Delete an unfinished download").takes::<ModelBody>(),
    admin("GET /admin/suggestions", "Models to start with, and whether each fits"),
    admin("POST /admin/aliases/set", "Make or move an alias").takes::<AliasBody>(),
    admin("POST /admin/aliases/remove", "Remove an alias").takes::<NameBody>(),
    admin("POST /admin/profiles/set", "Make or change a profile").takes::<ProfileBody>(),
    admin("POST /admin/profiles/remove", "Remove a profile").takes::<NameBody>(),
    admin("GET /admin/adapters", "List the LoRA adapters"),
    admin("POST /admin/adapters/add", "Serve an adapter under a name").takes::<AdapterBody>(),
    admin("POST /admin/adapters/remove", "Stop serving an adapter").takes::<NameBody>(),
    admin("GET /admin/jobs", "List the jobs"),
    admin("POST /admin/jobs", "Queue a download, a quantization or a benchmark").takes::<jobs::Request>(),
    admin("POST /admin/jobs/clear", "Forget the jobs that have ended"),
    admin("GET /admin/jobs/{id}", "One job, with its log"),
    admin("POST /admin/jobs/{id}/cancel", "Kill or dequeue a job"),
    admin("POST /admin/markdown", "Parse a reply for the chat page").takes::<MarkdownBody>(),
];

//! How each agent is pointed at a server: by variables and arguments alone, so that none of its files change.

use clap::ValueEnum;
use serde_json::json;

/// OpenCode sets this much of the context aside for a reply, but never more than a quarter.
const REPLY_TOKENS: u64 = 8192;

/// Where Codex is told to find the key, which would be visible among its arguments.
const CODEX_KEY: &str = "DALSEGNO_AGENT_KEY";

#[derive(Clone, Copy, ValueEnum)]
pub enum Agent {
    /// Claude Code
    Claude,
    /// Codex CLI
    Codex,
    /// OpenCode
    Opencode,
}

/// What an agent has to know.
pub struct Endpoint<'a> {
    /// Without `/v1`.
    pub base: &'a str,
    pub key: Option<&'a str>,
    pub model: &'a str,
    pub context: u64,
}

#[derive(Default)]
pub struct Setup {
    pub variables: Vec<(&'static str, String)>,
    /// These come before the user's own.
    pub arguments: Vec<String>,
}

impl Agent {
    /// Its program, and the npm package that has it.
    pub fn program(self) -> (&'static str, &'static str) {
        match self {
            Self::Claude => ("claude", "@anthropic-ai/claude-code"),
            Self::Codex => ("codex", "@openai/codex"),
            Self::Opencode => ("opencode", "opencode-ai"),
        }
    }

    pub fn setup(self, endpoint: &Endpoint<'_>) -> Setup {
        match self {
            Self::Claude => claude(endpoint),
            Self::Codex => codex(endpoint),
            Self::Opencode => opencode(endpoint),
        }
    }
}

fn claude(&Endpoint { base, key, model, context }: &Endpoint<'_>) -> Setup {
    let context = context.to_string();
    let variables = [
        ("ANTHROPIC_BASE_URL", base),
        ("ANTHROPIC_AUTH_TOKEN", key.unwrap_or("unused")),
        // A key for Anthropic's own service is not for this server to see.
        ("ANTHROPIC_API_KEY", ""),
        ("ANTHROPIC_MODEL", model),
        ("ANTHROPIC_DEFAULT_OPUS_MODEL", model),
        ("ANTHROPIC_DEFAULT_SONNET_MODEL", model),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context),
        ("CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ];
    Setup { variables: variables.map(|(name, value)| (name, value.into())).into(), ..Setup::default() }
}

fn codex(&Endpoint { base, key, model, context }: &Endpoint<'_>) -> Setup {
    let text = |text: &str| toml::Value::from(text).to_string();
    let mut settings = vec![
        ("model", text(model)),
        ("model_provider", text("dalsegno")),
        ("model_context_window", context.to_string()),
        ("web_search", text("disabled")),
        ("model_providers.dalsegno.name", text("Dalsegno")),
        ("model_providers.dalsegno.base_url", text(&format!("{base}/v1"))),
        ("model_providers.dalsegno.wire_api", text("responses")),
    ];
    settings.extend(key.map(|_| ("model_providers.dalsegno.env_key", text(CODEX_KEY))));
    Setup {
        variables: Vec::from_iter(key.map(|key| (CODEX_KEY, key.into()))),
        arguments: settings.into_iter().flat_map(|(name, value)| ["-c".into(), format!("{name}={value}")]).collect(),
    }
}

fn opencode(&Endpoint { base, key, model, context }: &Endpoint<'_>) -> Setup {
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "name": "Dalsegno",
        "options": {"baseURL": format!("{base}/v1"), "apiKey": key.unwrap_or("unused")},
        "models": {model: {"limit": {"context": context, "output": REPLY_TOKENS.min(context / 4)}}},
    });
    let config = json!({"model": format!("dalsegno/{model}"), "provider": {"dalsegno": provider}});
    Setup { variables: vec![("OPENCODE_CONFIG_CONTENT", config.to_string())], ..Setup::default() }
}

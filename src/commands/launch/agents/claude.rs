//! Claude Code.

use std::ffi::OsString;

use serde_json::{Value, json};

use super::{Agent, Endpoint, Setup};

pub const CLAUDE: Agent =
    Agent { program: "claude", install: "npm install --global @anthropic-ai/claude-code", configure };

/// Its own limits in tokens, for a reply and for what a file or an MCP tool may add to the conversation.
const USUAL_REPLY: u64 = 32000;
const USUAL_RESULT: u64 = 25000;

/// What would send its requests elsewhere, or give this server the credentials for another.
const CLEARED: [&str; 11] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];

/// Where it looks for a model's name.
const MODELS: [&str; 7] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

fn configure(endpoint: &Endpoint<'_>, own: &[OsString]) -> anyhow::Result<Setup> {
    let context = endpoint.context.to_string();
    // It compacts once less is free than its longest reply, up to 20,000 tokens, and 13,000 more.
    let reply = endpoint.eighth(USUAL_REPLY).to_string();
    let result = (2 * endpoint.eighth(USUAL_RESULT / 2)).to_string();
    let mut variables = vec![
        ("ANTHROPIC_BASE_URL", endpoint.base),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &reply),
        ("CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS", &result),
        ("MAX_MCP_OUTPUT_TOKENS", &result),
        ("CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ];
    variables.extend(MODELS.map(|name| (name, endpoint.model)));
    variables.extend(CLEARED.map(|name| (name, "")));

    // Auto mode has one of Anthropic's models judge each command. Without it the user is asked, and other modes stay.
    let mut settings = json!({"disableAutoMode": "disable"});
    // Settings files win over variables, and `--settings` over those files. But only one `--settings` counts, and the
    // other option takes only restrictions.
    let is_settings = |argument: &OsString| argument.to_string_lossy().split('=').next() == Some("--settings");
    let option = if own.iter().any(is_settings) {
        "--managed-settings"
    } else {
        settings["env"] = variables.iter().copied().collect::<Value>();
        "--settings"
    };
    // WebSearch runs on Anthropic's servers.
    let arguments = vec!["--disallowedTools=WebSearch".into(), option.into(), settings.to_string()];

    variables.push(("ANTHROPIC_AUTH_TOKEN", endpoint.any_key()));
    // With this it takes no address, provider, proxy, model, key or key helper from any settings.
    variables.push(("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1"));
    Ok(Setup { variables: variables.into_iter().map(|(name, value)| (name, value.into())).collect(), arguments })
}

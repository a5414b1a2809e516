//! The clients that `launch` knows.

use clap::ValueEnum;

use super::agents::{self, Agent};
use super::editors::{self, Editor};

#[derive(Clone, Copy, ValueEnum)]
pub enum Client {
    /// Claude Code
    Claude,
    /// Codex CLI
    Codex,
    /// OpenCode
    Opencode,
    /// Aider
    Aider,
    /// Continue, whose settings are only printed
    Continue,
    /// Cline, likewise
    Cline,
    /// Zed, likewise
    Zed,
}

pub enum ClientKind {
    Agent(Agent),
    Editor(Editor),
}

impl Client {
    pub fn kind(self) -> ClientKind {
        match self {
            Self::Claude => ClientKind::Agent(agents::CLAUDE),
            Self::Codex => ClientKind::Agent(agents::CODEX),
            Self::Opencode => ClientKind::Agent(agents::OPENCODE),
            Self::Aider => ClientKind::Agent(agents::AIDER),
            Self::Continue => ClientKind::Editor(editors::for_continue),
            Self::Cline => ClientKind::Editor(editors::for_cline),
            Self::Zed => ClientKind::Editor(editors::for_zed),
        }
    }

    /// Says so if `context` leaves too little room beside the client's own prompt and what it keeps free.
    pub fn check_context(self, model: &str, context: u64) {
        let (name, least) = match self {
            // Its prompt has 12,500 tokens or more, and at this context it keeps 19,000 free.
            Self::Claude => ("Claude Code", 49152),
            Self::Codex => ("Codex", 24576),
            Self::Opencode => ("OpenCode", 24576),
            Self::Aider => ("Aider", 8192),
            Self::Continue => ("Continue", 8192),
            Self::Cline => ("Cline", 32768),
            Self::Zed => ("Zed's agent", 24576),
        };
        if context < least {
            tracing::warn!(
                "{model} has a context of {context} tokens, which is too small for {name}: it will keep shortening its \
                 history, or fail. It needs {least} or more; raise the server's --context or --memory, or choose a \
                 model with a longer context"
            );
        }
    }
}

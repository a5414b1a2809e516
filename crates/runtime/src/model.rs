//! A model that is ready to answer: its tokenizer and template, its defaults, and the engine that runs it.

use std::sync::OnceLock;
use std::{panic, thread};

use dalsegno_chat::Chat;
use dalsegno_checkpoint::{Checkpoint, Generation, Summary};
use dalsegno_engine::{Engine, EngineError, Token};
use dalsegno_grammar::Compiler;

use crate::{CacheOptions, DeviceError, DeviceOptions, Located, backend};

/// How to run a model. None of it changes the tokens of a reply on one back end.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Where it runs.
    pub device: DeviceOptions,
    /// Lowers the model's own context.
    pub context: Option<usize>,
    /// Replies that run at once. The rest wait in order.
    pub max_streams: Option<usize>,
    /// What it keeps for later requests, and where.
    pub cache: CacheOptions,
}

/// Why a model could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// Its files are missing or damaged.
    #[error(transparent)]
    Checkpoint(#[from] dalsegno_checkpoint::Error),
    /// Its family or config is not supported.
    #[error(transparent)]
    Family(#[from] dalsegno_models::Error),
    /// Its tokenizer or template cannot be used.
    #[error(transparent)]
    Chat(#[from] dalsegno_chat::LoadError),
    /// The device cannot run it.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// A loaded model, which any number of threads may ask at once. Dropping it ends its replies with an error.
pub struct Model {
    name: String,
    summary: Summary,
    pub(crate) chat: Chat,
    pub(crate) defaults: Generation,
    pub(crate) stop_tokens: Vec<Token>,
    /// Bytes in the tokenizer's longest token.
    pub(crate) longest_token: usize,
    pub(crate) compiler: OnceLock<Result<Compiler, dalsegno_grammar::Error>>,
    pub(crate) engine: Engine,
}

impl Model {
    /// Loads the tokenizer and the weights side by side.
    pub fn load(located: &Located, options: LoadOptions) -> Result<Self, LoadError> {
        let checkpoint = Checkpoint::open(&located.path)?;
        let disk = options.cache.disk(&located.name, &checkpoint);
        let mut plan = dalsegno_models::plan(&checkpoint)?;
        match options.context {
            Some(context) if context > plan.context => {
                tracing::warn!("{} has a context of {} tokens, not {context}", located.name, plan.context);
            }
            Some(context) => plan.context = context,
            None => {}
        }
        let (chat, backend) = thread::scope(|scope| {
            let chat = scope.spawn(|| Chat::load(&checkpoint));
            let backend = backend(&plan, options.device);
            (chat.join().unwrap_or_else(|payload| panic::resume_unwind(payload)), backend)
        });
        let (chat, backend) = (chat?, backend?);

        let cache = options.cache.tiers(backend.describe().starts_with("CPU"), disk);
        let mut engine = dalsegno_engine::Options::new(&plan);
        engine.max_streams = options.max_streams.unwrap_or(engine.max_streams);
        let defaults = checkpoint.generation().clone();
        let tokenizer = chat.tokenizer();
        // Some folders name the end of a turn only in the tokenizer's settings.
        let stop_tokens = defaults.stop_tokens.iter().copied().chain(tokenizer.eos());
        let stop_tokens = stop_tokens.filter(|&id| (id as usize) < plan.vocabulary()).collect();
        let lengths = (0..tokenizer.vocab_size() as Token).map(|token| tokenizer.token_bytes(token).len());
        Ok(Self {
            name: located.name.clone(),
            summary: checkpoint.summary(),
            longest_token: lengths.max().unwrap_or(1),
            chat,
            defaults,
            stop_tokens,
            compiler: OnceLock::new(),
            engine: Engine::with_cache(backend, engine, cache),
        })
    }

    /// The name that the API knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its family, size and weight types.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.engine.context()
    }

    /// The device that it runs on, for people.
    pub fn device(&self) -> &str {
        self.engine.device()
    }

    /// Whether it can take a conversation.
    pub fn has_template(&self) -> bool {
        self.chat.has_template()
    }

    /// Whether its template knows reasoning.
    pub fn can_reason(&self) -> bool {
        self.chat.can_reason()
    }

    /// What the checkpoint says about sampling.
    pub fn defaults(&self) -> &Generation {
        &self.defaults
    }

    /// The bytes that a token stands for, which need not be whole characters.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        self.chat.tokenizer().token_bytes(token)
    }

    /// The failure after which it serves nothing more, if there was one.
    pub fn health(&self) -> Result<(), EngineError> {
        self.engine.health()
    }
}

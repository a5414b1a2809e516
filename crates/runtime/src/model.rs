//! A model that is ready to answer: its tokenizer and template, its defaults, and the engine that runs it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::{fs, io, panic, thread};

use dalsegno_chat::{Chat, TemplateChoice};
use dalsegno_checkpoint::{Checkpoint, Generation, Summary};
use dalsegno_engine::{Drafts, Engine, EngineError, Token, TokenRules};
use dalsegno_grammar::Compiler;
use dalsegno_plan::{KvType, Plan};

use crate::lora::Shapes;
use crate::removal::{orphaned_experts, tie_experts};
use crate::settings::Profile;
use crate::{Allocation, CacheOptions, DeviceError, DeviceOptions, Draft, DraftError, Located, PlannedModel, Task};

/// How to run a model. Only `kv` and `template` change the tokens of a reply on one back end.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Where it runs.
    pub device: DeviceOptions,
    /// How keys and values are stored.
    pub kv: KvType,
    /// Lowers the model's own context.
    pub context: Option<usize>,
    /// Replies that run at once. The rest wait in order.
    pub max_streams: Option<usize>,
    /// What it keeps for later requests, and where.
    pub cache: CacheOptions,
    /// What guesses tokens ahead.
    pub draft: Draft,
    /// What it chats with.
    pub template: TemplateChoice,
    /// The bytes of state that are worth offloading weights for. `None` is one stream of `context`, or of an agent's.
    pub wanted_state: Option<usize>,
}

impl LoadOptions {
    /// The plan that these options run. A [`Fit`](crate::Fit) is computed from the same one.
    pub(crate) fn plan(&self, checkpoint: &Checkpoint) -> Result<Plan, LoadError> {
        Task::require_generation(checkpoint)?;
        let mut plan = dalsegno_models::plan(checkpoint)?;
        plan.kv_type = self.kv;
        plan.context = self.context.unwrap_or(usize::MAX).min(plan.context);
        if !matches!(self.draft, Draft::Auto | Draft::Mtp) {
            plan.drop_mtp();
        }
        Ok(plan)
    }

    pub(crate) fn engine(&self, plan: &Plan) -> dalsegno_engine::Options {
        let mut engine = dalsegno_engine::Options::new(plan);
        engine.context = self.context.unwrap_or(usize::MAX).min(engine.context);
        engine.max_streams = self.max_streams.unwrap_or(engine.max_streams);
        engine
    }
}

/// What a model's template allows, and how its files want it sampled.
#[derive(Clone, Debug, Default)]
pub struct Abilities {
    /// With one, it can take a conversation.
    pub template: Option<Arc<str>>,
    /// It knows reasoning.
    pub can_reason: bool,
    /// It can fill in the middle of code.
    pub can_infill: bool,
    /// Its own defaults, each with the fewest digits that give its f32.
    pub sampling: Profile,
}

impl Abilities {
    /// Reads the tokenizer and the template, and no weights.
    pub fn read(located: &Located, template: &TemplateChoice) -> Result<Self, LoadError> {
        let checkpoint = dalsegno_models::open(&located.path)?;
        let abilities = Self::of(&Chat::load_with(&checkpoint, template)?, checkpoint.generation());
        drop(checkpoint);
        dalsegno_platform::trim_heap();
        Ok(abilities)
    }

    fn of(chat: &Chat, defaults: &Generation) -> Self {
        let float = |value: Option<f32>| value.and_then(|value| value.to_string().parse().ok());
        let sampling = Profile {
            temperature: float(defaults.temperature),
            top_k: defaults.top_k,
            top_p: float(defaults.top_p),
            min_p: float(defaults.min_p),
            repetition_penalty: float(defaults.repetition_penalty),
            ..Profile::default()
        };
        let template = chat.template_source().map(Arc::from);
        Self { template, can_reason: chat.can_reason(), can_infill: chat.can_infill(), sampling }
    }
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
    /// The template that its settings name cannot be read.
    #[error("its `chat_template` is no template, and as a file it cannot be read: {0}")]
    TemplateFile(io::Error),
    /// It is for another task than it was asked for.
    #[error("the model is {}", .0.advice())]
    Task(Task),
    /// The device cannot run it.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// It cannot have the drafters that were asked for.
    #[error(transparent)]
    Draft(#[from] DraftError),
}

/// A loaded model, which any number of threads may ask at once. Dropping it ends its replies with an error.
pub struct Model {
    name: String,
    summary: Summary,
    pub(crate) chat: Chat,
    pub(crate) defaults: Generation,
    pub(crate) stop_tokens: Vec<Token>,
    pub(crate) token_rules: Arc<TokenRules>,
    /// Bytes in the tokenizer's longest token.
    pub(crate) longest_token: usize,
    pub(crate) compiler: OnceLock<Result<Compiler, dalsegno_grammar::Error>>,
    pub(crate) drafts: Drafts,
    max_streams: usize,
    pub(crate) shapes: Shapes,
    pub(crate) engine: Engine,
    /// Last, so that its memory is free before anyone else is given it.
    pub(crate) allocation: Allocation,
}

impl Model {
    /// Loads a model that has the process to itself.
    pub fn load(located: &Located, options: LoadOptions) -> Result<Self, LoadError> {
        Self::open(None, located, options)
    }

    /// Loads a model into memory that was sized for the same files and options.
    pub(crate) fn load_in(allocation: Allocation, located: &Located, options: LoadOptions) -> Result<Self, LoadError> {
        Self::open(Some(allocation), located, options)
    }

    /// Loads the tokenizer and the weights side by side.
    fn open(allocation: Option<Allocation>, located: &Located, mut options: LoadOptions) -> Result<Self, LoadError> {
        let checkpoint = dalsegno_models::open(&located.path)?;
        let disk = options.cache.disk(located, &checkpoint);
        let plan = options.plan(&checkpoint)?;
        if let Some(context) = options.context.filter(|&context| context > plan.context) {
            tracing::warn!("{} has a context of {} tokens, not {context}", located.name, plan.context);
        }
        if options.kv != KvType::F16 && !plan.latent_layers.is_empty() {
            tracing::warn!("{} has latent attention, whose state stays f16 under --kv {}", located.name, options.kv);
        }
        orphaned_experts().iter().for_each(|file| drop(fs::remove_file(file)));
        let load_weights = || match allocation {
            Some(allocation) => Ok(allocation.load(&plan).map(|backend| (allocation, backend))?),
            None => {
                let (name, draft) = (&located.name, options.draft_plan()?);
                let (checkpoint, plan, draft, options) = (&checkpoint, &plan, draft.as_ref(), &options);
                Allocation::load_alone(PlannedModel { name, checkpoint, plan, draft, options })
            }
        };
        let (chat, loaded) = thread::scope(|scope| {
            let chat = scope.spawn(|| Chat::load_with(&checkpoint, &options.template));
            let loaded = load_weights();
            (chat.join().unwrap_or_else(|payload| panic::resume_unwind(payload)), loaded)
        });
        let (chat, (allocation, backend)) = (chat?, loaded?);
        tie_experts(&plan.provenance, &located.path);

        let drafter = options.load_draft_model(&located.name, &chat, &allocation)?;
        let cache = options.cache.tiers(allocation.is_on_host(), disk);
        let engine = dalsegno_engine::Options { context: allocation.fit.context(), ..options.engine(&plan) };
        if engine.context < plan.context {
            tracing::info!("memory limits the context to {} of {} tokens", engine.context, plan.context);
        }
        let share = allocation.share(cache.host_bytes, engine.max_stall);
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
            token_rules: Arc::new(token_rules(&defaults, plan.vocabulary())),
            defaults,
            stop_tokens,
            compiler: OnceLock::new(),
            drafts: if matches!(options.draft, Draft::Off) { Drafts::Off } else { Drafts::On },
            max_streams: engine.max_streams,
            shapes: Shapes::of(&plan),
            engine: Engine::sharing(backend, engine, cache, Some(share), drafter),
            allocation,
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

    /// Its default chat template, as its files have it.
    pub fn template_source(&self) -> Option<&str> {
        self.chat.template_source()
    }

    /// The spellings of `bos_token` and its like.
    pub fn named_tokens(&self) -> &BTreeMap<String, String> {
        self.chat.tokenizer().named_tokens()
    }

    /// The replies that it computes at once.
    pub fn max_streams(&self) -> usize {
        self.max_streams
    }

    /// What its template allows.
    pub fn abilities(&self) -> Abilities {
        Abilities::of(&self.chat, &self.defaults)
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

/// Those of the checkpoint's rules that name tokens which the model has.
fn token_rules(generation: &Generation, vocabulary: usize) -> TokenRules {
    let is_known = |token: &Token| (*token as usize) < vocabulary;
    let known = |tokens: &[Token]| tokens.iter().copied().filter(is_known).collect();
    let sequences = generation.sequence_bias.iter().filter(|(sequence, _)| sequence.iter().all(is_known));
    TokenRules {
        suppressed: known(&generation.suppress_tokens),
        suppressed_first: known(&generation.begin_suppress_tokens),
        sequence_bias: sequences.cloned().collect(),
        no_repeat_ngram_size: generation.no_repeat_ngram_size,
        min_new_tokens: generation.min_new_tokens,
        min_length: generation.min_length,
    }
}

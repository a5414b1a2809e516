//! Internal to Dalsegno: conversations, templates and the tokenizer.
//!
//! On the way in, a [`Chat`] renders a [`Conversation`] with the checkpoint's own template and tokenizes it, so that
//! only the template makes control tokens. On the way out, a [`Decoder`] turns tokens into text and a [`StopMatcher`]
//! ends it. `docs/templates.md` states the rules.

mod context;
mod control;
mod conversation;
mod decoder;
mod error;
mod folder;
mod stop;
mod template;
mod tokenizer;
mod tool;

use std::path::Path;

use dalsegno_checkpoint::gguf::Metadata;
use dalsegno_checkpoint::{Checkpoint, Source};
use dalsegno_plan::Token;

pub use conversation::{ATTACHMENT, Conversation, Effort, Message, Reasoning, Role, ToolCall};
pub use decoder::{Decoder, Start};
pub use error::{LoadError, PromptError};
pub use stop::StopMatcher;
pub use tokenizer::Tokenizer;
pub use tool::{Syntax, Tool, ToolChoice, ToolInput};

use control::{Controls, Prompt};
use folder::Folder;
use template::Template;

/// A model's tokenizer and chat template.
pub struct Chat {
    tokenizer: Tokenizer,
    template: Option<Template>,
    controls: Controls,
    /// GGUF files expect the runtime to add a BOS that the template leaves out; transformers adds none.
    adds_bos: bool,
}

impl Chat {
    /// Reads the tokenizer and the template, if there is one, that come with `checkpoint`.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        match checkpoint.source() {
            Source::Folder(path) => Self::from_folder(path),
            Source::Gguf(metadata) => Self::from_gguf(metadata),
            Source::Synthetic => Err(LoadError::Synthetic),
        }
    }

    /// Reads `tokenizer.json` and the files beside it.
    pub fn from_folder(path: &Path) -> Result<Self, LoadError> {
        let folder = Folder::open(path)?;
        let tokenizer = tokenizer::json::load(&folder)?;
        let template = Template::compile(template::sources::from_folder(&folder)?, tokenizer.named_tokens())?;
        Self::new(tokenizer, template, false)
    }

    /// Reads the `tokenizer.*` keys.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, LoadError> {
        let tokenizer = tokenizer::gguf::load(metadata)?;
        let template = Template::compile(template::sources::from_gguf(metadata), tokenizer.named_tokens())?;
        Self::new(tokenizer, template, true)
    }

    fn new(tokenizer: Tokenizer, template: Option<Template>, adds_bos: bool) -> Result<Self, LoadError> {
        let controls =
            Controls::new(&tokenizer, |text| template.as_ref().is_some_and(|template| template.spells(text)))?;
        Ok(Self { tokenizer, template, controls, adds_bos })
    }

    /// The tokenizer, for raw prompts and for replies.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether `token` is the template's markup, which no client's text can spell.
    pub fn is_control(&self, token: Token) -> bool {
        self.controls.contains(token)
    }

    /// Whether the model can chat. One that cannot still completes raw prompts.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The prompt that asks for the assistant's next turn, as text for people to read. Tokenize with [`Self::encode`]:
    /// the text does not show which spellings of control tokens are the template's.
    pub fn render(&self, conversation: &Conversation) -> Result<String, PromptError> {
        Ok(self.prompt(conversation)?.text)
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn encode(&self, conversation: &Conversation) -> Result<Vec<Token>, PromptError> {
        let prompt = self.prompt(conversation)?;
        let mut tokens =
            self.tokenizer.encode_shielded(&prompt.text, &prompt.shielded, |id| self.controls.contains(id))?;
        if self.adds_bos {
            self.tokenizer.add_prefix(&mut tokens);
        }
        while tokens.get(..2).is_some_and(|pair| pair.iter().all(|&token| Some(token) == self.tokenizer.bos())) {
            tokens.remove(0);
        }
        Ok(tokens)
    }

    /// Renders the conversation as it is and, to learn whose each control token is, once more with marks in it.
    fn prompt(&self, conversation: &Conversation) -> Result<Prompt, PromptError> {
        let template = self.template.as_ref().ok_or(PromptError::NoTemplate)?;
        let now = chrono::Local::now();
        let plain = context::variables(conversation, &|text, _| text.to_owned());
        let marked = context::variables(conversation, &|text, author| self.controls.mark(text, author));
        let ordinary = template.render(&plain, now).map(|text| Prompt { text, shielded: Vec::new() });
        if marked == plain {
            return ordinary;
        }
        let guarded = match template.render(&marked, now) {
            Ok(text) => self.controls.unmark(&text),
            // The first error, if there is one, quotes the client without marks.
            Err(error) => return ordinary.and(Err(error)),
        };
        if !guarded.shielded.is_empty() {
            return Ok(guarded);
        }
        // Marks can sway a template that measures or searches its input. Ordinary content must not show that.
        let ordinary = ordinary?;
        Ok(if self.controls.spelled_alike(&ordinary.text, &guarded.text) { ordinary } else { guarded })
    }
}

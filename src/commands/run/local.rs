//! A model that `run` has loaded itself.

use dalsegno_runtime::settings::{Profile, expand_home};
use dalsegno_runtime::{Conversation, LoadOptions, Lora, LoraFolder, Message, Model, Options, Prompt, Reply};

use super::session::Session;
use crate::commands::choose::Chosen;

pub struct LocalModel {
    pub name: String,
    pub model: Model,
    /// All that its name stands for, over what its files say.
    pub defaults: Profile,
    lora: Option<Lora>,
}

impl LocalModel {
    pub fn load(Chosen { name, found, profile }: Chosen, options: LoadOptions) -> anyhow::Result<Self> {
        let read = |path: &std::path::PathBuf| LoraFolder::open(&expand_home(path))?.fit(&found.located)?.read(());
        let lora = profile.lora.as_ref().map(read).transpose()?;
        let model = Model::load(&found.located, options)?;
        Ok(Self { name, defaults: profile.or(&model.abilities().sampling), model, lora })
    }

    /// A model without a template is given the last message alone.
    pub fn ask(&self, session: &Session, mut messages: Vec<Message>) -> anyhow::Result<Reply> {
        let mut prompt = match self.model.has_template() {
            true => {
                Prompt::Chat(Conversation { messages, reasoning: session.think.reasoning(), ..Conversation::default() })
            }
            false => Prompt::Text(messages.pop().map(|last| last.content).unwrap_or_default()),
        };
        let format = session.format.as_ref().map(|format| format.for_runtime());
        let mut options = Options { seed: Some(session.seed), format, lora: self.lora.clone(), ..Options::default() };
        let profile = session.profile.clone().or(&self.defaults);
        profile.fill_options(&mut options);
        profile.fill_prompt(&mut prompt);
        Ok(self.model.start(self.model.prepare(&prompt, &options, usize::MAX)?, 1)?.remove(0))
    }
}

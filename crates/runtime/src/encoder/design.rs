//! What a checkpoint is for, and the plan that does it.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_models::{Encoder, Recipe};

use crate::{LoadError, LoadOptions};

/// The pages for a decoder's longest text are set aside while it is loaded, so a longer context must be asked for.
const DECODER_CONTEXT: usize = 8192;

/// What a model does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// It writes replies.
    Generate,
    /// It turns a text into a vector.
    Embed,
    /// It scores a query and a document together.
    Rerank,
}

impl Task {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "completion",
            Self::Embed => "embedding",
            Self::Rerank => "rerank",
        }
    }

    /// What such a model is and where to ask it, to follow "is".
    pub fn advice(self) -> &'static str {
        match self {
            Self::Generate => "a model that generates text, not one for embeddings or reranking",
            Self::Embed => "an embedding model; serve it and use /v1/embeddings or /api/embed",
            Self::Rerank => "a cross-encoder; serve it and use /v1/rerank",
        }
    }

    /// Refuses an embedding model or a cross-encoder.
    pub fn require_generation(checkpoint: &Checkpoint) -> Result<(), LoadError> {
        Recipe::read(checkpoint)?.map_or(Ok(()), |recipe| Err(LoadError::Task(Self::of(&recipe))))
    }

    pub(crate) fn of(recipe: &Recipe) -> Self {
        if recipe.scores() { Self::Rerank } else { Self::Embed }
    }
}

pub(crate) struct Design {
    pub recipe: Recipe,
    pub encoder: Encoder,
}

impl Design {
    /// `None` for a model that generates text.
    pub fn read(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Option<Self>, LoadError> {
        let Some(recipe) = Recipe::read(checkpoint)? else { return Ok(None) };
        let context = options.context.into_iter().chain(recipe.context).min().unwrap_or(usize::MAX);
        let mut encoder = dalsegno_models::encoder(checkpoint, &recipe, context)?;
        if options.context.is_none() && !encoder.plan.sees_ahead() {
            encoder.plan.context = encoder.plan.context.min(DECODER_CONTEXT);
        }
        Ok(Some(Self { recipe, encoder }))
    }
}

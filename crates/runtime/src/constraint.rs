//! From a grammar to the engine's constraint.
//!
//! A model's compiler is made by the first request that needs it, so loading and free replies never wait for it.

use std::sync::Arc;

use dalsegno_engine::{Constraint, Token};
use dalsegno_grammar::{Compiler, Error, Format, Grammar, Thinking, Vocabulary};

use crate::{Model, RequestError};

impl Model {
    /// What holds a reply to its grammar and its reasoning budget, if it has either.
    pub(crate) fn constraint(
        &self,
        answer: Option<Grammar>,
        thinking: Option<Thinking>,
    ) -> Result<Option<Arc<dyn Constraint>>, RequestError> {
        if answer.is_none() && thinking.as_ref().is_none_or(|thinking| thinking.budget.is_none()) {
            return Ok(None);
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(self.vocabulary())).as_ref();
        let compiled = compiler.map_err(Error::clone).and_then(|it| it.compile(answer.as_ref(), thinking.as_ref()));
        compiled.map(Some).map_err(|error| {
            let is_tool = error.label.as_ref().is_some_and(|label| label != Format::LABEL);
            RequestError::Option { name: if is_tool { "tools" } else { "response_format" }, message: error.to_string() }
        })
    }

    fn vocabulary(&self) -> Vocabulary {
        let tokens = 0..self.engine.vocabulary() as Token;
        Vocabulary {
            tokens: tokens.clone().map(|token| self.token_bytes(token).to_vec()).collect(),
            controls: tokens.filter(|&token| self.chat.is_control(token)).collect(),
            stops: self.stop_tokens.clone(),
        }
    }
}

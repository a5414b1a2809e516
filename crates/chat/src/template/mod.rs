//! The checkpoint's Jinja template, rendered byte for byte as transformers renders it.
//!
//! A template is code from a model's author, so it runs on a budget and can reach nothing but its variables.

pub(crate) mod go;
mod lists;
mod loops;
mod python;
pub(crate) mod sources;
mod tojson;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::fmt::Write;

use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Map;

use crate::{LoadError, PromptError};
use sources::{DEFAULT, TOOL_USE, TemplateSource};

/// A unit pays for one step or 64 bytes made, so this bounds a render's time, its memory and its output.
const FUEL: u64 = 20_000_000;
/// Several published templates walk the whole conversation once or twice for each message.
const FUEL_PER_PAIR_OF_MESSAGES: u64 = 16;
/// More text than any context window holds.
const MAX_PROMPT_BYTES: usize = 64 << 20;

pub(crate) struct Template {
    environment: Environment<'static>,
    /// The default one, as it was written.
    pub source: String,
}

/// What a render may spend.
#[derive(Clone, Copy)]
pub(crate) enum RenderBudget {
    Fixed,
    /// It also grows with the square of the number of messages.
    Quadratic,
}

/// What `raise_exception` was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl Template {
    /// Compiles `sources`, if there are any. `named` tokens become variables.
    pub fn compile(sources: Vec<TemplateSource>, named: &BTreeMap<String, String>) -> Result<Option<Self>, LoadError> {
        let Some(default) = sources.iter().find(|source| source.name == DEFAULT).or(sources.first()) else {
            return Ok(None);
        };
        let source = default.text.clone();
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the default delimiters are valid"));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        lists::install(&mut environment);
        environment.add_filter("tojson", tojson::filter);
        environment.add_function("raise_exception", |message: Value| -> Result<Value, Error> {
            Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
        });
        for (name, text) in named {
            environment.add_global(name.clone(), text.as_str());
        }
        for TemplateSource { name, origin, text } in sources {
            // Jinja reads every kind of line end in a template as a line feed.
            let text = loops::shorten(&translate_tags(&text.replace("\r\n", "\n").replace('\r', "\n")));
            let compiled = environment.add_template_owned(name, lists::make_mutable(&text));
            compiled.map_err(|error| LoadError::Template { origin, problem: error.to_string() })?;
        }
        Ok(Some(Self { environment, source }))
    }

    pub fn spells(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    pub fn render(
        &self,
        variables: &Map<String, serde_json::Value>,
        now: DateTime<Local>,
        budget: RenderBudget,
    ) -> Result<String, PromptError> {
        let mut environment = Cow::Borrowed(&self.environment);
        if let RenderBudget::Quadratic = budget {
            let messages = variables.get("messages").and_then(|all| all.as_array()).map_or(0, Vec::len) as u64;
            environment.to_mut().set_fuel(Some(FUEL + FUEL_PER_PAIR_OF_MESSAGES * messages * messages));
        }
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let names = if has_tools { [TOOL_USE, DEFAULT] } else { [DEFAULT, TOOL_USE] };
        let template = names.into_iter().find_map(|name| environment.get_template(name).ok());
        let strftime_now = Value::from_function(move |format: &str| -> Result<String, Error> {
            let mut text = String::new();
            write!(text, "{}", now.format(format))
                .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a date format")))?;
            Ok(text)
        });
        let variables = variables.iter().map(|(name, value)| (name.as_str(), python::value(value)));
        let context = Value::from_pairs([("strftime_now", strftime_now)].into_iter().chain(variables));
        let text = template.ok_or(PromptError::NoTemplate)?.render(context).map_err(|error| prompt_error(&error))?;
        if text.len() > MAX_PROMPT_BYTES { Err(PromptError::TooLarge) } else { Ok(text) }
    }
}

fn prompt_error(error: &Error) -> PromptError {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
        Some(Raised(message)) => PromptError::Refused(message.clone()),
        None if error.kind() == ErrorKind::OutOfFuel => PromptError::TooLarge,
        None => PromptError::Render(error.to_string()),
    }
}

/// Rewrites the two kinds of tag that only Python's Jinja reads. `{% generation %}` marks the assistant's text for
/// training and otherwise just opens a scope, as `{% with %}` does; and a block's head may end in a colon.
fn translate_tags(source: &str) -> String {
    let translate = |tag: &str| {
        let body = tag.split_once("%}").map_or("", |(body, _)| body.trim_matches(['-', '+']).trim());
        let opens_block = ["if", "elif", "else", "for", "macro"].iter().any(|word| body.starts_with(word));
        match (body, body.strip_suffix(':')) {
            ("generation" | "endgeneration", _) => tag.replacen("generation", "with", 1),
            (_, Some(head)) if opens_block => tag.replacen(body, head, 1),
            _ => tag.to_owned(),
        }
    };
    let mut pieces = source.split("{%");
    let first = pieces.next().map(str::to_owned);
    first.into_iter().chain(pieces.map(translate)).collect::<Vec<_>>().join("{%")
}

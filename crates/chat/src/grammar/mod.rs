//! The grammar of a reply with tool calls, from the same descriptions that the parser reads.
//!
//! The lexer takes the longest match and never goes back, so fixed text is cut at its white space: then no piece that
//! may come is the start of another.

mod branches;
mod markup;
mod strings;
mod values;

use dalsegno_grammar::{Format, Grammar, Part, Problem, Thinking};
use serde_json::json;

use crate::format::pattern::Piece;
use crate::format::{Arguments, Calls};
use crate::schema::{Types, types};
use crate::tool::INPUT;
use crate::{Chat, PromptError, ReplyLayout, Syntax, Tool, ToolInput};
use markup::{literal, pattern};
use values::Values;

/// What follows a marker that a sentence only mentions.
const AFTER_MENTION: &str = r#"/[`'",.)]| [a-zA-Z]/"#;

impl ReplyLayout {
    /// How a grammar leaves room for reasoning, of which it allows `budget` tokens.
    pub fn thinking(&self, budget: Option<usize>) -> Option<Thinking> {
        let thinking = self.thinking.filter(|_| self.may_reason || self.starts_in_reasoning)?;
        let close = [thinking.close, thinking.resume].concat();
        Some(Thinking { open: thinking.open.into(), close, opened: self.starts_in_reasoning, budget })
    }
}

impl Chat {
    /// What the reply is held to after any reasoning, if to anything. `format` is that of an answer in text.
    pub fn grammar(&self, layout: &ReplyLayout, format: Option<&Format>) -> Result<Option<Grammar>, PromptError> {
        if format.is_none() && !layout.holds_calls() {
            return Ok(None);
        }
        let mut grammar = Grammar::default();
        let head = layout.thinking.filter(|_| !layout.continues).map_or("", |thinking| thinking.answer);
        let mut answers = Vec::new();
        if !layout.must_call {
            let answer = match format {
                Some(format) => Some(grammar.part(Part::new(Format::LABEL, format.clone()))),
                None => (!head.is_empty()).then(|| Grammar::TEXT.into()),
            };
            answers.extend(answer.map(|answer| format!("{} {answer}", literal(&mut grammar, head))));
        }
        if let Some(calls) = layout.calls {
            let (marker, rest) = self.calls(&mut grammar, calls, layout)?;
            if layout.must_call || !answers.is_empty() {
                answers.push(format!("{} {rest}", literal(&mut grammar, marker)));
            } else if marker.is_empty() {
                answers.extend([rest, "/[^{](?s:.*)/".into()]);
            } else {
                let text = grammar.text_until(marker);
                answers.push(format!("({text} {AFTER_MENTION})* ({} | {text} {rest})", Grammar::TEXT));
            }
        }
        grammar.start(answers.join(" | "));
        Ok(Some(grammar))
    }

    /// The marker that all calls begin with, if there is one, and a rule for all that follows it.
    fn calls(
        &self,
        grammar: &mut Grammar,
        calls: &Calls,
        layout: &ReplyLayout,
    ) -> Result<(&'static str, String), PromptError> {
        let [open, close] = calls.section;
        let leads = |head: &&[Piece]| head[0].text().is_some_and(|text| text.starts_with(calls.marker()));
        let marker = if !open.is_empty() || calls.heads.iter().all(leads) { calls.marker() } else { "" };
        // Without a section, each call repeats the marker.
        let (opening, repeated) = open.strip_prefix(marker).map_or(("", marker), |rest| (rest, ""));

        let mut bodies = Vec::new();
        for tool in &layout.tools {
            let heads = calls.heads.iter().map(|head| pattern(grammar, head, &tool.name, repeated.len()));
            let heads = heads.collect::<Vec<_>>().join(" | ");
            bodies.push(format!("({heads}) {}", self.arguments(grammar, &calls.arguments, tool)?));
        }
        let tails: Vec<_> = calls.tails.iter().map(|tail| pattern(grammar, tail, "", 0)).collect();
        let call = grammar.rule(format!("({}) ({})", bodies.join(" | "), tails.join(" | ")));
        let more = match calls.separator.filter(|_| layout.parallel) {
            Some(separator) => format!("({} {} {call})*", literal(grammar, separator), literal(grammar, repeated)),
            None => String::new(),
        };
        let rest = format!(r#"{} {call} {more} {} "\n"?"#, literal(grammar, opening), literal(grammar, close));
        Ok((marker, grammar.rule(rest)))
    }

    fn arguments(&self, grammar: &mut Grammar, arguments: &Arguments, tool: &Tool) -> Result<String, PromptError> {
        let mut schema = tool.parameters();
        if tool.is_strict() && (schema == false || !types(&schema, &schema).meets(Types::OBJECT)) {
            let reason = "a call's arguments are an object; make this schema one of its `properties`";
            return Err(values::refusal(&values::label(tool), "type", reason));
        }
        if !schema.is_object() {
            schema = json!({});
        }
        schema["type"] = "object".into();
        if schema["properties"] == json!({}) && schema.get("required").is_none_or(|names| *names == json!([])) {
            // A small model would make up arguments without end for a tool that takes none.
            schema["additionalProperties"] = schema.get("additionalProperties").cloned().unwrap_or(false.into());
        }
        let mut lark = None;
        match &tool.input {
            ToolInput::Text { syntax: Some(Syntax::Regex(regex)) } => {
                schema["properties"][INPUT]["pattern"] = format!("^(?:{regex})$").into();
            }
            ToolInput::Text { syntax: Some(Syntax::Lark(source)) } => lark = Some(source.as_str()),
            _ => {}
        }
        let start = grammar.checkpoint();
        let plain = Values::new(self, grammar, tool, &schema, lark).arguments(arguments);
        let Err(refusal) = plain else { return plain };
        // What has no rule as it stands may have one once its logic is worked out.
        grammar.rewind(start);
        let solved = Part::solved(&values::label(tool), &schema).map_err(|error| match error.problem {
            Problem::Keyword { keyword, reason, .. } => values::refusal(&values::label(tool), &keyword, &reason),
            _ => refusal,
        })?;
        let mut values = Values::new(self, grammar, tool, &solved, lark);
        values.is_solved = true;
        values.arguments(arguments)
    }

    /// Cuts a format's text before the first control token in it.
    fn split_at_control<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        let controls = self.tokenizer.added_tokens().filter(|&(id, _)| self.is_control(id));
        text.split_at(controls.filter_map(|(_, token)| text.find(token)).min().unwrap_or(text.len()))
    }
}

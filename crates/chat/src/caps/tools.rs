//! How a template takes tools, and the format of its calls.
//!
//! The format is the one whose parser reads back the call that the template wrote. Of a template that offers tools but
//! writes no calls, it is the one whose markers the prompt spells, or else the tokenizer has.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{ANSWER, IDS, NAME, PURPOSE, RESULT, RULES, TemplateProbe, VALUE, exchange, system, tool, user};
use crate::format::pattern::{Piece, find, markers};
use crate::format::{CALLS, Calls, HERMES};
use crate::rules::{Listing, ToolCaps, ToolTurnRules};
use crate::{Conversation, Kind, Message, Parser, Part, ReplyLayout, Role, Tokenizer, Tool, ToolCall, history};

const LISTINGS: [Listing; 3] = [Listing::Variable("tools"), Listing::Variable("xml_tools"), Listing::SystemField];

impl TemplateProbe<'_> {
    pub(super) fn tools(&self, tokenizer: &Tokenizer) -> ToolCaps {
        let listed = LISTINGS.into_iter().find_map(|listing| {
            let messages = if listing == Listing::SystemField { vec![system(), user()] } else { vec![user()] };
            let conversation = Conversation { messages, tools: vec![tool()], ..Conversation::default() };
            let prompt = self.render_with(&conversation, &ToolCaps { listing, ..ToolCaps::native() })?;
            prompt.contains(NAME).then_some((listing, prompt))
        });
        let caps = ToolCaps {
            listing: listed.as_ref().map_or(Listing::Instructions, |&(listing, _)| listing),
            needs_description: self.text(&[user()], &[Tool { description: None, ..tool() }]).is_none(),
            ..ToolCaps::GENERIC
        };
        let object = json!({"key": VALUE});
        let written = [object.clone(), object.to_string().into()].into_iter().find(|arguments| {
            let prompt = self.text(&exchange(&IDS[..1], arguments), &[tool()]);
            prompt.is_some_and(|prompt| prompt.contains(VALUE) && prompt.contains(RESULT))
        });
        let native = match (written, listed) {
            (Some(arguments), _) => self.written_calls(caps, &arguments),
            (None, Some((_, prompt))) => self.described_calls(caps, &prompt, tokenizer),
            (None, None) => Some(caps),
        };
        native.unwrap_or_else(|| {
            tracing::warn!("the template's format for tool calls is not known, so tools get the generic prompt");
            ToolCaps { is_unknown: true, ..ToolCaps::GENERIC }
        })
    }

    /// For a template that writes calls, given `arguments` in the form that it takes.
    fn written_calls(&self, caps: ToolCaps, arguments: &Value) -> Option<ToolCaps> {
        let (tools, lists) = ([tool()], caps.listing != Listing::Instructions);
        let numbered = history::numbered_id(NAME, 0);
        let calls = [IDS[0], &numbered].into_iter().find_map(|id| {
            let prompt = self.text(&exchange(&[id], arguments), &tools)?;
            let turn = prompt.rsplit_once(super::QUESTION).map_or(&*prompt, |(_, turn)| turn);
            CALLS.into_iter().find(|calls| reads_back(calls, turn))
        });
        // Our own instructions can show only JSON.
        let calls = calls.filter(|calls| lists || calls.is_json())?;

        let refuses = |messages: &[Message]| self.text(messages, &tools).is_none();
        let round = exchange(&IDS[..1], arguments);
        let mut thoughtful = round.clone();
        (thoughtful[1].content, thoughtful[1].reasoning) = (ANSWER.into(), Some(RULES.into()));
        let history = ToolTurnRules {
            calls_as_text: false,
            arguments_as_text: arguments.is_string(),
            one_call: self.text(&exchange(&IDS, arguments), &tools).is_none_or(|two| two.matches(VALUE).count() < 2),
            short_ids: refuses(&exchange(&["call_1"], arguments)),
            numbered_ids: calls.heads[0].contains(&Piece::Index),
            one_text: refuses(&thoughtful),
            answered: refuses(&[&round[..], &[user()]].concat()) || refuses(&[&round[..2], &[user()]].concat()),
        };
        let unasked = self.text(&round[1..], &tools);
        let needs_user = caps.listing == Listing::Variable("tools")
            && !unasked.is_some_and(|prompt| prompt.contains(PURPOSE) && prompt.contains(VALUE));
        Some(ToolCaps { calls, needs_user, history: Some(history), ..caps })
    }

    /// For a template that expects calls in the assistant's text. `prompt` is how it offers a tool.
    fn described_calls(&self, caps: ToolCaps, prompt: &str, tokenizer: &Tokenizer) -> Option<ToolCaps> {
        let has_all = |calls: &Calls, has: &dyn Fn(&str) -> bool| {
            calls.escapes_strings()
                && !calls.marker().is_empty()
                && has(calls.marker())
                && calls.literals().into_iter().flat_map(markers).all(has)
        };
        let is_token = |marker: &str| tokenizer.added_tokens().any(|(_, token)| token == marker);
        let spelled = CALLS.into_iter().find(|calls| has_all(calls, &|marker| prompt.contains(marker)));
        // Several formats share the tokens of Hermes, so those tell nothing.
        let calls =
            spelled.or_else(|| CALLS.into_iter().find(|&calls| calls != &HERMES && has_all(calls, &is_token)))?;

        // A result that would look like the user's words gets the tags that tell it apart.
        let said = |role| self.text(&[user(), super::assistant(), Message::new(role, RESULT)], &[]);
        let has_role =
            said(Role::Tool).is_some_and(|prompt| prompt.contains(RESULT) && Some(prompt) != said(Role::User));
        let history = has_role.then_some(ToolTurnRules { calls_as_text: true, ..ToolTurnRules::default() });
        (has_role || calls == &HERMES).then_some(ToolCaps { calls, history, ..caps })
    }
}

/// Whether `turn` holds the probe's call, written without a slip.
fn reads_back(calls: &'static Calls, turn: &str) -> bool {
    let layout = ReplyLayout { calls: Some(calls), tools: vec![tool()], must_call: true, ..ReplyLayout::default() };
    let is_head = |rest: &&str| calls.heads.iter().any(|head| find(&calls.opened(head), rest).is_ok());
    let Some(call) = turn.char_indices().map(|(at, _)| &turn[at..]).find(is_head) else { return false };
    if !calls.closers().into_iter().all(|closer| call.contains(closer)) {
        return false;
    }
    match &Parser::new(&Arc::new(layout)).push(call)[..] {
        [Part::Open(Kind::Call { name, .. }), Part::Delta(json), ..] => {
            name == NAME && ToolCall::parse_arguments(json) == json!({"key": VALUE})
        }
        _ => false,
    }
}

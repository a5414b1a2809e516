//! Strings that are written as they are, up to a closing mark.

use dalsegno_grammar::{Format, Grammar, Part};
use serde_json::Value;

use super::values::Values;
use crate::PromptError;

const ANY: &str = "/(?s:.*)/";
/// Any bytes. The lexer sees at once that nothing is left when these are ruled out; with [`ANY`], it would try every
/// length that a bound allows.
const REST: &str = r#"(~("" & "a"))"#;
const BOUNDS: [&str; 5] = ["pattern", "minLength", "maxLength", "allOf", "not"];

impl Values<'_> {
    /// Whether `branch` is enforced as any text at all.
    pub fn is_free_text(&self, branch: &Value) -> bool {
        choices(branch).is_none() && !self.is_bounded(branch) && self.lark.is_none()
    }

    fn is_bounded(&self, branch: &Value) -> bool {
        self.strict && BOUNDS.iter().any(|keyword| branch.get(keyword).is_some())
    }

    /// `pad`, a string of the plain schema `branch`, `pad` and `close`. Bounds hold for what stands within `cdata`.
    pub fn string(
        &mut self,
        branch: &Value,
        pad: &str,
        cdata: Option<[&str; 2]>,
        close: &str,
    ) -> Result<String, PromptError> {
        self.check(branch, if self.is_solved { &["enum", "not"] } else { &["enum", "const"] })?;
        if self.is_free_text(branch) {
            return Ok(self.grammar.text_until(close));
        }
        let choices = choices(branch).map(|choices| format!("({})", choices.join(" | ")));
        let padding = Grammar::literal(pad);
        let lark = self.lark.map(|lark| self.grammar.part(Part::new(self.label.clone(), Format::Lark(lark.into()))));
        if let Some(value) = lark.or(choices.clone().filter(|_| !self.is_bounded(branch))) {
            return Ok(format!("{padding} {value} {padding} {}", self.grammar.marker(close)));
        }

        let mut terms: Vec<_> = choices.into_iter().collect();
        for part in [branch].into_iter().chain(branch["allOf"].as_array().into_iter().flatten()) {
            terms.extend(self.search(part)?);
        }
        let [least, most] = ["minLength", "maxLength"].map(|keyword| super::values::bound(branch, keyword));
        if terms.is_empty() || least.or(most).is_some() {
            let most = most.map_or(String::new(), |most| most.to_string());
            terms.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
        }
        // What of the mark is text belongs to the string's own lexeme, which would otherwise swallow it.
        let (text, control) = self.chat.split_at_control(close);
        for excluded in branch["not"]["anyOf"].as_array().into_iter().flatten() {
            let strings = self::choices(excluded).map(|choices| format!("({})", choices.join(" | ")));
            terms.extend(self.search(excluded)?.into_iter().chain(strings).map(|term| format!("~{term}")));
        }
        // The reader would end the string there, whatever its bounds are.
        terms.extend(control.is_empty().then(|| format!("~({ANY} {} {REST})", Grammar::literal(text))));
        let (lazy, text) = (if control.is_empty() { "[lazy]" } else { "" }, Grammar::literal(text));
        let value = terms.join(" & ");
        let source = match cdata.map(|marks| marks.map(Grammar::literal)) {
            None => format!("start: string\nstring{lazy}: STRING\nSTRING: {padding} ({value}) {padding} {text}"),
            Some([start, end]) => format!(
                "start: string | cdata\nstring{lazy}: STRING\ncdata{lazy}: CDATA\n\
                 STRING: {padding} ({value} & ~({start} {REST})) {padding} {text}\n\
                 CDATA: {start} ({value} & ~({ANY} {end} {REST})) {end} {text}"
            ),
        };
        let given: Vec<_> = BOUNDS.into_iter().filter(|keyword| branch.get(keyword).is_some()).collect();
        let label = format!("{}, with its `{}`,", self.label, given.join("` and `"));
        let string = self.grammar.part(Part::new(label, Format::Lark(source)));
        Ok(format!("{string} {}", self.grammar.marker(control)))
    }

    /// The strings that the `pattern` of `schema` allows, if it has one.
    fn search(&self, schema: &Value) -> Result<Option<String>, PromptError> {
        schema["pattern"].as_str().map(Grammar::search).transpose().map_err(|reason| self.refusal("pattern", &reason))
    }
}

/// The strings of an `enum` or `const`, as Lark literals.
fn choices(branch: &Value) -> Option<Vec<String>> {
    let values = branch.get("const").map(std::slice::from_ref).or(branch["enum"].as_array().map(Vec::as_slice))?;
    Some(values.iter().filter_map(Value::as_str).map(Grammar::literal).collect())
}

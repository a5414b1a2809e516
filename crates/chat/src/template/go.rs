//! Translates the Go templates of Ollama's Modelfiles into Jinja.
//!
//! Such a template either walks `.Messages`, or spells one exchange with `.System`, `.Prompt` and `.Response` and is
//! repeated for each. It sees no tools, so those get the generic prompt. Every variable is a field of the namespace
//! `v`, since Jinja forgets what a loop sets.

use std::iter::Peekable;
use std::vec;

use serde_json::Value;

/// Of parentheses in one action.
const MAX_DEPTH: usize = 32;
const ROOT: &str = "v.root";
const FIELDS: [(&str, &str); 3] = [("Role", "role"), ("Content", "content"), ("Thinking", "thinking")];
const COMPARISONS: [(&str, &str); 5] = [("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")];

/// Whether a template is Go's, and not Jinja.
pub fn is_go_template(source: &str) -> bool {
    !source.contains("{%") && [".Prompt", ".Messages"].iter().any(|field| source.contains(field))
}

pub(super) fn translate(source: &str) -> Result<String, String> {
    let thinking = match source.contains(".IsThinkSet") || source.contains(".Think ") {
        true => ", 'Think': enable_thinking is true, 'IsThinkSet': enable_thinking is defined",
        false => "",
    };
    let root = format!(
        "{{% set {ROOT} = {{'System': v.system, 'Prompt': v.prompt, 'Response': v.response, 'Messages': messages\
         {thinking}}} %}}"
    );
    let start = "{% set v = namespace(system='', prompt='', response='') %}{% for m in messages %}";
    let add = |name: &str| format!("{{% set v.{name} = v.{name} ~ ('\\n\\n' if v.{name} else '') ~ m.content %}}");
    let [system, prompt, response] = ["system", "prompt", "response"].map(add);
    if source.contains(".Messages") {
        let whole = body(source, false)?;
        return Ok(format!("{start}{{% if m.role == 'system' %}}{system}{{% endif %}}{{% endfor %}}{root}{whole}"));
    }
    let source = if source.contains(".Response") { source.into() } else { format!("{source}{{{{ .Response }}}}") };
    let (exchange, last) = (body(&source, false)?, body(&source, true)?);
    Ok(format!(
        "{start}{{% if (v.response and m.role != 'assistant') or (v.prompt and m.role == 'system') %}}{root}{exchange}\
         {{% set v.system = '' %}}{{% set v.prompt = '' %}}{{% set v.response = '' %}}{{% endif %}}\
         {{% if m.role == 'system' %}}{system}{{% elif m.role == 'assistant' %}}{response}{{% else %}}{prompt}\
         {{% endif %}}{{% endfor %}}{root}{last}"
    ))
}

/// With `ends_at_response`, nothing is written after the place of `.Response`.
fn body(source: &str, ends_at_response: bool) -> Result<String, String> {
    let mut translator = Translator::default();
    let (mut rest, mut has_ended) = (source, false);
    loop {
        let (text, after) = rest.split_once("{{").map_or((rest, None), |(text, after)| (text, Some(after)));
        let trimmed = after.and_then(|it| it.strip_prefix('-')).filter(|it| it.starts_with(char::is_whitespace));
        let text = if trimmed.is_some() { text.trim_ascii_end() } else { text };
        if !text.is_empty() && !has_ended {
            translator.out += &format!("{{{{ {} }}}}", Value::from(text));
        }
        let Some(action) = trimmed.or(after) else { break };
        let words;
        (words, rest) = split_action(action)?;
        let is_response = words == [".Response"];
        translator.action(words, has_ended)?;
        has_ended |= ends_at_response && is_response;
    }
    if translator.blocks.is_empty() { Ok(translator.out) } else { Err("an `{{ end }}` is missing".into()) }
}

/// The words of the action that `text` starts in, and the text after it.
fn split_action(mut text: &str) -> Result<(Vec<&str>, &str), String> {
    let mut words = Vec::new();
    loop {
        text = text.trim_start();
        if let Some(rest) = text.strip_prefix("}}").or_else(|| Some(text.strip_prefix("-}}")?.trim_ascii_start())) {
            return Ok((words, rest));
        }
        let mut is_escaped = false;
        let ends_string = |it: char| {
            let ends = it == '"' && !is_escaped;
            is_escaped = it == '\\' && !is_escaped;
            ends
        };
        let length = match text.chars().next() {
            Some('"') => text[1..].find(ends_string).map(|end| end + 2),
            Some('`') => text[1..].find('`').map(|end| end + 2),
            Some('/') => text.find("*/").map(|end| end + 2),
            Some('(' | ')' | '|' | ',' | '=') => Some(1),
            _ if text.starts_with(":=") => Some(2),
            _ => text.find(|it: char| it.is_whitespace() || "()|,=:{}".contains(it)).filter(|&end| end > 0),
        };
        let (word, rest) = text.split_at(length.ok_or("an action is not closed with `}}`")?);
        // A field that follows a parenthesis at once belongs to it.
        let field = rest.strip_prefix('.').filter(|_| word == ")");
        let more = field.and_then(|it| it.find(|it: char| !it.is_alphanumeric() && it != '.')).map_or(0, |end| end + 1);
        let (word, rest) = text.split_at(word.len() + more);
        words.extend((!word.starts_with('/')).then_some(word));
        text = rest;
    }
}

type Words<'a> = Peekable<vec::IntoIter<&'a str>>;

#[derive(Default)]
struct Translator {
    out: String,
    blocks: Vec<Block>,
    /// Those in scope, each with its field of `v`.
    variables: Vec<(String, String)>,
    fields: usize,
}

struct Block {
    end: &'static str,
    /// What `.` stands for inside, if that changes.
    dot: Option<String>,
    outer_variables: usize,
}

impl Translator {
    fn action(&mut self, words: Vec<&str>, is_muted: bool) -> Result<(), String> {
        let outer_variables = self.variables.len();
        let jinja = match words[..] {
            [] => String::new(),
            ["end"] => {
                let block = self.blocks.pop().ok_or("an `{{ end }}` closes nothing")?;
                self.variables.truncate(block.outer_variables);
                format!("{{% {} %}}", block.end)
            }
            ["else"] => {
                self.blocks.last_mut().ok_or("an `{{ else }}` follows nothing")?.dot = None;
                "{% else %}".into()
            }
            ["else", "if", ref test @ ..] => format!("{{% elif {} %}}", self.value(test)?),
            [word @ ("break" | "continue")] => format!("{{% {word} %}}"),
            ["if", ref test @ ..] => {
                self.blocks.push(Block { end: "endif", dot: None, outer_variables });
                format!("{{% if {} %}}", self.value(test)?)
            }
            ["with", ref value @ ..] => {
                let (value, dot) = (self.value(value)?, self.declare("."));
                self.blocks.push(Block { end: "endif", dot: Some(dot.clone()), outer_variables });
                format!("{{% set {dot} = {value} %}}{{% if {dot} %}}")
            }
            ["range", ref head @ ..] => {
                let (index, item, list) = match *head {
                    [index, ",", item, ":=", ref list @ ..] => (index, item, list),
                    [item, ":=", ref list @ ..] => (".", item, list),
                    _ => (".", ".", head),
                };
                let (list, index, item) = (self.value(list)?, self.declare(index), self.declare(item));
                self.blocks.push(Block { end: "endfor", dot: Some(item.clone()), outer_variables });
                format!("{{% for item in {list} %}}{{% set {index} = loop.index0 %}}{{% set {item} = item %}}")
            }
            [name, ":=", ref value @ ..] => {
                let value = self.value(value)?;
                format!("{{% set {} = {value} %}}", self.declare(name))
            }
            [name, "=", ref value @ ..] => format!("{{% set {} = {} %}}", self.variable(name)?, self.value(value)?),
            [word @ ("define" | "template" | "block" | "else"), ..] => {
                return Err(format!("this use of `{word}` is not supported"));
            }
            _ if is_muted => String::new(),
            _ => format!("{{{{ {} }}}}", self.value(&words)?),
        };
        self.out += &jinja;
        Ok(())
    }

    fn declare(&mut self, name: &str) -> String {
        self.fields += 1;
        self.variables.push((name.into(), format!("v.x{}", self.fields)));
        format!("v.x{}", self.fields)
    }

    fn variable(&self, name: &str) -> Result<&str, String> {
        let declared = self.variables.iter().rfind(|(own, _)| own == name).map(|(_, field)| field.as_str());
        declared.or((name == "$").then_some(ROOT)).ok_or_else(|| format!("`{name}` is not defined"))
    }

    fn value(&self, words: &[&str]) -> Result<String, String> {
        let mut words = Vec::from(words).into_iter().peekable();
        let value = self.pipeline(&mut words, 0)?;
        words.next().map_or(Ok(value), |word| Err(format!("`{word}` is out of place")))
    }

    fn pipeline(&self, words: &mut Words<'_>, depth: usize) -> Result<String, String> {
        let mut piped = None;
        loop {
            let is_function = |word: &&str| word.starts_with(char::is_alphabetic) && !["true", "false"].contains(word);
            let (function, mut arguments) = (words.next_if(is_function), Vec::new());
            while let Some(word) = words.next_if(|word| !word.starts_with([')', '|'])) {
                arguments.push(self.operand(word, words, depth)?);
            }
            arguments.extend(piped);
            let value = match (function, &arguments[..]) {
                (Some(function), _) => call(function, &arguments),
                (None, [value]) => value.clone(),
                (None, _) => return Err("an action has no value, or several".into()),
            };
            if words.next_if_eq(&"|").is_none() {
                return Ok(value);
            }
            piped = Some(value);
        }
    }

    fn operand(&self, word: &str, words: &mut Words<'_>, depth: usize) -> Result<String, String> {
        let (base, path) = match word.chars().next() {
            Some('(') if depth < MAX_DEPTH => {
                let inner = self.pipeline(words, depth + 1)?;
                (inner, words.next().and_then(|word| word.strip_prefix(')')).ok_or("a `)` is missing")?)
            }
            Some('.') => (self.blocks.iter().rev().find_map(|block| block.dot.clone()).unwrap_or(ROOT.into()), word),
            Some('$') => {
                let (name, path) = word.split_once('.').unwrap_or((word, ""));
                (self.variable(name)?.into(), path)
            }
            Some('`') => return Ok(Value::from(word.trim_matches('`')).to_string()),
            Some('"') => return Ok(word.into()),
            _ if word == "nil" => return Ok("none".into()),
            _ if word.parse::<i64>().is_ok() || ["true", "false"].contains(&word) => return Ok(word.into()),
            _ if word.starts_with(char::is_alphabetic) => return Ok(call(word, &[])),
            _ => return Err(format!("`{word}` is out of place")),
        };
        let ours = |name| FIELDS.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, ours)| *ours);
        let names = path.split('.').filter(|name| !name.is_empty());
        Ok(names.fold(base, |value, name| format!("{value}[{}]", Value::from(ours(name)))))
    }
}

/// A function that we lack fails only if it is reached, since most are for tools.
fn call(function: &str, arguments: &[String]) -> String {
    let comparison = COMPARISONS.iter().find(|(name, _)| *name == function).map(|(_, sign)| sign);
    let jinja = match (function, arguments, comparison) {
        (_, [left, right], Some(sign)) => format!("{left} {sign} {right}"),
        ("eq", [value, others @ ..], _) => format!("{value} in [{}]", others.join(", ")),
        ("and" | "or", [_, ..], _) => arguments.join(&format!(" {function} ")),
        ("not", [value], _) => format!("not {value}"),
        ("len", [value], _) => format!("({value} or '') | length"),
        ("slice", [list, start], _) => format!("{list}[{start}:]"),
        ("slice", [list, start, end], _) => format!("{list}[{start}:{end}]"),
        ("index", [list, index], _) => format!("{list}[{index}]"),
        ("json", [value], _) => format!("{value} | tojson"),
        ("print", [_, ..], _) => arguments.join(" ~ "),
        ("currentDate", ..) => "strftime_now('%Y-%m-%d')".into(),
        _ => format!("raise_exception({})", Value::from(format!("Go's `{function}` is not supported"))),
    };
    format!("({jinja})")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use crate::template::{RenderBudget, Template, sources};

    fn render(source: &str) -> Result<String, String> {
        let turns = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")];
        let variables = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
        let template = sources::given(source).and_then(|sources| Template::compile(sources, &BTreeMap::new()));
        let template = template.map_err(|error| error.to_string())?.unwrap();
        let text = template.render(variables.as_object().unwrap(), chrono::Local::now(), RenderBudget::Fixed);
        text.map_err(|error| error.to_string())
    }

    /// The texts are those that Ollama 0.24 gives with `_debug_render_only`.
    #[test]
    fn templates_render_as_in_ollama() {
        let cases = [
            ("{{ if .System }}[{{ .System }}]{{ end }}U:{{ .Prompt }}\nA:{{ .Response }};", "[S]U:a\nA:b;U:c\nA:"),
            ("{{ .System }} {{ .Prompt }} ", "S a b c "),
            (
                "{{- range .Messages }}<{{ .Role }}>\n  {{- .Content -}}\n{{ end }}>",
                "<system>S<user>a<assistant>b<user>c>",
            ),
            (
                "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\
                 {{ if eq .Role \"user\" \"tool\" }}{{ if and $last $.System }}{{ $.System }}{{ end }}({{ .Content }})\
                 {{ else if ne .Role `system` }}{{ .Content }}{{ range .ToolCalls }}{{ printf \"%s}}\" . }}{{ end }}\
                 {{ end }}{{ end }}",
                "(a)bS(c)",
            ),
            (
                "{{/* the last */}}{{ $at := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role \"system\" }}\
                 {{ continue }}{{ end }}{{ $at = $i }}{{ end }}{{ (index .Messages $at).Content }}{{ .Messages | len }}\
                 {{ with .Tools }}tools{{ else }}{{ with .System }}{{ . }}{{ end }}{{ end }}",
                "c4S",
            ),
        ];
        for (source, expected) in cases {
            assert_eq!(render(source).as_deref(), Ok(expected), "{source}");
        }
    }

    #[test]
    fn a_template_that_cannot_be_read_is_refused_with_the_cause() {
        let deep = format!("{{{{ {} .Prompt }}}}", "(".repeat(100_000));
        for (source, words) in [
            ("{{ if .Prompt }}", "is missing"),
            ("{{ .Prompt", "not closed"),
            ("{{ .Prompt }}{{ $x }}", "`$x`"),
            ("{{ html .Prompt }}", "`html`"),
            (&deep, "out of place"),
        ] {
            assert!(render(source).is_err_and(|error| error.contains(words)), "{source:.40}");
        }
    }
}

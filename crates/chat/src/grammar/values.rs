//! One tool's schema as rules, in the syntaxes that are not JSON.
//!
//! Whatever is written as JSON is left to the grammar crate. For the rest, a strict tool's keyword is enforced or
//! refused: the rules may allow fewer values than the schema does, never more.

use std::collections::{HashMap, HashSet};

use dalsegno_grammar::{Excerpts, Format, Grammar, Part};
use serde_json::{Value, json};

use super::branches::{ANNOTATIONS, branches};
use super::markup::{literal, pattern};
use crate::format::pattern::Piece;
use crate::format::{Arguments, Tags, Typing};
use crate::schema::{self, Types};
use crate::{Chat, PromptError, Tool};

/// Levels of arrays and objects to which a recursive or open schema is unrolled.
const MAX_DEPTH: usize = 6;

/// Bytes of schema that a strict tool's rules may take to make.
const MAX_WORK: usize = 8 << 20;

/// The same for any other tool, and more for each byte of its schema. Past that, values are held to their types alone.
const RELAXED_WORK: usize = 512 << 10;
const RELAXED_WORK_PER_BYTE: usize = 8;

/// Keywords that restrict a string, an array or an object and have no rule here.
const UNSUPPORTED: &str = "const contains dependencies dependentRequired dependentSchemas enum format if maxProperties \
    minProperties not patternProperties prefixItems propertyNames unevaluatedItems uniqueItems";

/// Keywords by which a value that is no string can fail, though it has the right type.
const NARROWING: &str = "enum const minimum maximum exclusiveMinimum exclusiveMaximum multipleOf not uniqueItems";

pub(super) struct Values<'a> {
    pub chat: &'a Chat,
    pub grammar: &'a mut Grammar,
    pub label: String,
    pub strict: bool,
    /// Whether the schema is what [`Part::solved`] made of the tool's.
    pub is_solved: bool,
    /// The grammar of a free-text tool's input.
    pub lark: Option<&'a str>,
    root: &'a Value,
    excerpts: Excerpts<'a>,
    work: usize,
    most_work: usize,
    /// The spellings of each schema of a tagged parameter.
    spelled: HashMap<String, Spellings>,
    /// The rule of each schema at each depth. `None` if no value fits.
    made: HashMap<(String, usize), Option<String>>,
}

/// The rules of a tagged parameter's values, each with its closing tag.
#[derive(Clone)]
struct Spellings {
    string: Option<String>,
    other: Option<String>,
    /// Whether the string is any text at all.
    is_free: bool,
}

impl<'a> Values<'a> {
    pub fn new(chat: &'a Chat, grammar: &'a mut Grammar, tool: &Tool, root: &'a Value, lark: Option<&'a str>) -> Self {
        let (label, strict, excerpts) = (label(tool), tool.is_strict(), Excerpts::new(root));
        let most_work = if strict { MAX_WORK } else { RELAXED_WORK + RELAXED_WORK_PER_BYTE * root.to_string().len() };
        let (spelled, made) = (HashMap::new(), HashMap::new());
        Self { chat, grammar, label, strict, is_solved: false, lark, root, excerpts, work: 0, most_work, spelled, made }
    }

    pub fn arguments(&mut self, arguments: &Arguments) -> Result<String, PromptError> {
        match arguments {
            Arguments::Json => Ok(self.grammar.part(self.part(self.root.clone()))),
            Arguments::Quoted(mark) => self.quoted_arguments(mark),
            Arguments::Python => self.keyword_arguments(),
            Arguments::Tagged(tags) => self.tagged_arguments(tags),
        }
    }

    fn tagged_arguments(&mut self, tags: &Tags) -> Result<String, PromptError> {
        let mut objects = Vec::new();
        for branch in self.branches(self.root)? {
            objects
                .extend(self.members(&branch, false, "", |values, key, schema| values.parameter(tags, key, schema))?);
        }
        let object = self.any_of(objects).ok_or_else(|| self.refusal("required", "no arguments can be written"))?;
        Ok(format!("{object} {}", literal(self.grammar, tags.end)))
    }

    fn quoted_arguments(&mut self, mark: &str) -> Result<String, PromptError> {
        self.quoted(self.root, mark, 0)?.ok_or_else(|| self.refusal("required", "no arguments can be written"))
    }

    /// The arguments as Python's, with each value in JSON.
    fn keyword_arguments(&mut self) -> Result<String, PromptError> {
        let mut objects = Vec::new();
        for branch in self.branches(self.root)? {
            objects.extend(self.members(&branch, false, ", ", |values, key, schema| {
                if schema == false {
                    return Ok(None);
                }
                let schema = values.without_annotations(schema);
                let value = values.json(&schema, schema::types(values.root, &schema))?;
                Ok(Some(format!("{} {value}", Grammar::literal(&format!("{key}=")))))
            })?);
        }
        let object = self.any_of(objects).ok_or_else(|| self.refusal("required", "no arguments can be written"))?;
        Ok(format!(r#""(" {object} ")""#))
    }

    fn parameter(&mut self, tags: &Tags, key: &str, schema: &Value) -> Result<Option<String>, PromptError> {
        let Spellings { string, other, is_free } = self.spellings(tags, &self.without_annotations(schema))?;
        let mut parameters = Vec::new();
        for &(head, typing) in tags.keys {
            // Free text holds the spelling of every other value already.
            let values: Vec<&str> = match typing {
                Typing::Schema if !is_free => string.as_deref().into_iter().chain(other.as_deref()).collect(),
                Typing::Schema | Typing::String => string.as_deref().into_iter().collect(),
                Typing::Json => other.as_deref().into_iter().collect(),
            };
            if !values.is_empty() {
                let (head, space) = (pattern(self.grammar, head, key, 0), &tags.close[tags.close.trim_end().len()..]);
                parameters.push(format!("{head} ({}) {}", values.join(" | "), literal(self.grammar, space)));
            }
        }
        Ok(self.any_of(parameters))
    }

    fn spellings(&mut self, tags: &Tags, schema: &Value) -> Result<Spellings, PromptError> {
        let key = schema.to_string();
        if let Some(spellings) = self.spelled.get(&key) {
            return Ok(spellings.clone());
        }
        let close = tags.close.trim_end();
        let (mut strings, mut others, mut is_free) = (Vec::new(), Vec::new(), false);
        let has_strings = schema::types(self.root, schema).meets(Types::STRING);
        let mut narrowing = None;
        for branch in if has_strings { self.branches(schema)? } else { vec![schema.clone()] } {
            let types = schema::types(self.root, &branch);
            if types.meets(Types::STRING) {
                is_free |= self.is_free_text(&branch);
                strings.push(self.string(&branch, tags.pad, tags.cdata, close)?);
            }
            if types.meets(Types::NOT_STRING) {
                let json = self.json(&branch, types & Types::NOT_STRING)?;
                let pad = Grammar::literal(tags.pad);
                narrowing = narrowing.or(NARROWING
                    .split_whitespace()
                    .find(|keyword| branch.get(keyword).is_some())
                    .filter(|_| (types & Types::NOT_STRING) != Types::NULL));
                others.push(format!("{pad} {json} {pad} {}", self.grammar.marker(close)));
            }
        }
        // Where only the schema tells a value's type, a string may be read back as a value that is not allowed.
        let is_ambiguous = !strings.is_empty() && tags.keys.iter().any(|&(_, typing)| matches!(typing, Typing::Schema));
        if let Some(keyword) = narrowing.filter(|_| self.strict && is_ambiguous) {
            return Err(self.unsupported(keyword));
        }
        let spellings = Spellings { string: self.any_of(strings), other: self.any_of(others), is_free };
        self.spelled.insert(key, spellings.clone());
        Ok(spellings)
    }

    /// `schema` without its annotations, so that parameters which differ only in those share their rules.
    fn without_annotations(&self, schema: &Value) -> Value {
        if self.work > self.most_work {
            let types = schema::types(self.root, schema);
            return if types == Types::NONE { json!({}) } else { json!({"type": Value::from_iter(types.names())}) };
        }
        let Value::Object(keywords) = schema else { return schema.clone() };
        let kept = keywords.iter().filter(|(keyword, _)| !ANNOTATIONS.contains(&keyword.as_str()));
        kept.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
    }

    fn quoted(&mut self, schema: &Value, mark: &str, depth: usize) -> Result<Option<String>, PromptError> {
        let schema = &self.without_annotations(schema);
        let key = (schema.to_string(), depth);
        if let Some(made) = self.made.get(&key) {
            return Ok(made.clone());
        }
        let mut values = Vec::new();
        for branch in self.branches(schema)? {
            let types = schema::types(self.root, &branch);
            if types.meets(Types::STRING) {
                values.push(format!("{} {}", self.grammar.marker(mark), self.string(&branch, "", None, mark)?));
            }
            if types.meets(Types::SCALAR) {
                values.push(self.json(&branch, types & Types::SCALAR)?);
            }
            // The reader takes JSON too, in which more can be enforced.
            let composites = types & (Types::ARRAY | Types::OBJECT);
            if composites != Types::NONE && depth > 0 && self.check(&branch, &[]).is_err() {
                values.push(self.json(&branch, composites)?);
                continue;
            }
            if types.meets(Types::ARRAY) && depth < MAX_DEPTH {
                let item = self.quoted(&branch["items"], mark, depth + 1)?;
                values.extend(items(&branch, item).map(|items| format!(r#""[" {items} "]""#)));
            }
            if types.meets(Types::OBJECT) && depth < MAX_DEPTH {
                let members = self.members(&branch, true, ",", |values, key, schema| {
                    let value = values.quoted(schema, mark, depth + 1)?;
                    Ok(value.map(|value| format!(r#"{} ":" {value}"#, Grammar::literal(key))))
                })?;
                values.extend(members.map(|members| format!(r#""{{" {members} "}}""#)));
            }
        }
        let rule = self.any_of(values);
        self.made.insert(key, rule.clone());
        Ok(rule)
    }

    /// An object's listed properties, each written by `member`, in the schema's order or `sorted`.
    fn members(
        &mut self,
        branch: &Value,
        sorted: bool,
        separator: &str,
        mut member: impl FnMut(&mut Self, &str, &Value) -> Result<Option<String>, PromptError>,
    ) -> Result<Option<String>, PromptError> {
        self.check(branch, &[])?;
        let required: HashSet<_> =
            branch["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let listed = branch["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
        let mut unlisted: Vec<_> =
            required.iter().copied().filter(|&key| branch["properties"].get(key).is_none()).collect();
        unlisted.sort_unstable();
        let mut keys: Vec<_> =
            listed.chain(unlisted.into_iter().map(|key| (key, &branch["additionalProperties"]))).collect();
        if sorted {
            keys.sort_by_key(|(key, _)| key.to_lowercase());
        }
        // The members from here on, when none has come yet and when one has.
        let (separator, nothing) = (Grammar::literal(separator), Grammar::literal(""));
        let (mut first, mut later, mut may_end) = (nothing.clone(), nothing.clone(), true);
        for (key, schema) in keys.into_iter().rev() {
            self.spend(key.len() + if self.strict { 1024 } else { 0 })?;
            // Keys that stand in no tag have no quotes either.
            let may_be_bare = key.trim() == key && !key.contains(|c| ":=,{}[]()'`“".contains(c));
            let is_writable =
                !key.is_empty() && key.chars().all(|c| Piece::Key.admits(c)) && (may_be_bare || separator == nothing);
            match (if is_writable { member(self, key, schema)? } else { None }, required.contains(key)) {
                (None, true) if self.strict => return Ok(None),
                (None, _) => {}
                (Some(member), is_required) => {
                    may_end &= !is_required;
                    // The rest implies the empty choice, but llguidance would find that out one rule at a time.
                    let or = |rest: &str| match (is_required, may_end) {
                        (true, _) => String::new(),
                        (false, true) => format!("| {rest} | {nothing}"),
                        (false, false) => format!("| {rest}"),
                    };
                    first = self.grammar.rule(format!("{member} {later} {}", or(&first)));
                    later = match separator == nothing {
                        true => first.clone(),
                        false => self.grammar.rule(format!("{separator} {member} {later} {}", or(&later))),
                    };
                }
            }
        }
        Ok(Some(first))
    }

    /// The values of `schema` that are of `types`, as JSON.
    fn json(&mut self, schema: &Value, types: Types) -> Result<String, PromptError> {
        let mut narrowed = if schema.is_object() { schema.clone() } else { json!({}) };
        if types != schema::types(self.root, schema) {
            narrowed["type"] = types.names().collect();
        }
        let text = narrowed.to_string();
        let has_references = text.contains("\"$ref\"");
        let mut whole = self.excerpts.referred_to_by(&narrowed);
        self.spend(text.len() + whole.to_string().len())?;
        whole["value"] = narrowed;
        let mut spellings = vec![self.grammar.part(Part { pointer: "/value".into(), ..self.part(whole) })];
        // Some templates print these as Python does, so their models write them so.
        if !has_references && !text.contains("\"enum\"") && !text.contains("\"const\"") && !text.contains("\"not\"") {
            let python = [(Types::BOOLEAN, r#""True" | "False""#), (Types::NULL, r#""None""#)];
            spellings.extend(python.into_iter().filter(|&(kind, _)| types.meets(kind)).map(|(_, words)| words.into()));
        }
        Ok(format!("({})", spellings.join(" | ")))
    }

    fn part(&self, schema: Value) -> Part {
        Part {
            strict: self.strict,
            is_solved: self.is_solved,
            ..Part::new(self.label.clone(), Format::JsonSchema(schema))
        }
    }

    fn branches(&mut self, schema: &Value) -> Result<Vec<Value>, PromptError> {
        let branches = branches(self.root, schema, self.strict).map_err(|keyword| self.unsupported(&keyword))?;
        self.spend(branches.iter().map(|branch| branch.to_string().len()).sum())?;
        Ok(branches)
    }

    fn any_of(&mut self, choices: Vec<String>) -> Option<String> {
        (!choices.is_empty()).then(|| self.grammar.rule(choices.join(" | ")))
    }

    /// Refuses a strict tool's keywords that have no rule, other than those `handled`.
    pub fn check(&self, branch: &Value, handled: &[&str]) -> Result<(), PromptError> {
        let restricts =
            |keyword: &&str| branch.get(keyword).is_some_and(|value| value != false) && !handled.contains(keyword);
        let found = UNSUPPORTED.split_whitespace().find(restricts).or(branch["items"].is_array().then_some("items"));
        let found = found.or(branch.get(Part::OTHER_MEMBERS).map(|_| "patternProperties"));
        found.filter(|_| self.strict).map_or(Ok(()), |keyword| Err(self.unsupported(keyword)))
    }

    fn spend(&mut self, bytes: usize) -> Result<(), PromptError> {
        self.work += bytes;
        if self.strict && self.work > self.most_work {
            Err(self.refusal("properties", "the schema is too large; simplify it"))
        } else {
            Ok(())
        }
    }

    fn unsupported(&self, keyword: &str) -> PromptError {
        self.refusal(keyword, "this model's format for arguments has no rule for it; remove it or `strict`")
    }

    pub fn refusal(&self, keyword: &str, reason: &str) -> PromptError {
        refusal(&self.label, keyword, reason)
    }
}

/// What errors call a tool.
pub(super) fn label(tool: &Tool) -> String {
    format!("tool `{}`", tool.name)
}

pub(super) fn refusal(label: &str, keyword: &str, reason: &str) -> PromptError {
    let problem = format!("holds {label}, which cannot be enforced: keyword `{keyword}`: {reason}");
    PromptError::Tools { field: "tools", problem }
}

/// A keyword that counts, which may be written as `2.0`.
pub(super) fn bound(branch: &Value, keyword: &str) -> Option<u64> {
    branch[keyword].as_f64().filter(|count| *count >= 0.0).map(|count| count as u64)
}

/// What stands between an array's brackets, given the rule of an item.
fn items(branch: &Value, item: Option<String>) -> Option<String> {
    let (least, most) = (bound(branch, "minItems").unwrap_or(0), bound(branch, "maxItems"));
    let Some(item) = item.filter(|_| most.is_none_or(|most| most >= least.max(1))) else {
        return (least == 0).then(|| Grammar::literal(""));
    };
    let more = most.map_or(String::new(), |most| (most - 1).min(i32::MAX as u64 - 1).to_string());
    let rest =
        if most == Some(1) { String::new() } else { format!(r#"("," {item}){{{},{more}}}"#, least.saturating_sub(1)) };
    let list = format!("({item} {rest})");
    Some(if least == 0 { list + "?" } else { list })
}

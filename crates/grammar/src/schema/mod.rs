//! Rewrites a client's JSON Schema into one that llguidance enforces exactly.
//!
//! Only keywords that are known to be enforced are passed on, so none is ignored downstream. The rest are annotations,
//! which JSON Schema itself ignores, or faults. References become `#/$defs/N`, and a `oneOf` whose branches are
//! disjoint becomes `anyOf`. A schema with any other logic then goes through the [`solver`].

mod disjoint;
mod excerpts;
mod formats;
mod keywords;
mod lexemes;
mod logic;
mod lookaheads;
mod references;
mod regexes;
mod size;
mod solver;

use std::cell::Cell;
use std::collections::HashSet;

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

pub use self::excerpts::Excerpts;
use self::formats::Format;
pub(crate) use self::keywords::{ascii_classes, check_pattern};
pub(crate) use self::lexemes::{OTHERS, Replacements};
use self::references::{References, is_schema};
use self::regexes::Regex;
pub(crate) use self::regexes::whole_text_pattern;
use crate::Problem;

/// What may stand between two JSON tokens: a space, or a line break and its indentation. It cannot repeat.
pub(crate) const WHITESPACE: &str = r"\x20|\n{1,2}[\x20\t]{0,64}";

/// A format's pattern counts as one more subschema for each so many bytes.
const SUBSCHEMA_BYTES: usize = 256;

/// Keywords that apply other schemas to the same value.
const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Keywords that say what values look like at all. Bisection never drops them.
const SHAPES: [&str; 9] =
    ["type", "properties", "additionalProperties", "items", "prefixItems", "additionalItems", "anyOf", "then", "else"];

/// A keyword in its place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeywordSite {
    pub(crate) pointer: String,
    pub(crate) keyword: String,
}

/// A schema that was vetted.
pub(crate) struct Sanitized {
    /// An error is why the solver gave up.
    pub(crate) schema: Result<Value, String>,
    /// Whether it went through the solver.
    pub(crate) is_solved: bool,
    /// The keywords that could still be dropped from it.
    pub(crate) sites: Vec<KeywordSite>,
}

/// The subschema at `pointer` without the `dropped` keywords. Unless `strict`, keywords that are at fault are dropped
/// too. It goes through the solver if it needs to, or if `solves`.
pub(crate) fn sanitize(
    root: &Value,
    pointer: &str,
    strict: bool,
    dropped: &HashSet<KeywordSite>,
    solves: bool,
) -> Result<Sanitized, Problem> {
    size::check_source(root)?;
    let walk = |mode| {
        let (references, sites, steps, found) = (References::new(root), Vec::new(), Cell::new(0), Found::default());
        let mut walk = Sanitizer { references, strict, dropped, mode, found, sites, subschemas: 0, steps };
        let schema = walk.document(pointer)?;
        Ok::<_, Problem>((schema, walk))
    };
    let first = walk(Mode::Closed)?;
    let Found { combines, has_logic, has_gap } = first.1.found;
    let is_solved = solves || has_logic;
    let (schema, mut walk) = match (is_solved, combines) {
        (true, _) => walk(Mode::Exact { negates: strict || !has_gap })?,
        (false, true) => walk(Mode::Open)?,
        (false, false) => first,
    };
    // A contradiction inside a property shows only once that is required, so the outermost `required` goes first.
    // Logic goes last, since it is at fault only if all that it applies is in place.
    walk.sites.sort_by_key(|site| match site.keyword.as_str() {
        "required" => (0, site.pointer.len()),
        keyword => (1 + usize::from(logic::KEYWORDS.contains(&keyword)), 0),
    });
    let ignores_siblings = root["$schema"].as_str().is_some_and(|dialect| dialect.contains("/draft-0"));
    let schema = if is_solved { solver::solve(&schema, strict, ignores_siblings) } else { Ok(schema) };
    if let Ok(schema) = &schema {
        size::check_expansion(schema, walk.references.targets())?;
    }
    Ok(Sanitized { schema, is_solved, sites: walk.sites })
}

/// The grammar of a schema that [`sanitize`] gave.
pub(crate) fn grammar(mut schema: Value, is_solved: bool) -> GrammarWithLexer {
    // With `\u`, an extra property could spell the name of a listed one and so escape its schema. It is allowed only
    // where the schema itself holds a character that has no other spelling.
    let text = schema.to_string();
    let needs_unicode = text.contains("\\u00") || text.contains('\x7f');
    let escapes = if needs_unicode { lexemes::ALL_ESCAPES } else { lexemes::SHORT_ESCAPES };
    if is_solved {
        lexemes::insert_placeholders(&mut schema, escapes);
    }
    schema["x-guidance"] = json!({ "whitespace_pattern": WHITESPACE, "json_allowed_escapes": escapes });
    GrammarWithLexer::from_json_schema(schema)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// For llguidance. An object that lists its properties gets no others, which models otherwise invent without end.
    Closed,
    /// For llguidance, with objects as they are.
    Open,
    /// For the solver, with nothing narrowed. Unless it `negates`, no value is made to fail a subschema.
    Exact { negates: bool },
}

/// What a walk has come across.
#[derive(Clone, Copy, Default)]
struct Found {
    /// Several schemas that describe one object, so that closing one could shut out another's properties.
    combines: bool,
    /// A keyword that takes the solver.
    has_logic: bool,
    /// A keyword that was left out. What then fails a subschema would not be all that should.
    has_gap: bool,
}

struct Sanitizer<'a> {
    references: References<'a>,
    strict: bool,
    dropped: &'a HashSet<KeywordSite>,
    mode: Mode,
    found: Found,
    sites: Vec<KeywordSite>,
    /// Those sanitized so far. One that lies inside the target of a reference is sanitized again with it.
    subschemas: usize,
    /// What proofs about `oneOf` have spent.
    steps: Cell<usize>,
}

impl Sanitizer<'_> {
    fn document(&mut self, pointer: &str) -> Result<Value, Problem> {
        let mut schema = match self.schema_at(pointer)? {
            Value::Object(schema) => schema,
            Value::Bool(true) => Map::new(),
            _ => return Err(Problem::Invalid("the schema is `false`, which nothing satisfies".into())),
        };
        if pointer.is_empty() && schema.contains_key("properties") && !schema.contains_key("type") {
            schema.shift_insert(0, "type".into(), "object".into());
        }
        let mut definitions = Map::new();
        while let Some(target) = self.references.targets().get(definitions.len()).cloned() {
            definitions.insert(definitions.len().to_string(), self.schema_at(&target)?);
        }
        schema.insert("$defs".into(), definitions.into());
        Ok(schema.into())
    }

    fn schema_at(&mut self, pointer: &str) -> Result<Value, Problem> {
        match self.references.root().pointer(pointer) {
            Some(schema @ (Value::Object(_) | Value::Bool(_))) => self.schema(schema, pointer),
            _ => Err(Problem::Invalid(format!("`#{pointer}` is not a schema, which is an object or a boolean"))),
        }
    }

    fn schema(&mut self, schema: &Value, pointer: &str) -> Result<Value, Problem> {
        self.subschemas += 1;
        size::check_subschemas(self.subschemas)?;
        let Value::Object(source) = schema else { return Ok(Value::Bool(schema != false)) };
        let mut sanitized = Map::new();
        for (keyword, value) in in_order(source) {
            let site = KeywordSite { pointer: pointer.into(), keyword: keyword.clone() };
            let index = self.sites.len();
            let kept = match self.dropped.contains(&site) {
                true => {
                    self.found.has_gap |= !logic::KEYWORDS.contains(&keyword.as_str());
                    None
                }
                false => self.keyword(&site, value, source)?,
            };
            match kept {
                Some(entry) => {
                    if !SHAPES.contains(&keyword.as_str()) {
                        self.sites.insert(index, site);
                    }
                    add(&mut sanitized, entry);
                }
                // Its branches still say what the value looks like.
                None if keyword == "oneOf" && is_schema_list(value) => {
                    add(&mut sanitized, ("anyOf".into(), self.children(value, &site)?));
                }
                None => {}
            }
        }
        if source.contains_key("patternProperties") && !sanitized.contains_key("patternProperties") {
            sanitized.shift_remove("additionalProperties");
        }
        if !sanitized.contains_key("if") {
            sanitized.retain(|keyword, _| keyword != "then" && keyword != "else");
        }
        self.found.combines |= combines(source);
        if self.mode == Mode::Closed && lists_all_properties(source) && sanitized.contains_key("properties") {
            sanitized.insert("additionalProperties".into(), false.into());
        }
        Ok(sanitized.into())
    }

    /// What stands for a keyword downstream, if anything.
    fn keyword(
        &mut self,
        site: &KeywordSite,
        value: &Value,
        siblings: &Map<String, Value>,
    ) -> Result<Option<(String, Value)>, Problem> {
        let same = |value| Ok(Some((site.keyword.clone(), value)));
        let reason = match site.keyword.as_str() {
            "$ref" => match self.references.define(value) {
                Ok(index) => return same(format!("#/$defs/{index}").into()),
                Err(reason) => reason,
            },
            "$id" if !site.pointer.is_empty() && value.as_str().is_some_and(|id| !id.starts_with('#')) => {
                match references::is_any_in(siblings) {
                    true => "references inside a subschema with an `$id` of its own are not supported".into(),
                    false => return Ok(None),
                }
            }
            "additionalItems" if !siblings.get("items").is_some_and(Value::is_array) => return Ok(None),
            "items" if value.is_array() && siblings.contains_key("prefixItems") => "it must be a schema".into(),
            "items" | "additionalItems" | "additionalProperties" if is_schema(value) => {
                return same(self.schema(value, &format!("{}/{}", site.pointer, site.keyword))?);
            }
            "items" | "prefixItems" | "allOf" | "anyOf" if is_schema_list(value) => {
                return same(self.children(value, site)?);
            }
            "oneOf" if is_schema_list(value) => {
                if disjoint::branches(&self.references, &self.steps, value, siblings) {
                    return Ok(Some(("anyOf".into(), self.children(value, site)?)));
                }
                return if self.negates() { same(self.children(value, site)?) } else { Ok(None) };
            }
            "properties" | "patternProperties" if value.is_object() => match keywords::check_members(site, value) {
                Err(reason) if self.strict || site.keyword != "properties" => reason,
                _ => return same(self.children(value, site)?),
            },
            "items" | "additionalItems" | "additionalProperties" => "it must be a schema".into(),
            "prefixItems" | "allOf" | "anyOf" | "oneOf" => "it must be an array of one or more schemas".into(),
            "properties" | "patternProperties" => "it must be an object".into(),
            keyword if logic::KEYWORDS.contains(&keyword) => match self.logic(site, value, siblings)? {
                Ok(entry) => return Ok(entry),
                Err(reason) => reason,
            },
            keyword => match self.assertion(keyword, value, siblings) {
                Ok(entry) => return Ok(entry),
                Err(reason) => reason,
            },
        };
        self.found.has_gap = true;
        if self.strict { Err(Problem::keyword(&site.keyword, &site.pointer, reason)) } else { Ok(None) }
    }

    /// The same for a keyword that holds no subschema. An error is the reason.
    fn assertion(
        &mut self,
        keyword: &str,
        value: &Value,
        siblings: &Map<String, Value>,
    ) -> Result<Option<(String, Value)>, String> {
        if let Some(parts) = value.as_str().filter(|_| keyword == "pattern").and_then(lookaheads::split) {
            self.found.has_logic = true;
            return Ok(Some(("allOf".into(), parts.into())));
        }
        let is_exact = matches!(self.mode, Mode::Exact { .. });
        match (keyword, value.as_str()) {
            // So that the fault is not laid to the logic that first needs the pattern.
            ("pattern", Some(pattern)) if self.strict && is_exact && keywords::may_be(siblings, "string") => {
                check_pattern(pattern)?;
                Regex::new(&regexes::search(pattern))?;
            }
            ("format", Some(name)) => {
                self.subschemas += Format::named(name).map_or(0, |format| format.pattern.len() / SUBSCHEMA_BYTES);
            }
            _ => {}
        }
        // llguidance would count a name twice.
        let required = siblings.get("required").and_then(Value::as_array).map_or(0, Vec::len);
        self.found.has_logic |= keyword == "minProperties" && value.as_f64() > Some(required as f64 + 1.0);
        let entry = keywords::sanitize(keyword, value, siblings)?;
        Ok(entry.map(|entry| if is_exact { keywords::exactly(keyword, value, entry) } else { entry }))
    }

    /// Vets each schema of an array or an object.
    fn children(&mut self, value: &Value, site: &KeywordSite) -> Result<Value, Problem> {
        let mut child = |name: &str, schema| {
            self.schema(schema, &format!("{}/{}/{}", site.pointer, site.keyword, references::escape(name)))
        };
        match value {
            Value::Object(members) => members.iter().map(|(name, schema)| Ok((name, child(name, schema)?))).collect(),
            _ => (0..).zip(value.as_array().into_iter().flatten()).map(|(i, one)| child(&i.to_string(), one)).collect(),
        }
    }
}

fn is_schema_list(value: &Value) -> bool {
    value.as_array().is_some_and(|schemas| !schemas.is_empty() && schemas.iter().all(is_schema))
}

/// llguidance reads each unbroken run of plain keywords as a schema of its own, so they are kept together. Whether an
/// applicator comes before or after `properties` is kept too, since that orders the properties.
fn in_order(schema: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let properties = schema.keys().position(|keyword| keyword == "properties").unwrap_or(0);
    let mut entries: Vec<_> = schema.iter().enumerate().collect();
    entries.sort_by_key(|&(index, (keyword, _))| match keyword.as_str() {
        keyword if APPLICATORS.contains(&keyword) && index < properties => 0,
        "required" => 2,
        "minProperties" | "maxProperties" => 3,
        // These become applicators.
        "format" | "not" | "const" | "enum" => 4,
        keyword if APPLICATORS.contains(&keyword) => 4,
        _ => 1,
    });
    entries.into_iter().map(|(_, entry)| entry).collect()
}

/// Adds a keyword. If the schema has one of that name already, both hold.
fn add(schema: &mut Map<String, Value>, (keyword, value): (String, Value)) {
    if !schema.contains_key(&keyword) {
        schema.insert(keyword, value);
    } else if let Value::Array(all) = schema.entry("allOf").or_insert_with(|| json!([])) {
        all.push(json!({ keyword: value }));
    }
}

fn combines(schema: &Map<String, Value>) -> bool {
    let has = |keywords: &[&str]| keywords.iter().any(|&keyword| schema.contains_key(keyword));
    let structure = has(&["properties", "required", "additionalProperties", "minProperties", "items", "prefixItems"]);
    let single = ["$ref", "anyOf", "oneOf", "const", "enum"].into_iter().filter(|&keyword| has(&[keyword])).count();
    let all = schema.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
    usize::from(structure) + single + all > 1 || has(&["patternProperties"])
}

/// Whether a schema says nothing of other properties, and can be satisfied with those that it lists.
fn lists_all_properties(schema: &Map<String, Value>) -> bool {
    let Some(listed) = schema.get("properties").and_then(Value::as_object) else { return false };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    !schema.contains_key("additionalProperties")
        && listed.len() as u64 >= schema.get("minProperties").and_then(Value::as_u64).unwrap_or(0).max(1)
        && required.all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
}

//! Vets the keywords that only the solver can enforce, and says some of them in terms of the others.

use serde_json::{Map, Value, json};

use super::references::{escape, is_schema};
use super::{KeywordSite, Mode, Sanitizer};
use crate::Problem;

pub(super) const KEYWORDS: [&str; 13] = [
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "not",
    "oneOf",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

/// Keywords by which it depends on the value what counts as evaluated.
const CONDITIONAL: [&str; 6] = ["anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"];

/// Schemas that apply to one value and are searched for what they evaluate.
const MAX_EVALUATORS: usize = 256;

/// What stands for a keyword downstream, if anything. An error is why it is at fault.
type Vetted = Result<Option<(String, Value)>, String>;

impl Sanitizer<'_> {
    /// Whether a keyword may make a value fail a subschema. Asking notes that there is one.
    pub(super) fn negates(&mut self) -> bool {
        self.found.has_logic = true;
        self.mode != Mode::Exact { negates: false }
    }

    pub(super) fn logic(
        &mut self,
        site: &KeywordSite,
        value: &Value,
        siblings: &Map<String, Value>,
    ) -> Result<Vetted, Problem> {
        let (keyword, pointer) = (site.keyword.as_str(), format!("{}/{}", site.pointer, site.keyword));
        let count_of = |keyword| siblings.get(keyword).and_then(Value::as_f64);
        let allows_all = value == true || *value == json!({});
        let has_branch = siblings.contains_key("then") || siblings.contains_key("else");
        let entry = match keyword {
            "uniqueItems" if !value.is_boolean() => return Ok(Err("it must be true or false".into())),
            "uniqueItems" if value == false || count_of("maxItems").is_some_and(|most| most < 2.0) => None,
            "uniqueItems" => Some((keyword.into(), value.clone())),
            "dependencies" | "dependentRequired" | "dependentSchemas" => return self.dependencies(value, &pointer),
            "if" | "then" | "else" if !has_branch || !siblings.contains_key("if") => None,
            _ if !is_schema(value) => return Ok(Err("it must be a schema".into())),
            "not" if allows_all => return Ok(Ok(Some(("allOf".into(), json!([false]))))),
            "not" | "if" if !self.negates() => None,
            "propertyNames" if allows_all || *value == json!({ "type": "string" }) => None,
            "unevaluatedItems" | "unevaluatedProperties" if allows_all => None,
            "unevaluatedItems" | "unevaluatedProperties" => match self.evaluated(keyword, siblings) {
                Ok(Some((mut schema, rest))) => {
                    schema[rest] = self.schema(value, &pointer)?;
                    Some(("allOf".into(), json!([schema])))
                }
                Ok(None) => None,
                Err(reason) => return Ok(Err(reason)),
            },
            "contains" if siblings.contains_key("maxContains") || count_of("minContains") > Some(1.0) => {
                return Ok(Err("`maxContains`, and a `minContains` above 1, are not supported".into()));
            }
            "contains" if count_of("minContains") == Some(0.0) => None,
            _ => Some((keyword.into(), self.schema(value, &pointer)?)),
        };
        // Without their `if`, these are taken out again.
        self.found.has_logic |= entry.is_some() && !["then", "else"].contains(&keyword);
        Ok(Ok(entry))
    }

    fn dependencies(&mut self, value: &Value, pointer: &str) -> Result<Vetted, Problem> {
        let Value::Object(dependencies) = value else { return Ok(Err("it must be an object".into())) };
        let mut conditions = Vec::new();
        for (name, dependency) in dependencies {
            let then = match dependency {
                Value::Array(names) if names.iter().all(Value::is_string) => json!({ "required": names }),
                // As in draft 3.
                Value::String(other) => json!({ "required": [other] }),
                _ if is_schema(dependency) => self.schema(dependency, &format!("{pointer}/{}", escape(name)))?,
                _ => return Ok(Err(format!("`{name}` must be a schema or an array of strings"))),
            };
            conditions.push(json!({ "if": { "type": "object", "required": [name] }, "then": then }));
        }
        self.found.has_logic |= !conditions.is_empty();
        Ok(Ok((!conditions.is_empty()).then(|| ("allOf".into(), conditions.into()))))
    }

    /// A schema that names the members or items which `schema` evaluates, and its keyword for the rest. `None` if
    /// that is all of them.
    fn evaluated(&self, keyword: &str, schema: &Map<String, Value>) -> Result<Option<(Value, &'static str)>, String> {
        let is_items = keyword == "unevaluatedItems";
        let rest = if is_items { "items" } else { "additionalProperties" };
        let (mut evaluated, mut prefix, mut parts, mut next) = (json!({}), 0, vec![schema], 0);
        while let Some(&part) = parts.get(next) {
            if part.get(rest).is_some_and(is_schema) || next > 0 && part.contains_key(keyword) {
                return Ok(None);
            }
            next += 1;
            let is_tuple = is_items && part.contains_key("items");
            if is_tuple || parts.len() > MAX_EVALUATORS || CONDITIONAL.iter().any(|&other| part.contains_key(other)) {
                return Err("it is supported only beside `allOf` and `$ref`".into());
            }
            prefix = prefix.max(part.get("prefixItems").and_then(Value::as_array).map_or(0, Vec::len));
            for named in ["properties", "patternProperties"].into_iter().filter(|_| !is_items) {
                for name in part.get(named).and_then(Value::as_object).into_iter().flat_map(Map::keys) {
                    evaluated[named][name] = true.into();
                }
            }
            let target = part.get("$ref").map(|reference| self.references.resolve(reference)).transpose()?;
            let all = part.get("allOf").and_then(Value::as_array).into_iter().flatten();
            parts.extend(target.map(|(_, target)| target).into_iter().chain(all).filter_map(Value::as_object));
        }
        if is_items {
            evaluated["prefixItems"] = vec![true; prefix].into();
        }
        Ok(Some((evaluated, rest)))
    }
}

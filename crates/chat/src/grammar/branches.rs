//! A schema as a union of plain schemas, without `$ref`, `anyOf` or `allOf` at their top, but for an `allOf` of patterns.

use serde_json::{Map, Value};

use crate::schema;

const MAX_BRANCHES: usize = 256;
pub(super) const ANNOTATIONS: [&str; 5] = ["description", "title", "default", "examples", "$comment"];

/// A keyword that stands in the way.
pub(super) type Unsupported = String;

/// Unless `strict`, a branch may admit more than the schema does.
pub(super) fn branches(root: &Value, schema: &Value, strict: bool) -> Result<Vec<Value>, Unsupported> {
    let (mut plain, mut open, mut steps) = (Vec::new(), vec![schema.clone()], 0);
    while let Some(schema) = open.pop() {
        let mut siblings = match schema {
            Value::Bool(false) => continue,
            Value::Object(keywords) => keywords,
            _ => Map::new(),
        };
        let has_patterns =
            siblings.get("allOf").and_then(Value::as_array).is_some_and(|all| all.iter().all(is_pattern));
        let mut applicators = ["$ref", "anyOf", "oneOf"].into_iter().chain((!has_patterns).then_some("allOf"));
        let Some((keyword, value)) = applicators.find_map(|keyword| siblings.shift_remove_entry(keyword)) else {
            plain.push(siblings.into());
            continue;
        };
        let listed = value.as_array().map_or(&[][..], Vec::as_slice);
        let parts = match keyword.as_str() {
            "$ref" => schema::target(root, &value).map(std::slice::from_ref),
            "oneOf" => Some(listed).filter(|_| !strict),
            "allOf" => Some(listed).filter(|parts| parts.len() == 1),
            _ => Some(listed),
        };
        steps += parts.map_or(1, <[_]>::len);
        match parts.filter(|_| steps <= MAX_BRANCHES) {
            Some(parts) => {
                for part in parts.iter().rev().filter(|&part| part != false) {
                    open.push(merge(siblings.clone(), part, strict)?);
                }
            }
            None if strict => return Err(keyword),
            None => open.push(siblings.into()),
        }
    }
    Ok(plain)
}

fn is_pattern(schema: &Value) -> bool {
    schema.as_object().is_some_and(|keywords| keywords.len() == 1) && schema["pattern"].is_string()
}

fn merge(mut keywords: Map<String, Value>, part: &Value, strict: bool) -> Result<Value, Unsupported> {
    for (keyword, value) in part.as_object().into_iter().flatten() {
        let replaced = keywords.insert(keyword.clone(), value.clone());
        if strict && replaced.is_some_and(|other| other != *value) && !ANNOTATIONS.contains(&keyword.as_str()) {
            return Err(keyword.clone());
        }
    }
    Ok(keywords.into())
}

//! `GET /openapi.json`: every route with its rights and the main fields of its body, as OpenAPI 3.1.

mod bodies;
mod operations;

use axum::Json;
use serde_json::{Value, json};

use self::operations::OPERATIONS;

/// A field of a body: its name, followed by `!` if it is required; its types, with `|` between them; and its meaning.
type Field = (&'static str, &'static str, &'static str);

/// One method of one route.
struct Operation {
    /// Such as `GET /v1/models/{id}`.
    route: &'static str,
    summary: &'static str,
    body: &'static [&'static [Field]],
    /// The types of content that it may answer with.
    answers: &'static [&'static str],
    rights: Rights,
}

enum Rights {
    None,
    AnyKey,
    Admin,
}

pub async fn document() -> Json<Value> {
    let mut paths = json!({});
    for (tag, operations) in OPERATIONS {
        for operation in *operations {
            let (method, path) = operation.route.split_once(' ').unwrap_or_default();
            paths[path][method.to_lowercase()] = operation.describe(tag);
        }
    }
    let description = "A missing or doubled `/v1` works. Without keys, admin routes answer only on loopback. Each \
        dialect takes the further fields of its own API, and ignores unknown ones.";
    Json(json!({
        "openapi": "3.1.0",
        "info": {"title": "Dalsegno", "version": env!("CARGO_PKG_VERSION"), "description": description},
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}, {}],
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "responses": {"Error": {
                "description": "A refusal or a failure: `error` has `message`, `code` and `param`, or for Ollama is text.",
                "content": {"application/json": {"schema": object(&[&[("error!", "object|string", "The cause.")]])}},
            }},
        },
    }))
}

impl Operation {
    fn describe(&self, tag: &str) -> Value {
        let words = self.route.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
        let mut operation = json!({
            "tags": [tag],
            "summary": self.summary,
            "operationId": Vec::from_iter(words).join("_").to_lowercase(),
            "responses": {"default": {"$ref": "#/components/responses/Error"}},
        });
        if !self.answers.is_empty() {
            let content: Value = self.answers.iter().map(|&kind| (kind, json!({}))).collect();
            operation["responses"]["200"] = json!({"description": "Success.", "content": content});
        }
        if let Some((name, _)) = self.route.split_once('{').and_then(|(_, rest)| rest.split_once('}')) {
            operation["parameters"] =
                json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
        if !self.body.is_empty() {
            let content = json!({"application/json": {"schema": object(self.body)}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        match self.rights {
            Rights::None => operation["security"] = json!([]),
            Rights::AnyKey => {}
            Rights::Admin => operation["description"] = "An admin route.".into(),
        }
        operation
    }
}

fn object(groups: &[&[Field]]) -> Value {
    let fields = || groups.iter().copied().flatten();
    let property = |&(name, types, meaning): &Field| {
        (name.trim_end_matches('!'), json!({"type": Value::from_iter(types.split('|')), "description": meaning}))
    };
    json!({
        "type": "object",
        "properties": fields().map(property).collect::<Value>(),
        "required": fields().filter_map(|(name, ..)| name.strip_suffix('!')).collect::<Value>(),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A router lists its paths only in its `Debug` form, where they are the quoted texts that start with a slash.
    #[test]
    fn the_document_names_every_route_and_no_other() {
        let router = format!("{:?}", crate::routes::api()).replace("{*", "{");
        let served = router.split('"').skip(1).step_by(2).filter(|text| text.len() > 1 && text.starts_with('/'));
        let served: BTreeSet<_> = served.filter(|path| !path.contains("__private__axum")).collect();
        let operations = OPERATIONS.iter().flat_map(|(_, operations)| *operations);
        let named: BTreeSet<_> =
            operations.map(|it| it.route.split_once(' ').unwrap().1.trim_start_matches("/v1")).collect();
        let strays: Vec<_> = served.symmetric_difference(&named).collect();
        assert!(strays.is_empty(), "openapi/operations.rs and the router differ in {strays:?}");
    }
}

//! `GET /openapi.json`: every route with its rights and the schema of its body, as OpenAPI 3.1.

mod operations;
mod schema;

use axum::Json;
use serde_json::{Value, json};

use self::operations::OPERATIONS;
use self::schema::Schemas;

/// One method of one route.
struct Operation {
    /// Such as `GET /v1/models/{id}`.
    route: &'static str,
    summary: &'static str,
    /// Adds the schemas of its body, and gives the one to refer to.
    body: Option<fn(&mut Schemas) -> Value>,
    /// The same for the messages that a client sends, if it opens a WebSocket.
    message: Option<fn(&mut Schemas) -> Value>,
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
    let (mut paths, mut schemas) = (json!({}), Schemas::default());
    for (tag, operations) in OPERATIONS {
        for operation in *operations {
            let (method, path) = operation.route.split_once(' ').unwrap_or_default();
            paths[path][method.to_lowercase()] = operation.describe(tag, &mut schemas);
        }
    }
    let description = "A missing or doubled `/v1` works. Without keys, admin routes answer only on loopback. In a \
        body, `null` is the same as leaving a field out, and unknown fields are ignored.";
    let error =
        json!({"type": "object", "properties": {"error": {"type": ["object", "string"]}}, "required": ["error"]});
    Json(json!({
        "openapi": "3.1.0",
        "info": {"title": "Dalsegno", "version": env!("CARGO_PKG_VERSION"), "description": description},
        "paths": paths,
        "security": [{"bearer": []}, {"header": []}, {}],
        "components": {
            "schemas": schemas.finish(),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "responses": {"Error": {
                "description": "A refusal or a failure: `error` has `message`, `code` and `param`, or for Ollama is text.",
                "content": {"application/json": {"schema": error}},
            }},
        },
    }))
}

impl Operation {
    fn describe(&self, tag: &str, schemas: &mut Schemas) -> Value {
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
        if let Some(body) = self.body {
            let content = json!({"application/json": {"schema": body(schemas)}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        if let Some(message) = self.message {
            let description = "A WebSocket. `x-client-message` describes what the client sends on it.";
            operation["responses"]["101"] = json!({"description": description});
            operation["x-client-message"] = message(schemas);
        }
        match self.rights {
            Rights::None => operation["security"] = json!([]),
            Rights::AnyKey => {}
            Rights::Admin => operation["description"] = "An admin route.".into(),
        }
        operation
    }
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

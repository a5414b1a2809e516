//! Reads what a reply has to look like: OpenAI's `response_format`, and the fields of vLLM and llama.cpp.
//!
//! A request gives at most one format, and a field that asks for one is never ignored.

use dalsegno_runtime::Format;
use serde_json::Value;

use crate::error::ApiError;
use crate::json::Field;

type Reader = fn(&Field) -> Result<Option<Format>, ApiError>;

/// Fields of the body. `guided_*` are vLLM's older names, and the last two are llama.cpp's.
const FIELDS: [(&str, Reader); 7] = [
    ("response_format", response_format),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", lark),
    ("json_schema", schema),
    ("grammar", lark),
];

/// Fields of vLLM's `structured_outputs`.
const STRUCTURED_OUTPUTS: [(&str, Reader); 6] = [
    ("json", schema),
    ("json_object", |field| Ok(field.flag()?.then_some(Format::JsonObject))),
    ("regex", regex),
    ("choice", choice),
    ("grammar", lark),
    ("structural_tag", |field| Err(field.unsupported("write the tags as a Lark `grammar`"))),
];

/// The format that a chat or text completion asks for.
pub fn read(body: &Field) -> Result<Option<Format>, ApiError> {
    let mut found: Option<(Field, Format)> = None;
    for (parent, readers) in [(body, &FIELDS[..]), (&body.get("structured_outputs")?, &STRUCTURED_OUTPUTS)] {
        for (name, reader) in readers {
            let field = parent.get(name)?;
            let Some(format) = (if field.is_absent() { None } else { reader(&field)? }) else { continue };
            if let Some((first, _)) = found {
                return Err(field.invalid(format_args!("cannot be given together with `{}`", first.path())));
            }
            found = Some((field, format));
        }
    }
    Ok(found.map(|(_, format)| format))
}

/// Also the `text.format` of Responses, which has its schema beside its type.
pub fn response_format(field: &Field) -> Result<Option<Format>, ApiError> {
    let kind = field.get("type")?;
    match kind.required_string()? {
        "text" => Ok(None),
        // llama.cpp takes a schema here.
        "json_object" => Ok(schema(&field.get("schema")?)?.or(Some(Format::JsonObject))),
        "json_schema" => {
            let wrapped = field.get("json_schema")?.get("schema")?;
            let given = schema(&wrapped)?.or(schema(&field.get("schema")?)?);
            let flat = field.path() == "text.format";
            let place = if flat { field.get("schema")? } else { wrapped };
            given.map(Some).ok_or_else(|| place.missing())
        }
        _ => Err(kind.invalid("must be `text`, `json_object` or `json_schema`")),
    }
}

/// A JSON Schema, which may also come as JSON text.
fn schema(field: &Field) -> Result<Option<Format>, ApiError> {
    let schema = match field.value() {
        Value::Null => return Ok(None),
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| field.invalid(format_args!("is not valid JSON: {error}")))?
        }
        schema => schema.clone(),
    };
    match schema {
        Value::Object(_) | Value::Bool(_) => Ok(Some(Format::JsonSchema(schema))),
        _ => Err(field.expected("a JSON Schema, which is an object")),
    }
}

fn regex(field: &Field) -> Result<Option<Format>, ApiError> {
    Ok(Some(Format::Regex(field.required_string()?.into())))
}

fn choice(field: &Field) -> Result<Option<Format>, ApiError> {
    let choices: Vec<_> =
        field.items()?.map(|item| item.required_string().map(String::from)).collect::<Result<_, _>>()?;
    if choices.is_empty() {
        Err(field.invalid("must hold at least one string"))
    } else {
        Ok(Some(Format::Choice(choices)))
    }
}

fn lark(field: &Field) -> Result<Option<Format>, ApiError> {
    let text = field.required_string()?;
    let is_gbnf_root = |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root");
    if text.lines().any(is_gbnf_root) {
        return Err(field.unsupported("it is GBNF; write it in Lark, with `start:` for `root ::=`"));
    }
    // llama.cpp's clients send an empty string for no grammar.
    Ok((!text.trim().is_empty()).then(|| Format::Lark(text.into())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_server_s_spelling_of_a_format_is_understood() {
        let given = json!({"type": "integer"});
        let schema = Some(Format::JsonSchema(given.clone()));
        let (regex, lark) = (Some(Format::Regex("a+".into())), Some(Format::Lark("start: \"a\"".into())));
        let choice = Some(Format::Choice(vec!["a".into(), "b".into()]));
        let cases = [
            (json!({"response_format": {"type": "text"}, "grammar": "", "guided_json": null}), &None),
            (json!({"response_format": {"type": "json_object"}}), &Some(Format::JsonObject)),
            (json!({"structured_outputs": {"json_object": true}}), &Some(Format::JsonObject)),
            (json!({"response_format": {"type": "json_schema", "json_schema": {"schema": given}}}), &schema),
            (json!({"response_format": {"type": "json_object", "schema": given}}), &schema),
            (json!({"json_schema": given}), &schema),
            (json!({"guided_json": given.to_string()}), &schema),
            (json!({"structured_outputs": {"json": given}, "response_format": {"type": "text"}}), &schema),
            (json!({"structured_outputs": {"regex": "a+"}}), &regex),
            (json!({"guided_regex": "a+"}), &regex),
            (json!({"structured_outputs": {"choice": ["a", "b"]}}), &choice),
            (json!({"guided_choice": ["a", "b"]}), &choice),
            (json!({"structured_outputs": {"grammar": "start: \"a\""}}), &lark),
            (json!({"grammar": "start: \"a\""}), &lark),
        ];
        for (body, format) in cases {
            assert_eq!(read(&Field::root(&body)).ok().as_ref(), Some(format), "{body}");
        }
    }

    #[test]
    fn a_format_that_cannot_be_read_is_refused_by_field() {
        let cases = [
            (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
            (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema.schema"),
            (json!({"guided_json": "{"}), "guided_json"),
            (json!({"json_schema": [1]}), "json_schema"),
            (json!({"guided_choice": []}), "guided_choice"),
            (json!({"structured_outputs": {"choice": ["a", 1]}}), "structured_outputs.choice[1]"),
            (json!({"structured_outputs": {"structural_tag": "{}"}}), "structured_outputs.structural_tag"),
            (json!({"grammar": "root ::= \"a\""}), "grammar"),
            (json!({"guided_regex": "a", "structured_outputs": {"regex": "b"}}), "structured_outputs.regex"),
        ];
        for (body, param) in cases {
            assert_eq!(read(&Field::root(&body)).unwrap_err().param.as_deref(), Some(param));
        }
    }
}

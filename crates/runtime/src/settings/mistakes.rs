//! Puts what the parser and serde say of a mistake into the file's own terms. No line is quoted: it may hold a key.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Profile;

/// How serde begins to say what it expected, and what to write then.
const EXPECTATIONS: [(&[&str], &str); 8] = [
    (&["a boolean"], "true or false, without quotes"),
    (&["u16"], "a whole number from 0 to 65535, without quotes"),
    (&["u32", "u64", "usize"], "a whole number from 0, without quotes"),
    (&["f64"], "a number without quotes, as in 0.7"),
    (&["a string", "path string"], "a string in quotes"),
    (&["a sequence"], "a list in brackets"),
    (&["a map", "struct"], "a table of keys and values"),
    (&[""], "another kind of value"),
];

pub(super) struct Mistake {
    pub line: usize,
    pub problem: String,
}

/// A value in JSON that its key does not take.
#[derive(Debug, thiserror::Error)]
#[error("`{key}`: {problem}")]
pub struct InvalidSetting {
    /// With the tables that it is in, as in `defaults.top_p`.
    pub key: String,
    /// What to write instead.
    pub problem: String,
}

/// Reads settings that came as JSON, in which null is a key left out.
pub fn read_value<T: DeserializeOwned>(mut value: Value) -> Result<T, InvalidSetting> {
    value.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
    serde_path_to_error::deserialize(value)
        .map_err(|error| InvalidSetting { key: error.path().to_string(), problem: reword(&error.inner().to_string()) })
}

pub(super) fn read_toml<T: DeserializeOwned>(text: &str) -> Result<T, Mistake> {
    let mistake = |error: &toml::de::Error, explain: &dyn Fn(&str, &str) -> String| {
        let start = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
        let line = text[..start].matches('\n').count();
        Mistake { line: line + 1, problem: explain(error.message(), text.lines().nth(line).unwrap_or("").trim()) }
    };
    let document = toml::Deserializer::parse(text).map_err(|error| mistake(&error, &explain_syntax))?;
    serde_path_to_error::deserialize(document)
        .map_err(|error| mistake(error.inner(), &|message, line| explain(&error.path().to_string(), message, line)))
}

fn explain_syntax(message: &str, line: &str) -> String {
    let (key, value) = line.split_once('=').map_or((line, ""), |(key, value)| (key, value.trim()));
    let is_bare = |text: &str| !text.contains(['"', '\'']);
    let advice = if line.contains(['“', '”', '‘', '’']) {
        "; write straight quotes, not curly ones"
    } else if line.contains('\u{a0}') {
        "; the line has a no-break space, so type its spaces again"
    } else if key.contains([':', '/']) && is_bare(key) && (line.starts_with('[') || !value.is_empty()) {
        "; a name with a colon or a slash needs quotes, as in \"llama3.2:latest\""
    } else if value.starts_with(|it: char| it.is_ascii_digit()) && value.contains(char::is_alphabetic) && is_bare(value)
    {
        "; a value with a unit needs quotes, as in \"5m\", \"32k\" or \"8G\""
    } else {
        ""
    };
    format!("{message}{advice}")
}

/// `path` leads to the value at fault, and `line` may show one of the usual slips.
fn explain(path: &str, message: &str, line: &str) -> String {
    let (is_header, is_unknown) = (line.starts_with('['), message.starts_with("unknown field"));
    match path.split('.').next().unwrap_or(path) {
        "models" if is_header => "`models` is a list; the nearest table is `model`, as in [model.NAME]".into(),
        "model" if path == "model" => {
            "`model` holds tables; the nearest key is `models`, as in models = [\"NAME\"]".into()
        }
        table @ ("model" | "profile" | "adapter") if is_header && is_unknown => {
            format!("{}; a name with a dot needs quotes, as in [{table}.\"NAME-1.7B\"]", reword(message))
        }
        _ if is_unknown => reword(message),
        _ => format!("`{path}`: {}", reword(message)),
    }
}

fn reword(message: &str) -> String {
    let is_mistyped =
        ["invalid type", "invalid value", "invalid length"].iter().any(|start| message.starts_with(start));
    if let Some((_, expected)) = message.rsplit_once(", expected ").filter(|_| is_mistyped) {
        let found = EXPECTATIONS.iter().find(|(starts, _)| starts.iter().any(|start| expected.starts_with(start)));
        return format!("write {}", found.map_or("", |(_, words)| words));
    }
    let mut quoted = message.split('`').skip(1).step_by(2);
    match (message.split(" `").next(), quoted.next()) {
        (Some("unknown field"), Some(key)) if message.contains("`defaults`") && is_in_profile(key) => {
            format!("there is no key `{key}` here; the nearest is `defaults.{key}`")
        }
        (Some("unknown field"), Some(key)) => {
            format!("there is no key `{key}` here; the nearest is `{}`", nearest(key, quoted))
        }
        (Some("missing field"), Some(key)) => format!("it needs the key `{key}`"),
        (Some("duplicate field"), Some(key)) => format!("`{key}` is there twice, spelled with `_` and with `-`"),
        _ => message.into(),
    }
}

fn is_in_profile(key: &str) -> bool {
    serde_json::json!(Profile::default()).get(key.replace('-', "_")).is_some()
}

fn nearest<'a>(unknown: &str, keys: impl Iterator<Item = &'a str>) -> &'a str {
    let spelled = unknown[..unknown.floor_char_boundary(64)].to_lowercase().replace('-', "_");
    let spelled = Profile::key_of(&spelled);
    let likeness = |key: &str| strsim::normalized_damerau_levenshtein(spelled, key) + strsim::jaro(spelled, key);
    keys.filter(|key| !key.contains('-')).max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

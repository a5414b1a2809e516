//! Where MiniJinja and Python's Jinja differ in ways that chat templates show.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback as pycompat;

/// How deep a value may be nested for a template to print it.
pub(super) const MAX_DEPTH: usize = 256;

pub(super) fn install(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_formatter(|out, state, value| Ok(out.write_str(&text(state, value)?)?));
    environment.add_filter("string", text);
    environment.set_unknown_method_callback(method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
}

/// The methods that `pycompat` lacks, and then its own.
fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let not_found = || Error::new(ErrorKind::InvalidOperation, "index() did not find its argument");
    let Some(text) = value.as_str() else {
        if name == "index" && value.kind() == ValueKind::Seq {
            let (wanted,): (&Value,) = from_args(args)?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            return value.try_iter()?.position(|item| item == *wanted).map(Value::from).ok_or_else(not_found);
        }
        return match name {
            "copy" => Ok(value.clone()),
            _ => pycompat(state, value, name, args),
        };
    };
    let argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    let list = |parts: Vec<&str>| Value::from(parts.into_iter().map(Value::from).collect::<Vec<_>>());
    let result = match name {
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "index" => text[..text.find(argument()?).ok_or_else(not_found)?].chars().count().into(),
        "partition" | "rpartition" => {
            let separator = argument()?;
            let (halves, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            list(halves.map_or(whole, |(before, after)| [before, separator, after]).to_vec())
        }
        "split" => {
            let (separator, limit) = split_arguments(args)?;
            return pycompat(state, value, name, &[separator.into(), limit.into()]);
        }
        "rsplit" => {
            let (separator, limit) = split_arguments(args)?;
            let separator = separator.ok_or(ErrorKind::MissingArgument)?;
            let count = limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
            state.consume_fuel(text.rsplitn(count, separator).count() as u64)?;
            let mut parts: Vec<_> = text.rsplitn(count, separator).collect();
            parts.reverse();
            list(parts)
        }
        _ => return pycompat(state, value, name, args),
    };
    state.consume_fuel(text.len() as u64 / 64)?;
    Ok(result)
}

fn split_arguments(args: &[Value]) -> Result<(Option<&str>, Option<i64>), Error> {
    let (separator, limit, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    Ok((separator, limit.or(named.get("maxsplit")?)))
}

/// Python's `str`.
fn text(state: &State, value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(state, value, 0),
        _ => Ok(value.to_string()),
    }
}

/// Python's `repr`, by which some templates print a tool's schema or arguments.
fn repr(state: &State, value: &Value, depth: usize) -> Result<String, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply to print"));
    }
    let inner = |item: &Value| repr(state, item, depth + 1);
    let items = |show: &dyn Fn(&Value) -> Result<String, Error>| {
        value.try_iter()?.map(|item| show(&item)).collect::<Result<Vec<_>, _>>().map(|items| items.join(", "))
    };
    let escape = |c: char| match u32::from(c) {
        0xa0 => r"\xa0".to_owned(),
        code if !c.is_ascii() && c.is_whitespace() => format!(r"\u{code:04x}"),
        _ => c.to_string(),
    };
    let text = match value.kind() {
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?),
        ValueKind::String => format!("{value:?}").chars().map(escape).collect(),
        ValueKind::Seq if value.is_tuple() => {
            format!("({}{})", items(&inner)?, if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq => format!("[{}]", items(&inner)?),
        ValueKind::Map => format!("{{{}}}", items(&|key| Ok(inner(key)? + ": " + &inner(&value.get_item(key)?)?))?),
        _ => value.to_string(),
    };
    state.consume_fuel(1 + text.len() as u64 / 64)?;
    Ok(text)
}

pub(super) fn value(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Null => Value::from(()),
        serde_json::Value::Bool(flag) => Value::from(*flag),
        serde_json::Value::Number(number) => match number.as_i128() {
            Some(integer) => i64::try_from(integer).map_or(Value::from(integer), Value::from),
            None => Value::from(number.as_f64()),
        },
        serde_json::Value::String(text) => Value::from(text.as_str()),
        serde_json::Value::Array(items) => Value::from(items.iter().map(value).collect::<Vec<_>>()),
        serde_json::Value::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, item)| (key.as_str(), value(item))))
        }
    }
}

/// Python's `repr`. Rust picks the same digits and turns to an exponent at the same sizes, but writes it shorter.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

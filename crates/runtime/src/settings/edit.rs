//! Changes single keys in the text of a TOML file, and leaves every other byte as it is.
//!
//! `toml_edit` says where things are, and writes keys and values. It does not write the whole file, since it would
//! change line ends and gather dotted keys that stand apart.

use std::ops::Range;

use serde::Serialize;
use serde_json::{Value as Json, json};
use toml_edit::{Document, InlineTable, Item, Key, RawString, Table, Value};

/// The text of settings while it is changed. It starts as valid TOML, and stays so.
pub struct SettingsDraft {
    text: String,
    line_end: &'static str,
    /// A key that could not be set, since it is a table in the file.
    clash: Option<String>,
}

/// Bytes to replace, and with what.
type Splice = (Range<usize>, String);

impl SettingsDraft {
    pub(super) fn new(text: &str) -> Self {
        Self { text: text.into(), line_end: if text.contains("\r\n") { "\r\n" } else { "\n" }, clash: None }
    }

    pub(super) fn into_text(self) -> Result<String, String> {
        self.clash
            .map_or(Ok(self.text), |key| Err(format!("`{key}` is a table there; put the names with dots in quotes")))
    }

    /// Sets the keys at and below `path` in which `new` differs from `old`. Null, false and an empty list are left out.
    pub fn update(&mut self, path: &[&str], old: &impl Serialize, new: &impl Serialize) {
        self.update_json(path, &json!(old), &json!(new));
    }

    fn update_json(&mut self, path: &[&str], old: &Json, new: &Json) {
        match new {
            Json::Object(keys) => {
                keys.iter().for_each(|(key, new)| self.update_json(&[path, &[key.as_str()]].concat(), &old[key], new));
            }
            _ if old == new => {}
            Json::Null | Json::Bool(false) => self.remove(path),
            Json::Array(items) if items.is_empty() => self.remove(path),
            _ => self.set(path, new),
        }
    }

    /// Gives a key a value. An empty object makes a table.
    pub fn set(&mut self, path: &[&str], value: &Json) {
        self.edit(path, Some(value));
    }

    /// Makes an empty table, unless there is one.
    pub fn ensure_table(&mut self, path: &[&str]) {
        let Ok(document) = Document::parse(self.text.clone()) else { return };
        if path.iter().try_fold(document.as_item(), |item, key| item.get(key)).is_none() {
            self.set(path, &json!({}));
        }
    }

    /// Removes a key, or a table with all that it holds. Comments on lines of their own stay.
    pub fn remove(&mut self, path: &[&str]) {
        self.edit(path, None);
    }

    /// Removes those strings at a key, alone or in a list, that are `unwanted`.
    pub fn remove_strings(&mut self, key: &str, unwanted: impl Fn(&str) -> bool) {
        let is_unwanted = |value: &&Value| value.as_str().is_some_and(&unwanted);
        while let Ok(document) = Document::parse(self.text.clone()) {
            let Some(value) = document.get(key).and_then(Item::as_value) else { return };
            if is_unwanted(&value) {
                return self.remove(&[key]);
            }
            let Some(ranges) = value.as_array().and_then(|list| self.item_ranges(list.iter().find(is_unwanted)?))
            else {
                return;
            };
            self.apply(ranges.into_iter().map(|range| (range, String::new())).collect());
        }
    }

    /// An item of a list with its comma, or its whole line if it has one to itself.
    fn item_ranges(&self, item: &Value) -> Option<Vec<Range<usize>>> {
        let Range { start, end } = item.span()?;
        let comma = item.decor().suffix().and_then(RawString::span).map_or(end, |suffix| suffix.end);
        let (has_comma, line) = (self.text[comma..].starts_with(','), self.whole_lines(start..end));
        let is_comma_near = has_comma && comma < line.end;
        let before = &self.text[line.start..start];
        let after = self.text[if is_comma_near { comma + 1 } else { end }..line.end].trim_start_matches([' ', '\t']);
        let own = if before.trim().is_empty() && after.starts_with(['#', '\r', '\n']) {
            line
        } else if has_comma {
            start..line.end - after.len()
        } else {
            line.start + before.trim_end_matches([' ', '\t', ',']).len()..end
        };
        Some([own].into_iter().chain((has_comma && !is_comma_near).then_some(comma..comma + 1)).collect())
    }

    fn edit(&mut self, path: &[&str], value: Option<&Json>) {
        let Ok(document) = Document::parse(self.text.clone()) else { return };
        let path = spelling(document.as_item(), path);
        // The table that has a header or is the root, and how much of the path leads to it.
        let (mut table, mut section, mut depth) = (document.as_table(), (document.as_table(), 0), 0);
        while let Some(inner) = table.get(&path[depth]).and_then(Item::as_table).filter(|_| depth + 1 < path.len()) {
            (table, depth) = (inner, depth + 1);
            section = if inner.is_dotted() { section } else { (inner, depth) };
        }
        let splices = match (table.get_key_value(&path[depth]), value) {
            (Some((_, Item::Value(outer))), _) if depth + 1 < path.len() => {
                Vec::from_iter(self.rewrite(outer, |outer| edit_inline(outer, &path[depth + 1..], value)))
            }
            (Some((_, Item::Value(old))), Some(value)) => {
                Vec::from_iter(old.span().map(|span| (span, to_toml(value).to_string())))
            }
            (Some((key, item)), None) => self.lines_of(key, item).into_iter().map(|it| (it, String::new())).collect(),
            (None, Some(value)) => vec![self.addition(table, section, &path, value)],
            (Some((_, Item::ArrayOfTables(_))), Some(value)) => {
                let path = Vec::from_iter(path.iter().map(String::as_str));
                self.remove(&path);
                return self.set(&path, value);
            }
            (Some(_), Some(_)) => return self.clash = Some(path.join(".")),
            (None, None) => Vec::new(),
        };
        self.apply(splices);
    }

    /// A new key goes after the last line of the `table` that it belongs in, or else under a new header at the end.
    fn addition(&self, table: &Table, (section, depth): (&Table, usize), path: &[String], value: &Json) -> Splice {
        let dotted = |keys: &[String]| Vec::from_iter(keys.iter().map(|key| Key::new(key).to_string())).join(".");
        let (end, is_table) = (self.text.len(), *value == json!({}));
        // A model's `defaults.KEY` is a dotted key in the model's table.
        let header = if is_table { path.len() } else { 2.min(path.len() - 1) };
        let has_place = table.is_dotted() || (depth >= header && !section.is_implicit());
        let line = |from: usize| format!("{} = {}\n", dotted(&path[from..]), to_toml(value));
        let (at, lines) = if has_place {
            let last = table.get_values().iter().filter_map(|(_, value)| value.span()).map(|span| span.end).max();
            (last.or(section.span().map(|span| span.end)).map_or(end, |at| self.next_line(at)), line(depth))
        } else {
            let header = header.max(depth);
            let gap =
                if self.text.trim().is_empty() || self.text.ends_with(&self.line_end.repeat(2)) { "" } else { "\n" };
            (
                end,
                format!("{gap}[{}]\n{}", dotted(&path[..header]), if is_table { String::new() } else { line(header) }),
            )
        };
        let unended = if at > 0 && !self.text[..at].ends_with('\n') { "\n" } else { "" };
        (at..at, format!("{unended}{lines}"))
    }

    /// The lines of a key and its value, or of a table's header and all its keys.
    fn lines_of(&self, key: &Key, item: &Item) -> Vec<Range<usize>> {
        match item {
            Item::Table(table) => self.lines_of_table(table),
            Item::ArrayOfTables(tables) => tables.iter().flat_map(|table| self.lines_of_table(table)).collect(),
            _ => Vec::from_iter(key.span().zip(item.span()).map(|(key, value)| self.whole_lines(key.start..value.end))),
        }
    }

    fn lines_of_table(&self, table: &Table) -> Vec<Range<usize>> {
        let header = table.span().filter(|_| !table.is_dotted() && !table.is_implicit());
        let keys = table.iter().filter_map(|(name, _)| table.get_key_value(name));
        let header = header.map(|span| self.whole_lines(span.start..span.start)).map(|line| {
            // The empty line that set the table apart goes with it.
            let is_apart = self.text[..line.start].ends_with(&self.line_end.repeat(2));
            line.start - if is_apart { self.line_end.len() } else { 0 }..line.end
        });
        header.into_iter().chain(keys.flat_map(|(key, item)| self.lines_of(key, item))).collect()
    }

    fn whole_lines(&self, span: Range<usize>) -> Range<usize> {
        self.text[..span.start].rfind('\n').map_or(0, |at| at + 1)..self.next_line(span.end)
    }

    fn next_line(&self, at: usize) -> usize {
        self.text[at..].find('\n').map_or(self.text.len(), |end| at + end + 1)
    }

    /// Changes an inline table, which `toml_edit` writes as it was but for the change.
    fn rewrite(&self, value: &Value, change: impl FnOnce(&mut Value)) -> Option<Splice> {
        let span = value.span()?;
        let mut value: Value = self.text[span.clone()].parse().ok()?;
        change(&mut value);
        Some((span, value.to_string()))
    }

    fn apply(&mut self, mut splices: Vec<Splice>) {
        splices.sort_by_key(|(range, _)| range.start);
        for (range, text) in splices.into_iter().rev() {
            self.text.replace_range(range, &text.replace("\r\n", "\n").replace('\n', self.line_end));
        }
    }
}

/// The path as the file spells it: a setting may have `-` for `_`, and an alias with a dot may lack its quotes.
fn spelling(root: &Item, path: &[&str]) -> Vec<String> {
    let find = |path: &[String]| path.iter().try_fold(root, |item, key| item.get(key));
    let plain = Vec::from_iter(path.iter().map(|key| key.to_string()));
    let Some((last, tables)) = plain.split_last() else { return plain };
    let other = match path {
        ["aliases", _] => Vec::from_iter(last.split('.').map(String::from)),
        [_, _, _, ..] => vec![last.replace('_', "-")],
        _ => return plain,
    };
    let other = [tables, &other].concat();
    if find(&plain).is_none() && find(&other).is_some_and(Item::is_value) { other } else { plain }
}

fn edit_inline(outer: &mut Value, path: &[String], value: Option<&Json>) {
    let (Some(table), [key, rest @ ..]) = (outer.as_inline_table_mut(), path) else { return };
    let last_suffix = table.iter().last().and_then(|(_, value)| value.decor().suffix().cloned());
    match (table.get_mut(key), value) {
        (Some(inner), _) if !rest.is_empty() => return edit_inline(inner, rest, value),
        (Some(old), Some(value)) => {
            let decor = old.decor().clone();
            *old = to_toml(value);
            return *old.decor_mut() = decor;
        }
        (Some(_), None) => drop(table.remove(key)),
        (None, Some(value)) => {
            // The space before the closing brace moves to the new last value.
            table.iter_mut().last().into_iter().for_each(|(_, last)| last.decor_mut().set_suffix(""));
            table.insert(key, to_toml(&rest.iter().rev().fold(value.clone(), |value, key| json!({key: value}))));
        }
        (None, None) => return,
    }
    if let Some(((_, last), suffix)) = table.iter_mut().last().zip(last_suffix) {
        last.decor_mut().set_suffix(suffix);
    }
}

fn to_toml(value: &Json) -> Value {
    match value {
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or_default().into(), Value::from),
        Json::Array(items) => items.iter().map(to_toml).collect(),
        Json::Object(keys) => {
            InlineTable::from_iter(keys.iter().map(|(key, value)| (key.as_str(), to_toml(value)))).into()
        }
        Json::String(_) | Json::Null => value.as_str().unwrap_or_default().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(before: &str, path: &[&str], value: Json, after: &str) {
        for line_end in ["\n", "\r\n"].into_iter().filter(|end| *end == "\n" || before.contains('\n')) {
            let mut draft = SettingsDraft::new(&before.replace('\n', line_end));
            if value.is_null() {
                draft.remove(path)
            } else {
                draft.set(path, &value)
            }
            assert_eq!(draft.into_text().unwrap(), after.replace('\n', line_end));
        }
    }

    #[test]
    fn a_value_is_replaced_where_it_stands_and_however_its_key_is_spelled() {
        let path = &["model", "a", "idle_timeout"];
        check("[ model.'a' ]\n idle-timeout='5m'  # why\n", path, json!(9), "[ model.'a' ]\n idle-timeout=9  # why\n");
        check("model = {a={ idle_timeout = 1 }} # c\n", path, json!(9), "model = {a={ idle_timeout = 9 }} # c\n");
        check("[aliases]\nllama3.2 = 'm'\n", &["aliases", "llama3.2"], json!("n"), "[aliases]\nllama3.2 = \"n\"\n");
    }

    #[test]
    fn a_new_key_joins_its_table_in_whatever_form_that_has() {
        let (pin, yes) = (&["model", "a", "pin"], || json!(true));
        check("", pin, yes(), "[model.a]\npin = true\n");
        check("# c\nport = 1", pin, yes(), "# c\nport = 1\n\n[model.a]\npin = true\n");
        check("[model.a] # c\n\n# d\n[model.b]\n", pin, yes(), "[model.a] # c\npin = true\n\n# d\n[model.b]\n");
        check("[model.a]\nx = [\n1] # c\n# d\n", pin, yes(), "[model.a]\nx = [\n1] # c\npin = true\n# d\n");
        check("model.a.x = 1\nport = 1\n", pin, yes(), "model.a.x = 1\nmodel.a.pin = true\nport = 1\n");
        check("model.b.x = 1\n[t]\n", pin, yes(), "model.b.x = 1\nmodel.a.pin = true\n[t]\n");
        check("[model]\na = { x = 1 }\n", pin, yes(), "[model]\na = { x = 1, pin = true }\n");
        check("[model.a.defaults]\nx = 1\n", pin, yes(), "[model.a.defaults]\nx = 1\n\n[model.a]\npin = true\n");
        check("[model.a]\n", &["model", "a", "defaults", "top_k"], json!(1), "[model.a]\ndefaults.top_k = 1\n");
        check("x = 1\n", &["aliases", "a:b.c"], json!("m"), "x = 1\n\n[aliases]\n\"a:b.c\" = \"m\"\n");
        check("x = 1\n", &["profile", "p"], json!({}), "x = 1\n\n[profile.p]\n");
    }

    #[test]
    fn a_removal_takes_its_own_lines_and_leaves_comments() {
        let text = "# c\n[model.a]\n# d\nx = 1 # e\ny.z = '''\n'''\n[t]\n[model.a.defaults]\nk = 1\n";
        check(text, &["model", "a"], Json::Null, "# c\n# d\n[t]\n");
        check(text, &["model", "a", "x"], Json::Null, &text.replace("x = 1 # e\n", ""));
        check("x = 1\n\n[profile.p]\n\n[t]\n", &["profile", "p"], Json::Null, "x = 1\n\n[t]\n");
        check(text, &["model", "b", "x"], Json::Null, text);
        check("aliases = { a = 'm', b = 'n' }\n", &["aliases", "b"], Json::Null, "aliases = { a = 'm' }\n");
    }

    #[test]
    fn a_list_of_tables_is_replaced_or_removed_without_what_stands_between_them() {
        let text = "[p.a]\n[[p.a.m]]\nx = 1\n# c\n[t]\ny = 2\n[[p.a.m]]\nx = 3\n";
        check(text, &["p", "a"], Json::Null, "# c\n[t]\ny = 2\n");
        check(text, &["p", "a", "m"], json!([{"x": 4}]), "[p.a]\nm = [{ x = 4 }]\n# c\n[t]\ny = 2\n");
    }

    #[test]
    fn a_string_leaves_its_list_without_the_comments_of_the_others() {
        for (before, after) in [
            ("m = [\n  # c\n  'x', # d\n  'a', # e\n  'x' # f\n]\n", "m = [\n  # c\n  'a', # e\n]\n"),
            ("m = ['x', 'a', 'x', 'x'] # c", "m = ['a'] # c"),
            ("m = [ 'x' # c\n    , 'a'\n    , 'x'\n]", "m = [ # c\n     'a'\n\n]"),
            ("m = ['x']\n", "m = []\n"),
        ] {
            let mut draft = SettingsDraft::new(before);
            draft.remove_strings("m", |text| text == "x");
            assert_eq!(draft.into_text().unwrap(), after);
        }
    }

    #[test]
    fn any_text_is_read_back_as_it_was_set() {
        for text in ["\n", "a\nb", "a\r\nb", "'''\"\"\"\n[x]\\", "\u{0}\u{7f}é"] {
            for before in ["", "\r\n"] {
                let mut draft = SettingsDraft::new(before);
                draft.set(&["aliases", text], &json!(text));
                let settings = super::super::Settings::parse(&draft.into_text().unwrap());
                assert_eq!(settings.ok().unwrap().aliases[text], text);
            }
        }
    }
}

//! The values of `format` that are enforced, as patterns. Any other is an annotation.

use std::collections::HashMap;
use std::sync::LazyLock;

pub(super) struct Format {
    /// Only valid strings match it.
    pub(super) pattern: String,
    /// All valid strings match it.
    pub(super) outline: &'static str,
    pub(super) max_length: Option<usize>,
}

/// 29 February only in leap years, and no leap seconds.
const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str =
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const HEX: &str = "[0-9a-fA-F]";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const JSON_POINTER: &str = "(?:/(?:[^/~]|~[01])*)*";

/// In a host name, by RFC 1123.
const MAX_HOSTNAME: usize = 253;

/// The versions that pydantic names, as in `uuid4`.
const UUID_VERSIONS: [&str; 7] = ["uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8"];

static FORMATS: LazyLock<HashMap<&str, Format>> = LazyLock::new(|| {
    let ipv4 = format!(r"{OCTET}(?:\.{OCTET}){{3}}");
    let domain = |inner: &str| {
        let label = format!("[a-zA-Z0-9](?:[a-zA-Z0-9-]{inner}[a-zA-Z0-9])?");
        format!(r"{label}(?:\.{label})*")
    };
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let email = format!(r"{atom}(?:\.{atom})*@(?:{}|\[{ipv4}\])", domain("*"));
    let (uri, relative) = uris();
    let known: [(&[&str], _, _); 16] = [
        (&["date"], DATE.into(), "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"),
        (&["time"], TIME.into(), "^[0-9]{2}:[0-9]{2}:[0-9]{2}"),
        (&["date-time"], format!("{DATE}T{TIME}"), "^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9]"),
        (&["duration"], duration(), "^[+-]?P[0-9T+-]"),
        (&["email", "idn-email"], email, "@"),
        (&["hostname"], domain("{0,61}"), "^[a-zA-Z0-9.-]+$"),
        (&["idn-hostname"], domain("{0,61}"), "^[^ /:@]+$"),
        (&["ipv4"], ipv4, r"^[0-9]+(?:\.[0-9]+){3}$"),
        (&["ipv6"], ipv6(), "^[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*$"),
        (&["uuid"], uuid(HEX, HEX), "^[0-9a-fA-F]{8}-[0-9a-fA-F-]{27,}$"),
        (&["uri", "iri", "url"], uri.clone(), "^[a-zA-Z][a-zA-Z0-9+.-]*:"),
        (&["uri-reference", "iri-reference"], format!("{uri}|{relative}"), "^[^ ]*$"),
        (&["uri-template"], uri_template(), ""),
        (&["json-pointer"], JSON_POINTER.into(), "^/|^$"),
        (&["relative-json-pointer"], format!("(?:0|[1-9][0-9]*)(?:#|{JSON_POINTER})"), "^[0-9]"),
        (&["regex"], regex(), ""),
    ];
    let named = known
        .into_iter()
        .flat_map(|(names, body, outline)| names.iter().map(move |&name| (name, body.clone(), outline)));
    let versions = UUID_VERSIONS.map(|name| (name, uuid(&name["uuid".len()..], "[89abAB]"), ""));
    let format = |(name, body, outline): (&'static str, String, _)| {
        let max_length = name.ends_with("hostname").then_some(MAX_HOSTNAME);
        (name, Format { pattern: format!("^(?:{body})$"), outline, max_length })
    };
    named.chain(versions).map(format).collect()
});

impl Format {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        FORMATS.get(name)
    }
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

/// By RFC 3339, which skips no unit between two others.
fn duration() -> String {
    let units = |a, b, c| format!("(?:[0-9]+{a}(?:[0-9]+{b}(?:[0-9]+{c})?)?|[0-9]+{b}(?:[0-9]+{c})?|[0-9]+{c})");
    let (date, time) = (units('Y', 'M', 'D'), units('H', 'M', 'S'));
    format!("P(?:{date}(?:T{time})?|T{time}|[0-9]+W)")
}

/// Eight groups, or up to seven around `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let up_to = |count: usize| match count {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", count - 1),
    };
    let shortened: Vec<_> = (0..=7).map(|before| format!("{}::{}", up_to(before), up_to(7 - before))).collect();
    format!("{group}(?::{group}){{7}}|{}", shortened.join("|"))
}

/// A URI and a relative reference, by RFC 3986.
fn uris() -> (String, String) {
    let character = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let (plain, segment) = (character(""), character(":@"));
    let authority = format!(r"//(?:{}*@)?(?:\[(?:{})\]|{plain}*)(?::[0-9]*)?", character(":"), ipv6());
    let path = format!("(?:/{segment}*)*");
    let ending = format!(r"(?:\?{0}*)?(?:#{0}*)?", character(":@/?"));
    let after_scheme = |first: &str| format!("(?:{authority}{path}|/(?:{segment}+{path})?|{first}+{path})?{ending}");
    (format!("[a-zA-Z][a-zA-Z0-9+.-]*:{}", after_scheme(&segment)), after_scheme(&character("@")))
}

/// By RFC 6570.
fn uri_template() -> String {
    let variable = r"[a-zA-Z0-9_]+(?:\.[a-zA-Z0-9_]+)*(?:\*|:[1-9][0-9]{0,3})?";
    format!(r"(?:[a-zA-Z0-9!#$&()*+,./:;=?@_~\[\]-]|%{HEX}{{2}}|\{{[+#./;?&]?{variable}(?:,{variable})*\}})*")
}

/// What JavaScript and Python both read as a regular expression, with groups two deep.
fn regex() -> String {
    let escape = r"\\[dDwWsSnrt.*+?()\[\]{}|^$\\/]";
    let class = format!(r"\[\^?(?:a-z|A-Z|a-f|A-F|[01]-9|[a-zA-Z0-9_ .,:;/@#%+*?!=$()]|{escape})+-?\]");
    let ordered: Vec<_> = (0..=9).map(|least| format!("{least},[{least}-9]")).collect();
    let counts = format!("[0-9]{{1,3}},?|{}|[0-9],[1-9][0-9]{{1,2}}", ordered.join("|"));
    let quantifier = format!(r"(?:(?:[*+?]|\{{(?:{counts})\}})\??)?");
    let atom = format!(r"[^\\*+?()\[\]{{}}|^$]|{escape}|{class}");
    let sequence = |atom: &str| format!(r"(?:[|^$]|\\b|(?:{atom}){quantifier})*");
    let with_groups = |inner: String| sequence(&format!(r"{atom}|\((?:\?:)?{inner}\)"));
    with_groups(with_groups(sequence(&atom)))
}

//! Sizes, counts, durations and addresses as people type them, in an option or in a file: `8G`, `32k`, `5m`.
//!
//! Each is read from its text, and a number in a file is read as its digits would be. A refusal says what to write.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// Fewer bytes than this, with no unit, were meant as something else.
const LEAST_BARE_SIZE: f64 = (1 << 20) as f64;
/// A bare number up to this was likelier meant as GiB than as MiB.
const MOST_LIKELY_GIB: f64 = 200.0;

const TIME_UNITS: [(&[&str], f64); 5] = [
    (&["s", "sec", "secs", "second", "seconds"], 1.0),
    (&["m", "min", "mins", "minute", "minutes"], 60.0),
    (&["h", "hr", "hrs", "hour", "hours"], 3600.0),
    (&["d", "day", "days"], 86_400.0),
    (&["w", "week", "weeks"], 604_800.0),
];

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

/// A whole number from 1, such as of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Count(u32);

/// A duration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Seconds(pub u32);

/// A name or an address to listen on or to call, which may bring a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// Without brackets.
    pub name: String,
    /// What followed its colon.
    pub port: Option<u16>,
}

impl Count {
    /// The number.
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl From<Seconds> for Duration {
    fn from(seconds: Seconds) -> Self {
        Self::from_secs(seconds.0.into())
    }
}

/// The number that `text` starts with, and the rest.
fn split_number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) = text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, rest.trim_start()))
}

impl FromStr for Size {
    type Err = String;

    /// Units are powers of 1024, in either case, and may end in `B` or `iB`.
    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "a size is a number with K, M, G or T, as in 512M or 8G";
        let text = text.trim().to_ascii_uppercase();
        let (number, unit) = split_number(&text).ok_or(EXPECTED)?;
        if unit.is_empty() && number > 0.0 && number < LEAST_BARE_SIZE {
            let likely = if number <= MOST_LIKELY_GIB { 'G' } else { 'M' };
            return Err(format!(
                "{number} alone would be {number} bytes; for {number} {likely}iB write \"{number}{likely}\""
            ));
        }
        let is_unit = |prefix: &&str| ["", "B", "IB"].iter().any(|suffix| unit == [prefix, *suffix].concat());
        let power = ["", "K", "M", "G", "T"].iter().position(is_unit).ok_or(EXPECTED)?;
        let bytes = number * (1u64 << (10 * power)) as f64;
        if bytes < u64::MAX as f64 {
            Ok(Self(bytes as u64))
        } else {
            Err("that is more bytes than can be counted".into())
        }
    }
}

impl FromStr for Count {
    type Err = &'static str;

    /// As contexts are quoted, `k` is 1024 and `M` is 1024 of those.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "a count is a whole number from 1, perhaps with k for 1024, as in 4096 or 32k";
        let count = match split_number(text.trim()).ok_or(EXPECTED)? {
            // `32.000` is thirty-two thousand to many.
            (number, "") if !text.contains('.') => number,
            (number, "k" | "K") => number * 1024.0,
            (number, "m" | "M") => number * 1024.0 * 1024.0,
            _ => return Err(EXPECTED),
        };
        if count >= 1.0 && count.fract() == 0.0 { Ok(Self(count as u32)) } else { Err(EXPECTED) }
    }
}

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "a duration is 0 or more seconds, or has s, m, h or d, as in 90s, 5m or 1h30m";
        let text = text.trim().to_ascii_lowercase();
        let (mut rest, mut total) = (text.as_str(), 0.0);
        loop {
            let (number, after) = split_number(rest).ok_or(EXPECTED)?;
            let (unit, after) = after.split_at(after.find(|it: char| !it.is_alphabetic()).unwrap_or(after.len()));
            let is_bare = unit.is_empty() && after.is_empty() && rest == text;
            let factor = TIME_UNITS.iter().find(|(names, _)| names.contains(&unit)).map(|&(_, factor)| factor);
            total += number * factor.or(is_bare.then_some(1.0)).ok_or(EXPECTED)?;
            rest = after.trim_start();
            if rest.is_empty() {
                return Ok(Self(total.ceil() as u32));
            }
        }
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "a host is a name or an address, perhaps with a port, as in 127.0.0.1 or localhost:8000";
        let text = text.trim().trim_start_matches("http://").trim_end_matches('/');
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if name.ends_with(']') || !name.contains(':') => {
                (name, Some(port.parse().map_err(|_| EXPECTED)?))
            }
            _ => (text, None),
        };
        let name = name.trim_matches(['[', ']']);
        if name.is_empty() || name.contains(['/', ' ']) { Err(EXPECTED) } else { Ok(Self { name: name.into(), port }) }
    }
}

/// Reads a string or a number as `T` reads its text. Anything else is refused as an empty text is.
fn spelled<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(value: D) -> Result<T, D::Error> {
    let text = match Value::deserialize(value)? {
        Value::String(text) => text,
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    };
    text.parse().map_err(Error::custom)
}

macro_rules! deserialize_as_spelled {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                spelled(value)
            }
        }
    )*};
}

deserialize_as_spelled!(Size, Count, Seconds, Host);

/// A word that is spelled as on the command line.
pub(super) fn named<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(value: D) -> Result<Option<T>, D::Error> {
    Option::<String>::deserialize(value)?.map(|name| name.parse().map_err(Error::custom)).transpose()
}

/// One string or a list. The usual error would quote the value, which may be a key.
pub(super) fn strings<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let items = match Value::deserialize(value)? {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        item => vec![item],
    };
    let items: Option<_> = items.iter().map(|item| item.as_str().map(String::from)).collect();
    items.ok_or_else(|| Error::custom("write a string in quotes, or a list of them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_anything_else_is_refused() {
        for (text, bytes) in
            [("0", 0), ("77B", 77), ("512M", 512 << 20), ("1.5g", 3 << 29), ("2 KiB", 2048), ("1TB", 1 << 40)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for text in ["", "G", "-1", "1e3", "8X", "1.2.3M", "nan", "99999999T", "8Gé"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        for (text, likely) in [("16", "16G"), ("0.5", "0.5G"), ("8192", "8192M")] {
            assert!(text.parse::<Size>().is_err_and(|error| error.contains(likely)), "{text}");
        }
    }

    #[test]
    fn counts_and_durations_take_their_units() {
        assert_eq!(
            ["7", "32k", "1.5 K", "1M"].map(|it| it.parse().map(Count::get)),
            [7, 32_768, 1536, 1 << 20].map(Ok)
        );
        assert!(["0", "-1", "32.000", "32,000", "4G", ""].iter().all(|text| text.parse::<Count>().is_err()));
        let durations = ["0", "90", "5m", "1h30m", "1.5 hours", "2d", "0.2s"].map(str::parse);
        assert_eq!(durations, [0, 90, 300, 5400, 5400, 172_800, 1].map(|seconds| Ok(Seconds(seconds))));
        assert!(["-1", "1m5", "m", "5 months", "1:30", ""].iter().all(|text| text.parse::<Seconds>().is_err()));
    }

    #[test]
    fn a_host_may_bring_its_port() {
        for (text, name, port) in [
            ("box", "box", None),
            ("127.0.0.1:8207", "127.0.0.1", Some(8207)),
            ("http://box:1/", "box", Some(1)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[::1]:2", "::1", Some(2)),
        ] {
            assert_eq!(text.parse(), Ok(Host { name: name.into(), port }));
        }
        assert!(["box:http", ":1", "https://box", "box/v1"].iter().all(|text| text.parse::<Host>().is_err()));
    }
}

//! A number of bytes, as options and settings spell it: `512M`, `1.5G`, `0`.

use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

const EXPECTED: &str = "a size is a number of bytes, perhaps with K, M, G or T, as in 512M or 8G";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    /// Units are powers of 1024, in either case, and may end in `B` or `iB`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_uppercase();
        let (number, unit) =
            text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
        let is_unit = |prefix: &&str| ["", "B", "IB"].iter().any(|suffix| unit.trim() == [prefix, *suffix].concat());
        let power = ["", "K", "M", "G", "T"].iter().position(is_unit).ok_or(EXPECTED)?;
        let bytes = number.parse::<f64>().map_err(|_| EXPECTED)? * (1u64 << (10 * power)) as f64;
        if bytes < u64::MAX as f64 { Ok(Self(bytes as u64)) } else { Err("that is more bytes than can be counted") }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(value)? {
            toml::Value::String(text) => text.parse(),
            toml::Value::Integer(bytes) => bytes.try_into().map(Self).map_err(|_| EXPECTED),
            _ => Err(EXPECTED),
        }
        .map_err(Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_anything_else_is_refused() {
        for (text, bytes) in
            [("0", 0), ("77", 77), ("512M", 512 << 20), ("1.5g", 3 << 29), ("2 KiB", 2048), ("1TB", 1 << 40)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for text in ["", "G", "-1", "1e3", "8X", "1.2.3M", "nan", "99999999T", "8Gé"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}

//! The time of day, as replies and records state it.

use std::time::SystemTime;

use chrono::{DateTime, SecondsFormat};

/// Seconds since 1970.
pub fn unix_time() -> u64 {
    unix_seconds() as u64
}

/// The same with its fraction.
pub fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |elapsed| elapsed.as_secs_f64())
}

/// A [`unix_time`] as RFC 3339 writes it.
pub fn timestamp(seconds: u64) -> String {
    DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Secs, true)
}

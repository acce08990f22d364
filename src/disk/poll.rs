//! How long a queue watches an empty ring before it sleeps.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Written as `always`, or as a time such as `500us`, `2ms` or `1s`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Poll {
    For(Duration),
    Always,
}

impl Poll {
    pub fn nanoseconds(self) -> u64 {
        match self {
            Poll::For(time) => u64::try_from(time.as_nanos()).unwrap_or(u64::MAX),
            Poll::Always => u64::MAX,
        }
    }
}

impl FromStr for Poll {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!("'{text:.40}' is not a time: write it like 500us, 2ms or 1s, or write always")
        };
        let lower = text.trim().to_lowercase();
        match lower.as_str() {
            "always" => return Ok(Poll::Always),
            "0" => return Ok(Poll::For(Duration::ZERO)),
            _ => {}
        }
        let unit_at = lower.find(char::is_alphabetic).ok_or_else(wrong)?;
        let (number, unit) = lower.split_at(unit_at);
        let microseconds_each = match unit {
            // The micro sign and the Greek letter look the same, and keyboards make either.
            "us" | "\u{b5}s" | "\u{3bc}s" => 1.0,
            "ms" => 1e3,
            "s" => 1e6,
            _ => return Err(wrong()),
        };
        let number: f64 = number.trim().parse().map_err(|_| wrong())?;
        if number < 0.0 {
            return Err(wrong());
        }
        Ok(Poll::For(Duration::from_micros((number * microseconds_each).round() as u64)))
    }
}

impl fmt::Display for Poll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Poll::For(time) => write!(f, "{}us", time.as_micros()),
            Poll::Always => f.write_str("always"),
        }
    }
}

impl TryFrom<String> for Poll {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Poll> for String {
    fn from(poll: Poll) -> String {
        poll.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit_and_reads_back_the_same() {
        for (typed, canonical) in [
            ("Always", "always"),
            ("0", "0us"),
            ("1.5 ms", "1500us"),
            ("50µs", "50us"),
            ("2s", "2000000us"),
        ] {
            let poll: Poll = typed.parse().unwrap();
            assert_eq!(poll.to_string(), canonical);
            assert_eq!(canonical.parse(), Ok(poll));
        }
        for typed in ["", "100", "-1ms", "ms", "1m", "1e3us", "never"] {
            assert!(typed.parse::<Poll>().is_err(), "{typed}");
        }
    }
}

//! How a disk is served.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ownership::{Circumstances, Privacy};
use crate::device::Engine;
use crate::sys::host::CpuList;

/// What stays the same for a disk's life, with every default filled in. It is stored between
/// processes, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings {
    pub name: String,
    pub serial: String,
    pub block_size: u32,
    pub read_only: bool,
    /// The most queues that a front end may use.
    pub queues: u16,
    pub engine: Engine,
    /// The most guest memory to pin. With 0, everything is staged.
    pub pin_limit: u64,
    pub cpus: Option<CpuList>,
    pub poll: Option<Poll>,
    pub wipe_on_disconnect: bool,
    /// Whether the front end is offered the log of written pages that saving a VM needs.
    #[serde(default)]
    pub migratable: bool,
    /// Whether the disk is a block device of this host, and not a VM's disk.
    #[serde(default)]
    pub ublk: bool,
    /// Whether a guest swaps to the disk.
    #[serde(default)]
    pub is_swap: bool,
    /// Whether its contents are written to an image when it ends.
    #[serde(default)]
    pub is_saved_on_exit: bool,
}

impl Settings {
    /// The circumstances of a disk that has no front end and no mirror.
    pub(super) fn circumstances(&self) -> Circumstances {
        let privacy = if self.wipe_on_disconnect {
            Privacy::WipedOnDisconnect
        } else if self.is_swap && !self.read_only && !self.ublk {
            Privacy::Private
        } else {
            Privacy::Shared
        };
        let (is_read_only, is_saved_on_exit) = (self.read_only, self.is_saved_on_exit);
        Circumstances { privacy, is_read_only, is_saved_on_exit, ..Circumstances::default() }
    }
}

/// How long a queue polls an empty ring before it sleeps: `always`, or a time such as `500us`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Poll {
    For(Duration),
    Always,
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
        let number = number.trim().parse::<f64>().ok().filter(|&it| it >= 0.0).ok_or_else(wrong)?;
        Ok(Poll::For(Duration::from_micros((number * microseconds_each).round() as u64)))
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
        match poll {
            Poll::For(time) => format!("{}us", time.as_micros()),
            Poll::Always => "always".into(),
        }
    }
}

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
        assert_eq!(String::from(poll), canonical);
        assert_eq!(canonical.parse(), Ok(poll));
    }
    for typed in ["", "100", "-1ms", "ms", "1m", "1e3us", "never"] {
        assert!(typed.parse::<Poll>().is_err(), "{typed}");
    }
}

//! A size that may be given as a percentage of a card.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::quote::quoted;
use super::size::{MIB, Size};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Bytes(Size),
    /// Of all the memory of a disk's devices. A disk that takes memory as it needs it may have
    /// more than 100.
    Percent(f64),
}

impl Amount {
    /// `None` for a percentage.
    pub fn bytes(self) -> Option<Size> {
        match self {
            Self::Bytes(size) => Some(size),
            Self::Percent(_) => None,
        }
    }

    /// `total` is called only for a percentage, which is rounded down to whole MiB.
    pub fn of<E>(self, total: impl FnOnce() -> Result<u64, E>) -> Result<Size, E> {
        Ok(match self {
            Self::Bytes(size) => size,
            Self::Percent(percent) => Size((total()? as f64 * percent / 100.0) as u64 / MIB * MIB),
        })
    }
}

impl From<Size> for Amount {
    fn from(size: Size) -> Self {
        Self::Bytes(size)
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(Self::Bytes);
        };
        let percent = number.trim_end().parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0);
        percent
            .map(Self::Percent)
            .ok_or_else(|| format!("{} is not a percentage above 0, like 25%", quoted(text)))
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Bytes(size) => size.serialize(serializer),
            Self::Percent(percent) => serializer.collect_str(&format_args!("{percent}%")),
        }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        super::size::number_or_text(deserializer)?.parse().map_err(de::Error::custom)
    }
}

//! Sizes as people type and read them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::quote::quoted;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A number of bytes. Every unit is a power of 1024, as in QEMU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || {
            format!("{} is not a size: write it like 512M, 1.5G, 4GiB or in bytes", quoted(text))
        };
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = lower.split_at(digits.unwrap_or(lower.len()));
        let shift = match unit.trim_start() {
            "" | "b" | "bytes" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(bad()),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.len() > 12 || (shift == 0 && !fraction.is_empty()) {
            return Err(bad());
        }
        let scaled: u64 = format!("{whole}{fraction}").parse().map_err(|_| bad())?;
        let mut bytes = (u128::from(scaled) << shift) / 10u128.pow(fraction.len() as u32);
        if shift >= 20 {
            // 1.1G is no whole number of blocks, and nobody who types it cares.
            bytes = bytes.next_multiple_of(4096);
        }
        u64::try_from(bytes).map(Size).map_err(|_| format!("{} is too large", quoted(text)))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let Some((shift, unit)) = units.into_iter().find(|(shift, _)| self.0 >> shift > 0) else {
            return f.pad(&format!("{} B", self.0));
        };
        let number = format!("{:.2}", self.0 as f64 / (1u64 << shift) as f64);
        f.pad(&format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.')))
    }
}

/// A size in a file or a request, as it would be typed.
pub(super) fn number_or_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a size such as \"4G\", or a number of bytes")]
    enum Typed {
        Bytes(u64),
        Text(String),
    }
    Ok(match Typed::deserialize(deserializer)? {
        Typed::Bytes(bytes) => bytes.to_string(),
        Typed::Text(text) => text,
    })
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        number_or_text(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for (text, bytes) in [
            ("4G", 4 * GIB),
            ("4GiB", 4 * GIB),
            ("4gb", 4 * GIB),
            ("1.5G", 1536 * MIB),
            (".5g", 512 * MIB),
            (" 512 M ", 512 * MIB),
            ("1.1M", 282 * 4096),
            ("64k", 65536),
            ("1048576", MIB),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "G", "-1G", "1,5G", "1.5", "1.2.3G", "4X", "1e9", "99999999999T", "4G4"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_their_largest_unit() {
        let printed = [0, 1000, 100 * MIB, 1536 * MIB].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["0 B", "1000 B", "100 MiB", "1.5 GiB"]);
    }
}

//! Values as people write them in a config file: a number or a switch may be in quotes.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use crate::store::Share;
use crate::text::quote::quoted;

/// Any single value, so that a wrong one can be named in plain words.
#[derive(Deserialize)]
#[serde(untagged, expecting = "this setting takes a single value")]
enum Scalar {
    Switch(bool),
    Whole(u64),
    Other(f64),
    Text(String),
}

fn parsed<T: FromStr, E: de::Error>(value: Scalar, expected: &str) -> Result<T, E> {
    let text = match value {
        Scalar::Switch(on) => on.to_string(),
        Scalar::Whole(number) => number.to_string(),
        Scalar::Other(number) => number.to_string(),
        Scalar::Text(text) => text,
    };
    let wrong = |_| E::custom(format!("{} is not {expected}", quoted(&text)));
    text.trim().to_ascii_lowercase().parse().map_err(wrong)
}

pub fn number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<T, D::Error> {
    parsed(Scalar::deserialize(deserializer)?, "a whole number that fits this setting, like 16")
}

pub fn optional_number<'de, D: Deserializer<'de>, T: FromStr>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    number(deserializer).map(Some)
}

pub fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    parsed(Scalar::deserialize(deserializer)?, "true or false")
}

pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Share>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a device such as \"cuda:0\", or a list of them")]
    enum Typed {
        One(String),
        Many(Vec<String>),
    }
    let texts = match Typed::deserialize(deserializer)? {
        Typed::One(text) => vec![text],
        Typed::Many(texts) => texts,
    };
    texts.iter().map(|text| text.parse().map_err(de::Error::custom)).collect()
}

//! Whose data is on a disk, as earlier releases recorded that.

use anyhow::Result;
use serde_json::Value;

use crate::disk::ownership::Ownership;

/// Converts a disk's `guests` record from `format`.
pub fn migrate(format: u64, value: Value) -> Result<Value> {
    let convert = if format == 1 { Ownership::from_format_1 } else { Ownership::from_format_2 };
    Ok(serde_json::to_value(convert(value)?)?)
}

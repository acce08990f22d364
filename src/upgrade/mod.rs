//! What carries the stored data and the live disks of earlier releases over.
//!
//! Version 0.1 wrote records of format 1, and version 0.2 of format 2. They are converted in memory,
//! and written back only once the parent has heard that this process serves. Until then the older
//! binary can take the disks back.

mod guests;
mod settings;
pub mod store;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::records::{FORMAT, RecordStore, Records, with_format};

/// The converted records that have yet to be written back, by their keys.
pub struct Migration(Vec<(String, Value)>);

impl Migration {
    /// Converts all of a daemon's `records` to today's format.
    pub fn convert(records: &mut Records) -> Result<Self> {
        let mut changed = Vec::new();
        for (key, (value, _)) in &mut records.0 {
            let migrate = match key.split('/').collect::<Vec<_>>()[..] {
                ["disk", _, "config"] => Some(settings::migrate as fn(u64, Value) -> Result<Value>),
                ["disk", _, "guests"] => Some(guests::migrate as _),
                _ => None,
            };
            let (format, old) = match (value["format"].as_u64(), value.get("record")) {
                (Some(format), Some(record)) => (format, record.clone()),
                // Format 1 had no number.
                _ if migrate.is_some() => (1, value.clone()),
                _ => continue,
            };
            ensure!(format <= FORMAT, "the record '{key}' has the unknown format {format}");
            match migrate.filter(|_| format < FORMAT) {
                Some(migrate) => {
                    let failed = || format!("cannot read the record '{key}'");
                    *value = with_format(migrate(format, old).with_context(failed)?);
                    changed.push((key.clone(), value.clone()));
                }
                // The others have only gained fields that have defaults.
                None => *value = with_format(old),
            }
        }
        Ok(Self(changed))
    }

    /// Writes back the records of the disk called `name`.
    pub fn commit(&self, name: &str, record_store: &RecordStore) -> Result<()> {
        let mut its_own = self.0.iter().filter(|(key, _)| key.split('/').nth(1) == Some(name));
        its_own.try_for_each(|(key, value)| record_store.put(key, value, None))
    }
}

//! What carries the stored data and the live disks of earlier releases over.
//!
//! Version 0.1 wrote records of format 1, and 0.2 of format 2. They are converted in memory,
//! and written back only once the parent has heard that this process serves. Until then the older
//! binary can take the disks back.
//!
//! The folders below this one cannot call it, so they keep what an upgrade leaves in a live disk:
//!
//! - `disk::InodeList`, by which format 1 knew its guests, and `store::Leftovers`.
//! - Defaults for what an earlier release did not record: that a session has joined its disk, that
//!   a park request names a place, and that a swap disk's image is private.
//! - A compressed disk's heap, which grows to this release's lengths at a takeover.

mod guests;
pub mod store;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, from_value};

use crate::api::link::{ExitReason, History, Manner};
use crate::api::{DaemonRecord, DiskSpec, Failure};
use crate::config::{Defaults, DiskConfig, is_named_as_swap};
use crate::records::{FORMAT, RecordStore, Records, with_format};
use crate::store::Store;

/// Fails unless this release reads records of `format`.
pub fn check_format(format: u64) -> Result<()> {
    let is_known = (1..=FORMAT).contains(&format);
    ensure!(is_known, "this binary takes state of versions 1 to {FORMAT} only");
    Ok(())
}

/// Reads the daemon's settings. A parent of version 0.1 lists its first disks, and no defaults.
pub fn daemon_record(value: Value) -> Result<DaemonRecord> {
    let mut record: DaemonRecord = from_value(value.clone())?;
    if let (None, Some(disks)) = (value.get("changeable"), value["disk"].as_array()) {
        let group = |disk: &Value| disk["socket-group"].as_str().map(String::from);
        record.changeable.defaults = Defaults::implied_by(&Vec::from_iter(disks.iter().map(group)));
    }
    Ok(record)
}

/// Fills in why the last serving process ended, which an old parent has recorded only in words.
pub fn history(recorded: History) -> History {
    let from_words = |why: &str| {
        let is_killed = why.contains("(SIGKILL)");
        ExitReason::of(Some(why).filter(|_| !is_killed), is_killed)
    };
    let last_reason = recorded.last_reason.or(recorded.last_restart.as_deref().map(from_words));
    History { last_reason, ..recorded }
}

/// Version 0.2 gave every compressed disk blocks of 4096 bytes, and noted no block size beside its
/// images. This says whether a disk of `len` bytes may be starting from such an image.
pub fn may_have_had_large_blocks(config: &DiskConfig, len: Option<u64>) -> bool {
    config.compress
        && (config.load.is_some() || config.save_on_exit.is_some())
        && len.is_some_and(|len| len.is_multiple_of(4096))
}

/// Whether a `restart` with an attached file should be sent again without one. A parent of version
/// 0.1 takes no file, and all that tells an old parent's failure from ours is that it has no code.
pub fn may_have_refused_a_file(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.code.is_none())
}

/// How to stop for an old parent, whose order names no manner. `expected` is from `expect-stop`.
pub fn manner_of_stop(expected: Option<Manner>) -> Manner {
    match expected.unwrap_or(Manner::of_a_signal_to(std::os::unix::process::parent_id())) {
        // An old parent has nothing in systemd's descriptor store.
        Manner::Detach => Manner::Stow,
        manner => manner,
    }
}

/// Format 1 had no park requests. Without one, the next resume from suspend would unpark the disk.
pub fn lacks_park_request(format: u64, store: &Store) -> bool {
    format == 1 && store.usage().iter().any(|usage| usage.parked_bytes > 0)
}

/// The converted records that have yet to be written back, by their keys.
pub struct Migration(Vec<(String, Value)>);

impl Migration {
    /// Converts all of a daemon's `records` to this release's format.
    pub fn convert(records: &mut Records) -> Result<Self> {
        let mut changed = Vec::new();
        for (key, (value, _)) in &mut records.0 {
            let migrate = match key.split('/').collect::<Vec<_>>()[..] {
                ["disk", _, "config"] => Some(migrate_settings as fn(u64, Value) -> Result<Value>),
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

/// Converts a disk's settings from `format`.
fn migrate_settings(format: u64, value: Value) -> Result<Value> {
    let mut spec = if format == 1 {
        // Format 1 stored the flags. Its default serial stays, since a guest has seen it.
        let mut flags: DiskConfig = from_value(value)?;
        flags.serial.get_or_insert(format!("vram-{:.15}", flags.name()));
        DiskSpec::of(&flags)
    } else {
        from_value(value)?
    };
    let has_image = spec.save_on_exit.is_some();
    spec.settings.is_saved_on_exit = has_image;
    spec.settings.is_swap = is_named_as_swap(&spec.settings.name, &spec.settings.serial, has_image);
    Ok(serde_json::to_value(spec)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::records::read_record;

    fn convert(key: &str, value: Value) -> Result<(Value, Migration)> {
        let mut records = Records([(key.into(), (value, None))].into());
        let migration = Migration::convert(&mut records)?;
        Ok((records.take_value(key)?.unwrap(), migration))
    }

    #[test]
    fn settings_of_format_1_keep_the_serial_that_the_guest_has_seen() {
        let old = json!({
            "socket-path": "/run/swap of the first vm.sock", "device": [], "stripe-size": 4096,
            "num-queues": 4, "block-size": 512, "read-only": false, "engine": "auto", "pin": "never",
            "pin-limit": 1, "wipe-on-disconnect": false, "max-iops": 7, "max-bandwidth": 0,
        });
        let (value, migration) = convert("disk/a/config", old).unwrap();
        assert_eq!(migration.0, [("disk/a/config".into(), value.clone())]);
        let DiskSpec { settings, limits, .. } = read_record(value.clone()).unwrap();
        assert_eq!((&*settings.serial, settings.is_swap), ("vram-swap_of_the_fir", true));
        assert_eq!((settings.pin_limit, limits.iops), (0, 7));
        assert!(convert("disk/a/config", value).unwrap().1.0.is_empty());
    }

    #[test]
    fn the_words_of_an_old_parent_say_why_a_process_ended() {
        let reason = |record| history(from_value(record).unwrap()).last_reason;
        for (words, expected) in [
            ("a restart was asked for", ExitReason::Requested),
            ("the serving process ended (signal: 9 (SIGKILL))", ExitReason::Killed),
            ("the serving process ended (exit status: 101)", ExitReason::Failed),
        ] {
            assert_eq!(reason(json!({"restarts": 1, "last-restart": words})), Some(expected));
        }
        assert_eq!(reason(json!({"restarts": 0})), None);
        let typed = json!({"restarts": 1, "last-restart": "(SIGKILL)", "last-reason": "failed"});
        assert_eq!(reason(typed), Some(ExitReason::Failed));
    }

    #[test]
    fn other_records_are_only_relabelled_and_a_later_format_is_refused() {
        let (value, migration) = convert("holds", json!({"format": 2, "record": 5})).unwrap();
        assert_eq!((value, migration.0.len()), (with_format(json!(5)), 0));
        assert_eq!(convert("needs", json!(["ram"])).unwrap().0, json!(["ram"]));
        assert!(convert("holds", json!({"format": FORMAT + 1, "record": 5})).is_err());
    }
}

//! Whose data is on a disk, as earlier releases recorded that. `disk/ownership` reads the result.

use std::time::UNIX_EPOCH;

use anyhow::{Result, bail};
use serde_json::{Value, from_value, json};

use crate::sys::process::ticks_since_boot;

/// Converts a disk's `guests` record from `format`.
pub fn migrate(format: u64, value: Value) -> Result<Value> {
    if format == 1 { from_format_1(value) } else { from_format_2(value) }
}

/// Format 1 knew guests by the device and inode numbers of their memory alone.
fn from_format_1(old: Value) -> Result<Value> {
    let files: Vec<(u64, u64)> = from_value(old["files"].clone())?;
    if from_value(old["wiping"].clone())? {
        return Ok(json!({"contents": "wiping"}));
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let list = json!({"files": files, "born-before": now, "started-before": ticks_since_boot()});
    // An empty list is no proof of blank contents: format 1 also emptied it to refuse a guest.
    Ok(json!({"contents": {"used": null}, "from-format-1": (!files.is_empty()).then_some(list)}))
}

/// Format 2 had a flag for each fact. Any field may be missing.
fn from_format_2(old: Value) -> Result<Value> {
    let flag = |name: &str| old[name] == true;
    let guests = old["guests"].as_array().map_or(&[][..], Vec::as_slice);
    // Only a private image counted as used before a guest had joined.
    let is_private = flag("is-from-image") && old["contents"] == "used" && guests.is_empty();
    let contents = match (old["contents"].as_str().unwrap_or("untouched"), &old["transfer"]) {
        ("untouched", _) => json!(if flag("is-from-image") { "loaded" } else { "blank" }),
        ("wiping", _) | ("arriving", Value::Null) => json!("wiping"),
        ("arriving", mirror) => json!({"arriving": mirror}),
        ("used", Value::Null) if is_private => json!("loaded"),
        ("used", Value::Null) => json!({"used": old["received"]}),
        ("used", mirror) => {
            json!({"received": {"transfer": mirror, "is-only-copy": flag("is-received-for-good")}})
        }
        (other, _) => bail!("its contents are in the unknown state '{other}'"),
    };
    let last_guest = match (flag("has-left"), flag("was-migrating") && !flag("is-delivered")) {
        _ if guests.is_empty() => "nobody",
        (false, false) => "present",
        (false, true) => "migrating",
        (true, true) => "saved",
        (true, false) => "left",
    };
    let outgoing = match (flag("is-owed"), flag("is-delivered")) {
        (true, _) => "unconfirmed",
        (false, true) => "delivered",
        (false, false) => "none",
    };
    Ok(json!({
        "contents": contents, "came-private": is_private, "outgoing": outgoing,
        "guests": guests, "from-format-1": old["from-format-1"], "last-guest": last_guest,
        "awaited": old["awaited"], "hand-over": old["hand-over"],
    }))
}

#[cfg(test)]
mod tests {
    use super::{Value, from_value, json, migrate};
    use crate::disk::ownership_tests::*;

    fn migrated(format: u64, record: Value) -> Ownership {
        from_value(migrate(format, record).unwrap()).unwrap()
    }

    #[test]
    fn guests_of_format_1_are_known_until_another_writes_and_a_younger_file_is_not() {
        let state = migrated(1, json!({"files": [[1, 1], [1, 99]], "wiping": false}));
        let (a, b, _) = cast();
        let mut a = running(&a);
        let meets = |guest: &_| outcome(&state, guest, WipedOnDisconnect);
        assert_eq!(meets(&a), "back");
        assert_eq!(meets(&booted(10, file(1, u64::MAX))), "new");
        assert_eq!(outcome(&state.after(Writes(b.guest())), &a, Shared), "refused");
        assert_eq!(meets(&running(&with_ring(&b, SHARED_REGION, 0))), "refused");
        a.process.as_mut().unwrap().started = Some(u64::MAX);
        assert_eq!(meets(&a), "refused");
        assert!(state.needs_wipe(WipedOnDisconnect));
        assert!(migrated(1, json!({"files": [], "wiping": true})).is_wiping());
    }

    #[test]
    fn each_record_of_format_2_becomes_the_state_that_its_history_gives() {
        let (a, _, now) = cast();
        let ring = json!({"file": {"device": 1, "inode": 1, "born": 5}, "offset": 4096});
        let process = json!({"pid": a.process.unwrap().pid, "started": 100});
        let running = json!([{"process": process, "ring": ring}]);
        let stopped = json!([{"process": process, "ring": ring, "stopped-at": now}]);
        let old_transfer = json!({"id": 1, "patience": {"secs": 5, "nanos": 0}});
        let stop = |is_migrating| Stops { at: now, is_migrating };
        let private_image = ImageGuest { is_private: true, ..image_of(now) };
        let came = at(&a, &[0, 7]);
        #[rustfmt::skip]
        let table = [
            (json!({"contents": "untouched", "guests": [], "from-format-1": null}), after(&[])),
            (json!({"contents": "wiping", "hand-over": "always"}), after(&[Reserves(Reservation::Always), WipeBegins])),
            (json!({"contents": "used", "guests": running}), wrote(&[])),
            (json!({"contents": "used", "guests": stopped, "was-migrating": true, "is-owed": true}), wrote(&[SendingBegins, stop(true)])),
            (json!({"contents": "used", "guests": stopped, "has-left": true, "was-migrating": true}), wrote(&[stop(true), Leaves])),
            (json!({"contents": "used", "guests": stopped, "has-left": true, "hand-over": "once"}), wrote(&[Reserves(Reservation::Once), stop(false), Leaves])),
            (json!({"contents": "used", "guests": stopped, "has-left": true, "was-migrating": true, "is-delivered": true}), wrote(&[SendingBegins, stop(true), Leaves, Delivered])),
            (json!({"contents": "untouched", "is-from-image": true, "awaited": now}), after(&[Loaded(Some(image_of(now)))])),
            (json!({"contents": "used", "is-from-image": true, "awaited": now}), after(&[Loaded(Some(private_image))])),
            (json!({"contents": "arriving", "transfer": old_transfer}), after(&[Receives(MIRROR)])),
            (json!({"contents": "used", "transfer": old_transfer, "awaited": now, "received": now, "is-received-for-good": true}), after(&[Receives(MIRROR), Committed(Some(now)), ReceivingEnds { is_reserved: false }])),
            (json!({"contents": "used", "guests": running, "received": now, "is-received-for-good": true}), after(&[Receives(MIRROR), Committed(Some(now)), Joins(&came)])),
        ];
        for (record, state) in table {
            let state = Ownership { last_name: None, ..state };
            assert_eq!(migrated(2, record.clone()), state, "{record}");
        }
    }
}

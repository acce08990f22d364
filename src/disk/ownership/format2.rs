//! The ownership record of format 2, which had a flag for each fact.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::format1::InodeList;
use super::state::{Contents, LastGuest, Outgoing, Reservation, Transfer};
use super::{Known, Ownership};
use crate::disk::fingerprint::Fingerprint;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OldContents {
    #[default]
    Untouched,
    Used,
    Wiping,
    Arriving,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Old {
    contents: OldContents,
    guests: Vec<Known>,
    from_format_1: Option<InodeList>,
    has_left: bool,
    was_migrating: bool,
    hand_over: Option<Reservation>,
    awaited: Option<Fingerprint>,
    is_from_image: bool,
    transfer: Option<Transfer>,
    received: Option<Fingerprint>,
    is_received_for_good: bool,
    is_owed: bool,
    is_delivered: bool,
}

pub(super) fn migrate(value: Value) -> Result<Ownership> {
    let old: Old = serde_json::from_value(value)?;
    // Only a private image counted as used before a guest had joined.
    let is_private_image =
        old.is_from_image && old.contents == OldContents::Used && old.guests.is_empty();
    let contents = match (old.contents, old.transfer) {
        (OldContents::Wiping, _) | (OldContents::Arriving, None) => Contents::Wiping,
        (OldContents::Arriving, Some(transfer)) => Contents::Arriving(transfer),
        (OldContents::Used, Some(transfer)) => {
            Contents::Received { transfer, is_only_copy: old.is_received_for_good }
        }
        (OldContents::Used, None) if is_private_image => Contents::Loaded,
        (OldContents::Used, None) => Contents::Used(old.received),
        (OldContents::Untouched, _) if old.is_from_image => Contents::Loaded,
        (OldContents::Untouched, _) => Contents::Blank,
    };
    let is_migrating = old.was_migrating && !old.is_delivered;
    let last_guest = match (old.has_left, is_migrating) {
        _ if old.guests.is_empty() => LastGuest::Nobody,
        (false, false) => LastGuest::Present,
        (false, true) => LastGuest::Migrating,
        (true, true) => LastGuest::Saved,
        (true, false) => LastGuest::Left,
    };
    let outgoing = match (old.is_owed, old.is_delivered) {
        (true, _) => Outgoing::Unconfirmed,
        (false, true) => Outgoing::Delivered,
        (false, false) => Outgoing::None,
    };
    Ok(Ownership {
        contents,
        came_private: is_private_image,
        guests: old.guests,
        from_format_1: old.from_format_1,
        awaited: old.awaited,
        last_guest,
        last_name: None,
        bereft: None,
        hand_over: old.hand_over,
        outgoing,
    })
}

//! Whose data is on a disk: a state machine with no side effects.
//!
//! The rule is that a running guest is served only by the contents that it last saw. The disk
//! therefore lists the guests for which that holds. A write strikes every other guest off the list,
//! and a wipe strikes off all. A guest that is not listed may start afresh, but not carry on.

#[cfg(test)]
mod tests;

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::guest::{Evidence, FileIdentity, Guest, nanoseconds_since_1970};
use crate::ledger::Record;
use crate::sys::process::ticks_since_boot;

/// Only guests that take turns at reading make the list grow. The oldest are forgotten first.
const MOST_GUESTS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Contents {
    /// No guest has been served since the disk was made or wiped.
    #[default]
    Untouched,
    Used,
    /// A wipe has begun, so they are part old and part blank. Nobody may see them.
    Wiping,
}

/// The guests of a disk from format 1, which knew them by device and inode numbers alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct InodeList {
    files: Vec<(u64, u64)>,
    /// The time of the upgrade. A younger file has only inherited its number.
    born_before: u64,
    /// The same moment, as the start times of processes are counted.
    started_before: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Ownership {
    contents: Contents,
    /// Those that last saw exactly these contents, the most recent last.
    guests: Vec<Guest>,
    from_format_1: Option<InodeList>,
}

/// Whether the next guest may read what the last one left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Privacy {
    Shared,
    /// The disk has `--wipe-on-disconnect`.
    Private,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The contents are what it last saw.
    Returning,
    /// It has shown no sign of having run before, so it expects nothing of the contents.
    Newcomer,
    /// It was running on contents that are gone.
    Refused,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A guest is about to be served, or has moved its rings while it is.
    Joins(&'a Evidence),
    /// A guest that has joined is about to change the contents.
    Writes(Guest),
    /// A newcomer has started a ring that shows earlier use after all.
    Disproved(&'a Evidence),
    WipeBegins,
    WipeEnds,
}

/// Whether `evidence` is of the very guest that was `known`, whatever it has done to its rings.
fn is_same(known: &Guest, evidence: &Evidence) -> bool {
    match (known.process, evidence.process) {
        (Some(then), Some(now)) => then.is(now) && evidence.files.contains(&known.ring.file),
        // Across process namespaces, the file is all that there is to go by.
        (None, None) => evidence.ring.file == known.ring.file,
        _ => false,
    }
}

/// Whether `evidence` is of another process that has taken the known guest's memory over, as in
/// cloud-hypervisor's local migration. A guest chooses where its rings lie, so this is no proof.
fn is_heir(known: &Guest, evidence: &Evidence) -> bool {
    evidence.ring == known.ring
}

impl InodeList {
    fn contains(&self, evidence: &Evidence, privacy: Privacy) -> bool {
        let file = evidence.ring.file;
        let has_the_rings = self.files.contains(&(file.device, file.inode))
            && file.born.is_none_or(|born| born <= self.born_before);
        if privacy == Privacy::Shared {
            return has_the_rings;
        }
        // A private disk's list has the files of one guest, and the first is its main memory. Any
        // of the others may be shared with another guest, which could put its rings there.
        let is_main = |file: &FileIdentity| self.files.first() == Some(&(file.device, file.inode));
        let started = evidence.process.and_then(|process| process.started);
        has_the_rings
            && evidence.files.iter().any(is_main)
            && started.is_none_or(|started| started <= self.started_before)
    }
}

impl Ownership {
    pub fn judge(&self, evidence: &Evidence, privacy: Privacy) -> Verdict {
        let recognises = |known: &Guest| {
            is_same(known, evidence) || (privacy == Privacy::Shared && is_heir(known, evidence))
        };
        let known = self.guests.iter().any(recognises)
            || self.from_format_1.as_ref().is_some_and(|list| list.contains(evidence, privacy));
        if known {
            Verdict::Returning
        } else if evidence.shows_use {
            Verdict::Refused
        } else {
            Verdict::Newcomer
        }
    }

    /// Whether the disk must be wiped before a newcomer sees it.
    pub fn needs_wipe(&self, privacy: Privacy) -> bool {
        self.is_wiping() || (privacy == Privacy::Private && self.contents == Contents::Used)
    }

    pub fn is_wiping(&self) -> bool {
        self.contents == Contents::Wiping
    }

    /// Whether some guest could come back and carry on.
    pub fn has_guests(&self) -> bool {
        !self.guests.is_empty() || self.from_format_1.is_some()
    }

    #[must_use]
    pub fn after(&self, event: Event<'_>) -> Self {
        let mut next = self.clone();
        match event {
            // Only the end of the wipe makes the contents fit to be seen.
            Event::Joins(_) | Event::Writes(_) if self.is_wiping() => {}
            Event::Joins(evidence) => {
                next.forget(evidence);
                next.contents = Contents::Used;
                next.guests.push(evidence.guest());
                if next.guests.len() > MOST_GUESTS {
                    next.guests.remove(0);
                }
            }
            Event::Writes(guest) => {
                next = Self { contents: Contents::Used, guests: vec![guest], from_format_1: None };
            }
            Event::Disproved(evidence) => next.forget(evidence),
            Event::WipeBegins => next = Self { contents: Contents::Wiping, ..Self::default() },
            Event::WipeEnds => next = Self::default(),
        }
        next
    }

    fn forget(&mut self, evidence: &Evidence) {
        self.guests.retain(|known| !is_same(known, evidence) && !is_heir(known, evidence));
    }
}

impl Record for Ownership {
    const KEY: &str = "guests";

    fn from_format_1(value: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Old {
            files: Vec<(u64, u64)>,
            wiping: bool,
        }
        let Old { files, wiping } = serde_json::from_value(value)?;
        if wiping {
            return Ok(Self::default().after(Event::WipeBegins));
        }
        let born_before = nanoseconds_since_1970(SystemTime::now());
        let list = InodeList { files, born_before, started_before: ticks_since_boot() };
        let from_format_1 = (!list.files.is_empty()).then_some(list);
        // An empty list is no proof of blank contents: format 1 also emptied it to refuse a guest.
        Ok(Self { contents: Contents::Used, guests: Vec::new(), from_format_1 })
    }
}

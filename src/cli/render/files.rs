//! What the daemon does with files, as text.

use crate::api::status::{DiskStatus, Status};
use crate::server::confinement::Landlock;

/// A line about the saved image that a disk has started from, if it has.
pub fn started_from(disk: &DiskStatus) -> String {
    disk.started_from.as_ref().map_or(String::new(), |image| format!("Started from {image}\n"))
}

pub fn landlock(status: &Status) -> String {
    let state = match status.landlock {
        None => return String::new(),
        Some(Landlock::On) => "on",
        Some(Landlock::NotInKernel) => "off, since this kernel does not have it",
        Some(Landlock::OldParent) => {
            "off until the daemon is next started, since its parent is older"
        }
        Some(Landlock::HostDisks) => "off, as in every daemon of host disks",
        Some(Landlock::NoSeccomp) => "off, since --seccomp is not on",
    };
    format!("Landlock: {state}\n")
}

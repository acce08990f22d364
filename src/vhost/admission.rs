//! What a connection's rings and memory say about its guest, and how the disk has judged it.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::vring::Vring;
use crate::disk::{Evidence, FileIdentity, Process, RingPlace};
use crate::transfer::GuestMemory;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Admission {
    /// No ring has been started, so nothing is known.
    #[default]
    Unjudged,
    /// Its rings are unused so far. It waits until the front end has shown them all.
    Waiting,
    /// It is served as a newcomer. A ring that starts later may still prove that it is none.
    Admitted,
    /// Its data is on this disk.
    Returned,
    /// Its requests fail until it resets the device.
    Refused,
}

impl Admission {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Admitted | Self::Returned)
    }
}

/// Searches the rings that are new since the last call for earlier use. `None` while no ring is
/// started and in guest memory.
pub fn gather_evidence(
    process: Option<Process>,
    memory: &GuestMemory,
    vrings: &mut [Vring],
) -> Result<Option<Evidence>> {
    let mut first_ring = None;
    let mut shows_use = false;
    for vring in vrings {
        let Some(ring) = vring.mapped(memory) else { continue };
        first_ring.get_or_insert(vring.state.spec.used);
        if !vring.state.examined {
            shows_use |= ring.shows_use();
            vring.state.examined = true;
        }
    }
    let Some(address) = first_ring else { return Ok(None) };
    let mut files = Vec::new();
    let mut ring = None;
    for (region, file) in memory.regions() {
        let file = FileIdentity::of(file)?;
        files.push(file);
        let within = address.checked_sub(region.user_address).filter(|&at| at < region.size);
        if let Some(within) = within {
            ring.get_or_insert(RingPlace { file, offset: region.file_offset + within });
        }
    }
    Ok(ring.map(|ring| Evidence { process, files, ring, shows_use }))
}

//! What `status` says about a disk's place in the daemon: who made it, and what keeps it parked.

use serde::{Deserialize, Serialize};

use super::served::ServedDisk;
use super::server::Server;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct DiskLife {
    /// The program that added the disk and looks after it, such as a VM's hook.
    pub owner: Option<String>,
    /// The names under which the disk is parked.
    pub holds: Vec<String>,
    pub parked_bytes: u64,
    /// How often this serving process has refused a guest whose data is not on the disk.
    pub refused_guests: u64,
}

impl Server {
    pub fn disk_life(&self, served: &ServedDisk) -> DiskLife {
        DiskLife {
            owner: served.record.owner.clone(),
            refused_guests: served.disk.refusals.get(),
            holds: self.holds().names_on(served.disk.name()),
            parked_bytes: served.disk.store.usage().iter().map(|usage| usage.parked_bytes).sum(),
        }
    }
}

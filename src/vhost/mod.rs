//! The vhost-user back end: the socket's protocol, the rings, and a thread for each.

mod chain;
mod connection;
#[cfg(feature = "test-hooks")]
pub mod fuzzing;
mod guests;
mod handler;
mod ring;
mod session;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

pub use self::connection::{Listening, Socket};
pub use self::guests::Guests;
use crate::blk::Disk;
use crate::device::Engine;
use crate::sys::cpus::{self, CpuList};
use crate::transfer::Pinning;

/// The front end that is connected.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Client {
    /// 0 if it is in another namespace.
    pub pid: u32,
    /// The queues that are running.
    pub queues: Vec<usize>,
    /// Queues that are stopped until the guest resets the device.
    pub broken_queues: Vec<usize>,
    /// Its data was on an earlier disk, so its requests fail.
    pub orphaned: bool,
}

/// A disk and everything about serving it that outlives a connection.
pub struct Backend {
    pub name: String,
    pub disk: Disk,
    pub engine: Engine,
    pub pinning: Arc<Pinning>,
    pub cpus: Option<CpuList>,
    pub poll: Option<crate::disk::Poll>,
    pub wipe_on_disconnect: bool,
    pub guests: Guests,
    /// Until then, the last process's front end may be on its way back.
    pub returning_until: Instant,
    pub client: Mutex<Option<Client>>,
    /// Held while a front end is connected, and while the disk is wiped.
    pub occupied: Mutex<()>,
}

impl Backend {
    /// Keeps front ends out, unless one is in. One that has just left may still be cleaning up.
    pub fn vacant(&self) -> Option<MutexGuard<'_, ()>> {
        std::thread::sleep(self.returning_until.saturating_duration_since(Instant::now()));
        self.occupied.try_lock_for(Duration::from_secs(2))
    }

    /// Blanks the disk, unless a front end is connected.
    pub fn wipe(&self) -> Result<()> {
        let Some(_alone) = self.vacant() else {
            bail!("'{}' is in use: stop its guest or unplug the disk first", self.name);
        };
        self.forget_and_wipe()
    }

    /// If a crash interrupts this, no guest is trusted and the next one finishes the job.
    fn forget_and_wipe(&self) -> Result<()> {
        self.guests.begin_wipe()?;
        self.disk.volume.wipe()?;
        self.guests.end_wipe()
    }

    /// Where a queue's thread should run: on its own CPU, near the disk's GPUs, or anywhere.
    fn cpus_for(&self, queue: usize) -> Vec<usize> {
        if let Some(CpuList(list)) = &self.cpus {
            return vec![list[queue % list.len()]];
        }
        let usage = self.disk.volume.usage();
        let addresses = usage.iter().filter_map(|it| it.open.as_ref()?.info.pci.as_deref());
        addresses.flat_map(cpus::near).collect()
    }
}

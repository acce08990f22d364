//! What the daemon needs of the two ways to serve a disk: vhost-user for a VM, and ublk for the host.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::disk::{Action, DataNeeded, Disk, Force, Occupied};
use crate::export::vhost::{Backend, Client};

/// Where the host finds a disk that is served to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockDevice {
    /// It keeps its path for as long as the disk keeps its name.
    pub link: PathBuf,
    /// Such as `/dev/ublkb0`. `None` while the device is being made anew.
    pub node: Option<PathBuf>,
    /// The daemon has failed to serve it, and its I/O waits for another try.
    pub stalled: bool,
}

pub trait FrontEnd: Send + Sync {
    /// For what only a VM's disk can do.
    fn vhost(&self) -> Option<&Backend> {
        None
    }

    fn block_device(&self) -> Option<BlockDevice> {
        None
    }

    /// Begins to serve, or serves again after a pause or a hang-up.
    fn serve(&self) -> Result<()>;

    /// Finishes the requests in flight and stops serving, whoever is using the disk.
    fn hang_up(&self);

    /// Like [`Self::hang_up`], but a VM keeps its connection.
    fn pause(&self) {
        self.hang_up();
    }

    /// Fails if a stop would cut a user off, of whom the gate may know nothing.
    fn check_unused(&self, disk: &Disk) -> Result<()>;

    /// Like [`Self::hang_up`], but it fails if anybody needs the data that `action` would destroy.
    fn hang_up_for(&self, disk: &Disk, action: Action) -> Result<Occupied>;

    /// Blanks the disk, unless anybody needs its data.
    fn wipe(&self, disk: &Disk) -> Result<()>;

    /// Grows the disk, and tells its user.
    fn resize(&self, disk: &Disk, size: u64) -> Result<()>;

    /// Finishes the requests in flight, and leaves the rest to the next process.
    fn hand_over(&self);

    /// It is called twice a second.
    fn tend(&self) {}
}

impl dyn FrontEnd {
    /// The VM that is connected.
    pub fn client(&self) -> Option<Client> {
        self.vhost()?.client()
    }

    /// Whether the disk's user can reach the next process.
    pub fn outlives_the_process(&self) -> bool {
        self.vhost().is_none_or(Backend::outlives_the_process)
    }

    /// Whether the only front end of a connected socket has left.
    pub fn has_ended(&self) -> bool {
        self.vhost().is_some_and(Backend::has_ended)
    }
}

/// Hands every disk over to the next process.
pub fn detach_all<'a>(front_ends: impl Iterator<Item = &'a dyn FrontEnd> + Clone) {
    // VMs' disks stop side by side, so that no guest's pause includes another's.
    Backend::detach_all(front_ends.clone().filter_map(FrontEnd::vhost));
    front_ends.for_each(FrontEnd::hand_over);
}

impl FrontEnd for Backend {
    fn vhost(&self) -> Option<&Backend> {
        Some(self)
    }

    fn serve(&self) -> Result<()> {
        self.start(None)
    }

    fn hang_up(&self) {
        Backend::hang_up(self);
    }

    fn pause(&self) {
        Backend::pause(self);
    }

    fn check_unused(&self, disk: &Disk) -> Result<()> {
        let Some(client) = self.client() else { return Ok(()) };
        bail!(DataNeeded(format!(
            "'{}' is in use by {}: stop that VM. To destroy the data, run `stop --discard`",
            disk.name(),
            client.who()
        )))
    }

    fn hang_up_for(&self, disk: &Disk, action: Action) -> Result<Occupied> {
        // From here on a front end that connects has to wait, and is refused in the end.
        let occupied = disk.vacate_for(action)?;
        Backend::hang_up(self);
        Ok(occupied)
    }

    fn wipe(&self, disk: &Disk) -> Result<()> {
        disk.wipe(&disk.vacate_for(Action::Wipe)?, Force::No)
    }

    fn resize(&self, disk: &Disk, size: u64) -> Result<()> {
        disk.store.resize(size)?;
        self.announce_size();
        Ok(())
    }

    fn hand_over(&self) {
        Backend::detach_all([self].into_iter());
    }
}

//! The ways in which a disk is offered: to a VMM by vhost-user, or to the host by ublk.
//!
//! ublk needs root and io_uring. A process that guests can talk to must have neither, so a daemon
//! serves only one kind of export. The library has no ublk at all.
//!
//! To follow a request, start at `vhost/worker.rs` or `ublk/worker.rs`. `blk.rs` is virtio-blk.

pub mod blk;
#[cfg(feature = "command")]
pub mod ublk;
pub mod vhost;

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use self::vhost::{Backend, Client};
use crate::disk::{Action, DataNeeded, Disk, ExclusiveAccess, Force};
use crate::records::{RecordStore, Records};

#[cfg(feature = "command")]
pub use self::ublk::Driver;
#[cfg(not(feature = "command"))]
pub enum Driver {}

/// Where the host finds a disk that is served to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockDevice {
    /// A symlink whose path depends only on the disk's name.
    pub link: PathBuf,
    /// Such as `/dev/ublkb0`. `None` while the device is being made anew.
    pub node: Option<PathBuf>,
    /// The daemon has failed to serve the device, whose I/O waits for another try.
    pub stalled: bool,
}

pub enum Export {
    Vhost(Box<Backend>),
    #[cfg(feature = "command")]
    Ublk(Box<ublk::HostDisk>),
}

impl Export {
    /// With the ublk `driver` it is a block device, and otherwise a VM's disk. It starts idle.
    pub fn new(
        disk: Arc<Disk>,
        driver: Option<Arc<Driver>>,
        listener: Option<UnixListener>,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Self> {
        #[cfg(feature = "command")]
        if let Some(driver) = driver {
            let device = ublk::HostDisk::new(disk, driver, records, record_store)?;
            return Ok(Self::Ublk(Box::new(device)));
        }
        Ok(Self::Vhost(Box::new(Backend::new(disk, listener, records, record_store)?)))
    }

    pub fn vhost(&self) -> Option<&Backend> {
        if let Self::Vhost(backend) = self { Some(backend) } else { None }
    }

    /// The front end that is connected.
    pub fn client(&self) -> Option<Client> {
        self.vhost()?.client()
    }

    pub fn block_device(&self) -> Option<BlockDevice> {
        #[cfg(feature = "command")]
        if let Self::Ublk(device) = self {
            let (link, node, stalled) = (device.link(), device.node(), device.is_stalled());
            return Some(BlockDevice { link, node, stalled });
        }
        None
    }

    /// Whether the disk's user can reach the next process.
    pub fn outlives_the_process(&self) -> bool {
        self.vhost().is_none_or(Backend::outlives_the_process)
    }

    /// Begins to serve, or serves again after a pause or a hang-up.
    pub fn serve(&self) -> Result<()> {
        match self {
            Self::Vhost(backend) => backend.start(None),
            #[cfg(feature = "command")]
            Self::Ublk(device) => device.start(),
        }
    }

    /// Finishes the requests in flight and stops serving, whoever is using the disk.
    pub fn hang_up(&self) {
        match self {
            Self::Vhost(backend) => backend.hang_up(),
            #[cfg(feature = "command")]
            Self::Ublk(device) => device.hang_up(),
        }
    }

    /// Like [`Self::hang_up`], but it fails if anybody needs the data that `action` would destroy.
    pub fn hang_up_for(&self, disk: &Disk, action: Action) -> Result<ExclusiveAccess> {
        match self {
            // A front end that connects after `access_for` waits, and is refused in the end.
            Self::Vhost(backend) => disk.access_for(action).inspect(|_| backend.hang_up()),
            #[cfg(feature = "command")]
            Self::Ublk(device) => {
                disk.may(action, Force::No)?;
                let flag = if action == Action::Stop { "--discard" } else { "--force" };
                let in_use = |error| DataNeeded(format!("{error:#}. End that use, or add {flag}"));
                Ok(device.hang_up_if_unused().map_err(in_use)?)
            }
        }
    }

    /// Fails if a stop would cut off a user, whom the disk's ownership may know nothing of.
    pub fn check_unused(&self, disk: &Disk) -> Result<()> {
        #[cfg(feature = "command")]
        if let Self::Ublk(device) = self
            && let Err(error) = device.check_unused()
        {
            bail!(DataNeeded(format!("{error:#}. End that use, or run `stop --discard`")));
        }
        let Some(client) = self.client() else { return Ok(()) };
        let (name, who) = (disk.name(), client.who());
        bail!(DataNeeded(format!(
            "'{name}' is in use by {who}: stop that VM. To destroy the data, run `stop --discard`"
        )))
    }

    /// Blanks the disk, unless anybody needs its data.
    pub fn wipe(&self, disk: &Disk) -> Result<()> {
        match self {
            Self::Vhost(_) => disk.wipe(&disk.access_for(Action::Wipe)?, Force::No),
            #[cfg(feature = "command")]
            Self::Ublk(device) => disk.may(Action::Wipe, Force::No).and_then(|()| device.wipe()),
        }
    }

    /// Grows the disk, and tells its user.
    pub fn resize(&self, disk: &Disk, size: u64) -> Result<()> {
        match self {
            Self::Vhost(backend) => disk.store.resize(size).inspect(|()| backend.wake()),
            #[cfg(feature = "command")]
            Self::Ublk(device) => device.resize(size),
        }
    }

    /// Repairs a block device that has lost its queues. Call it regularly.
    pub fn repair(&self) {
        #[cfg(feature = "command")]
        if let Self::Ublk(device) = self {
            device.repair();
        }
    }

    /// Finishes the VMs' requests in flight, and leaves the rest to the next process. The caller
    /// exits.
    ///
    /// A host disk's queues run on until that exit, as in a kill. With threads that ended first,
    /// the next process has hung in Linux 6.12's driver, which has not been seen after a kill.
    pub fn detach_all<'a>(exports: impl Iterator<Item = &'a Self>) {
        // The disks stop side by side, so that no guest's pause includes another's.
        Backend::detach_all(exports.filter_map(Self::vhost));
    }
}

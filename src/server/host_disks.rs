//! A daemon that serves the host, and no VM.
//!
//! Such a daemon needs root and io_uring. One that guests can talk to must have neither, so a daemon
//! is of one kind from its start.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::front_end::FrontEnd;
use crate::disk::Disk;
use crate::records::{RecordStore, Records};

/// Makes the front ends of such a daemon. Only the command has an implementation.
pub trait HostDisks: Send + Sync {
    /// `records` are what an earlier process left of the disk, and are empty for a new one.
    fn front_end(
        &self,
        disk: &Arc<Disk>,
        records: &mut Records,
        record_store: &RecordStore,
    ) -> Result<Box<dyn FrontEnd>>;

    /// Deletes the devices of daemons that are gone, and those of this one that are not `in_use`.
    fn delete_strays(&self, in_use: &[PathBuf]) -> Result<()>;
}

#[cfg(not(feature = "command"))]
pub fn open(_: &mut Records, _: bool) -> Result<Option<Box<dyn HostDisks>>> {
    Ok(None)
}

#[cfg(feature = "command")]
pub use through_ublk::open;

#[cfg(feature = "command")]
mod through_ublk {
    use anyhow::{Context, anyhow};

    use super::*;
    use crate::api::link::LEASE_KEY;
    use crate::disk::{Action, Force, Occupied};
    use crate::export::ublk::{Driver, HostDisk, Lease};
    use crate::server::front_end::BlockDevice;

    /// `None` for a daemon that serves guests. It must come before the seccomp filter.
    pub fn open(records: &mut Records, locks_memory: bool) -> Result<Option<Box<dyn HostDisks>>> {
        let Some((number, file)) = records.take(LEASE_KEY)? else { return Ok(None) };
        let lease = Lease { number, file: file.context("the lease has no file")?.into() };
        Ok(Some(Box::new(Arc::new(Driver::open(lease, locks_memory)?))))
    }

    impl HostDisks for Arc<Driver> {
        fn front_end(
            &self,
            disk: &Arc<Disk>,
            records: &mut Records,
            record_store: &RecordStore,
        ) -> Result<Box<dyn FrontEnd>> {
            Ok(Box::new(HostDisk::new(disk.clone(), self.clone(), records, record_store.clone())?))
        }

        fn delete_strays(&self, in_use: &[PathBuf]) -> Result<()> {
            Driver::delete_strays(self, in_use)
        }
    }

    impl FrontEnd for HostDisk {
        fn block_device(&self) -> Option<BlockDevice> {
            Some(BlockDevice { link: self.link(), node: self.node(), stalled: self.is_stalled() })
        }

        fn serve(&self) -> Result<()> {
            self.start()
        }

        fn hang_up(&self) {
            HostDisk::hang_up(self);
        }

        fn check_unused(&self, _: &Disk) -> Result<()> {
            HostDisk::check_unused(self)
                .map_err(|error| anyhow!("{error:#}. End that use, or run `stop --discard`"))
        }

        fn hang_up_for(&self, disk: &Disk, action: Action) -> Result<Occupied> {
            disk.may(action, Force::No)?;
            let flag = if action == Action::Stop { "--discard" } else { "--force" };
            HostDisk::hang_up_if_unused(self)
                .map_err(|error| anyhow!("{error:#}. End that use, or add {flag}"))
        }

        fn wipe(&self, disk: &Disk) -> Result<()> {
            disk.may(Action::Wipe, Force::No)?;
            HostDisk::wipe(self)
        }

        fn resize(&self, _: &Disk, size: u64) -> Result<()> {
            HostDisk::resize(self, size)
        }

        fn hand_over(&self) {
            HostDisk::hand_over(self);
        }

        fn tend(&self) {
            HostDisk::tend(self);
        }
    }
}

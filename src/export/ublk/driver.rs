//! A process's access to the ublk driver, which all of its disks share.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::abi::{UBLK_F_UPDATE_SIZE, UBLK_F_USER_RECOVERY, UBLK_F_USER_RECOVERY_REISSUE};
use super::control::Control;
use super::lease::{Label, Lease};
use super::links;
use super::rings::SpareRings;
use crate::text::quote::shown;
use crate::text::throttled_log::warn_throttled;

const RECOVERY: u64 = UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE;
/// Earlier ones cannot delete a device that is open without waiting, and no feature bit says so.
const OLDEST_KERNEL: (u32, u32) = (6, 12);
/// The kernel sends no event when a device's server dies.
const SWEEP_EVERY: Duration = Duration::from_secs(2);

fn kernel_version() -> Option<(u32, u32)> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub struct Driver {
    pub(super) lease: Lease,
    pub(super) control: Control,
    pub(super) rings: SpareRings,
    /// What every new device asks for.
    pub(super) flags: u64,
    /// The host may swap to the disks, so a request must need no memory.
    pub(super) locks_memory: bool,
}

impl Driver {
    /// It must come before the seccomp filter.
    pub fn open(lease: Lease, locks_memory: bool) -> Result<Self> {
        let control = Control::new(&lease.file)?;
        let features = control.features().unwrap_or(0);
        ensure!(
            features & RECOVERY == RECOVERY
                && kernel_version().is_none_or(|it| it >= OLDEST_KERNEL),
            "this kernel's ublk driver is too old for host disks: install Linux 6.12 or later"
        );
        let flags = RECOVERY | features & UBLK_F_UPDATE_SIZE;
        Ok(Self { lease, control, rings: SpareRings::new()?, flags, locks_memory })
    }

    /// Deletes the devices of daemons that are gone, and those of this one that are not `in_use`.
    pub fn delete_strays(&self, in_use: &[PathBuf]) -> Result<()> {
        delete_strays(&self.lease, &self.control, in_use)
    }
}

/// Deletes the devices of daemons that are gone.
pub fn sweep() -> Result<()> {
    if links::all_devices().is_empty() {
        return Ok(());
    }
    let lease = Lease::take()?;
    delete_strays(&lease, &Control::new(&lease.file)?, &[])
}

/// Does what [`sweep`] does, until this process is ended.
pub fn keep_sweeping() -> Result<()> {
    let lease = Lease::take()?;
    let control = Control::new(&lease.file)?;
    loop {
        if let Err(error) = delete_strays(&lease, &control, &[]) {
            warn_throttled!("{error:#}");
        }
        std::thread::sleep(SWEEP_EVERY);
    }
}

fn delete_strays(lease: &Lease, control: &Control, in_use: &[PathBuf]) -> Result<()> {
    for id in links::all_devices() {
        let node = links::block_node(id);
        // Another user's device may not even let itself be looked at.
        let Ok(Some(info)) = control.info(id) else { continue };
        if in_use.contains(&node) || !lease.may_delete(Label(info.ublksrv_flags))? {
            continue;
        }
        log::warn!("{} was left by a process that was killed, and is deleted", shown(&node));
        delete_unserved(control, id).with_context(|| format!("cannot delete {}", shown(&node)))?;
    }
    Ok(())
}

/// Deletes a device that has no queue running, and fails the I/O that waits for it.
pub(super) fn delete_unserved(control: &Control, id: u32) -> io::Result<()> {
    links::remove_all_to(id);
    match control.stop(id).and_then(|()| control.delete(id)) {
        // Another process has found it too.
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        outcome => outcome,
    }
}

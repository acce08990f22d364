//! What a serving process gives up before it hears from any guest.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::broker::Broker;
use super::holds::Holds;
use super::records::DaemonRecord;
use super::served::ServedDisk;
use super::server::Server;
use crate::config::Seccomp;
use crate::sys::process::{self, Role};
use crate::sys::{self, landlock, seccomp};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::prepare_guard;

/// Whether the serving process has given up file access, or why not.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Landlock {
    On,
    NotInKernel,
    /// It cannot keep the broker's grants from the serving process.
    OldParent,
    /// Landlock would hide which processes have a host disk open.
    HostDisks,
    /// A process that can fork can pass for the operator, and name any file.
    NoSeccomp,
}

static LANDLOCK: OnceLock<Landlock> = OnceLock::new();

pub fn landlock() -> Option<Landlock> {
    LANDLOCK.get().copied()
}

/// `grants` is the broker's file of lasting grants, if the parent has one.
///
/// # Safety
/// The process has only one thread. So nothing has been logged yet.
pub unsafe fn confine(
    daemon: &DaemonRecord,
    role: Role,
    broker: Broker,
    grants: Option<OwnedFd>,
) -> Result<()> {
    let mode = daemon.seccomp.unwrap_or_default();
    let state = if role == Role::Host {
        Landlock::HostDisks
    } else if mode != Seccomp::On {
        Landlock::NoSeccomp
    } else if grants.is_none() {
        Landlock::OldParent
    } else {
        // SAFETY: the caller's promise is the one that this needs.
        let is_on = unsafe { landlock::confine() }.context("cannot give up file access")?;
        if is_on { Landlock::On } else { Landlock::NotInKernel }
    };
    let _ = LANDLOCK.set(state);
    match grants {
        Some(grants) if state == Landlock::On => broker.employ(grants)?,
        _ => broker.dismiss(),
    }
    // This may log, which starts a thread, so it comes after Landlock.
    prepare_guard();
    if daemon.lock_memory {
        process::lock_memory(role)?;
    }
    process::harden()?;
    if mode == Seccomp::Off {
        return Ok(());
    }
    seccomp::install(role, state == Landlock::On, mode == Seccomp::Log)
        .context("cannot install the seccomp filter (see --seccomp)")
}

impl Server {
    /// Gets the files ready that the parent's next order may need. Call it before taking the order.
    pub fn prepare_for_next_order(&self) {
        if landlock() == Some(Landlock::On) {
            self.make_way_for_new_devices();
            sys::broker::show_next_order();
        }
    }

    /// While disks are parked, their card may be given to a VM, and it returns with new nodes in
    /// `/dev`. Only a new process can open those. The parent gives that process the unread order.
    fn make_way_for_new_devices(&self) {
        let is_kept =
            |served: &ServedDisk| served.backend.client().is_none_or(|client| client.kept);
        if self.holds() != Holds::default()
            && landlock::has_new_devices()
            && !self.changes.is_closed()
            && self.changes.count() == 0
            && self.all().iter().all(|served| is_kept(served))
        {
            log::info!("a GPU has new nodes in /dev, so a new serving process takes over");
            let Err(error) = self.retire(&|_, _| true);
            warn_throttled!("{error:#}");
        }
    }
}

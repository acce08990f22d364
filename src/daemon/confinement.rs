//! What a serving process gives up before it hears from any guest.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::broker::Broker;
use super::records::DaemonRecord;
use crate::config::Seccomp;
use crate::sys::process::Role;
use crate::sys::{landlock, process, seccomp};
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

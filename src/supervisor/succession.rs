//! How a process passes the daemon on to the program that it `exec`s.
//!
//! Every later release must read this format.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::MemfdFlags;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use crate::sys::process;

/// It has the number of a memory file with the [`Will`].
const VARIABLE: &str = "VHOST_USER_VRAM_WILL";
/// In an upgrade, the name of the socket to the standby.
pub const STANDBY: &str = "standby";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Occasion {
    /// The parent has replaced itself, in a `restart`.
    Upgrade { standby: Option<u32> },
    /// The parent has died, and this process was its standby.
    Death,
}

#[derive(Serialize, Deserialize)]
struct Will {
    occasion: Occasion,
    descriptors: Vec<(String, RawFd)>,
}

/// Runs `binary` in this process, with the descriptors in `held`. It returns only if that fails.
pub fn exec(
    binary: &Path,
    arguments: &[OsString],
    held: &[(String, BorrowedFd<'_>)],
    occasion: Occasion,
) -> anyhow::Error {
    let attempt = || -> Result<Infallible> {
        let descriptors = held.iter().map(|(name, fd)| (name.clone(), fd.as_raw_fd())).collect();
        let mut will = File::from(rustix::fs::memfd_create("vram-will", MemfdFlags::empty())?);
        will.write_all(&serde_json::to_vec(&Will { occasion, descriptors })?)?;
        held.iter().try_for_each(|(_, fd)| fcntl_setfd(fd, FdFlags::empty()))?;
        let (name, arguments) = arguments.split_first().context("the daemon has no name")?;
        let mut command = Command::new(binary);
        command.arg0(name).args(arguments).env(VARIABLE, will.as_fd().as_raw_fd().to_string());
        Err(command.exec().into())
    };
    let Err(error) = attempt();
    for (_, fd) in held {
        let _ = fcntl_setfd(fd, FdFlags::CLOEXEC);
    }
    error
}

/// What [`exec`] has passed to this process.
pub struct Inheritance {
    pub(super) occasion: Occasion,
    pub(super) held: Vec<(String, OwnedFd)>,
}

impl Inheritance {
    /// `None` in a process that was started in any other way.
    ///
    /// # Safety
    /// The process has only one thread, since this changes the environment.
    pub unsafe fn take() -> Result<Option<Self>> {
        let Ok(number) = std::env::var(VARIABLE) else { return Ok(None) };
        // SAFETY: the caller has promised that no other thread reads the environment.
        unsafe { std::env::remove_var(VARIABLE) };
        let mut file = File::from(process::inherit(number.parse().context(VARIABLE)?)?);
        file.rewind()?;
        let Will { occasion, descriptors } = serde_json::from_reader(BufReader::new(file))?;
        let held = descriptors.into_iter().map(|(name, fd)| Ok((name, process::inherit(fd)?)));
        Ok(Some(Self { occasion, held: held.collect::<Result<_>>()? }))
    }
}

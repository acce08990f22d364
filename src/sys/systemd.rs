//! What systemd is doing with this process, and with the host.

use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::signals;

/// Whether systemd has started process `pid` as a service. A shell may have inherited the variable
/// from its terminal's service, so the variable must name this very process.
pub fn has_started(pid: u32) -> bool {
    std::env::var("SYSTEMD_EXEC_PID") == Ok(pid.to_string())
}

/// How many descriptors systemd will hold for this service's next start. From version 254 it sets
/// the variable itself, and for earlier versions our units do.
pub fn descriptor_store_size() -> usize {
    let size = std::env::var("FDSTORE").ok().filter(|_| has_started(std::process::id()));
    size.and_then(|text| text.parse().ok()).unwrap_or(0)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manager {
    System,
    User,
}

impl Manager {
    /// What `systemctl` prints, which is nothing if it cannot be asked.
    fn ask(self, words: &[&str]) -> String {
        if !sd_notify::booted().unwrap_or(false) {
            return String::new();
        }
        let mut command = Command::new("systemctl");
        command.args((self == Self::User).then_some("--user")).args(words);
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).stderr(Stdio::null());
        signals::unblock_in(&mut command);
        command.output().map(|it| String::from_utf8_lossy(&it.stdout).into()).unwrap_or_default()
    }

    pub fn is_shutting_down(self) -> bool {
        self.ask(&["is-system-running"]).trim() == "stopping"
    }

    /// Whether `unit` is being stopped in order to be started again.
    #[cfg(feature = "command")]
    pub fn is_restarting(self, unit: &str) -> bool {
        let jobs = self.ask(&["list-jobs", "--no-legend", "--full", "--", unit]);
        // Each line has a job's number, unit, type and state.
        jobs.lines().any(|job| job.split_whitespace().nth(2) == Some("restart"))
    }
}

/// Whether `folder` is in the `/tmp` or `/var/tmp` of `PrivateTmp=yes`, which a stop deletes.
pub fn is_private_tmp(folder: &Path) -> bool {
    let Ok(status) = statx(CWD, folder, AtFlags::empty(), StatxFlags::MNT_ID) else { return false };
    let id = status.stx_mnt_id.to_string();
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    String::from_utf8_lossy(&mounts).lines().any(|line| {
        // The first field is the mount's id, and the fourth the folder that is mounted there.
        let mut fields = line.split(' ');
        fields.next() == Some(&id)
            && fields.nth(2).is_some_and(|it| it.contains("/systemd-private-"))
    })
}

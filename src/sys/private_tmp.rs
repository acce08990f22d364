//! Recognising the `/tmp` and `/var/tmp` that systemd gives a service with `PrivateTmp=yes`.

use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// Whether systemd deletes `folder` when this service stops.
pub fn contains(folder: &Path) -> bool {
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

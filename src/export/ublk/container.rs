//! Lets a container end though it has mounted a disk whose daemon runs inside it.
//!
//! When a container's first process ends, the kernel kills all the others at once. The last process
//! to leave a mount namespace unmounts its file systems, and a host disk whose daemon is dead holds
//! that I/O for ever. With the daemon in a namespace of its own, the first process is the last to
//! leave, and it unmounts before the daemon is killed.
//!
//! If yet another process has that mount, only `sweep` from outside the container can end the wait.
//! The package runs it on the host while any ublk device exists.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::ptr::null;

/// The inode of the host's own PID namespace: `PROC_PID_INIT_INO` in Linux.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// In a container, gives the daemon its own copy of the mounts as they are now. It must come before
/// any thread or process is started, since those would stay behind.
///
/// On the host nothing kills the daemon's processes together, and the daemon should see later mounts.
pub fn leave_mount_namespace_of_container() {
    let namespace = std::fs::metadata("/proc/self/ns/pid");
    if namespace.is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE)
        && let Err(error) = unshare_mounts()
    {
        log::warn!(
            "cannot leave the container's mount namespace ({error}): unmount the disks before the \
             container ends, or it hangs"
        );
    }
}

fn unshare_mounts() -> io::Result<()> {
    // Under shared propagation, a later mount of one of our disks would appear in our copy too.
    let private = libc::MS_REC | libc::MS_PRIVATE;
    // SAFETY: `unshare` takes no memory, and with this flag it leaves the descriptors alone. A change
    // of propagation reads only the target, which is a C string.
    let is_done = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(null(), c"/".as_ptr(), null(), private, null()) == 0
    };
    if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! Guards against a device whose daemon has died, since the kernel holds its I/O for ever.
//!
//! To make such devices findable, each daemon takes a *lease*: it locks one byte of the driver's
//! control file until both of its processes have gone, and labels its devices with that offset.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::null;

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;

const CONTROL: &str = "/dev/ublk-control";
const NUMBERS: u32 = 1 << 24;
/// The inode of the host's own PID namespace: `PROC_PID_INIT_INO` in Linux.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Lease {
    /// The control file, which holds the lock.
    pub file: File,
    pub number: u32,
}

impl Lease {
    /// Fails, with the remedy, if this host or this user cannot have a host disk.
    pub fn take() -> Result<Self> {
        let file = open_control()?;
        loop {
            let number = fastrand::u32(..NUMBERS);
            match lock(&file, libc::F_OFD_SETLK, number) {
                Ok(_) => return Ok(Self { file, number }),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).with_context(|| format!("cannot lock {CONTROL}")),
            }
        }
    }

    /// Waits until the daemon that has the lease `number` is gone.
    pub fn await_end(number: u32) -> Result<()> {
        let file = open_control()?;
        loop {
            match lock(&file, libc::F_OFD_SETLKW, number) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    /// A container may have a control file of its own, in which the locks of other daemons do not
    /// show. So a device is only ever judged through the file by which it was made.
    fn control_file(&self) -> io::Result<u64> {
        let metadata = self.file.metadata()?;
        let identity = [metadata.dev(), metadata.ino()].map(u64::to_le_bytes);
        // Other servers keep flags in the low bits of a label, and never set the highest.
        Ok(u64::from(crc32fast::hash(identity.as_flattened()) >> 8) | 1 << 23)
    }

    /// Makes the *label* that the kernel stores with a device. From the top it has 24 bits for the
    /// control file, 24 for the daemon's lease, and 16 that tell the daemon's devices apart.
    pub fn new_label(&self) -> io::Result<u64> {
        let owner = self.control_file()? << 24 | u64::from(self.number);
        Ok(owner << 16 | u64::from(fastrand::u16(..)))
    }

    /// Whether a device with this label is this daemon's, or that of a daemon that is gone.
    pub fn may_delete(&self, label: u64) -> io::Result<bool> {
        if label >> 40 != self.control_file()? {
            return Ok(false);
        }
        // The question is whether a lock would be refused, so our own does not count.
        let found = lock(&self.file, libc::F_OFD_GETLK, (label >> 16) as u32 % NUMBERS)?;
        Ok(found.l_type == libc::F_UNLCK as i16)
    }
}

fn open_control() -> Result<File> {
    let rights = rustix::thread::capabilities(None)?.effective;
    let opened = File::options().read(true).write(true).open(CONTROL);
    ensure!(
        !opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound),
        "host disks need Linux's ublk driver, and there is no {CONTROL}: run `sudo modprobe \
         ublk_drv`. If that finds no module, install a kernel that has it, such as Debian's 6.12"
    );
    ensure!(
        rights.contains(CapabilitySet::SYS_ADMIN),
        "host disks need root, with CAP_SYS_ADMIN: use sudo, or the service vhost-user-vram-host"
    );
    opened.with_context(|| format!("cannot open {CONTROL}, which host disks need"))
}

/// Passes a write lock on the byte at `offset` to `fcntl`, and returns the updated structure.
fn lock(file: &File, command: libc::c_int, offset: u32) -> io::Result<libc::flock> {
    let mut range = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: offset.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: each of the commands for locks takes a pointer to this structure.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(range)
}

/// In a container, gives the daemon its own copy of the mounts as they are now. It must come before
/// any thread or process is started, since those would stay behind.
///
/// When a container's first process ends, the kernel kills all the others at once. The last one in
/// the mount namespace unmounts its file systems, which hangs on a disk whose daemon is dead. With
/// the daemon elsewhere, the first process is the last, and unmounts before the kill. If another
/// process has that mount too, only the `sweep` that the package runs on the host ends the wait.
pub fn leave_mount_namespace_of_container() {
    // On the host nothing kills the daemon's processes together, and it should see later mounts.
    if !std::fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() != HOST_PID_NAMESPACE) {
        return;
    }
    // Under shared propagation, a later mount of one of our disks would appear in our copy too.
    let private = libc::MS_REC | libc::MS_PRIVATE;
    // SAFETY: `unshare` takes no memory, and with this flag it leaves the descriptors alone. A
    // change of propagation reads only the target, which is a C string.
    let is_done = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(null(), c"/".as_ptr(), null(), private, null()) == 0
    };
    if !is_done {
        let error = io::Error::last_os_error();
        log::warn!(
            "cannot leave the container's mount namespace ({error}): unmount the disks before the \
             container ends, or it hangs"
        );
    }
}

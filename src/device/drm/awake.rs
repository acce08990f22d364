//! Keeps Linux from powering an idle card down, which would move the disk to host RAM.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::card::Card;

/// The drivers suspend a card 5 s after its last ioctl. An open node alone does not hold it.
const PERIOD: Duration = Duration::from_secs(1);

/// `struct drm_version`: three numbers, then a length and a pointer for each of three strings.
/// With lengths of zero, the driver writes no string.
#[derive(Default)]
#[repr(C)]
struct DrmVersion {
    numbers: [libc::c_int; 3],
    strings: [[usize; 2]; 3],
}

const DRM_IOCTL_VERSION: libc::Ioctl = libc::_IOWR::<DrmVersion>(b'd' as u32, 0);

/// The card stays awake until this is dropped.
pub struct KeepAwake {
    _stop_on_drop: Sender<()>,
}

impl KeepAwake {
    /// The calls get a thread of their own, because they block while the card resets.
    pub fn start(card: &Card) -> io::Result<Self> {
        let node = card.open_render_node()?;
        let (sender, stopped) = channel();
        crate::sys::spawn("keep-awake", move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                let mut version = DrmVersion::default();
                // SAFETY: the structure is the one that this request takes.
                unsafe { libc::ioctl(node.as_raw_fd(), DRM_IOCTL_VERSION, &raw mut version) };
            }
        })?;
        Ok(Self { _stop_on_drop: sender })
    }
}

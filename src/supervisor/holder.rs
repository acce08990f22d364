//! Who holds the parent's descriptors for the next parent.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use sd_notify::NotifyState;

use super::standby::{Message, Standby};
use crate::sys::poll;
use crate::text::throttled_log::warn_throttled;

/// How long a holder may take to catch up.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Holder {
    /// Its descriptor store lasts through a restart of the service, and through a kill.
    Systemd,
    Standby(Standby),
    Nobody,
}

fn tell_systemd(what: &[NotifyState<'_>], fd: Option<BorrowedFd<'_>>) {
    if let Err(error) = sd_notify::notify_with_fds(false, what, fd.as_slice()) {
        warn_throttled!("cannot reach systemd's descriptor store: {error}");
    }
}

impl Holder {
    pub fn store(&self, name: &str, fd: BorrowedFd<'_>) {
        match self {
            // systemd would otherwise drop a socket whose other end has hung up.
            Self::Systemd => tell_systemd(
                &[NotifyState::FdStore, NotifyState::FdName(name), NotifyState::Custom("FDPOLL=0")],
                Some(fd),
            ),
            Self::Standby(standby) => standby.send(&Message::Store(name.into()), Some(fd)),
            Self::Nobody => {}
        }
    }

    pub fn remove(&self, name: &str) {
        match self {
            Self::Systemd => {
                tell_systemd(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)], None);
            }
            Self::Standby(standby) => standby.send(&Message::Remove(name.into()), None),
            Self::Nobody => {}
        }
    }

    /// Waits until the holder has closed what was removed, which may be memory or a lock.
    pub fn catch_up(&self) {
        let Ok((closed, to_close)) = std::io::pipe() else { return };
        match self {
            Self::Systemd => {
                tell_systemd(&[NotifyState::Custom("BARRIER=1")], Some(to_close.as_fd()))
            }
            Self::Standby(standby) => standby.send(&Message::Barrier, Some(to_close.as_fd())),
            Self::Nobody => {}
        }
        drop(to_close);
        poll(&mut [PollFd::new(&closed, PollFlags::HUP)], Some(PATIENCE));
    }

    /// Has it close all that it holds, which has these `names`.
    pub fn dismiss(self, names: &[String]) {
        if let Self::Standby(standby) = self {
            return standby.dismiss();
        }
        names.iter().for_each(|name| self.remove(name));
        self.catch_up();
    }
}

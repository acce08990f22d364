//! What the serving process looks after by itself, twice a second.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::ending::Cause;
use super::served::{SOCKET, ServedDisk};
use super::server::Server;
use super::stopping::SAVE_AGAIN;
use crate::disk::{Action, Force};
use crate::text::quote::shown;
use crate::text::throttled_log::warn_throttled;

const EVERY: Duration = Duration::from_millis(500);

fn is_missing(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

impl Server {
    pub fn keep_house(self: &Arc<Self>) {
        let mut next_ending = Instant::now();
        loop {
            std::thread::sleep(EVERY);
            self.end_abandoned_hold();
            self.stop_if_due();
            for served in self.all() {
                let name = served.disk.name();
                let has_ended = served.backend.has_ended() && !served.disk.is_needed();
                if has_ended
                    && Instant::now() >= next_ending
                    && let Err(error) = self.end_with_connection(&served)
                {
                    log::error!("{name}: its front end has left: {error:#}");
                    next_ending = Instant::now() + SAVE_AGAIN;
                }
                served.backend.tend();
                if let Err(error) = self.mend_socket(&served) {
                    warn_throttled!("{name}: its socket's file is gone: {error:#}");
                }
                if let Err(error) = served.disk.store.reclaim() {
                    warn_throttled!("{name}: cannot free discarded memory: {error:#}");
                }
            }
        }
    }

    /// The disk of a connected `--fd` ends with its front end, and the daemon with its only disk.
    fn end_with_connection(&self, served: &Arc<ServedDisk>) -> Result<()> {
        if self.all().len() == 1 && self.pending.lock().is_empty() {
            match self.shut_down(Cause::ConnectionEnded(None), || ())? {}
        }
        self.change_if_idle(served, || self.remove(served, Action::Remove, Force::Yes))
    }

    /// Makes a disk's socket again if its file has been deleted, as by a cleaner of old files.
    fn mend_socket(&self, served: &Arc<ServedDisk>) -> Result<()> {
        let path = served.record.socket_path.as_ref().filter(|path| is_missing(path));
        let Some((path, backend)) = path.zip(served.backend.vhost()) else { return Ok(()) };
        self.change_if_idle(served, || {
            let group = served.record.socket_group.clone();
            let socket =
                self.parent.listen(served.record_store.key(SOCKET), Some(path.clone()), group)?;
            backend.listen_at(socket.into());
            ensure!(!is_missing(path), "systemd has made {}: restart its socket unit", shown(path));
            log::warn!("{}: {} was deleted, and is made again", served.disk.name(), shown(path));
            Ok(())
        })
    }

    /// Leaves the change to the next round while a command is busy, or the process is leaving.
    fn change_if_idle(
        &self,
        served: &Arc<ServedDisk>,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(_changing) = self.changes.begin() else { return Ok(()) };
        let Some(_alone) = self.try_lock_membership() else { return Ok(()) };
        let is_listed = self.all().iter().any(|other| Arc::ptr_eq(other, served));
        if is_listed { change() } else { Ok(()) }
    }
}

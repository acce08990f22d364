//! One front end's use of a disk, from its arrival until it has gone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::guest::{Fingerprint, Guest, ObservedGuest, Process};
use super::instance::{Disk, ExclusiveAccess};
use super::ownership::{Event, Verdict};

/// No other front end, and no `wipe` or `remove`, gets the disk while this lives.
pub struct Attachment {
    pub disk: Arc<Disk>,
    access: ExclusiveAccess,
    /// The guest that has joined.
    guest: Mutex<Option<Guest>>,
    /// The ownership record already says that this guest has changed the contents.
    has_written: AtomicBool,
}

impl Attachment {
    /// `None` if the disk still has another user after `timeout`.
    pub fn begin(disk: &Arc<Disk>, timeout: Duration) -> Option<Arc<Self>> {
        let access = disk.try_access(timeout)?;
        let has_written = AtomicBool::new(false);
        Some(Arc::new(Self { disk: disk.clone(), access, guest: Mutex::new(None), has_written }))
    }

    /// For the host's own kernel. No guest ever uses such a disk, so no write needs a record.
    pub fn begin_for_host(disk: &Arc<Disk>, timeout: Duration) -> Option<Arc<Self>> {
        Self::begin(disk, timeout).inspect(|it| it.has_written.store(true, Release))
    }

    pub fn judge(&self, seen: &ObservedGuest) -> Verdict {
        let ownership = self.disk.ownership.lock();
        ownership.judge(seen, ownership.now)
    }

    /// Judges a guest, and lets it in if the verdict serves it. The disk is wiped first if a
    /// newcomer must not see what is there. No queue may be running.
    pub fn admit(&self, seen: &ObservedGuest) -> Result<Verdict> {
        let mut guest = self.guest.lock();
        loop {
            // The lock keeps a mirror from changing the contents between verdict and entry.
            let mut ownership = self.disk.ownership.lock();
            let verdict = ownership.judge(seen, ownership.now);
            log::debug!("{}: the verdict on {} is {verdict:?}", self.disk.name(), seen.name);
            if verdict == Verdict::Newcomer && ownership.needs_wipe(ownership.now.privacy) {
                self.disk.erase(ownership, &self.access)?;
                continue;
            }
            if verdict.serves() {
                ownership.apply(Event::Joins(seen))?;
                ownership.now.is_connected = true;
                *guest = Some(seen.guest());
                self.has_written.store(false, Release);
            }
            return Ok(verdict);
        }
    }

    /// The guest that joined last has kept its connection through a change of the serving process.
    pub fn rejoin(&self) {
        self.disk.ownership.lock().now.is_connected = true;
    }

    /// Records where the rings of a guest that is being served lie, if it has moved them.
    pub fn follow(&self, seen: &ObservedGuest) -> Result<()> {
        let mut guest = self.guest.lock();
        if *guest != Some(seen.guest()) {
            self.disk.ownership.lock().apply(Event::Joins(seen))?;
            *guest = Some(seen.guest());
            self.has_written.store(false, Release);
        }
        Ok(())
    }

    /// The rings of the guest that was being served have all stopped. It must be admitted anew.
    pub fn note_stop(&self, at: Fingerprint, is_migrating: bool) -> Result<()> {
        self.disk.ownership.lock().apply(Event::Stops { at, is_migrating })
    }

    /// The rings of a guest that was refused have stopped, and it has had errors on them.
    pub fn note_errors(&self, process: Option<Process>) -> Result<()> {
        self.disk.ownership.lock().apply(Event::HadErrors(process))
    }

    /// Whether it is on record where the rings of the guest that was being served have stopped.
    pub fn is_stop_noted(&self) -> bool {
        self.disk.ownership.lock().fingerprint().is_some()
    }

    /// Takes back the admission of a guest that has turned out to have run elsewhere.
    pub fn disown(&self, seen: &ObservedGuest) -> Result<()> {
        let mut guest = self.guest.lock();
        *guest = None;
        self.has_written.store(false, Release);
        let mut ownership = self.disk.ownership.lock();
        ownership.now.is_connected = false;
        ownership.apply(Event::Disproved(seen))
    }

    /// Must succeed before a request changes the contents. The first call persists that the
    /// contents differ from what any other guest saw, and later calls only read a flag.
    #[inline]
    pub fn allow_write(&self) -> Result<()> {
        if self.has_written.load(Acquire) { Ok(()) } else { self.record_first_write() }
    }

    #[cold]
    fn record_first_write(&self) -> Result<()> {
        let guest = self.guest.lock();
        let writer = guest.context("no guest has been admitted")?;
        self.disk.ownership.lock().apply(Event::Writes(writer))?;
        self.has_written.store(true, Release);
        Ok(())
    }

    /// The front end of a guest that was served has hung up. No queue may be running.
    pub fn leave(&self) {
        let mut ownership = self.disk.ownership.lock();
        ownership.now.is_connected = false;
        let left = ownership.apply(Event::Leaves);
        drop(ownership);
        if let Err(error) = left.and_then(|()| self.disk.wipe_if_abandoned(&self.access)) {
            log::error!("{}: cannot wipe: {error:#}", self.disk.name());
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.disk.ownership.lock().now.is_connected = false;
    }
}

//! One front end's use of a disk, from its arrival until it has gone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::fingerprint::Fingerprint;
use super::guest::{Evidence, Guest, Process};
use super::instance::Disk;
use super::occupancy::Occupied;
use super::ownership::{Event, Verdict};

/// No other front end, and no `wipe` or `remove`, gets the disk while this lives.
pub struct Attachment {
    pub disk: Arc<Disk>,
    occupied: Occupied,
    /// The guest that has joined.
    guest: Mutex<Option<Guest>>,
    /// It is on record that this guest has changed the contents.
    has_written: AtomicBool,
}

impl Attachment {
    /// `None` if the disk is still occupied after `patience`.
    pub fn begin(disk: &Arc<Disk>, patience: Duration) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            occupied: disk.occupancy.take(patience)?,
            disk: disk.clone(),
            guest: Mutex::new(None),
            has_written: AtomicBool::new(false),
        }))
    }

    /// For the host's own kernel. No guest ever uses such a disk, so there is nobody to tell it
    /// from, and no write needs a record.
    pub fn begin_for_host(disk: &Arc<Disk>, patience: Duration) -> Option<Arc<Self>> {
        let attachment = Self::begin(disk, patience)?;
        attachment.has_written.store(true, Release);
        Some(attachment)
    }

    pub fn judge(&self, evidence: &Evidence) -> Verdict {
        self.disk.custody.lock().judge(evidence)
    }

    /// Judges a guest, and lets it in if the verdict serves it. A newcomer comes in after a wipe if
    /// it must not see what is there. No queue may be running.
    pub fn admit(&self, evidence: &Evidence) -> Result<Verdict> {
        let mut guest = self.guest.lock();
        loop {
            // A mirror could otherwise begin to change the contents between verdict and entry.
            let mut custody = self.disk.custody.lock();
            let verdict = custody.judge(evidence);
            if verdict == Verdict::Newcomer && custody.ownership().needs_wipe(custody.privacy) {
                custody.apply(Event::WipeBegins)?;
                drop(custody);
                self.disk.carry_out_wipe(&self.occupied)?;
                continue;
            }
            if verdict.serves() {
                custody.apply(Event::Joins(evidence))?;
                custody.is_connected = true;
                *guest = Some(evidence.guest());
                self.has_written.store(false, Release);
            }
            return Ok(verdict);
        }
    }

    /// The guest that joined last has kept its connection through a change of the serving process.
    pub fn rejoin(&self) {
        self.disk.custody.lock().is_connected = true;
    }

    /// Records the place that the rings of a guest that is being served have now.
    pub fn follow(&self, evidence: &Evidence) -> Result<()> {
        let mut guest = self.guest.lock();
        if *guest != Some(evidence.guest()) {
            self.disk.custody.lock().apply(Event::Joins(evidence))?;
            *guest = Some(evidence.guest());
            self.has_written.store(false, Release);
        }
        Ok(())
    }

    /// The rings of the guest that was being served have all stopped. It must be admitted anew.
    pub fn note_stop(&self, at: Fingerprint, is_migrating: bool) -> Result<()> {
        self.disk.custody.lock().apply(Event::Stops { at, is_migrating })
    }

    /// The rings of a guest that was refused have stopped, and it has had errors on them.
    pub fn note_errors(&self, process: Option<Process>) -> Result<()> {
        self.disk.custody.lock().apply(Event::HadErrors(process))
    }

    /// Whether it is on record where the rings of the guest that was being served have stopped.
    pub fn is_stop_noted(&self) -> bool {
        self.disk.custody.lock().ownership().fingerprint().is_some()
    }

    /// Takes back the admission of a guest that has turned out to have run elsewhere.
    pub fn disown(&self, evidence: &Evidence) -> Result<()> {
        let mut guest = self.guest.lock();
        *guest = None;
        self.has_written.store(false, Release);
        let mut custody = self.disk.custody.lock();
        custody.is_connected = false;
        custody.apply(Event::Disproved(evidence))
    }

    /// Must succeed before a request changes the contents. The first call puts it on record that
    /// they are no longer what any other guest saw, and later ones only read a flag.
    #[inline]
    pub fn allow_write(&self) -> Result<()> {
        if self.has_written.load(Acquire) { Ok(()) } else { self.record_first_write() }
    }

    #[cold]
    fn record_first_write(&self) -> Result<()> {
        let guest = self.guest.lock();
        let writer = guest.context("no guest has been admitted")?;
        self.disk.custody.lock().apply(Event::Writes(writer))?;
        self.has_written.store(true, Release);
        Ok(())
    }

    /// The front end of a guest that was served has hung up. No queue may be running.
    pub fn leave(&self) {
        let left = {
            let mut custody = self.disk.custody.lock();
            custody.is_connected = false;
            custody.apply(Event::Leaves)
        };
        if let Err(error) = left.and_then(|()| self.disk.wipe_abandoned(&self.occupied)) {
            log::error!("{}: cannot wipe: {error:#}", self.disk.name());
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.disk.custody.lock().is_connected = false;
    }
}

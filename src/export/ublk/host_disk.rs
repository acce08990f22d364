//! A disk's block device through the disk's life.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::device::{Device, Kept};
use super::driver::Driver;
use super::links;
use super::users::{Unused, ensure_unused};
use crate::disk::{Attachment, DataNeeded, Disk, Force, Occupied};
use crate::records::{Record, RecordStore, Records};
use crate::text::throttled_log::warn_throttled;

/// A try that fails may use rings up, so they must not come thick and fast.
const RETRY: Duration = Duration::from_secs(5);

/// Serves a disk to the host.
pub struct HostDisk {
    disk: Arc<Disk>,
    driver: Arc<Driver>,
    record_store: RecordStore,
    /// It is held through each change of the device.
    state: Mutex<State>,
    /// The kernel's device, whether or not it is being served. This lock is only held briefly.
    kept: Mutex<Option<Kept>>,
}

enum State {
    /// Not started yet, hung up on or handed over.
    Closed,
    /// The device should be served, and the try at this time has failed.
    Wanted(Instant),
    Serving(Device),
}

impl HostDisk {
    /// Nothing is served until it is started. `records` are empty for a new disk.
    pub fn new(
        disk: Arc<Disk>,
        driver: Arc<Driver>,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Self> {
        let kept = records.take_record()?.map(|(kept, _)| kept);
        Ok(Self {
            disk,
            driver,
            record_store,
            state: Mutex::new(State::Closed),
            kept: Mutex::new(kept),
        })
    }

    pub fn link(&self) -> PathBuf {
        links::link_of(self.disk.name())
    }

    /// `None` while there is no device.
    pub fn node(&self) -> Option<PathBuf> {
        self.kept.lock().map(|kept| links::block_node(kept.id))
    }

    /// Whether it should be served, and could not be.
    pub fn is_stalled(&self) -> bool {
        self.state.try_lock().is_some_and(|state| matches!(*state, State::Wanted(_)))
    }

    /// Serves the device that an earlier process has left, or else a new one. If that fails,
    /// [`Self::tend`] tries again.
    pub fn start(&self) -> Result<()> {
        self.attach(&mut self.state.lock())
    }

    fn attach(&self, state: &mut State) -> Result<()> {
        *state = State::Wanted(Instant::now());
        if self.disk.is_wiping() {
            self.disk.finish_wipe(&self.disk.take_from_front_ends())?;
        }
        let attachment = Attachment::begin_for_host(&self.disk, Duration::from_secs(2));
        let attachment = attachment.context("the disk is in use")?;
        let device = match self.recover(&attachment)? {
            Some(device) => device,
            None => Device::create(&self.driver, &attachment, &self.record_store)?,
        };
        *self.kept.lock() = Some(device.kept);
        *state = State::Serving(device);
        Ok(())
    }

    fn recover(&self, attachment: &Arc<Attachment>) -> Result<Option<Device>> {
        let Some(mut kept) = *self.kept.lock() else { return Ok(None) };
        let recovered = Device::recover(&mut kept, &self.driver, attachment, &self.record_store);
        *self.kept.lock() = Some(kept);
        if let Ok(None) = recovered {
            log::warn!("{}: its device is gone, so it gets a new one", self.disk.name());
            *self.kept.lock() = None;
        }
        recovered.context("cannot take its device over")
    }

    /// Mends a device that has lost its queues. Call it regularly.
    pub fn tend(&self) {
        let Some(mut state) = self.state.try_lock() else { return };
        let needs_mending = match &*state {
            State::Closed => false,
            State::Wanted(tried) => tried.elapsed() > RETRY,
            State::Serving(device) => device.is_broken(),
        };
        if needs_mending && let Err(error) = self.attach(&mut state) {
            warn_throttled!("{}: it is not served, for now: {error:#}", self.disk.name());
        }
    }

    /// Finishes the requests that have begun, and leaves the device to the next process.
    pub fn hand_over(&self) {
        *self.state.lock() = State::Closed;
    }

    /// Removes the device, even if it is in use.
    pub fn hang_up(&self) {
        let mut state = self.state.lock();
        let unused = self.ensure_unused(&state).inspect_err(|user| {
            log::warn!("{}: {user:#}. Its I/O fails from now on", self.disk.name());
        });
        self.detach(&mut state, unused.ok().flatten());
    }

    /// The error says who is using the device.
    pub fn check_unused(&self) -> Result<()> {
        let unused = self.ensure_unused(&self.state.lock());
        unused.map(drop).with_context(|| DataNeeded(format!("'{}' is in use", self.disk.name())))
    }

    /// Removes the device. The error says who is using it.
    pub fn hang_up_if_unused(&self) -> Result<Occupied> {
        self.vacate(&mut self.state.lock())
    }

    /// Blanks the disk, which gets a new device.
    pub fn wipe(&self) -> Result<()> {
        let mut state = self.state.lock();
        let wiped = self.disk.wipe(&self.vacate(&mut state)?, Force::No);
        wiped.and(self.attach(&mut state))
    }

    /// Where the kernel cannot change a device's size, the disk gets a new device.
    pub fn resize(&self, size: u64) -> Result<()> {
        let store = &self.disk.store;
        let mut state = self.state.lock();
        if let State::Serving(device) = &*state
            && device.can_grow()
        {
            store.resize(size)?;
            return device.announce_size(&self.driver, &self.disk);
        }
        if size <= store.size() {
            // This does nothing, or explains that a disk cannot shrink.
            return store.resize(size);
        }
        let occupied = self
            .vacate(&mut state)
            .context("before Linux 6.16, a host disk grows only while nothing uses it")?;
        let grown = store.resize(size);
        drop(occupied);
        grown.and(self.attach(&mut state))
    }

    fn vacate(&self, state: &mut State) -> Result<Occupied> {
        let name = self.disk.name();
        ensure!(!matches!(state, State::Closed), "'{name}' is being removed");
        let unused = self.ensure_unused(state).with_context(|| format!("'{name}' is in use"))?;
        self.detach(state, unused);
        Ok(self.disk.take_from_front_ends())
    }

    /// `None` if there is no device.
    fn ensure_unused(&self, state: &State) -> Result<Option<Unused>> {
        match state {
            State::Serving(device) if !device.is_broken() => {
                ensure_unused(device.kept.id).map(Some)
            }
            _ if self.kept.lock().is_none() => Ok(None),
            // Opening a device that nobody serves could wait for ever.
            _ => bail!("its device is not being served, and may have users"),
        }
    }

    fn detach(&self, state: &mut State, unused: Option<Unused>) {
        let was = std::mem::replace(state, State::Closed);
        let Some(kept) = self.kept.lock().take() else { return };
        // This fails only once the parent has gone, and then no record matters any more.
        let _ = self.record_store.delete(Kept::KEY);
        let stopped = match was {
            State::Serving(device) if !device.is_broken() => device.stop(&self.driver),
            other => {
                drop(other);
                Ok(())
            }
        };
        // The kernel frees a device only once it is closed.
        drop(unused);
        if let Err(error) = stopped.and(kept.delete(&self.driver)) {
            log::error!("{}: cannot delete its device: {error:#}", self.disk.name());
        }
    }
}

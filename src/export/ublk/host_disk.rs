//! A disk's block device through its life: making it, taking it over from a process that has ended,
//! and deleting it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::driver::{ANY, DEPTH, Driver, UblkInfo};
use super::nodes;
use super::worker::{Setup, Threads, fill_empty_queues};
use crate::disk::{Attachment, DataNeeded, Disk, ExclusiveAccess, Force};
use crate::export::blk::SECTOR;
use crate::records::{Record, RecordStore, Records};
use crate::text::quote::shown;
use crate::text::throttled_log::warn_throttled;

/// Each queue costs 16 MiB of buffers, and this many can fill a card's link.
const MAX_QUEUES: u16 = 4;
/// The most bytes in a request. The kernel splits longer ones.
const MAX_REQUEST: u32 = 128 << 10;
/// The most bytes in a discard, which holds up the requests behind it.
const MAX_DISCARD: u64 = 64 << 20;
/// The longest that the kernel takes to notice a dead queue is its default timeout of 30 s.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(40);
/// Time for the kernel's work on a closed ring, which could abort the next ring's commands.
const SETTLE: Duration = Duration::from_millis(200);
/// The time between tries to serve a device. It is long, since a failed try may use rings up.
const RETRY: Duration = Duration::from_secs(5);

/// What the next process needs to know of a device. It is written once the device serves, and
/// deleted first, so a device of ours without it is a stray.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct DeviceRecord {
    id: u32,
    /// Tells the device from a later device with the same number. See `Lease::new_label`.
    label: u64,
    /// A recovery has begun, and not ended.
    recovering: bool,
}

impl Record for DeviceRecord {
    const KEY: &str = "ublk";
}

/// Serves a disk to the host.
pub struct HostDisk {
    disk: Arc<Disk>,
    driver: Arc<Driver>,
    record_store: RecordStore,
    /// This lock is held through each change of the device.
    state: Mutex<State>,
    /// The kernel's device, whether or not it is being served. This lock is only held briefly.
    device: Mutex<Option<DeviceRecord>>,
}

enum State {
    /// Not started yet, hung up on or detached.
    Closed,
    /// The device should be served, and the try at this time has failed.
    Wanted(Instant),
    Serving(Threads),
}

impl HostDisk {
    /// Nothing is served until it is started. `records` are empty for a new disk.
    pub fn new(
        disk: Arc<Disk>,
        driver: Arc<Driver>,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Self> {
        let device = Mutex::new(records.take_record()?.map(|(device, _)| device));
        Ok(Self { disk, driver, record_store, state: Mutex::new(State::Closed), device })
    }

    pub fn link(&self) -> PathBuf {
        Path::new(nodes::LINKS).join(self.disk.name())
    }

    /// `None` while there is no device.
    pub fn node(&self) -> Option<PathBuf> {
        self.device.lock().map(|device| nodes::block_node(device.id))
    }

    /// Whether the device should be served, and could not be.
    pub fn is_stalled(&self) -> bool {
        self.state.try_lock().is_some_and(|state| matches!(*state, State::Wanted(_)))
    }

    /// Serves the device that an earlier process has left, or else a new one. If that fails,
    /// [`Self::repair`] tries again.
    pub fn start(&self) -> Result<()> {
        self.attach(&mut self.state.lock())
    }

    fn attach(&self, state: &mut State) -> Result<()> {
        *state = State::Wanted(Instant::now());
        if self.disk.is_wiping() {
            self.disk.finish_wipe(&self.disk.wait_for_access())?;
        }
        let attachment = Attachment::begin_for_host(&self.disk, Duration::from_secs(2));
        let attachment = attachment.context("the disk is in use")?;
        let device = *self.device.lock();
        if let Some(device) = device {
            let recovered = self.recover(device, &attachment);
            if let Some(threads) = recovered.context("cannot take its device over")? {
                *state = State::Serving(threads);
                return Ok(());
            }
            log::warn!("{}: its device is gone, so it gets a new one", self.disk.name());
            *self.device.lock() = None;
        }
        *state = State::Serving(self.create(&attachment)?);
        Ok(())
    }

    fn create(&self, attachment: &Arc<Attachment>) -> Result<Threads> {
        let driver = &self.driver;
        let label = driver.lease.new_label()?;
        let wanted = UblkInfo {
            dev_id: ANY,
            // The kernel cuts this down to the number of CPUs.
            nr_hw_queues: self.disk.settings.queues.min(MAX_QUEUES),
            queue_depth: DEPTH,
            max_io_buf_bytes: MAX_REQUEST,
            flags: driver.flags,
            ublksrv_flags: label,
            ..UblkInfo::default()
        };
        let added = driver.exchange(UBLK_U_CMD_ADD_DEV, ANY, wanted);
        let info @ UblkInfo { dev_id: id, .. } =
            added.context("the kernel makes no ublk device")?;
        let start = || {
            driver.check_room(info.nr_hw_queues.into())?;
            nodes::create_link(self.disk.name(), id)?;
            driver.exchange(UBLK_U_CMD_SET_PARAMS, id, parameters(&self.disk))?;
            let setup = Setup::new(driver.clone(), attachment.clone(), info)?;
            let threads = Threads::start(setup, open(id)?, false)?;
            tune(id);
            let device = DeviceRecord { id, label, recovering: false };
            self.record_store.persist(&device, None)?;
            *self.device.lock() = Some(device);
            anyhow::Ok(threads)
        };
        start().inspect_err(|_| drop(driver.delete(id)))
    }

    /// Gives new threads to a device whose own have ended. `None` if the device is gone.
    fn recover(
        &self,
        device: DeviceRecord,
        attachment: &Arc<Attachment>,
    ) -> Result<Option<Threads>> {
        let (driver, id) = (&self.driver, device.id);
        let record_recovering = |recovering| {
            let record = *self.device.lock().insert(DeviceRecord { recovering, ..device });
            self.record_store.persist(&record, None)
        };
        let Some(info) = self.info(device)? else { return Ok(None) };
        log::debug!("{}: recovering ublk device {id}, in state {}", self.disk.name(), info.state);
        if info.state == UBLK_S_DEV_DEAD {
            driver.delete(id)?;
            return Ok(None);
        }
        let setup = Setup::new(driver.clone(), attachment.clone(), info)?;
        if device.recovering {
            fill_empty_queues(&setup, &open(id)?)?;
            drop(open(id)?);
            std::thread::sleep(SETTLE);
        }
        record_recovering(true)?;
        if let Err(error) = once_released(|| driver.tell(UBLK_U_CMD_START_USER_RECOVERY, id, 0)) {
            // A kill within the last step of a recovery can leave Linux 6.12 believing for good
            // that the device is served. Its I/O had better fail than wait for ever.
            let seems_served = self.info(device)?.is_some_and(|info| info.state == UBLK_S_DEV_LIVE);
            if !seems_served || File::open(nodes::character_node(id)).is_err() {
                return Err(error);
            }
            driver.delete(id)?;
            return Ok(None);
        }
        let threads = Threads::start(setup, open(id)?, true)?;
        record_recovering(false)?;
        if info.flags & UBLK_F_UPDATE_SIZE != 0 {
            // A kill may have come between the disk's growth and the device's.
            self.announce_size(id)?;
        }
        Ok(Some(threads))
    }

    /// `None` if the device is gone.
    fn info(&self, device: DeviceRecord) -> Result<Option<UblkInfo>> {
        Ok(self.driver.info(device.id)?.filter(|it| it.ublksrv_flags == device.label))
    }

    fn announce_size(&self, id: u32) -> Result<()> {
        let told = self.driver.tell(UBLK_U_CMD_UPDATE_SIZE, id, self.disk.store.size() / SECTOR);
        told.context("the kernel does not take the new size")
    }

    /// Repairs a device that has lost its queues. Call it regularly.
    pub fn repair(&self) {
        let Some(mut state) = self.state.try_lock() else { return };
        let needs_repair = match &*state {
            State::Closed => false,
            State::Wanted(tried) => tried.elapsed() > RETRY,
            State::Serving(threads) => threads.are_broken(),
        };
        if needs_repair && let Err(error) = self.attach(&mut state) {
            warn_throttled!("{}: it is not served, for now: {error:#}", self.disk.name());
        }
    }

    /// Removes the device, even if it is in use.
    pub fn hang_up(&self) {
        let mut state = self.state.lock();
        let claim = self.claim(&state).inspect_err(|user| {
            log::warn!("{}: {user:#}. Its I/O fails from now on", self.disk.name());
        });
        self.delete_device(&mut state, claim.ok().flatten());
    }

    /// The error says who is using the device.
    pub fn check_unused(&self) -> Result<()> {
        let claim = self.claim(&self.state.lock());
        claim.map(drop)
    }

    /// Removes the device. The error says who is using it.
    pub fn hang_up_if_unused(&self) -> Result<ExclusiveAccess> {
        self.delete_if_unused(&mut self.state.lock())
    }

    /// Blanks the disk, which gets a new device.
    pub fn wipe(&self) -> Result<()> {
        let mut state = self.state.lock();
        let wiped = self.disk.wipe(&self.delete_if_unused(&mut state)?, Force::No);
        wiped.and(self.attach(&mut state))
    }

    /// Before Linux 6.16 the kernel cannot change a device's size, so the disk gets a new device.
    pub fn resize(&self, size: u64) -> Result<()> {
        let store = &self.disk.store;
        let mut state = self.state.lock();
        if let State::Serving(threads) = &*state
            && threads.setup.info.flags & UBLK_F_UPDATE_SIZE != 0
        {
            store.resize(size)?;
            return self.announce_size(threads.setup.info.dev_id);
        }
        if size <= store.size() {
            // This does nothing, or explains that a disk cannot shrink.
            return store.resize(size);
        }
        let why = "before Linux 6.16, a host disk grows only while nothing uses it";
        let access = self.delete_if_unused(&mut state).context(why)?;
        let grown = store.resize(size);
        drop(access);
        grown.and(self.attach(&mut state))
    }

    fn delete_if_unused(&self, state: &mut State) -> Result<ExclusiveAccess> {
        let name = self.disk.name();
        ensure!(!matches!(state, State::Closed), "'{name}' is being removed");
        let claim = self.claim(state)?;
        self.delete_device(state, claim);
        Ok(self.disk.wait_for_access())
    }

    /// Fails if the device is in use. `None` if there is no device.
    fn claim(&self, state: &State) -> Result<Option<File>> {
        let Some(device) = *self.device.lock() else { return Ok(None) };
        // Opening a device that nobody serves could wait for ever.
        let is_served = matches!(state, State::Serving(threads) if !threads.are_broken());
        let claim = match is_served {
            true => nodes::claim(device.id),
            false => Err(anyhow!("its device is not being served, and may have users")),
        };
        let name = self.disk.name();
        Ok(Some(claim.map_err(|why| DataNeeded(format!("'{name}' is in use: {why:#}")))?))
    }

    fn delete_device(&self, state: &mut State, claim: Option<File>) {
        let was = std::mem::replace(state, State::Closed);
        let Some(device) = self.device.lock().take() else { return };
        // This fails only once the parent has gone, and then no record matters any more.
        let _ = self.record_store.delete(DeviceRecord::KEY);
        let stopped = match was {
            State::Serving(threads) if !threads.are_broken() => threads.stop_device(),
            other => {
                drop(other);
                Ok(())
            }
        };
        // The kernel frees a device only once it is closed.
        drop(claim);
        let deleted = match self.info(device) {
            Ok(Some(_)) => self.driver.delete(device.id).map_err(Into::into),
            gone_or_failed => gone_or_failed.map(drop),
        };
        if let Err(error) = stopped.and(deleted) {
            log::error!("{}: cannot delete its device: {error:#}", self.disk.name());
        }
    }
}

/// The device has no write cache, since a write is in the GPU's memory before it completes. It is
/// not rotational.
fn parameters(disk: &Disk) -> ublk_params {
    const PAGE_SHIFT: u8 = 12;
    let basic = ublk_param_basic {
        attrs: if disk.settings.read_only { UBLK_ATTR_READ_ONLY } else { 0 },
        logical_bs_shift: disk.settings.block_size.ilog2() as u8,
        physical_bs_shift: PAGE_SHIFT,
        io_min_shift: PAGE_SHIFT,
        io_opt_shift: PAGE_SHIFT,
        max_sectors: MAX_REQUEST / SECTOR as u32,
        dev_sectors: disk.store.size() / SECTOR,
        ..Default::default()
    };
    let discard = ublk_param_discard {
        discard_granularity: 1 << PAGE_SHIFT,
        max_discard_sectors: (MAX_DISCARD / SECTOR) as u32,
        max_write_zeroes_sectors: (MAX_DISCARD / SECTOR) as u32,
        max_discard_segments: 1,
        ..Default::default()
    };
    let discards = if disk.settings.read_only { 0 } else { UBLK_PARAM_TYPE_DISCARD };
    let len = size_of::<ublk_params>() as u32;
    ublk_params { len, types: UBLK_PARAM_TYPE_BASIC | discards, basic, discard, pad: 0 }
}

/// Settings that only sysfs takes. The device works without them.
fn tune(id: u32) {
    let settings = [
        // A device with one queue would get a scheduler, which only costs time here.
        ("scheduler", "none"),
        // If a queue is full when its process dies, Linux 6.12 notices only once a request has
        // timed out. While the process lives, a timeout does nothing.
        ("io_timeout", "1000"),
    ];
    for (name, value) in settings {
        let path = format!("/sys/block/ublkb{id}/queue/{name}");
        if let Err(error) = std::fs::write(&path, value) {
            log::warn!("cannot set {path} to {value}: {error}");
        }
    }
}

/// Opens the node through which a device is served. Only one process at a time can have it open.
fn open(id: u32) -> Result<File> {
    let node = nodes::character_node(id);
    let name = shown(&node);
    ensure!(node.exists(), "{name} has not appeared: in a container, mount the host's /dev");
    once_released(|| File::options().read(true).write(true).open(&node))
        .with_context(|| format!("cannot open {name}"))
}

/// Repeats `attempt` while the kernel is still clearing up after the device's last queues.
fn once_released<T>(mut attempt: impl FnMut() -> std::io::Result<T>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < RELEASE_TIMEOUT {
        match attempt() {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            outcome => return Ok(outcome?),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    bail!("the kernel has not let go of the last process's queues within {RELEASE_TIMEOUT:?}")
}

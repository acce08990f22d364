//! A device in the kernel: making it, taking it over from a process that has ended, and deleting it.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::buffers::LONGEST_REQUEST;
use super::control::Info;
use super::driver::{Driver, delete_unserved};
use super::lease::Label;
use super::links;
use super::queues::{Queues, Supplies};
use super::rings::DEPTH;
use super::worker::SECTOR;
use crate::disk::{Attachment, Disk};
use crate::records::{Record, RecordStore};
use crate::text::quote::shown;

/// Each costs 16 MiB of buffers, and this many can fill a card's link.
const MOST_QUEUES: u16 = 4;
/// The most bytes in a discard, which holds up the requests behind it.
const LONGEST_DISCARD: u64 = 64 << 20;
/// The longest that the kernel takes to notice a dead queue is its default timeout of 30 s.
const RELEASE: Duration = Duration::from_secs(40);
/// Time for the kernel's work on a ring that has been closed, which could abort the next one's commands.
const SETTLE: Duration = Duration::from_millis(200);

/// What the next process needs to know of a device. It is written once the device serves, and
/// deleted first, so a device of ours without it is a stray.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Kept {
    pub id: u32,
    /// It tells the device from a later one with the same number.
    label: Label,
    /// A recovery has begun, and not ended.
    recovering: bool,
}

impl Record for Kept {
    const KEY: &str = "ublk";
}

/// A block device that is being served. Dropping it leaves it to be recovered.
pub struct Device {
    pub kept: Kept,
    queues: Queues,
    can_grow: bool,
}

impl Device {
    pub fn create(
        driver: &Arc<Driver>,
        attachment: &Arc<Attachment>,
        record_store: &RecordStore,
    ) -> Result<Self> {
        let label = driver.lease.new_label()?;
        let wanted = Info {
            // The kernel cuts this down to the number of CPUs.
            nr_hw_queues: attachment.disk.settings.queues.min(MOST_QUEUES),
            queue_depth: DEPTH,
            max_io_buf_bytes: LONGEST_REQUEST,
            flags: driver.flags,
            ublksrv_flags: label.0,
            ..Info::default()
        };
        let info = driver.control.add(wanted).context("the kernel makes no ublk device")?;
        let kept = Kept { id: info.dev_id, label, recovering: false };
        let start = || {
            driver.rings.check_room(info.nr_hw_queues.into())?;
            links::create(attachment.disk.name(), kept.id)?;
            driver.control.describe(kept.id, parameters(&attachment.disk))?;
            let supplies = Supplies::new(driver, attachment, &info)?;
            let mut queues = Queues::prepare(supplies, open(kept.id)?, false)?;
            driver.control.start(kept.id)?;
            queues.serve();
            tune(kept.id);
            record_store.persist(&kept, None)?;
            anyhow::Ok(Self::new(kept, queues, &info))
        };
        start().inspect_err(|_| drop(delete_unserved(&driver.control, kept.id)))
    }

    fn new(kept: Kept, queues: Queues, info: &Info) -> Self {
        Self { kept, queues, can_grow: info.flags & UBLK_F_UPDATE_SIZE != 0 }
    }

    /// Gives new queues to a device whose own have ended. `None` if the device is gone.
    pub fn recover(
        kept: &mut Kept,
        driver: &Arc<Driver>,
        attachment: &Arc<Attachment>,
        record_store: &RecordStore,
    ) -> Result<Option<Self>> {
        let Some(info) = kept.info(driver)? else { return Ok(None) };
        if info.state == UBLK_S_DEV_DEAD {
            delete_unserved(&driver.control, kept.id)?;
            return Ok(None);
        }
        let id = kept.id;
        let supplies = Supplies::new(driver, attachment, &info)?;
        if kept.recovering {
            supplies.fill_empty_queues(&open(id)?)?;
            drop(open(id)?);
            std::thread::sleep(SETTLE);
        }
        kept.recovering = true;
        record_store.persist(kept, None)?;
        if let Err(error) = once_released(|| driver.control.begin_recovery(id)) {
            // A kill within the last step of a recovery can leave Linux 6.12 believing for good that
            // the device is served. Its I/O had better fail than wait for ever.
            let seems_served = kept.info(driver)?.is_some_and(|info| info.state == UBLK_S_DEV_LIVE);
            if !seems_served || File::open(links::character_node(id)).is_err() {
                return Err(error);
            }
            delete_unserved(&driver.control, id)?;
            return Ok(None);
        }
        let mut queues = Queues::prepare(supplies, open(id)?, true)?;
        driver.control.end_recovery(id)?;
        queues.serve();
        kept.recovering = false;
        record_store.persist(kept, None)?;
        let device = Self::new(*kept, queues, &info);
        if device.can_grow {
            // A kill may have come between the disk's growth and the device's.
            device.announce_size(driver, &attachment.disk)?;
        }
        Ok(Some(device))
    }

    pub fn is_broken(&self) -> bool {
        self.queues.are_broken()
    }

    /// Whether the kernel can change its size, as it can from Linux 6.16.
    pub fn can_grow(&self) -> bool {
        self.can_grow
    }

    pub fn announce_size(&self, driver: &Driver, disk: &Disk) -> Result<()> {
        let told = driver.control.set_sectors(self.kept.id, disk.store.size() / SECTOR);
        told.context("the kernel does not take the new size")
    }

    /// Finishes the requests in flight, fails all later ones and removes the block device.
    pub fn stop(self, driver: &Driver) -> Result<()> {
        links::remove_all_to(self.kept.id);
        Ok(self.queues.drain(|| driver.control.stop(self.kept.id))?)
    }
}

impl Kept {
    /// `None` if the device is gone.
    fn info(&self, driver: &Driver) -> Result<Option<Info>> {
        Ok(driver.control.info(self.id)?.filter(|info| Label(info.ublksrv_flags) == self.label))
    }

    /// Deletes the device, which has no queue running.
    pub fn delete(self, driver: &Driver) -> Result<()> {
        if self.info(driver)?.is_some() {
            delete_unserved(&driver.control, self.id)?;
        }
        Ok(())
    }
}

/// It has no write cache, since a write is in the GPU's memory before it completes, and it does not
/// claim to rotate.
fn parameters(disk: &Disk) -> ublk_params {
    const PAGE_SHIFT: u8 = 12;
    let basic = ublk_param_basic {
        attrs: if disk.settings.read_only { UBLK_ATTR_READ_ONLY } else { 0 },
        logical_bs_shift: disk.settings.block_size.ilog2() as u8,
        physical_bs_shift: PAGE_SHIFT,
        io_min_shift: PAGE_SHIFT,
        io_opt_shift: PAGE_SHIFT,
        max_sectors: LONGEST_REQUEST / SECTOR as u32,
        dev_sectors: disk.store.size() / SECTOR,
        ..Default::default()
    };
    let discard = ublk_param_discard {
        discard_granularity: 1 << PAGE_SHIFT,
        max_discard_sectors: (LONGEST_DISCARD / SECTOR) as u32,
        max_write_zeroes_sectors: (LONGEST_DISCARD / SECTOR) as u32,
        max_discard_segments: 1,
        ..Default::default()
    };
    let discards = if disk.settings.read_only { 0 } else { UBLK_PARAM_TYPE_DISCARD };
    ublk_params { types: UBLK_PARAM_TYPE_BASIC | discards, basic, discard, ..Default::default() }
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
    let node = links::character_node(id);
    ensure!(
        node.exists(),
        "{} has not appeared: in a container, mount the host's /dev",
        shown(&node)
    );
    once_released(|| File::options().read(true).write(true).open(&node))
        .with_context(|| format!("cannot open {}", shown(&node)))
}

/// Repeats `attempt` while the kernel is still clearing up after the device's last queues.
fn once_released<T>(mut attempt: impl FnMut() -> std::io::Result<T>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < RELEASE {
        match attempt() {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            outcome => return Ok(outcome?),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    bail!("the kernel has not let go of the last process's queues within {RELEASE:?}")
}

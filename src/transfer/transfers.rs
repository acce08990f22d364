//! One queue's transfers over all devices.

use std::ops::Range;
use std::sync::Arc;

use super::codec::{Decompressors, StoredBlock};
use super::data::Data;
use super::extent::Extent;
use super::grace::Reader;
use super::health::State;
use super::open_device::OpenDevice;
use super::pinner::Pinner;
use super::route::{Batch, Route, Router};
use super::transfer_queue::{Step, TransferQueue};
use crate::device::block::PAGE;
use crate::device::{CpuAccess, Engine, Job, Op, Place};
use crate::sys::journal::Journal;
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;

const RETRY_OPEN_NS: u64 = 20_000_000;
/// With more jobs than this running, a queue is under load.
const FEW_JOBS: usize = 4;

/// A queue's jobs on one device, and its claim to the device queue that they take.
struct InUse<'m> {
    jobs: TransferQueue<'m>,
    /// It was used since the last [`Transfers::trim`].
    used: bool,
    /// Another queue needs the device queue, so it takes no new jobs.
    yielding: bool,
    /// How many of the jobs began before the pending grace period.
    old_jobs: usize,
}

pub struct Transfers<'m> {
    devices: Vec<InUse<'m>>,
    decompressors: Decompressors<'m>,
    pinner: Option<&'m Pinner>,
    /// The disk's, for writes to host memory.
    pub journal: Option<&'m Arc<Journal>>,
    engine: Engine,
    /// The epoch to report once the old jobs on every device have ended.
    pending_epoch: Option<u64>,
    /// When a device queue may next be asked for.
    open_after: u64,
    /// A device queue is given back only once its device holds no data.
    keeps_device_queues: bool,
}

impl<'m> Transfers<'m> {
    pub fn new(engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self {
            devices: Vec::new(),
            decompressors: Decompressors::default(),
            pinner,
            journal: None,
            engine,
            pending_epoch: None,
            open_after: 0,
            keeps_device_queues: false,
        }
    }

    /// Opens a device queue now, and keeps all device queues from now on, so that no request has to open or allocate
    /// anything.
    pub fn keep_device_queue(&mut self, device: &Arc<OpenDevice>) {
        self.keeps_device_queues = true;
        self.queue_on(device);
    }

    /// Waits for every job, and gives the device queues back. After this the reader may leave.
    pub fn finish(&mut self, _: &Reader) {
        self.devices.clear();
        self.decompressors.finish();
    }

    /// Starts on the first bytes of a transfer. `extent` must be an entry that `reader` has read.
    #[inline(always)]
    pub fn start<'r>(
        &mut self,
        batch: &mut Batch,
        (reader, extent): (&'r Reader, &'r Extent),
        op: Op,
        bytes: Range<usize>,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let (offset, len) = (bytes.start, bytes.len());
        let device = &extent.device;
        let complete = op == Op::Zero || data.len() >= len;
        if device.health.state() != State::Good || !extent.admits(offset, len) || !complete {
            device.count_errors(1);
            return Step::Failed;
        }
        let pinner = self.pinner;
        let Some(jobs) = self.queue_on(device) else { return Step::Busy };
        if !batch.is_sparse()
            // SAFETY: the range was checked, and the extent lives as for any other job below.
            && let Some(step) = unsafe { jobs.by_cpu_later(op, (extent, offset), len, data, request) }
        {
            return step;
        }
        if jobs.copy_by_cpu(op, extent, offset, len, data) {
            return Step::Done(len);
        }
        if !jobs.has_room() {
            return Step::Busy;
        }
        let route = match (op, pinner) {
            (Op::Zero, _) => Route::Pinned(Place::default(), len),
            (_, None) => Route::Staged(len),
            (_, Some(pinner)) => {
                let busy = jobs.in_flight() > FEW_JOBS;
                Router { pinner, reader, device, busy }.choose(batch, data, len)
            }
        };
        let disk = extent.place.at(offset);
        // SAFETY: the extent and the pin are entries that `reader` has read, and `reap` lets the
        // reader move on only once this job has ended.
        unsafe {
            match route {
                Route::Staged(len) => jobs.staged(op, disk, len, data, request),
                Route::Pinned(host, len) => {
                    if op != Op::Zero {
                        data.consume(len, |_, _| ());
                    }
                    jobs.direct(Job { op, disk, host, len }, request)
                }
            }
        }
    }

    /// Has the device restore `block` into the next page of `data`. A damaged block fails its
    /// request. `None` if the CPU has to decompress it, and then nothing of `data` is used up.
    ///
    /// These jobs end in order among themselves, but not among those of [`Self::start`].
    #[inline]
    pub fn decompress<'r>(
        &mut self,
        batch: &mut Batch,
        (reader, extent): (&'r Reader, &'r Extent),
        block: StoredBlock,
        data: &mut Data<'m>,
        request: u32,
    ) -> Option<Step> {
        let device = &extent.device;
        let jobs = self.decompressors.queue_on(device, self.engine)?;
        if !block.lies_in(extent) || data.len() < PAGE {
            device.count_errors(1);
            return Some(Step::Failed);
        }
        let pinned = self.pinner.and_then(|pinner| {
            let busy = jobs.in_flight() > FEW_JOBS;
            match (Router { pinner, reader, device, busy }).choose(batch, data, PAGE) {
                Route::Pinned(host, PAGE) => Some(host),
                _ => None,
            }
        });
        // SAFETY: the block was checked. The extent and the pin live as for a job of `start`.
        Some(unsafe { jobs.push((extent.place, block), pinned, data, request) })
    }

    /// `None` while this queue has no device queue there, or is giving it up.
    #[inline(always)]
    fn queue_on(&mut self, device: &Arc<OpenDevice>) -> Option<&mut TransferQueue<'m>> {
        let found = self.devices.iter().position(|it| Arc::ptr_eq(&it.jobs.device, device));
        let index = found.or_else(|| self.open(device))?;
        if self.devices[index].yielding {
            if self.devices[index].jobs.in_flight() == 0 {
                self.devices.remove(index);
                // The queue that asked for the device queue gets the first try.
                self.open_after = now_ns() + 2 * RETRY_OPEN_NS;
            }
            return None;
        }
        let in_use = &mut self.devices[index];
        in_use.used = true;
        Some(&mut in_use.jobs)
    }

    /// A device queue may be refused on a full card. Queues then take turns with those that exist.
    #[cold]
    fn open(&mut self, device: &Arc<OpenDevice>) -> Option<usize> {
        let now = now_ns();
        if now < self.open_after {
            return None;
        }
        match TransferQueue::open(device) {
            Ok(mut jobs) => {
                if device.traits.cpu == CpuAccess::Always {
                    jobs.journal = self.journal.and_then(Journal::writer);
                }
                if self.keeps_device_queues {
                    jobs.reserve();
                }
                self.devices.push(InUse { jobs, used: true, yielding: false, old_jobs: 0 });
                Some(self.devices.len() - 1)
            }
            Err(error) => {
                warn_throttled!("cannot open a command queue on {}: {error}", device.spec);
                self.open_after = now + RETRY_OPEN_NS;
                None
            }
        }
    }

    /// Submits what was started, and reports each job that has ended. False if none has. While
    /// `more` requests are coming, a small batch may wait for them.
    #[inline]
    pub fn reap(
        &mut self,
        reader: &mut Reader,
        more: bool,
        mut ended: impl FnMut(u32, bool),
    ) -> bool {
        for device in &mut self.devices {
            if !more || device.jobs.has_batch() {
                device.jobs.flush(self.engine);
            }
        }
        let mut progress = self.decompressors.reap(more, &mut ended);
        for device in &mut self.devices {
            let count = device.jobs.reap(&mut ended);
            device.old_jobs = device.old_jobs.saturating_sub(count);
            progress |= count > 0;
        }
        self.report_to_writers(reader);
        progress
    }

    /// Jobs end in order. So a grace period is over, for this queue, once as many have ended as
    /// were running when the queue noticed it.
    #[inline]
    fn report_to_writers(&mut self, reader: &mut Reader) {
        let epoch = match self.pending_epoch {
            Some(epoch) => epoch,
            None => {
                let Some(epoch) = reader.behind() else { return };
                for device in &mut self.devices {
                    device.old_jobs = device.jobs.in_flight();
                }
                self.decompressors.mark_jobs_as_old();
                *self.pending_epoch.insert(epoch)
            }
        };
        if self.devices.iter().all(|device| device.old_jobs == 0)
            && !self.decompressors.has_old_jobs()
        {
            reader.reach(epoch);
            self.pending_epoch = None;
        }
    }

    fn is_busy(&self) -> bool {
        self.devices.iter().any(|device| device.jobs.in_flight() > 0)
            || self.decompressors.is_busy()
    }

    /// Runs `sleep`. If no job is running, nobody has to wait for this queue meanwhile.
    pub fn sleep<T>(&mut self, reader: &mut Reader, sleep: impl FnOnce() -> T) -> T {
        if self.is_busy() {
            return sleep();
        }
        self.pending_epoch = None;
        reader.while_asleep(|| {
            for device in &mut self.devices {
                device.jobs.rest();
            }
            sleep()
        })
    }

    /// Spins until `done`, with the device queues kept ready for a lone request. Nobody has to wait for this
    /// queue meanwhile. It returns at once if a job is running.
    pub fn watch(&mut self, reader: &mut Reader, mut done: impl FnMut() -> bool) {
        if self.is_busy() {
            return;
        }
        self.pending_epoch = None;
        let keeps_device_queues = self.keeps_device_queues;
        reader.while_asleep(|| {
            while !done() {
                // The watchdog would take a device queue that is kept ready for ever for a hung one.
                for device in
                    self.devices.iter_mut().filter(|device| device.used || !keeps_device_queues)
                {
                    device.jobs.keep_ready(self.engine);
                }
                std::hint::spin_loop();
            }
        });
    }

    /// Gives back the device queues that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        let keeps_device_queues = self.keeps_device_queues;
        let is_wanted =
            |it: &InUse| it.used || (keeps_device_queues && it.jobs.device.holds_data());
        for idle in self.devices.extract_if(.., |it| !is_wanted(it) && it.jobs.in_flight() == 0) {
            let device = idle.jobs.device.clone();
            drop(idle);
            device.let_go();
        }
        for in_use in &mut self.devices {
            in_use.used = false;
            in_use.yielding |= in_use.jobs.device.device_queues.take_request();
        }
        let has_decompressors = self.decompressors.trim();
        has_decompressors || !self.devices.is_empty()
    }
}

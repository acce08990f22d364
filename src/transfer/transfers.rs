//! One thread's transfers over all devices: starting them, choosing between a pin and the staging
//! buffer, reporting their end, and telling grace periods which jobs have ended.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::codec::{self, DecompressQueue, StoredBlock};
use super::guest::{FileId, Region};
use super::health::State;
use super::pin::{Stamp, WINDOW};
use super::queue::{Step, TransferQueue};
use super::{Allocation, Data, OpenDevice, Pinner, Reader};
use crate::device::block::PAGE;
use crate::device::{ALIGNMENT, Codec, Engine, Job, Op, Place};
use crate::sys::journal::Journal;
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;

/// How long after a device has refused a queue, as a full card does, it is asked again.
const RETRY_QUEUE_NS: u64 = 20_000_000;
/// How long after refusing a decompressor a device is asked again. Meanwhile the CPU decompresses.
const RETRY_DECOMPRESSOR_NS: u64 = 1_000_000_000;
/// With more jobs than this running, a queue is under load.
const FEW_JOBS: usize = 4;
/// Transfers are cut only between sectors, because the rest of one that has to wait may go to
/// another device after a move, and a sector must reach host memory whole.
const SECTOR: usize = 512;
/// Under light load a shorter transfer gains nothing from a pin, while making one holds up the
/// driver, and with it the next requests. So such a transfer does not ask for a pin.
const WORTH_A_PIN_ALONE: usize = 32 << 10;

/// What a thread knows of its last poll of the ring: how many requests it found, and the change
/// times of the guest's memory files (each a [`Stamp`]) that it has read since. Starting a transfer
/// needs the batch, and each poll renews it, so no request uses an older stamp.
#[derive(Default)]
pub struct Batch {
    /// The stamps of guest memory that were read after these requests were seen.
    stamps: Vec<(FileId, Option<Stamp>)>,
    requests: usize,
    /// It is one request, of which nothing has been started yet.
    is_lone: bool,
}

impl Batch {
    /// A batch that will allocate nothing if the guest's memory lies in one file.
    pub fn with_room() -> Self {
        Self { stamps: Vec::with_capacity(1), requests: 0, is_lone: false }
    }

    /// Forgets what was learned before these requests were seen.
    #[inline]
    pub fn renew(&mut self, requests: usize) {
        self.stamps.clear();
        self.requests = requests;
        self.is_lone = requests == 1;
    }

    /// Whether the load is so light that latency matters more than throughput.
    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.requests <= 4
    }

    #[inline]
    fn stamp(&mut self, region: &Region) -> Option<Stamp> {
        if let Some((_, stamp)) = self.stamps.iter().find(|(id, _)| *id == region.id) {
            return *stamp;
        }
        self.stamps.push_mut((region.id, region.stamp())).1
    }
}

/// One of the thread's queues.
struct InUse<Q> {
    queue: Q,
    /// It was used since the last [`Transfers::trim`].
    used: bool,
    /// Another thread needs its device queue, so it takes no new jobs.
    yielding: bool,
    /// How many of its jobs began before the pending grace period.
    old_jobs: usize,
}

#[derive(Default)]
pub struct Transfers<'m> {
    queues: Vec<InUse<TransferQueue<'m>>>,
    /// On a plain disk this stays empty.
    decompressors: Vec<InUse<DecompressQueue<'m>>>,
    pinner: Option<&'m Pinner>,
    /// The disk's journal, for the CPU's writes.
    pub journal: Option<&'m Arc<Journal>>,
    engine: Engine,
    /// The epoch to report once the old jobs on every device have ended.
    pending_epoch: Option<u64>,
    /// When a device may next be asked for a queue, and for a decompressor.
    next_queue_ns: u64,
    next_decompressor_ns: u64,
    /// A device queue is given back only once its device holds no data.
    keeps_queues: bool,
}

impl<'m> Transfers<'m> {
    pub fn new(engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self { engine, pinner, ..Self::default() }
    }

    /// Opens a device queue ahead of time, and from then on keeps all device queues, so that no
    /// request has to open or allocate anything.
    pub fn keep_device_queue(&mut self, device: &Arc<OpenDevice>) {
        self.keeps_queues = true;
        self.queue_on(device);
    }

    /// Waits for every job, and gives the queues back. After this the reader may be dropped.
    pub fn finish(&mut self, _: &Reader) {
        self.queues.clear();
        self.decompressors.clear();
    }

    /// Starts on the first bytes of a transfer. The allocation comes with the reader that has read
    /// it from a table, and so keeps it alive. A job is only queued here: [`Self::reap`] submits
    /// it, and reports its end with `tag`.
    #[inline(always)]
    pub fn start<'r>(
        &mut self,
        batch: &mut Batch,
        (reader, allocation): (&'r Reader, &'r Allocation),
        op: Op,
        bytes: Range<usize>,
        data: &mut Data<'m>,
        tag: u32,
    ) -> Step {
        let (offset, len) = (bytes.start, bytes.len());
        let device = &allocation.device;
        let complete = op == Op::Zero || data.len() >= len;
        if device.health.state() != State::Good || !allocation.admits(offset, len) || !complete {
            device.health.errors.fetch_add(1, Relaxed);
            return Step::Failed;
        }
        let (pinner, needs_journal) = (self.pinner, self.journal.is_some());
        let Some(queue) = self.queue_on(device) else { return Step::Busy };
        if let Some(job) = allocation.cpu_job(op, offset, len) {
            if !batch.is_sparse()
                // SAFETY: the range was checked, and the allocation lives as for any job below.
                && let Some(step) = unsafe { queue.defer(job, data, tag) }
            {
                return step;
            }
            // SAFETY: the range was checked.
            unsafe { queue.copy_by_cpu(job, data) };
            return Step::Done(len);
        }
        if std::mem::take(&mut batch.is_lone)
            && let Some(mapped) = &allocation.mapped
            && (op == Op::Read || !needs_journal || queue.journal.is_some())
        {
            // SAFETY: the range was checked.
            if unsafe { queue.copy_mapped(mapped, allocation.journal_position, op, bytes, data) } {
                return Step::Done(len);
            } else if device.failure().is_some() {
                return Step::Failed;
            }
        }
        if !queue.has_room() {
            return Step::Busy;
        }
        let route = match (op, pinner) {
            (Op::Zero, _) => Route::Pinned(Place::default(), len),
            (_, None) => Route::Staged(len),
            (Op::Write, _) if queue.would_merge(allocation.place.at(offset), data) => {
                Route::Staged(len)
            }
            (_, Some(pinner)) => route(pinner, reader, device, queue.in_flight(), batch, data, len),
        };
        // SAFETY: the allocation and the pin are entries that `reader` has read, and `reap` lets
        // the reader move on only once this job has ended.
        unsafe {
            match route {
                Route::Staged(len) => queue.staged(allocation.job(op, offset, len), data, tag),
                Route::Pinned(host, len) => {
                    if op != Op::Zero {
                        data.consume(len, |_, _| ());
                        queue.driver.monitor.pinned_bytes.add(len as u64);
                    }
                    queue.push(Job { host, ..allocation.job(op, offset, len) }, tag, None)
                }
            }
        }
    }

    /// Has the device decompress `block` into the next page of `data`. A damaged block fails its
    /// request. `None` if the CPU has to decompress it, and then nothing of `data` is used up.
    ///
    /// These jobs end in order among themselves, but not among those of [`Self::start`].
    #[inline]
    pub fn decompress<'r>(
        &mut self,
        batch: &mut Batch,
        (reader, allocation): (&'r Reader, &'r Allocation),
        block: StoredBlock,
        data: &mut Data<'m>,
        tag: u32,
    ) -> Option<Step> {
        let device = &allocation.device;
        let codec = codec::without_waiting(device, self.engine)?;
        let found = self.decompressors.iter().position(|it| Arc::ptr_eq(&it.queue.device, device));
        let index = found.or_else(|| self.open_decompressor(device, codec))?;
        let InUse { queue, used, .. } = &mut self.decompressors[index];
        *used = true;
        let route = |pinner| route(pinner, reader, device, queue.in_flight(), batch, data, PAGE);
        let pinned = match self.pinner.map(route) {
            Some(Route::Pinned(host, PAGE)) => Some(host),
            _ => None,
        };
        // SAFETY: the allocation and the pin live as for a job of `start`.
        Some(unsafe { queue.push(allocation, block, pinned, data, tag) })
    }

    /// `None` while this thread has no device queue there, or is giving it up.
    #[inline(always)]
    fn queue_on(&mut self, device: &Arc<OpenDevice>) -> Option<&mut TransferQueue<'m>> {
        let found = self.queues.iter().position(|it| Arc::ptr_eq(&it.queue.device, device));
        let index = found.or_else(|| self.open_queue(device))?;
        if self.queues[index].yielding {
            if self.queues[index].queue.in_flight() == 0 {
                self.queues.remove(index);
                // The thread that asked for the device queue gets the first try.
                self.next_queue_ns = now_ns() + 2 * RETRY_QUEUE_NS;
            }
            return None;
        }
        let in_use = &mut self.queues[index];
        in_use.used = true;
        Some(&mut in_use.queue)
    }

    /// A full card may refuse a device queue. Threads then take turns with the queues that exist.
    #[cold]
    fn open_queue(&mut self, device: &Arc<OpenDevice>) -> Option<usize> {
        let now = Some(now_ns()).filter(|&now| now >= self.next_queue_ns)?;
        let opened = TransferQueue::open(device, self.engine).inspect_err(|error| {
            warn_throttled!("cannot open a command queue on {}: {error}", device.spec);
            self.next_queue_ns = now + RETRY_QUEUE_NS;
        });
        let mut queue = opened.ok()?;
        if device.capabilities.cpu_copies || device.capabilities.maps {
            queue.journal = self.journal.and_then(Journal::writer);
        }
        if self.keeps_queues {
            queue.preallocate();
        }
        self.queues.push(InUse { queue, used: true, yielding: false, old_jobs: 0 });
        Some(self.queues.len() - 1)
    }

    #[cold]
    fn open_decompressor(&mut self, device: &Arc<OpenDevice>, codec: &dyn Codec) -> Option<usize> {
        let now = Some(now_ns()).filter(|&now| now >= self.next_decompressor_ns)?;
        let opened = DecompressQueue::open(device, codec, self.engine).inspect_err(|error| {
            warn_throttled!("the CPU decompresses for now, since {} cannot: {error}", device.spec);
            self.next_decompressor_ns = now + RETRY_DECOMPRESSOR_NS;
        });
        let queue = opened.ok()?;
        self.decompressors.push(InUse { queue, used: true, yielding: false, old_jobs: 0 });
        Some(self.decompressors.len() - 1)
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
        for InUse { queue, .. } in &mut self.queues {
            queue.flush(more);
        }
        let mut progress = !self.decompressors.is_empty() && self.reap_pages(more, &mut ended);
        for InUse { queue, old_jobs, .. } in &mut self.queues {
            let count = queue.reap(&mut ended);
            *old_jobs = old_jobs.saturating_sub(count);
            progress |= count > 0;
        }
        self.report_epoch(reader);
        progress
    }

    /// [`Self::reap`] for the decompressors. A plain disk never gets here, so it is out of line.
    #[inline(never)]
    fn reap_pages(&mut self, more: bool, mut ended: impl FnMut(u32, bool)) -> bool {
        let mut progress = false;
        for InUse { queue, old_jobs, .. } in &mut self.decompressors {
            queue.flush(more);
            let mut failed = 0;
            let count = queue.reap(|tag, intact| {
                failed += u64::from(!intact);
                ended(tag, intact);
            });
            if failed > 0 {
                note_failed_reads(&queue.device, failed);
            }
            *old_jobs = old_jobs.saturating_sub(count);
            progress |= count > 0;
        }
        progress
    }

    /// A queue's jobs end in order. So a grace period is over, for this thread, once as many have
    /// ended on each queue as were running when the thread noticed the period.
    #[inline]
    fn report_epoch(&mut self, reader: &mut Reader) {
        let epoch = match self.pending_epoch {
            Some(epoch) => epoch,
            None => {
                let Some(epoch) = reader.behind() else { return };
                self.queues.iter_mut().for_each(|it| it.old_jobs = it.queue.in_flight());
                self.decompressors.iter_mut().for_each(|it| it.old_jobs = it.queue.in_flight());
                *self.pending_epoch.insert(epoch)
            }
        };
        if self.queues.iter().all(|it| it.old_jobs == 0)
            && self.decompressors.iter().all(|it| it.old_jobs == 0)
        {
            reader.reach(epoch);
            self.pending_epoch = None;
        }
    }

    fn is_busy(&self) -> bool {
        self.queues.iter().any(|it| it.queue.in_flight() > 0)
            || self.decompressors.iter().any(|it| it.queue.in_flight() > 0)
    }

    /// Runs `sleep`. If no job is running, no grace period waits for this thread meanwhile.
    pub fn sleep<T>(&mut self, reader: &mut Reader, sleep: impl FnOnce() -> T) -> T {
        if self.is_busy() {
            return sleep();
        }
        self.pending_epoch = None;
        reader.while_asleep(|| {
            for InUse { queue, .. } in &mut self.queues {
                queue.call_while_idle(|it| {
                    it.rest();
                    Ok(())
                });
            }
            sleep()
        })
    }

    /// Spins until `done`, with the device queues kept ready for a lone request. No grace period
    /// waits for this thread meanwhile. It returns at once if a job is running.
    pub fn watch(&mut self, reader: &mut Reader, mut done: impl FnMut() -> bool) {
        if self.is_busy() {
            return;
        }
        self.pending_epoch = None;
        reader.while_asleep(|| {
            while !done() {
                // Skip unused queues, since one that is kept ready for ever would look hung.
                for it in self.queues.iter_mut().filter(|it| it.used || !self.keeps_queues) {
                    it.queue.call_while_idle(|queue| queue.keep_ready(self.engine));
                }
                std::hint::spin_loop();
            }
        });
    }

    /// Gives back the queues that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        let is_kept = |queue: &TransferQueue| self.keeps_queues && queue.device.holds_data();
        let idle = |it: &mut InUse<_>| !it.used && !is_kept(&it.queue) && it.queue.in_flight() == 0;
        // Each queue is dropped here, and leaves only a reference to its device, perhaps the last.
        let devices = self.queues.extract_if(.., idle).map(|it| it.queue.device.clone());
        devices.for_each(OpenDevice::drop_in_background);
        let idle = self.decompressors.extract_if(.., |it| !it.used && it.queue.in_flight() == 0);
        idle.map(|it| it.queue.device.clone()).for_each(OpenDevice::drop_in_background);
        for it in &mut self.queues {
            it.used = false;
            it.yielding |= it.queue.device.queue_wanted.swap(false, Relaxed);
        }
        self.decompressors.iter_mut().for_each(|it| it.used = false);
        !self.queues.is_empty() || !self.decompressors.is_empty()
    }
}

#[cold]
fn note_failed_reads(device: &OpenDevice, reads: u64) {
    device.health.errors.fetch_add(reads, Relaxed);
    // A device that has failed is reported once, elsewhere.
    if device.failure().is_none() {
        warn_throttled!("a read has failed, since its block on {} is damaged", device.spec);
    }
}

/// How the first bytes of a transfer travel, and how many they are.
enum Route {
    Pinned(Place, usize),
    Staged(usize),
}

/// The route for the first of the next `len` bytes of `data`. They go through a pin if they are
/// aligned, pinned, and vouched for by the guard. Otherwise they are staged, and may ask for a pin.
#[inline(always)]
fn route(
    pinner: &Pinner,
    reader: &Reader,
    device: &Arc<OpenDevice>,
    running_jobs: usize,
    batch: &mut Batch,
    data: &Data<'_>,
    len: usize,
) -> Route {
    let whole_sectors = |len: usize| len / SECTOR * SECTOR;
    let (Some(shortest), Some(front)) = (device.capabilities.pin_from, data.front()) else {
        return Route::Staged(len);
    };
    let address = front.as_ptr() as usize;
    let run = whole_sectors(front.len().min(len));
    // A shorter segment is staged together with its neighbours.
    let fits = run >= shortest.max(SECTOR) && address.is_multiple_of(ALIGNMENT);
    let Some(region) = front.region.filter(|_| fits) else { return Route::Staged(len) };
    let offset = address - region.mapping.as_ptr() as usize;
    let index = offset / WINDOW;
    let run = whole_sectors(run.min(WINDOW - offset % WINDOW));
    if run == 0 {
        return Route::Staged(SECTOR);
    }

    if let Some(pin) = region.windows.get(index).pin(reader, device)
        && pin.range.start <= offset
        && offset + SECTOR <= pin.range.end
    {
        let within = offset - pin.range.start;
        let run = whole_sectors(run.min(pin.range.end - offset));
        // The pin is wanted even if this transfer cannot use it. Storing only a change keeps the
        // cache line shared between threads.
        if !pin.used.load(Relaxed) {
            pin.used.store(true, Relaxed);
        }
        let stamp = batch.stamp(region);
        if !pin.canary.was_verified_at(stamp) {
            region.windows.set_reads_canaries(true);
        }
        if pin.canary.vouches_for(within, run, stamp) {
            return Route::Pinned(pin.place.at(within), run);
        }
    } else if running_jobs > FEW_JOBS || !batch.is_sparse() || len >= WORTH_A_PIN_ALONE {
        pinner.note_staged(region, index, device, run);
    }
    Route::Staged(run)
}

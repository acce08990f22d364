//! One allocation on a device, and blocking access to it for work outside the queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::data::Data;
use super::health::{Fault, patience};
use super::open_device::OpenDevice;
use super::transfer_queue::{Step, TransferQueue};
use crate::device::{
    ALIGNMENT, CpuAccess, Engine, Error, ErrorKind, Export, Job, Memory, Op, Place, Result,
};

pub struct Extent {
    // This comes first, so that it is freed before the device is closed.
    memory: Box<dyn Memory>,
    /// See [`Self::kept_export`].
    kept_export: Option<Export>,
    pub device: Arc<OpenDevice>,
    pub len: usize,
    /// What its first byte is called in its disk's journal.
    pub journal_position: u64,
    pub(super) place: Place,
    pub(super) cpu: Option<usize>,
}

impl Extent {
    fn new(device: &Arc<OpenDevice>, memory: Box<dyn Memory>, len: usize) -> Self {
        device.extent_bytes.fetch_add(len as u64, Relaxed);
        let cpu = memory.cpu().filter(|_| device.traits.cpu != CpuAccess::Never);
        Self {
            place: memory.place(),
            cpu,
            memory,
            kept_export: None,
            device: device.clone(),
            len,
            journal_position: 0,
        }
    }

    /// One extent of zeros for each length.
    pub fn allocate(device: &Arc<OpenDevice>, lens: &[usize]) -> Result<Vec<Self>> {
        let mut extents = Vec::new();
        // Each call is timed by the watchdog, so they are small unless the device gains by one.
        let at_once = if device.traits.bulk { usize::MAX } else { 1 };
        for lens in lens.chunks(at_once) {
            let memories = device.call(|driver| driver.allocate(lens))?;
            for (memory, &len) in memories.into_iter().zip(lens) {
                extents.push(Self::new(device, memory, len));
            }
        }
        if !device.traits.scrubbed {
            // A queue that grows a thin disk gets here, and may itself hold the only device queue. So
            // this must not wait for one.
            Self::zero_within(Duration::ZERO, device, extents.iter().map(|it| (it, it.len)))?;
        }
        Ok(extents)
    }

    pub fn import(device: &Arc<OpenDevice>, export: Export, len: usize) -> Result<Self> {
        let kept_export = if device.traits.scrubbed { None } else { export.try_clone().ok() };
        let memory = device.call(|driver| driver.import(export, len))?;
        let mut extent = Self::new(device, memory, len);
        extent.kept_export = kept_export;
        Ok(extent)
    }

    /// `None` if this device's memory dies with the process. Memory that the system scrubs can be
    /// exported only once.
    pub fn export(&mut self) -> Result<Option<Export>> {
        if !self.device.traits.exports {
            return Ok(None);
        }
        if let Some(export) = &self.kept_export {
            return export.try_clone().map(Some);
        }
        let export = self.device.call(|_| self.memory.export())?;
        if !self.device.traits.scrubbed {
            self.kept_export = export.try_clone().ok();
        }
        Ok(Some(export))
    }

    /// A copy of its export, if nothing but this program would scrub it. With that, a later process
    /// can be given the job.
    pub fn kept_export(&self) -> Option<&Export> {
        self.kept_export.as_ref()
    }

    pub fn is_unencrypted_file(&self) -> bool {
        self.memory.is_unencrypted_file()
    }

    pub fn warm(&self) {
        self.memory.warm();
    }

    /// Whether a transfer stays within the extent and is aligned as devices need.
    #[inline]
    pub(super) fn admits(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset && (offset | len).is_multiple_of(ALIGNMENT)
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.copy(Op::Read, offset, buffer)
    }

    pub fn write(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.copy(Op::Write, offset, buffer)
    }

    /// Reads `N` bytes at an offset of each of several extents of `device`, with one submission.
    /// On a GPU that another program is using, each submission has to wait for its turn.
    pub fn read_each<const N: usize>(
        device: &Arc<OpenDevice>,
        places: &[(&Extent, usize)],
        engine: Engine,
    ) -> Result<Vec<[u8; N]>> {
        let mut found = vec![[0; N]; places.len()];
        if !places.is_empty() {
            Self::with_queue(device, patience(), |queue| {
                for (&(extent, offset), buffer) in places.iter().zip(&mut found) {
                    assert!(Arc::ptr_eq(&extent.device, device));
                    // SAFETY: the queue is drained while the extent is borrowed.
                    if !unsafe { extent.queue_copy(queue, Op::Read, offset, buffer) } {
                        return false;
                    }
                }
                queue.drain_asleep(engine)
            })?;
        }
        Ok(found)
    }

    /// Reads bytes that nothing ever overwrites. If they differ, the device has lost contents
    /// without saying so, and is taken out of use.
    pub fn expect(&self, offset: usize, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        self.read(offset, &mut found)?;
        if found == expected {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Lost, "memory has lost its contents, as after a reset");
        self.device.health.fail(&error, Fault::Reported);
        Err(error)
    }

    fn copy(&self, op: Op, offset: usize, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        Self::with_queue(&self.device, patience(), |queue| {
            // SAFETY: the queue is drained while `self` is borrowed.
            unsafe { self.queue_copy(queue, op, offset, buffer) }
        })
    }

    /// Does a copy or queues it. False if the device has failed.
    ///
    /// # Safety
    /// The queue is this extent's device's, and is drained while the extent lives.
    unsafe fn queue_copy<'m>(
        &self,
        queue: &mut TransferQueue<'m>,
        op: Op,
        mut offset: usize,
        buffer: &'m mut [u8],
    ) -> bool {
        assert!(self.admits(offset, buffer.len()));
        let mut data = Data::from(buffer);
        if queue.copy_by_cpu(op, self, offset, data.len(), &mut data) {
            return true;
        }
        while data.len() > 0 {
            let mut step = Step::Busy;
            if queue.has_room() {
                // SAFETY: as the caller promises.
                step = unsafe { queue.staged(op, self.place.at(offset), data.len(), &mut data, 0) };
            }
            match step {
                Step::Queued(len) => offset += len,
                // The queue was full, and one of the jobs in it has failed.
                _ if !queue.drain() => return false,
                _ => {}
            }
            if data.len() > 0 {
                // The device works on this part while the CPU prepares the next.
                queue.flush(Engine::Copy);
            }
        }
        true
    }

    /// Fills the first `len` bytes with zeros.
    pub fn zero_front(&self, len: usize) -> Result<()> {
        Self::zero_within(patience(), &self.device, [(self, len)])
    }

    /// Zeroes that many bytes at the start of each extent, waiting up to `wait` for a device queue.
    fn zero_within<'a>(
        wait: Duration,
        device: &Arc<OpenDevice>,
        fronts: impl IntoIterator<Item = (&'a Extent, usize)>,
    ) -> Result<()> {
        Self::with_queue(device, wait, |queue| {
            for (extent, len) in fronts {
                assert!(Arc::ptr_eq(&extent.device, device) && extent.admits(0, len));
                if len == 0 || queue.copy_by_cpu(Op::Zero, extent, 0, len, &mut Data::default()) {
                    continue;
                }
                if !queue.has_room() && !queue.drain() {
                    return false;
                }
                let job = Job { op: Op::Zero, disk: extent.place, host: Place::default(), len };
                // SAFETY: the queue is drained while the extent is borrowed.
                if unsafe { queue.direct(job, 0) } == Step::Failed {
                    return false;
                }
            }
            true
        })
    }

    /// Blanks memory that is about to be freed, so that the device's next user cannot read it.
    pub fn scrub(&self) {
        let leaves_traces = !self.device.traits.scrubbed || self.is_unencrypted_file();
        if leaves_traces && self.device.failure().is_none() {
            let _ = self.zero_front(self.len);
        }
    }

    /// Runs `work`, which says whether it could queue all its jobs, and waits for those. On a
    /// full card, it first waits up to `wait` for another queue to give its device queue up.
    pub(super) fn with_queue<'m>(
        device: &Arc<OpenDevice>,
        wait: Duration,
        work: impl FnOnce(&mut TransferQueue<'m>) -> bool,
    ) -> Result<()> {
        let began = Instant::now();
        let mut queue = loop {
            if let Some(error) = device.failure() {
                return Err(error.clone());
            }
            match TransferQueue::open(device) {
                Ok(queue) => break queue,
                Err(error) if began.elapsed() >= wait => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        };
        let queued = work(&mut queue);
        let finished = queue.drain();
        if queued && finished { Ok(()) } else { Err(device.health.last_error()) }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.device.extent_bytes.fetch_sub(self.len as u64, Relaxed);
    }
}

//! One allocation of device memory, and blocking access to it for work outside a guest's queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::mapped::Mapped;
use super::queue::{Step, TransferQueue, advance};
use super::timing::timeout;
use super::{Data, OpenDevice};
use crate::device::{
    ALIGNMENT, Device, Engine, Error, ExportedMemory, Job, Memory, Op, Place, Result,
};

pub struct Allocation {
    // This comes first, so that it is freed before the device is closed.
    pub memory: Box<dyn Memory>,
    /// A copy of its export, if nothing but this program would scrub the memory. With the copy, a
    /// later process can do the scrubbing.
    pub kept_export: Option<ExportedMemory>,
    pub device: Arc<OpenDevice>,
    pub len: usize,
    /// The position of its first byte, in the terms of its disk's journal.
    pub journal_position: u64,
    pub(super) place: Place,
    /// Its address in this process, on a device that the CPU copies for.
    cpu: Option<usize>,
    /// Where the CPU can reach it in VRAM, if it may.
    pub(super) mapped: Option<Mapped>,
}

impl Allocation {
    fn new(device: &Arc<OpenDevice>, memory: Box<dyn Memory>, len: usize) -> Self {
        device.allocated_bytes.fetch_add(len as u64, Relaxed);
        let cpu = memory.cpu().filter(|_| device.capabilities.cpu_copies);
        let mapped = memory.cpu().filter(|_| device.capabilities.maps).map(Mapped::new);
        let (place, device) = (memory.place(), device.clone());
        Self { memory, kept_export: None, device, len, journal_position: 0, place, cpu, mapped }
    }

    /// One allocation of zeros for each length.
    pub fn allocate(device: &Arc<OpenDevice>, lens: &[usize]) -> Result<Vec<Self>> {
        Self::allocate_by(device, lens, |driver, lens| driver.allocate(lens))
    }

    pub fn allocate_one(device: &Arc<OpenDevice>, len: usize) -> Result<Self> {
        Self::allocate(device, &[len])?
            .pop()
            .ok_or_else(|| Error::other("the device returned no memory"))
    }

    /// Like [`Self::allocate`], for memory that will never be exported.
    pub fn allocate_private(device: &Arc<OpenDevice>, lens: &[usize]) -> Result<Vec<Self>> {
        Self::allocate_by(device, lens, |driver, lens| driver.allocate_private(lens))
    }

    fn allocate_by(
        device: &Arc<OpenDevice>,
        lens: &[usize],
        allocate: impl Fn(&dyn Device, &[usize]) -> Result<Vec<Box<dyn Memory>>>,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        // The watchdog times each call, so calls are small unless the device gains by a large one.
        for lens in lens.chunks(if device.capabilities.bulk { usize::MAX } else { 1 }) {
            let memories = device.call(|driver| allocate(driver, lens))?;
            all.extend(memories.into_iter().zip(lens).map(|(it, &len)| Self::new(device, it, len)));
        }
        if !device.capabilities.scrubbed {
            // A thread that grows a thin disk gets here, and may itself hold the only device
            // queue. So this must not wait for a device queue.
            zero(device, Duration::ZERO, &Vec::from_iter(all.iter().map(|it| (it, it.len))))?;
        }
        Ok(all)
    }

    pub fn import(device: &Arc<OpenDevice>, export: ExportedMemory, len: usize) -> Result<Self> {
        let kept_export = if device.capabilities.scrubbed { None } else { export.try_clone().ok() };
        let mut allocation = Self::new(device, device.call(|it| it.import(export, len))?, len);
        allocation.kept_export = kept_export;
        Ok(allocation)
    }

    /// `None` if this device's memory dies with the process. Memory that the system scrubs can be
    /// exported only once.
    pub fn export(&mut self) -> Result<Option<ExportedMemory>> {
        if !self.device.capabilities.exports {
            return Ok(None);
        }
        if let Some(export) = &self.kept_export {
            return export.try_clone().map(Some);
        }
        let export = self.device.call(|_| self.memory.export())?;
        if !self.device.capabilities.scrubbed {
            self.kept_export = export.try_clone().ok();
        }
        Ok(Some(export))
    }

    /// Tells of bytes that nothing ever overwrites, by which the CPU's copies can be checked.
    pub fn note_marker(&self, offset: usize, marker: [u8; 16]) {
        if let Some(mapped) = self.mapped.as_ref().filter(|_| self.admits(offset, marker.len())) {
            mapped.marker.get_or_init(|| (offset, marker));
        }
    }

    /// Whether a transfer stays within the allocation and is aligned as devices need.
    #[inline]
    pub(super) fn admits(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset && (offset | len).is_multiple_of(ALIGNMENT)
    }

    /// A job whose host side is still to be chosen.
    #[inline]
    pub(super) fn job(&self, op: Op, offset: usize, len: usize) -> Job {
        Job { op, disk: self.place.at(offset), host: Place::default(), len }
    }

    /// Like [`Self::job`], but with addresses in this process. `None` unless the CPU does this
    /// device's copying.
    #[inline]
    pub(super) fn cpu_job(&self, op: Op, offset: usize, len: usize) -> Option<Job> {
        let start = Place { handle: self.journal_position, address: self.cpu? as u64 };
        Some(Job { op, disk: advance(start, offset), host: Place::default(), len })
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.copy(Op::Read, offset, buffer)
    }

    pub fn write(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.copy(Op::Write, offset, buffer)
    }

    fn copy(&self, op: Op, offset: usize, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let mut queue = TransferQueue::blocking(&self.device, Engine::Copy, timeout())?;
        // SAFETY: the queue is dropped while `self` is borrowed.
        unsafe { self.queue_copy(&mut queue, op, offset, &mut buffer.into()) }?;
        queue.drain()
    }

    /// Reads `N` bytes at an offset of each of several allocations of `device`, with one
    /// submission. On a GPU that another program is using, each submission waits for its turn.
    pub fn read_each<const N: usize>(
        device: &Arc<OpenDevice>,
        places: &[(&Self, usize)],
        engine: Engine,
    ) -> Result<Vec<[u8; N]>> {
        let mut found = vec![[0; N]; places.len()];
        if !places.is_empty() {
            let mut queue = TransferQueue::blocking(device, engine, timeout())?;
            queue.sleeps = true;
            for (&(allocation, offset), bytes) in places.iter().zip(&mut found) {
                let mut data = Data::from(bytes.as_mut_slice());
                // SAFETY: the queue is dropped while the allocation is borrowed.
                unsafe { allocation.queue_copy(&mut queue, Op::Read, offset, &mut data) }?;
            }
            queue.drain()?;
        }
        Ok(found)
    }

    /// Reads bytes that nothing ever overwrites. If they differ, the device has lost contents
    /// without saying so, and is taken out of use.
    pub fn expect(&self, offset: usize, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        self.read(offset, &mut found)?;
        if found == expected { Ok(()) } else { Err(self.device.health.note_lost_contents()) }
    }

    /// Fills the first `len` bytes with zeros.
    pub fn zero_front(&self, len: usize) -> Result<()> {
        zero(&self.device, timeout(), &[(self, len)])
    }

    /// Zeroes memory that is about to be freed, so that the device's next user cannot read it.
    pub fn scrub(&self) {
        let leaves_traces = !self.device.capabilities.scrubbed || self.memory.is_unencrypted_file();
        if leaves_traces && self.device.failure().is_none() {
            let _ = self.zero_front(self.len);
        }
    }

    /// Copies all of `data`, or queues the copy.
    ///
    /// # Safety
    /// The queue is drained or dropped while the allocation lives.
    pub(super) unsafe fn queue_copy<'m>(
        &self,
        queue: &mut TransferQueue<'m>,
        op: Op,
        mut offset: usize,
        data: &mut Data<'m>,
    ) -> Result<()> {
        assert!(Arc::ptr_eq(&self.device, &queue.device) && self.admits(offset, data.len()));
        if let Some(job) = self.cpu_job(op, offset, data.len()) {
            // SAFETY: the range was checked.
            unsafe { queue.copy_by_cpu(job, data) };
        }
        while data.len() > 0 {
            let job = self.job(op, offset, data.len());
            // SAFETY: as the caller promises.
            match queue.has_room().then(|| unsafe { queue.staged(job, data, 0) }) {
                Some(Step::Queued(queued)) => offset += queued,
                _ => queue.await_jobs()?,
            }
            if data.len() > 0 {
                // The device works on this part while the CPU prepares the next.
                queue.flush(false);
            }
        }
        Ok(())
    }
}

/// Zeroes the given number of bytes at the start of each allocation of `device`.
fn zero(device: &Arc<OpenDevice>, timeout: Duration, all: &[(&Allocation, usize)]) -> Result<()> {
    let mut queue = TransferQueue::blocking(device, Engine::Copy, timeout)?;
    for &(allocation, len) in all.iter().filter(|(_, len)| *len > 0) {
        assert!(Arc::ptr_eq(&allocation.device, device) && allocation.admits(0, len));
        if !queue.has_room() {
            queue.drain()?;
        }
        // SAFETY: the range was checked, and the queue is dropped while the allocation is borrowed.
        unsafe {
            match allocation.cpu_job(Op::Zero, 0, len) {
                Some(job) => queue.copy_by_cpu(job, &mut Data::default()),
                None => _ = queue.push(allocation.job(Op::Zero, 0, len), 0, None),
            }
        }
    }
    queue.drain()
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.allocated_bytes.fetch_sub(self.len as u64, Relaxed);
    }
}

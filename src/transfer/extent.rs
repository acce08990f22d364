//! One allocation on a device, and blocking access to it for work outside the queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::data::Data;
use super::health::patience;
use super::open_device::OpenDevice;
use super::port::{Port, Step};
use crate::device::{ALIGNMENT, Export, Job, Memory, Op, Place, Result};

pub struct Extent {
    // Freed before the device is closed.
    memory: Box<dyn Memory>,
    pub device: Arc<OpenDevice>,
    pub len: usize,
    pub(super) place: Place,
    pub(super) cpu: Option<usize>,
}

impl Extent {
    fn new(slot: &Arc<OpenDevice>, memory: Box<dyn Memory>, len: usize) -> Self {
        slot.extents.fetch_add(1, Relaxed);
        Self { place: memory.place(), cpu: memory.cpu(), memory, device: slot.clone(), len }
    }

    /// One extent of zeros for each length.
    pub fn allocate(slot: &Arc<OpenDevice>, lens: &[usize]) -> Result<Vec<Self>> {
        let mut extents = Vec::new();
        for lens in lens.chunks(if slot.traits.bulk { usize::MAX } else { 1 }) {
            let memories = slot.call(|device| device.allocate(lens))?;
            extents.extend(
                memories.into_iter().zip(lens).map(|(memory, &len)| Self::new(slot, memory, len)),
            );
        }
        if !slot.traits.scrubbed {
            // A queue that grows a thin disk gets here, and may itself hold the only lane.
            Self::zero_within(Duration::ZERO, slot, &extents)?;
        }
        Ok(extents)
    }

    pub fn import(slot: &Arc<OpenDevice>, export: Export, len: usize) -> Result<Self> {
        Ok(Self::new(slot, slot.call(|device| device.import(export, len))?, len))
    }

    /// `None` if this device's memory dies with the process.
    pub fn export(&mut self) -> Result<Option<Export>> {
        self.device.traits.exports.then(|| self.device.call(|_| self.memory.export())).transpose()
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

    fn copy(&self, op: Op, mut offset: usize, buffer: &mut [u8]) -> Result<()> {
        assert!(self.admits(offset, buffer.len()));
        let mut data = Data::from(buffer);
        Self::with_port(&self.device, patience(), |port| {
            if port.by_cpu(op, self, offset, data.len(), &mut data, false) {
                return true;
            }
            while data.len() > 0 {
                // SAFETY: the port is drained while `self` is borrowed.
                match unsafe { port.staged(op, self.place.at(offset), data.len(), &mut data, 0) } {
                    Step::Queued(len) => offset += len,
                    _ if port.drain() => {}
                    _ => return false,
                }
                port.flush(crate::device::Engine::Copy);
            }
            true
        })
    }

    /// Fills extents of `slot` with zeros.
    pub fn zero<'a>(
        slot: &Arc<OpenDevice>,
        extents: impl IntoIterator<Item = &'a Extent>,
    ) -> Result<()> {
        Self::zero_within(patience(), slot, extents)
    }

    fn zero_within<'a>(
        wait: Duration,
        slot: &Arc<OpenDevice>,
        extents: impl IntoIterator<Item = &'a Extent>,
    ) -> Result<()> {
        Self::with_port(slot, wait, |port| {
            extents.into_iter().all(|extent| {
                assert!(Arc::ptr_eq(&extent.device, slot));
                if port.by_cpu(Op::Zero, extent, 0, extent.len, &mut Data::default(), false) {
                    return true;
                }
                let job = Job {
                    op: Op::Zero,
                    disk: extent.place,
                    host: Place::default(),
                    len: extent.len,
                };
                // SAFETY: the port is drained while the extent is borrowed.
                (port.has_room() || port.drain()) && unsafe { port.direct(job, 0) } != Step::Failed
            })
        })
    }

    /// Blanks memory that is about to be freed, so that the device's next user cannot read it.
    pub fn scrub(&self) {
        if !self.device.traits.scrubbed && self.device.failure().is_none() {
            let _ = Self::zero(&self.device, [self]);
        }
    }

    /// On a full card, it waits up to `wait` for a queue to give its lane up.
    fn with_port<'m>(
        slot: &Arc<OpenDevice>,
        wait: Duration,
        work: impl FnOnce(&mut Port<'m>) -> bool,
    ) -> Result<()> {
        let began = Instant::now();
        while slot.failure().is_none() {
            match Port::open(slot) {
                Ok(mut port) => {
                    return (work(&mut port) & port.drain())
                        .then_some(())
                        .ok_or_else(|| slot.last_error());
                }
                Err(error) if began.elapsed() >= wait => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(slot.last_error())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.device.extents.fetch_sub(1, Relaxed);
    }
}

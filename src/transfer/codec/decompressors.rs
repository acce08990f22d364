//! One queue's decompressing over all devices. On a plain disk it stays empty.

use std::sync::Arc;

use super::decompress_queue::DecompressQueue;
use crate::device::{Codec, Engine};
use crate::sys::now_ns;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::open_device::OpenDevice;

/// How long the CPU decompresses after a device has refused an decompressor, as a full card does.
const RETRY_OPEN_NS: u64 = 1_000_000_000;

struct InUse<'m> {
    jobs: DecompressQueue<'m>,
    /// It was used since the last [`Decompressors::trim`].
    used: bool,
    /// How many of the jobs began before the pending grace period.
    old_jobs: usize,
}

#[derive(Default)]
pub struct Decompressors<'m> {
    devices: Vec<InUse<'m>>,
    /// When an decompressor may next be asked for.
    open_after: u64,
}

impl<'m> Decompressors<'m> {
    /// `None` if the CPU has to decompress this device's blocks just now.
    #[inline]
    pub fn queue_on(
        &mut self,
        device: &Arc<OpenDevice>,
        engine: Engine,
    ) -> Option<&mut DecompressQueue<'m>> {
        let codec = device.codec_without_waiting(engine)?;
        let found = self.devices.iter().position(|it| Arc::ptr_eq(&it.jobs.device, device));
        let index = found.or_else(|| self.open(device, codec, engine))?;
        let in_use = &mut self.devices[index];
        in_use.used = true;
        Some(&mut in_use.jobs)
    }

    #[cold]
    fn open(
        &mut self,
        device: &Arc<OpenDevice>,
        codec: &dyn Codec,
        engine: Engine,
    ) -> Option<usize> {
        let now = now_ns();
        if now < self.open_after {
            return None;
        }
        match DecompressQueue::open(device, codec, engine) {
            Ok(jobs) => {
                self.devices.push(InUse { jobs, used: true, old_jobs: 0 });
                Some(self.devices.len() - 1)
            }
            Err(error) => {
                warn_throttled!("the CPU unpacks for now, since {} cannot: {error}", device.spec);
                self.open_after = now + RETRY_OPEN_NS;
                None
            }
        }
    }

    /// Submits what was started, and reports each job that has ended. False if none has.
    #[inline]
    pub fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        !self.devices.is_empty() && self.reap_each(more, ended)
    }

    /// A plain disk never gets here, so this is kept out of its queues' loop.
    #[inline(never)]
    fn reap_each(&mut self, more: bool, mut ended: impl FnMut(u32, bool)) -> bool {
        let mut progress = false;
        for InUse { jobs, old_jobs, .. } in &mut self.devices {
            jobs.flush(more);
            let mut failed = 0;
            let count = jobs.reap(|request, intact| {
                failed += u64::from(!intact);
                ended(request, intact);
            });
            if failed > 0 {
                note_failures(&jobs.device, failed);
            }
            *old_jobs = old_jobs.saturating_sub(count);
            progress |= count > 0;
        }
        progress
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.devices.iter().any(|device| device.jobs.in_flight() > 0)
    }

    /// A grace period has begun, which must wait for the jobs that are running now.
    #[inline]
    pub fn mark_jobs_as_old(&mut self) {
        for device in &mut self.devices {
            device.old_jobs = device.jobs.in_flight();
        }
    }

    #[inline]
    pub fn has_old_jobs(&self) -> bool {
        self.devices.iter().any(|device| device.old_jobs > 0)
    }

    /// Gives back the decompressors that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        for idle in self.devices.extract_if(.., |it| !it.used && it.jobs.in_flight() == 0) {
            let device = idle.jobs.device.clone();
            drop(idle);
            device.let_go();
        }
        for in_use in &mut self.devices {
            in_use.used = false;
        }
        !self.devices.is_empty()
    }

    /// Waits for every job, and gives the decompressors back.
    pub fn finish(&mut self) {
        self.devices.clear();
    }
}

#[cold]
fn note_failures(device: &OpenDevice, reads: u64) {
    device.count_errors(reads);
    // A device that has failed is reported once, elsewhere.
    if device.failure().is_none() {
        warn_throttled!("a read has failed, since its block on {} is damaged", device.spec);
    }
}

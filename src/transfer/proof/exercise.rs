//! The patterns that prove a way: what is written, how it is read back, and what must come of it.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::ways::{CopyMethod, CopyMethods};
use crate::device::{
    Device, DeviceQueue, Engine, Error, HostRange, Job, MIN_STAGING, Mover, Op, Place,
};
use crate::sys::mapping::Mapping;
use crate::sys::now_ns;
use crate::transfer::back_off::back_off;
use crate::transfer::health::tick;

pub const SCRATCH_LEN: usize = MIN_STAGING;
const HALF: usize = SCRATCH_LEN / 2;

/// These two cover the scratch memory, with the longest jobs that are ever staged.
const LONG_WRITES: [Range<usize>; 2] = [HALF..SCRATCH_LEN, 0..HALF];
/// These go on top, with gaps in which a job that writes too much would show.
const SHORT_WRITES: [Range<usize>; 5] =
    [65_536..66_048, 4112..4128, 204_800..208_896, 102_448..122_944, 8192..12_288];
/// These cover it again, but are cut elsewhere and come in another order. So a mistake in
/// addressing that both directions make does not cancel out.
const READS: [Range<usize>; 6] =
    [4624..69_632, 16..528, 200_704..SCRATCH_LEN, 0..16, 69_632..200_704, 528..4624];
const ZEROED: [Range<usize>; 2] = [512..1024, 20_480..163_840];

/// Why a way was not proved.
pub enum Setback {
    WrongBytes(String),
    /// The driver would not pin the memory.
    Declined(Error),
    /// The device queue has failed and settled, and must not be used again.
    DeviceQueue(Error),
}

type Outcome = Result<(), Setback>;

/// `SCRATCH_LEN` bytes of host memory, as the CPU and the device reach them.
#[derive(Clone, Copy)]
struct HostMemory {
    cpu: *mut u8,
    place: Place,
}

impl HostMemory {
    fn store(&self, bytes: &[u8]) {
        assert!(bytes.len() <= SCRATCH_LEN);
        // SAFETY: the memory is that long, and no job is running.
        unsafe { self.cpu.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// How many of the first bytes differ from `expected`.
    fn wrong_bytes(&self, expected: &[u8]) -> usize {
        assert!(expected.len() <= SCRATCH_LEN);
        // SAFETY: the memory is that long, and no job is running.
        let found = unsafe { std::slice::from_raw_parts(self.cpu, expected.len()) };
        if found == expected || crate::sys::test_switch::on("no-proof") {
            return 0;
        }
        found.iter().zip(expected).filter(|(found, expected)| found != expected).count()
    }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// One device queue and the scratch memory, with a copy of what that memory should hold.
pub struct Exercise<'a> {
    driver: &'a dyn Device,
    device_queue: &'a mut dyn DeviceQueue,
    scratch: Place,
    expected: Vec<u8>,
    /// Nobody waits for the result any more.
    abandoned: &'a AtomicBool,
}

impl<'a> Exercise<'a> {
    /// # Safety
    /// `scratch` starts `SCRATCH_LEN` bytes of the driver's memory, which outlive the result.
    pub unsafe fn new(
        driver: &'a dyn Device,
        device_queue: &'a mut dyn DeviceQueue,
        scratch: Place,
        abandoned: &'a AtomicBool,
    ) -> Self {
        assert!(device_queue.staging().len >= SCRATCH_LEN);
        Self { driver, device_queue, scratch, expected: vec![0; SCRATCH_LEN], abandoned }
    }

    /// Proves `way`, leaning only on the ways that `so_far` allows.
    pub fn prove(&mut self, way: CopyMethod, so_far: &CopyMethods) -> Outcome {
        let staging = self.staging();
        match way {
            CopyMethod::CopyEngine => self.round_trip(staging, Some(Mover::CopyEngine)),
            CopyMethod::Kernel => {
                self.round_trip(staging, Some(Mover::Kernel))?;
                if so_far.allows(CopyMethod::CopyEngine) {
                    // The two share the disk, so each must see what the other wrote.
                    self.check(staging, Some(Mover::CopyEngine))?;
                }
                Ok(())
            }
            CopyMethod::Staged => self.round_trip(staging, so_far.only_mover()),
            CopyMethod::Zeroing => self.prove_zeroing(so_far.only_mover()),
            CopyMethod::Pinned => self.prove_pinning(so_far),
        }
    }

    fn staging(&self) -> HostMemory {
        let staging = self.device_queue.staging();
        HostMemory { cpu: staging.cpu as *mut u8, place: staging.place }
    }

    fn prove_zeroing(&mut self, mover: Option<Mover>) -> Outcome {
        let staging = self.staging();
        self.write(staging, mover, &LONG_WRITES)?;
        self.run(Op::Zero, staging, mover, &ZEROED)?;
        for range in ZEROED {
            self.expected[range].fill(0);
        }
        self.check(staging, mover)
    }

    /// Pins a file like a guest's memory. The CPU uses a mapping of its own, as a guest does, so a
    /// driver that works on a copy of the pages is found out.
    fn prove_pinning(&mut self, so_far: &CopyMethods) -> Outcome {
        let declined = |error: std::io::Error| Setback::Declined(error.into());
        let file = crate::device::guest_like_file(SCRATCH_LEN).map_err(declined)?;
        let guest_view = Mapping::shared(&file, 0, SCRATCH_LEN).map_err(declined)?;
        let pinned_view = Mapping::shared(&file, 0, SCRATCH_LEN).map_err(declined)?;
        let mut host = HostMemory { cpu: guest_view.as_ptr(), place: Place::default() };
        let guest_data = random_bytes(SCRATCH_LEN);
        let untouched = |host: HostMemory, action: &str| match host.wrong_bytes(&guest_data) {
            0 => Ok(()),
            wrong => Err(Setback::WrongBytes(format!("{action} changed {wrong} bytes of memory"))),
        };

        host.store(&guest_data);
        let file = Some((file.as_fd(), 0));
        let range = HostRange { address: pinned_view.as_ptr(), len: SCRATCH_LEN, file };
        // SAFETY: the mapping is new, and is dropped after the pin.
        let pin = unsafe { self.driver.pin(range) }.map_err(Setback::Declined)?;
        host.place = pin.place();
        untouched(host, "pinning")?;
        for (way, mover) in
            [(CopyMethod::CopyEngine, Mover::CopyEngine), (CopyMethod::Kernel, Mover::Kernel)]
        {
            if so_far.allows(way) {
                self.round_trip(host, Some(mover))?;
            }
        }
        host.store(&guest_data);
        drop(pin);
        untouched(host, "unpinning")
    }

    fn round_trip(&mut self, host: HostMemory, mover: Option<Mover>) -> Outcome {
        self.write(host, mover, &LONG_WRITES)?;
        self.write(host, mover, &SHORT_WRITES)?;
        self.check(host, mover)
    }

    /// Writes new random bytes to `ranges`.
    fn write(
        &mut self,
        host: HostMemory,
        mover: Option<Mover>,
        ranges: &[Range<usize>],
    ) -> Outcome {
        let mut compressed = Vec::new();
        for range in ranges {
            fastrand::fill(&mut self.expected[range.clone()]);
            compressed.extend_from_slice(&self.expected[range.clone()]);
        }
        host.store(&compressed);
        self.run(Op::Write, host, mover, ranges)
    }

    /// Reads all of the scratch memory back, and compares it.
    fn check(&mut self, host: HostMemory, mover: Option<Mover>) -> Outcome {
        let compressed = READS.map(|range| &self.expected[range]).concat();
        // A read that does nothing must not find the right bytes already there.
        host.store(&random_bytes(SCRATCH_LEN));
        self.run(Op::Read, host, mover, &READS)?;
        match host.wrong_bytes(&compressed) {
            0 => Ok(()),
            wrong => {
                Err(Setback::WrongBytes(format!("{wrong} of {SCRATCH_LEN} bytes came back wrong")))
            }
        }
    }

    /// Runs a job for each range, with their bytes side by side in `host`, and waits for all.
    fn run(
        &mut self,
        op: Op,
        host: HostMemory,
        mover: Option<Mover>,
        ranges: &[Range<usize>],
    ) -> Outcome {
        let mut jobs = Vec::new();
        let mut next = host.place;
        for range in ranges {
            jobs.push(Job { op, disk: self.scratch.at(range.start), host: next, len: range.len() });
            next = next.at(range.len());
        }
        if self.driver.has_kernel() {
            self.device_queue.restrict(mover);
        }
        let engine = if mover == Some(Mover::CopyEngine) { Engine::Copy } else { Engine::Auto };
        self.finish(&jobs, engine).map_err(|error| {
            self.device_queue.settle();
            Setback::DeviceQueue(error)
        })
    }

    fn finish(&mut self, jobs: &[Job], engine: Engine) -> crate::device::Result<()> {
        let began = now_ns();
        let mut submitted = 0;
        let mut finished = 0;
        loop {
            if submitted < jobs.len() {
                // SAFETY: the jobs lie in the scratch memory and in host memory that the caller
                // holds. `run` returns only once they are finished or the device queue has settled.
                submitted += unsafe { self.device_queue.submit(&jobs[submitted..], engine) }?;
            }
            finished += self.device_queue.poll()?;
            if finished == jobs.len() {
                return Ok(());
            }
            if self.abandoned.load(Relaxed) {
                // This may go on for the life of the process, so it must cost next to nothing.
                std::thread::sleep(tick());
            } else {
                back_off(now_ns() - began);
            }
        }
    }
}

//! One run of the proofs on one context: what is written, and how it is read back. The run has a
//! thread of its own, so that whoever waits for it can give up on a driver that never returns.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::methods::CopyMethodState::{Failed, Proved, Unavailable};
use super::methods::{CopyMethod, CopyMethods, MethodVerdict};
use crate::device::{
    CopyUnit, Device, DeviceQueue, Engine, Error, ErrorKind, ExportedMemory, HostRange, Job,
    MIN_STAGING, Memory, Op, Place,
};
use crate::sys::cache::{read_uncached, write_uncached};
use crate::sys::mapping::Mapping;
use crate::sys::{memory_file, now_ns};
use crate::transfer::timing::{back_off, tick};

const SCRATCH_LEN: usize = MIN_STAGING;
/// These two cover the scratch memory, with the longest jobs that are ever staged.
const LONG_WRITES: [Range<usize>; 2] = [SCRATCH_LEN / 2..SCRATCH_LEN, 0..SCRATCH_LEN / 2];
/// These go on top, with gaps in which a job that writes too much would show.
const SHORT_WRITES: [Range<usize>; 5] =
    [65_536..66_048, 4112..4128, 204_800..208_896, 102_448..122_944, 8192..12_288];
/// These cover it again, but are cut elsewhere and come in another order. So a mistake in
/// addressing that both directions make does not cancel out.
const READS: [Range<usize>; 6] =
    [4624..69_632, 16..528, 200_704..SCRATCH_LEN, 0..16, 69_632..200_704, 528..4624];
const ZEROED: [Range<usize>; 2] = [512..1024, 20_480..163_840];

pub enum AttemptOutcome {
    /// Every copy method that matters has a verdict. `scratch` is there if the device can export.
    Complete { queue: Box<dyn DeviceQueue>, scratch: Option<ExportedMemory> },
    /// A method failed with a driver error, so the other methods need a new context.
    ContextSpoiled,
    /// The proofs could not go on, usually for lack of memory.
    Impossible { queue: Option<Box<dyn DeviceQueue>>, error: Error },
    /// The wait for the next verdict timed out. The thread is still in the driver.
    TooSlow(JoinHandle<()>),
}

enum Message {
    Verdict(MethodVerdict),
    Ended(Result<AttemptOutcome, Error>),
}

/// Proves the undecided `methods` and adds their verdicts, waiting `ticks` for each. `inherited`
/// is the scratch memory of an earlier process. It fails if the device gives no queue.
pub fn attempt(
    driver: &Arc<dyn Device>,
    inherited: Option<ExportedMemory>,
    methods: &mut CopyMethods,
    ticks: u32,
) -> anyhow::Result<AttemptOutcome> {
    let (sender, messages) = mpsc::channel();
    let abandoned = Arc::new(AtomicBool::new(false));
    let thread = crate::sys::spawn("proof", {
        let (driver, methods, abandoned) = (driver.clone(), methods.clone(), abandoned.clone());
        move || {
            let outcome = prove_each(&*driver, inherited, methods, &sender, &abandoned);
            // A spoiled context must be gone by the time that the caller opens the next.
            drop(driver);
            let _ = sender.send(Message::Ended(outcome));
        }
    })?;
    // Waiting a tick at a time makes a pause of the whole process count as one tick.
    while let Some(message) = (0..ticks).find_map(|_| messages.recv_timeout(tick()).ok()) {
        match message {
            Message::Verdict(verdict) => methods.verdicts.push(verdict),
            Message::Ended(outcome) => return Ok(outcome?),
        }
    }
    abandoned.store(true, Relaxed);
    Ok(AttemptOutcome::TooSlow(thread))
}

fn prove_each(
    driver: &dyn Device,
    inherited: Option<ExportedMemory>,
    mut methods: CopyMethods,
    sender: &mpsc::Sender<Message>,
    abandoned: &AtomicBool,
) -> Result<AttemptOutcome, Error> {
    let mut queue = driver.open_device_queue()?;
    let (memory, scratch) = match obtain_scratch(driver, inherited) {
        Ok(obtained) => obtained,
        Err(error) => return Ok(AttemptOutcome::Impossible { queue: Some(queue), error }),
    };
    assert!(queue.staging().len >= SCRATCH_LEN);
    let expected = vec![0; SCRATCH_LEN];
    let mut prover = Prover { driver, queue: &mut *queue, memory: &*memory, expected, abandoned };
    for method in methods.undecided(driver) {
        if abandoned.load(Relaxed) || methods.why_useless(driver).is_some() {
            break;
        }
        let verdict = match prover.prove(method, &methods) {
            Ok(()) => MethodVerdict { method, state: Proved, why: None },
            Err(Failure::WrongBytes(why)) => MethodVerdict::new(method, Failed, why),
            Err(Failure::Declined(error)) if error.kind != ErrorKind::Lost => {
                MethodVerdict::new(method, Unavailable, error.detail())
            }
            Err(Failure::Queue(error)) if error.kind == ErrorKind::OutOfMemory => {
                return Ok(AttemptOutcome::Impossible { queue: None, error });
            }
            Err(Failure::Declined(error) | Failure::Queue(error)) => {
                let _ = sender.send(Message::Verdict(MethodVerdict::new(method, Failed, error)));
                return Ok(AttemptOutcome::ContextSpoiled);
            }
        };
        methods.verdicts.push(verdict.clone());
        let _ = sender.send(Message::Verdict(verdict));
    }
    Ok(AttemptOutcome::Complete { queue, scratch })
}

/// The inherited scratch memory or else new memory, and the export that keeps it for the next
/// process.
fn obtain_scratch(
    driver: &dyn Device,
    inherited: Option<ExportedMemory>,
) -> Result<(Box<dyn Memory>, Option<ExportedMemory>), Error> {
    if let Some(export) = inherited
        && let Ok(memory) = driver.import(export.try_clone()?, SCRATCH_LEN)
    {
        return Ok((memory, Some(export)));
    }
    let none = || Error::other("the device returned no memory");
    let mut memory = driver.allocate(&[SCRATCH_LEN])?.pop().ok_or_else(none)?;
    let export = if driver.capabilities().exports { Some(memory.export()?) } else { None };
    Ok((memory, export))
}

/// Why a copy method was not proved.
enum Failure {
    WrongBytes(String),
    /// The driver would not pin the memory.
    Declined(Error),
    /// The device queue has failed and settled, and must not be used again.
    Queue(Error),
}

/// How a pattern travels: by which unit, and through which `SCRATCH_LEN` bytes of host memory.
#[derive(Clone, Copy)]
struct Path {
    unit: Option<CopyUnit>,
    cpu: *mut u8,
    place: Place,
}

impl Path {
    fn store(&self, bytes: &[u8]) {
        assert!(bytes.len() <= SCRATCH_LEN);
        // SAFETY: the memory is that long, and no job is running.
        unsafe { self.cpu.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Compares all of the host memory. `describe` is given the number of wrong bytes.
    fn compare(&self, expected: &[u8], describe: impl Fn(usize) -> String) -> Result<(), Failure> {
        // SAFETY: the memory is that long, and no job is running.
        let found = unsafe { std::slice::from_raw_parts(self.cpu, SCRATCH_LEN) };
        if found == expected || crate::sys::test_switch::on("no-proof") {
            return Ok(());
        }
        let wrong = found.iter().zip(expected).filter(|(a, b)| a != b).count();
        Err(Failure::WrongBytes(describe(wrong)))
    }
}

fn random_pattern() -> Vec<u8> {
    let mut bytes = vec![0; SCRATCH_LEN];
    fastrand::fill(&mut bytes);
    bytes
}

struct Prover<'a> {
    driver: &'a dyn Device,
    queue: &'a mut dyn DeviceQueue,
    /// The scratch memory, which is `SCRATCH_LEN` long, and what it should hold.
    memory: &'a dyn Memory,
    expected: Vec<u8>,
    /// Nobody waits for the result any more.
    abandoned: &'a AtomicBool,
}

impl Prover<'_> {
    /// Proves `method`, relying only on the methods that `so_far` allows.
    fn prove(&mut self, method: CopyMethod, so_far: &CopyMethods) -> Result<(), Failure> {
        let staging = self.queue.staging();
        let staged = |unit| Path { unit, cpu: staging.cpu as *mut u8, place: staging.place };
        let by_any_unit = staged(so_far.only_unit());
        match method {
            CopyMethod::CopyEngine => self.round_trip(staged(Some(CopyUnit::CopyEngine))),
            CopyMethod::Kernel => {
                self.round_trip(staged(Some(CopyUnit::Kernel)))?;
                if so_far.allows(CopyMethod::CopyEngine) {
                    // The two share the disk, so each must see what the other wrote.
                    self.check(staged(Some(CopyUnit::CopyEngine)))?;
                }
                Ok(())
            }
            CopyMethod::Staged => self.round_trip(by_any_unit),
            CopyMethod::Zeroing => {
                self.write(by_any_unit, &LONG_WRITES)?;
                self.run(Op::Zero, by_any_unit, &ZEROED)?;
                ZEROED.into_iter().for_each(|range| self.expected[range].fill(0));
                self.check(by_any_unit)
            }
            CopyMethod::Pinned => self.prove_pinning(so_far),
            CopyMethod::Mapped => self.prove_mapping(by_any_unit),
        }
    }

    /// The CPU and the GPU, which goes by `path`, must each see what the other has written. They
    /// take turns twice, so that a cache on either side has old bytes to offer.
    fn prove_mapping(&mut self, path: Path) -> Result<(), Failure> {
        let private = match self.memory.cpu() {
            Some(_) => None,
            None => self.driver.allocate_private(&[SCRATCH_LEN]).map_err(Failure::Declined)?.pop(),
        };
        let memory = private.as_deref().unwrap_or(self.memory);
        let unmapped = || Error::unsupported("the driver does not map its memory");
        let address = memory.cpu().ok_or_else(unmapped).map_err(Failure::Declined)?;
        let expected = vec![0; SCRATCH_LEN];
        let mut prover = Prover { queue: &mut *self.queue, memory, expected, ..*self };
        for _ in 0..2 {
            prover.write(path, &LONG_WRITES)?;
            for range in SHORT_WRITES {
                let start = (address + range.start) as *mut u8;
                let mut bytes = vec![0; range.len()];
                // SAFETY: the range is aligned and lies in the memory, and no job is running.
                unsafe { read_uncached(start, &mut bytes) };
                let expected = &mut prover.expected[range];
                if bytes != expected {
                    let why = "the CPU does not see what the GPU wrote";
                    return Err(Failure::WrongBytes(why.into()));
                }
                fastrand::fill(expected);
                // SAFETY: as above.
                unsafe { write_uncached(expected.as_ptr(), start, expected.len()) };
            }
            prover.check(path)?;
        }
        Ok(())
    }

    /// Pins a file like a guest's memory. The CPU uses a mapping of its own, as a guest does, so a
    /// driver that works on a copy of the pages is found out.
    fn prove_pinning(&mut self, so_far: &CopyMethods) -> Result<(), Failure> {
        let declined = |error: std::io::Error| Failure::Declined(error.into());
        let file = memory_file::create_guest_like(SCRATCH_LEN).map_err(declined)?;
        let guest_view = Mapping::shared(&file, 0, SCRATCH_LEN).map_err(declined)?;
        let pinned_view = Mapping::shared(&file, 0, SCRATCH_LEN).map_err(declined)?;
        let guest = Path { unit: None, cpu: guest_view.as_ptr(), place: Place::default() };
        let guest_data = random_pattern();

        guest.store(&guest_data);
        let file = Some((file.as_fd(), 0));
        let range = HostRange { address: pinned_view.as_ptr(), len: SCRATCH_LEN, file };
        // SAFETY: the mapping is new, and is dropped after the pin.
        let pin = unsafe { self.driver.pin(range) }.map_err(Failure::Declined)?;
        guest.compare(&guest_data, |wrong| format!("pinning changed {wrong} bytes of memory"))?;
        let through_pin = |unit| Path { unit: Some(unit), place: pin.place(), ..guest };
        if so_far.allows(CopyMethod::CopyEngine) {
            self.round_trip(through_pin(CopyUnit::CopyEngine))?;
        }
        if so_far.allows(CopyMethod::Kernel) {
            self.round_trip(through_pin(CopyUnit::Kernel))?;
        }
        guest.store(&guest_data);
        drop(pin);
        guest.compare(&guest_data, |wrong| format!("unpinning changed {wrong} bytes of memory"))
    }

    fn round_trip(&mut self, path: Path) -> Result<(), Failure> {
        self.write(path, &LONG_WRITES)?;
        self.write(path, &SHORT_WRITES)?;
        self.check(path)
    }

    /// Writes new random bytes to `ranges`.
    fn write(&mut self, path: Path, ranges: &[Range<usize>]) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        for range in ranges {
            fastrand::fill(&mut self.expected[range.clone()]);
            bytes.extend_from_slice(&self.expected[range.clone()]);
        }
        path.store(&bytes);
        self.run(Op::Write, path, ranges)
    }

    /// Reads all of the scratch memory back, and compares it.
    fn check(&mut self, path: Path) -> Result<(), Failure> {
        // A read that does nothing must not find the right bytes already there.
        path.store(&random_pattern());
        self.run(Op::Read, path, &READS)?;
        let expected = READS.map(|range| &self.expected[range]).concat();
        path.compare(&expected, |wrong| format!("{wrong} of {SCRATCH_LEN} bytes came back wrong"))
    }

    /// Runs a job for each range, with their bytes side by side in host memory, and waits for all.
    fn run(&mut self, op: Op, path: Path, ranges: &[Range<usize>]) -> Result<(), Failure> {
        let mut jobs = Vec::new();
        let (scratch, mut host) = (self.memory.place(), path.place);
        for range in ranges {
            jobs.push(Job { op, disk: scratch.at(range.start), host, len: range.len() });
            host = host.at(range.len());
        }
        if self.driver.capabilities().has_kernel {
            self.queue.restrict(path.unit);
        }
        let engine =
            if path.unit == Some(CopyUnit::CopyEngine) { Engine::Copy } else { Engine::Auto };
        self.finish(&jobs, engine).inspect_err(|_| self.queue.settle()).map_err(Failure::Queue)
    }

    fn finish(&mut self, jobs: &[Job], engine: Engine) -> Result<(), Error> {
        let began = now_ns();
        let (mut submitted, mut finished) = (0, 0);
        loop {
            if submitted < jobs.len() {
                // SAFETY: the jobs lie in the scratch memory and in host memory that the caller
                // holds. `run` returns only once they are finished or the queue has settled.
                submitted += unsafe { self.queue.submit(&jobs[submitted..], engine) }?;
            }
            finished += self.queue.poll()?;
            if finished == jobs.len() {
                return Ok(());
            } else if self.abandoned.load(Relaxed) {
                // This may go on for the life of the process, so it must cost next to nothing.
                std::thread::sleep(tick());
            } else {
                back_off(now_ns() - began);
            }
        }
    }
}

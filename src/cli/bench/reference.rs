//! What the daemon is compared with, measured on the bare driver.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::guest_ram::{GuestRam, PAGE};
use super::options::Options;
use super::report::{Measure, RUNS, Sample};
use super::rows::most_queues;
use crate::device::{
    Api, Device, DeviceQueue, Engine, ErrorKind, Info, Job, Op, Place, Spec, catalog,
};

pub const ROWS: [&str; 2] = ["baseline", "link"];
const LEN: usize = 128 << 20;
/// What each device queue copies over and over for the link limit, between places of its own.
const DEVICE_QUEUE_SPAN: usize = 16 << 20;

pub fn measure(info: &Info, options: &Options) -> Result<Vec<Measure>> {
    let mut rows = Vec::new();
    if options.wants("baseline") {
        // Vulkan has no blocking copy, so it is held against another API on the same card.
        let twin = |api| catalog::resolve_one(&Spec::Pci(Some(api), info.pci.clone()?)).ok();
        let plain = if info.api == Api::Vulkan {
            twin(Api::Cuda).or_else(|| twin(Api::OpenCl))
        } else {
            Some(info.clone())
        };
        if let Some(plain) = plain {
            rows.extend(baseline(&*catalog::open(&plain)?, options).context("the baseline")?);
        }
    }
    if options.wants("link") {
        rows.extend(link(&*catalog::open(info)?, options).context("the link limit")?);
    }
    Ok(rows)
}

fn random_bytes() -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    fastrand::fill(&mut bytes);
    bytes
}

fn repeat(duration: Duration, mut once: impl FnMut() -> Result<()>) -> Result<Sample> {
    let (began, mut sample) = (Instant::now(), Sample::default());
    let mut last = began;
    while last - began < duration {
        once()?;
        let now = Instant::now();
        sample.latencies_ns.push((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
    }
    sample.requests = sample.latencies_ns.len() as u64;
    sample.per_second = sample.requests as f64 / (last - began).as_secs_f64();
    Ok(sample)
}

/// One blocking driver copy a request from unpinned memory, which is what other VRAM disks do.
/// Nothing if the API has no such copy, unless the row was asked for by name.
fn baseline(device: &dyn Device, options: &Options) -> Result<Vec<Measure>> {
    let (memory, mut host) = (device.allocate(&[LEN])?, random_bytes());
    let (place, page) = (memory[0].place(), || fastrand::usize(..LEN / PAGE) * PAGE);
    // SAFETY: the allocation is as long as `host`.
    match unsafe { device.copy_plainly(Op::Write, place, &mut host) } {
        Err(error) if error.kind == ErrorKind::Unsupported && options.only.is_empty() => {
            return Ok(Vec::new());
        }
        outcome => outcome?,
    }
    let mut row = |op| {
        let mut copy = || {
            let (disk, host) = (place.at(page()), &mut host[page()..][..PAGE]);
            // SAFETY: the page lies in the allocation.
            Ok(unsafe { device.copy_plainly(op, disk, host) }?)
        };
        let samples = (0..RUNS).map(|_| repeat(options.run_time(), &mut copy));
        Ok(Measure::of("baseline", op, PAGE, samples.collect::<Result<_>>()?))
    };
    options.ops().into_iter().map(&mut row).collect()
}

/// One way to keep the link full.
#[derive(Clone, Copy)]
struct Flood {
    engine: Engine,
    job_len: usize,
    /// Jobs in flight on each device queue.
    depth: usize,
}

/// No one engine fills the link on every card and in both directions.
const FLOODS: [Flood; 3] = [
    Flood { engine: Engine::Copy, job_len: 8 << 20, depth: 2 },
    Flood { engine: Engine::Kernel, job_len: 1 << 20, depth: 8 },
    Flood { engine: Engine::Kernel, job_len: 64 << 10, depth: 32 },
];

/// The most that the link was seen to carry: the best run of any flood, on several device queues at once,
/// in order through a little pinned memory. Nothing if the device cannot pin.
fn link(device: &dyn Device, options: &Options) -> Result<Vec<Measure>> {
    if device.traits().pin_from.is_none() {
        return Ok(Vec::new());
    }
    let mut ram = GuestRam::new(most_queues() * DEVICE_QUEUE_SPAN)?;
    ram.fill(most_queues() * DEVICE_QUEUE_SPAN);
    // Dropped in this order: device queues end before the memory that they use.
    let mut paths = Vec::new();
    for index in 0..most_queues() {
        // SAFETY: each range is pinned once, and `paths` is dropped before `ram`.
        let Ok(pin) =
            (unsafe { device.pin(ram.host_range(index * DEVICE_QUEUE_SPAN, DEVICE_QUEUE_SPAN)) })
        else {
            return Ok(Vec::new());
        };
        paths.push((
            device.open_device_queue()?,
            pin,
            device.allocate(&[DEVICE_QUEUE_SPAN])?.remove(0),
        ));
    }
    let mut run = |flood: Flood, op: Op, time: Duration| -> Result<Sample> {
        std::thread::scope(|scope| {
            let began = Instant::now();
            let threads: Vec<_> = (paths.iter_mut())
                .map(|(device_queue, pin, memory)| {
                    let ends = (memory.place(), pin.place());
                    // SAFETY: both are `DEVICE_QUEUE_SPAN` long, and outlive the scope.
                    scope.spawn(move || unsafe { flood.run(&mut **device_queue, op, ends, time) })
                })
                .collect();
            let mut sum = Sample::default();
            for thread in threads {
                sum.requests += thread.join().ok().context("a thread failed")??;
            }
            sum.per_second = sum.requests as f64 / began.elapsed().as_secs_f64();
            Ok(sum)
        })
    };
    // This fills the device's memory, and wakes the link from its power saving.
    run(FLOODS[0], Op::Write, options.run_time())?;
    let mut rows = Vec::new();
    for op in options.ops() {
        let mut runs = Vec::new();
        for flood in (0..RUNS).flat_map(|_| FLOODS) {
            let sample = run(flood, op, options.run_time() / 3)?;
            runs.push(Measure::of("link", op, flood.job_len, vec![sample]));
        }
        rows.extend(
            runs.into_iter().max_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second)),
        );
    }
    Ok(rows)
}

impl Flood {
    /// Returns the number of jobs done.
    ///
    /// # Safety
    /// `disk` and `host` each start [`DEVICE_QUEUE_SPAN`] bytes that the device queue's device can use.
    unsafe fn run(
        self,
        device_queue: &mut dyn DeviceQueue,
        op: Op,
        (disk, host): (Place, Place),
        time: Duration,
    ) -> Result<u64> {
        let job = |number: usize| {
            let offset = number * self.job_len % DEVICE_QUEUE_SPAN;
            Job { op, disk: disk.at(offset), host: host.at(offset), len: self.job_len }
        };
        let began = Instant::now();
        let (mut started, mut finished) = (0, 0);
        let mut jobs = Vec::new();
        loop {
            let more = started == 0 || began.elapsed() < time;
            if !more && finished == started {
                return Ok(finished as u64);
            }
            jobs.clear();
            if more {
                jobs.extend((started..finished + self.depth).map(job));
            }
            if !jobs.is_empty() {
                // SAFETY: the memory lives until each job has finished or the device queue has settled.
                let taken = unsafe { device_queue.submit(&jobs, self.engine) };
                started += taken.inspect_err(|_| device_queue.settle())?;
            }
            finished += device_queue.poll().inspect_err(|_| device_queue.settle())?;
        }
    }
}

//! What the daemon is compared with, measured on the bare driver.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::load::{Buffers, noise};
use super::plan::{Options, most_queues};
use super::report::{Measure, RUNS, Sample};
use crate::device::block::PAGE;
use crate::device::{Api, Device, DeviceQueue, Engine, ErrorKind, Info, Job, Op, Spec, catalog};

pub const ROWS: [&str; 2] = ["baseline", "link"];
/// The memory of the baseline, on the device and on the host.
const LEN: usize = 128 << 20;
/// What each device queue copies over and over for the link limit, between places of its own.
const SPAN: usize = 16 << 20;

pub fn measure(info: &Info, options: &Options) -> Result<Vec<Measure>> {
    let mut rows = Vec::new();
    // Vulkan has no blocking copy, so it is compared with another API on the same card.
    let twin = |api| catalog::resolve_one(&Spec::Pci(Some(api), info.pci.clone()?)).ok();
    let blocking = || match info.api {
        Api::Vulkan => twin(Api::Cuda).or_else(|| twin(Api::OpenCl)),
        _ => Some(info.clone()),
    };
    if let Some(info) = options.wants("baseline").then(blocking).flatten() {
        rows.extend(baseline(&*catalog::open(&info)?, options).context("the baseline")?);
    }
    if options.wants("link") {
        rows.extend(link(&*catalog::open(info)?, options).context("the link limit")?);
    }
    Ok(rows)
}

/// One blocking driver copy a request from unpinned memory, which is what other VRAM disks do.
/// Nothing if the API has no such copy, unless the row was asked for by name.
fn baseline(device: &dyn Device, options: &Options) -> Result<Vec<Measure>> {
    let (memory, mut host) = (device.allocate(&[LEN])?, noise(LEN));
    let (place, page) = (memory[0].place(), || fastrand::usize(..LEN / PAGE) * PAGE);
    // SAFETY: the allocation is as long as `host`.
    match unsafe { device.copy_blocking(Op::Write, place, &mut host) } {
        Err(it) if it.kind == ErrorKind::Unsupported && options.only.is_empty() => {
            return Ok(vec![]);
        }
        outcome => outcome?,
    }
    let mut run = |op| {
        let (began, mut sample) = (Instant::now(), Sample::default());
        let mut last = began;
        while last - began < options.run_time() {
            // SAFETY: the page lies in the allocation.
            unsafe { device.copy_blocking(op, place.at(page()), &mut host[page()..][..PAGE]) }?;
            let now = Instant::now();
            sample.latencies_ns.push((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
        }
        Ok(Sample { requests: sample.latencies_ns.len() as u64, ..sample }.since(began))
    };
    let mut runs = |op| (0..RUNS).map(|_| run(op)).collect::<Result<_>>();
    options.ops().iter().map(|&op| Ok(Measure::of("baseline", op, PAGE, runs(op)?))).collect()
}

/// A pattern of copies that is meant to saturate the GPU's link.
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

/// The most that the link was seen to carry: the best run of any flood, on several device queues at
/// once, in order through a little pinned memory. Nothing if the device cannot pin.
fn link(device: &dyn Device, options: &Options) -> Result<Vec<Measure>> {
    if device.capabilities().pin_from.is_none() {
        return Ok(Vec::new());
    }
    let mut buffers = Buffers::new(most_queues() * SPAN)?;
    buffers.fill(most_queues() * SPAN);
    // Dropped in this order: device queues end before the memory that they use.
    let mut paths = Vec::new();
    for index in 0..most_queues() {
        // SAFETY: each range is pinned once, and `paths` is dropped before `buffers`.
        let pin = unsafe { device.pin(buffers.range(index * SPAN, SPAN)) };
        let Ok(pin) = pin else { return Ok(Vec::new()) };
        paths.push((device.open_device_queue()?, pin, device.allocate(&[SPAN])?.remove(0)));
    }
    let mut run = |flood: Flood, op: Op, time: Duration| -> Result<Measure> {
        let began = Instant::now();
        let sample = Sample::in_parallel(&mut paths, |(queue, pin, memory)| {
            let first = Job { op, disk: memory.place(), host: pin.place(), len: flood.job_len };
            // SAFETY: both ends are `SPAN` long, and outlive the thread.
            unsafe { flood.run(&mut **queue, first, time) }
        })?;
        Ok(Measure::of("link", op, flood.job_len, vec![sample.since(began)]))
    };
    // This fills the device's memory, and wakes the link from its power saving.
    run(FLOODS[0], Op::Write, options.run_time())?;
    let mut rows = Vec::new();
    for &op in options.ops() {
        let runs = (0..RUNS).flat_map(|_| FLOODS).map(|it| run(it, op, options.run_time() / 3));
        let runs = runs.collect::<Result<Vec<_>>>()?.into_iter();
        rows.extend(runs.max_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second)));
    }
    Ok(rows)
}

impl Flood {
    /// # Safety
    /// Both ends of `first` start [`SPAN`] bytes that the queue's device can use.
    unsafe fn run(self, queue: &mut dyn DeviceQueue, first: Job, time: Duration) -> Result<Sample> {
        let job = |number: usize| {
            let offset = number * self.job_len % SPAN;
            Job { disk: first.disk.at(offset), host: first.host.at(offset), ..first }
        };
        let (began, mut jobs) = (Instant::now(), Vec::new());
        let (mut started, mut finished) = (0, 0);
        loop {
            jobs.clear();
            if started == 0 || began.elapsed() < time {
                jobs.extend((started..finished + self.depth).map(job));
            } else if finished == started {
                return Ok(Sample { requests: finished as u64, ..Sample::default() });
            }
            if !jobs.is_empty() {
                // SAFETY: the memory lives until each job has finished or the queue has settled.
                let taken = unsafe { queue.submit(&jobs, self.engine) };
                started += taken.inspect_err(|_| queue.settle())?;
            }
            finished += queue.poll().inspect_err(|_| queue.settle())?;
        }
    }
}

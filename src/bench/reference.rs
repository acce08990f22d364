//! What the daemon is compared with, measured on the bare driver.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Measure, Options, Sample};
use crate::device::{Api, Device, Engine, HostRange, Info, Job, Op, Spec, catalog};
use crate::sys::mapping::Mapping;

pub const ROWS: [&str; 2] = ["baseline", "link"];
const PAGE: usize = 4096;
const LEN: usize = 128 << 20;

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
            rows.extend(
                baseline(&*catalog::open(&plain)?, options.duration()).context("the baseline")?,
            );
        }
    }
    if options.wants("link") {
        rows.extend(link(&*catalog::open(info)?, options.duration()).context("the link limit")?);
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
fn baseline(device: &dyn Device, duration: Duration) -> Result<Vec<Measure>> {
    let (memory, mut host) = (device.allocate(&[LEN])?, random_bytes());
    let (place, page) = (memory[0].place(), || fastrand::usize(..LEN / PAGE) * PAGE);
    // SAFETY: the allocation is as long as `host`.
    unsafe { device.copy_plainly(Op::Write, place, &mut host) }?;
    let mut row = |op| {
        let mut copy = || {
            let (disk, host) = (place.at(page()), &mut host[page()..][..PAGE]);
            // SAFETY: the page lies in the allocation.
            Ok(unsafe { device.copy_plainly(op, disk, host) }?)
        };
        Measure::median("baseline", op, PAGE, || repeat(duration, &mut copy))
    };
    Ok(vec![row(Op::Read)?, row(Op::Write)?])
}

/// Long copies from pinned memory by the copy engine. Nothing if the device cannot pin.
fn link(device: &dyn Device, duration: Duration) -> Result<Vec<Measure>> {
    if device.traits().pin_from.is_none() {
        return Ok(Vec::new());
    }
    let (memory, host) = (device.allocate(&[LEN])?, Mapping::anonymous(LEN)?);
    host.bytes().copy_from(&random_bytes());
    let range = HostRange { address: host.as_ptr(), len: LEN, file: None };
    // SAFETY: the pin is dropped before the mapping.
    let Ok(pin) = (unsafe { device.pin(range) }) else { return Ok(Vec::new()) };
    let mut lane = device.open_lane()?;
    let mut row = |op| {
        let job = Job { op, disk: memory[0].place(), host: pin.place(), len: LEN };
        let mut copy = || {
            // SAFETY: the job's memory lives until it has finished or the lane has settled.
            let mut outcome = unsafe { lane.submit(&[job], Engine::Copy) }.map(|_| 0);
            while let Ok(0) = outcome {
                outcome = lane.poll();
            }
            Ok(outcome.inspect_err(|_| lane.settle()).map(drop)?)
        };
        Measure::median("link", op, LEN, || repeat(duration, &mut copy))
    };
    // Writing first fills the device's memory.
    let write = row(Op::Write)?;
    Ok(vec![row(Op::Read)?, write])
}

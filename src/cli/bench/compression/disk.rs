//! A daemon with a connection to it, and the steps that the rows are made of.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

use crate::cli::bench::client::{Client, Work};
use crate::cli::bench::guest_ram::{GuestRam, PAGE};
use crate::cli::bench::neighbour::ComputeJob;
use crate::cli::bench::options::Options;
use crate::cli::bench::report::{Measure, RUNS};
use crate::cli::bench::rows::{ONE_PAGE, most_queues};
use crate::cli::bench::subject::Subject;
use crate::device::Op;
use crate::store::Compression;

/// A disk is at rest once its memory has not fallen for this long.
const REST: Duration = Duration::from_secs(2);
/// How long the pages that wait to be packed may fail to get fewer.
const STALL: Duration = Duration::from_secs(30);
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

/// Four queues, if there are cores for them.
pub fn load() -> Work {
    Work { queues: most_queues().min(4), depth: 128, ..ONE_PAGE }
}

/// It must be dropped before the memory that it was connected with.
pub struct Disk<'a> {
    // The connection goes before its daemon.
    pub client: Client,
    pub subject: Subject,
    options: &'a Options,
}

impl<'a> Disk<'a> {
    pub fn connect(
        subject: Subject,
        options: &'a Options,
        ram: &GuestRam,
        buffers: usize,
    ) -> Result<Self> {
        Ok(Self { client: Client::connect(&subject, load(), ram, buffers)?, subject, options })
    }

    /// Fills the disk from the buffers, and waits until that is packed.
    pub fn fill(&mut self) -> Result<()> {
        self.client.fill()?;
        wait_until_packed(&self.subject)
    }

    /// Reads for a while, so that the daemon pins the buffers. Since the disk is full of the pages
    /// that were in them, they go on holding such pages.
    pub fn settle(&mut self) -> Result<()> {
        self.client.run(load(), Op::Read, self.options.settle_time(false)).map(drop)
    }

    pub fn compression(&self) -> Result<Compression> {
        compression(&self.subject)?.context("the daemon reports no compression")
    }

    /// Waits until the daemon has stopped giving memory back.
    pub fn at_rest(&self) -> Result<Compression> {
        let mut least = u64::MAX;
        let mut since = Instant::now();
        loop {
            let found = self.compression()?;
            if found.memory_bytes < least {
                least = found.memory_bytes;
                since = Instant::now();
            } else if since.elapsed() >= REST {
                return Ok(found);
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }

    /// Writes `bytes` at random. The CPU time includes packing what is left over at the end.
    pub fn overwrite(&mut self, bytes: u64) -> Result<Measure> {
        let sample = self.subject.with_cpu_time(|| {
            let sample = self.client.transfer(load(), Op::Write, bytes)?;
            wait_until_packed(&self.subject)?;
            Ok(sample)
        })?;
        Ok(Measure::of("", Op::Write, PAGE, vec![sample]))
    }

    /// The usual runs. Every page is packed before they begin.
    pub fn runs(&mut self, work: Work, op: Op) -> Result<Measure> {
        wait_until_packed(&self.subject)?;
        let run_time = self.options.run_time();
        self.client.run(work, op, run_time / 2)?;
        let mut run = || self.subject.with_cpu_time(|| self.client.run(work, op, run_time));
        Ok(Measure::of("", op, PAGE, (0..RUNS).map(|_| run()).collect::<Result<_>>()?))
    }

    /// Full load beside `job`, whose rate is `alone` when it has the GPU to itself.
    pub fn beside(&mut self, job: &ComputeJob, alone: f64, op: Op) -> Result<Measure> {
        job.during(|| self.client.run(load(), op, self.options.run_time() * 2))?;
        let (measure, shared) = job.during(|| self.runs(load(), op))?;
        Ok(Measure { neighbour_keeps: Some(shared / alone), ..measure })
    }

    /// Kills the serving process, and returns the longest that a read then waited, in nanoseconds.
    pub fn pause_after_a_kill(&mut self) -> Result<u64> {
        let victim = self.subject.status()?.pid;
        let pid = Pid::from_raw(victim as i32).context("the daemon reports no process")?;
        rustix::process::kill_process(pid, Signal::KILL)?;
        // The first few reads may still be answered by the dying process.
        let sample = self.client.run(ONE_PAGE, Op::Read, Duration::from_millis(100))?;
        ensure!(self.subject.status()?.pid != victim, "the serving process was not replaced");
        sample.latencies_ns.into_iter().max().context("no read was timed")
    }
}

/// `None` for a plain disk.
fn compression(subject: &Subject) -> Result<Option<Compression>> {
    Ok(subject.status()?.disks.pop().context("the daemon has no disk")?.compression)
}

fn wait_until_packed(subject: &Subject) -> Result<()> {
    let mut least = u64::MAX;
    let mut since = Instant::now();
    loop {
        let waiting = compression(subject)?.map_or(0, |it| it.waiting_bytes);
        if waiting == 0 {
            return Ok(());
        }
        if waiting < least {
            least = waiting;
            since = Instant::now();
        }
        ensure!(since.elapsed() < STALL, "{waiting} bytes have waited {STALL:?} to be packed");
        std::thread::sleep(BETWEEN_LOOKS);
    }
}

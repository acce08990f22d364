//! `bench`: measures a real daemon, driven through its socket by libblkio.
//!
//! This file runs the rows of the `plan`. Each puts a `load` on a `subject`. `reference` measures
//! the bare driver for comparison, and `cached`, `compression` and `sharing` have the rows of their
//! flags.

mod cached;
mod checked_load;
mod compression;
mod compute_job;
mod load;
mod plan;
mod reference;
mod report;
mod sharing;
mod subject;

use std::time::Duration;

use anyhow::{Context, Result};

use self::compute_job::ComputeJob;
use self::load::{Buffers, LoadClient, Work, alongside};
use self::plan::{Beside, LARGE, POLLING, Row, RowStart, full_load};
use self::report::{BenchReport, Measure, RUNS};
use self::subject::Subject;
use crate::device::{Info, Op, catalog};
use crate::text::size::{MIB, Size};

pub use self::plan::Options;

pub fn run(options: &Options) -> Result<String> {
    super::harness::save_environment();
    // --pages and --compress require each other.
    let report = match (&options.pages, &options.cached) {
        (Some(pages), _) => compression::measure(options, pages)?,
        (_, Some(folder)) => cached::measure(options, folder)?,
        _ if options.sharing => sharing::measure(options)?,
        _ => measure(options)?,
    };
    Ok(if options.json { serde_json::to_string_pretty(&report)? } else { report.text() })
}

fn measure(options: &Options) -> Result<BenchReport> {
    let mut rows = plan::named_rows();
    let sweep = if options.sweep { plan::sweep_rows() } else { Vec::new() };
    let ours = rows.iter().chain(&sweep).map(|row| row.name.as_str());
    options.check_rows(&reference::ROWS.into_iter().chain(ours).collect::<Vec<_>>())?;
    rows.retain(|row| options.wants(&row.name));
    rows.extend(sweep);

    let (mut report, mut device) = (BenchReport::default(), None);
    let plain = &if let Some(path) = &options.socket_path {
        Subject::existing(path, options.allow_writes)?
    } else {
        // The references come first, so that this process has left the GPU before the daemon runs.
        let device = device.insert(catalog::resolve_one(options.first_device())?);
        report.rows = reference::measure(device, options)?;
        Subject::start(options, options.size, &[])?
    };
    let available = plan::available_memory();
    let guest_memory = options.guest_memory()?;
    let mut buffers = Buffers::new(guest_memory * LARGE)?;
    buffers.fill(MIB as usize);
    report.size = plain.fill(&buffers)?;
    let mut runner =
        Runner { options, plain, device, settled: None, special: None, buffers, guest_memory };
    for row in &rows {
        match runner.obstacle(row, available) {
            Some(why) => report.left_out.push(options.leave_out(&row.name, &why)?),
            None => report.rows.extend(runner.measure(row)?),
        }
    }
    let all = report.rows.clone();
    for measure in &mut report.rows {
        let twin = rows.iter().find(|row| row.name == measure.name).and_then(|row| row.staged_twin);
        let staged = all.iter().find(|it| Some(it.name.as_str()) == twin && it.op == measure.op);
        measure.worst_against_staged = staged.map(|staged| measure.worst_against(staged));
    }
    let (subject, ready_seconds) = (plain.description.clone(), plain.ready_seconds);
    Ok(BenchReport { subject, guest_memory: guest_memory as u64, ready_seconds, ..report })
}

/// Runs rows, and keeps the daemon and the connection that the next row may share.
struct Runner<'a> {
    options: &'a Options,
    plain: &'a Subject,
    /// `None` for a back end that was running already.
    device: Option<Info>,
    /// The last row's connection. It is dropped before its daemon and its buffers.
    settled: Option<(LoadClient, &'a Row)>,
    /// The daemon of a row that has flags of its own.
    special: Option<(Subject, &'a Row)>,
    buffers: Buffers,
    guest_memory: usize,
}

impl<'a> Runner<'a> {
    /// Why `row` cannot be run with `available` bytes of free memory, if it cannot.
    fn obstacle(&self, row: &Row, available: u64) -> Option<String> {
        let buffers = self.buffers_of(row) as u64;
        if !row.flags.is_empty() && self.device.is_none() {
            Some("it needs a daemon of its own, not --socket-path".into())
        } else if row.beside == Some(Beside::ComputeJob) && self.cuda_index().is_none() {
            Some(compute_job::NEEDS_CUDA.into())
        } else if row.large && buffers > available / 4 * 3 {
            Some(format!("its {} of buffers would take most of the free memory", Size(buffers)))
        } else {
            None
        }
    }

    fn buffers_of(&self, row: &Row) -> usize {
        match (row.large, row.reused) {
            (true, _) => self.guest_memory * LARGE,
            (_, true) => self.guest_memory.min(16 * MIB as usize),
            _ => self.guest_memory,
        }
    }

    fn cuda_index(&self) -> Option<usize> {
        compute_job::cuda_index(self.device.as_ref()?.pci.as_deref())
    }

    /// Measures the row's reads, and then its writes.
    fn measure(&mut self, row: &'a Row) -> Result<Vec<Measure>> {
        self.buffers.fill(self.buffers_of(row));
        let writes = row.work.pause.is_zero() && self.plain.writable;
        let mut measures = Vec::new();
        for op in self.options.ops().iter().copied().filter(|&op| op == Op::Read || writes) {
            let shared = self.settled.take().filter(|(_, last)| row.can_follow(last));
            self.special.take_if(|(_, first)| first.flags != row.flags);
            if !row.flags.is_empty() && self.special.is_none() {
                let subject = Subject::start(self.options, self.options.size, row.flags)?;
                subject.fill(&self.buffers)?;
                self.special = Some((subject, row));
            }
            let buffers = &self.buffers;
            let churn = |go_on: &dyn Fn() -> bool| buffers.churn(row.churn, go_on);
            let work = || {
                let (mut client, first_seconds) = match shared {
                    Some((client, _)) => (client, Vec::new()),
                    None => self.connect(self.subject(), row, op)?,
                };
                let (ours, on_ram) = self.runs(row, op, &mut client)?;
                measures.push(Measure { name: row.name.clone(), first_seconds, ..ours });
                measures.extend(on_ram);
                Ok(client)
            };
            let (client, ()) = alongside(churn, work).context(format!("the row '{}'", row.name))?;
            self.settled = (row.start != RowStart::Cold).then_some((client, row));
        }
        Ok(measures)
    }

    fn subject(&self) -> &Subject {
        self.special.as_ref().map_or(self.plain, |(subject, _)| subject)
    }

    /// The row's runs, and those of the `ram` disk if it has one beside it.
    fn runs(
        &self,
        row: &Row,
        op: Op,
        client: &mut LoadClient,
    ) -> Result<(Measure, Option<Measure>)> {
        let (subject, work, time) = (self.subject(), row.work, self.options.run_time());
        match row.beside {
            Some(Beside::RamDisk) if self.device.is_some() => {
                let flags = ["--device=ram", "--size=256M"].iter().chain(row.flags);
                let flags: Vec<_> = flags.map(|it| it.to_string()).collect();
                let ram_disk = Subject::start_with(&flags, &[])?;
                ram_disk.fill(&self.buffers)?;
                let (mut ram_client, _) = self.connect(&ram_disk, row, op)?;
                let (mut ours, mut theirs) = (Vec::new(), Vec::new());
                // The two disks take turns run by run, so that the host treats both alike.
                for _ in 0..RUNS {
                    ours.push(subject.with_cpu_time(|| client.run(work, op, time))?);
                    theirs.push(ram_disk.with_cpu_time(|| ram_client.run(work, op, time))?);
                }
                let theirs = Measure::of(&format!("{}-ram", row.name), op, work.bytes(), theirs);
                Ok((Measure::of("", op, work.bytes(), ours), Some(theirs)))
            }
            Some(Beside::ComputeJob) => {
                let index = self.cuda_index().context("CUDA no longer lists the card")?;
                let job = ComputeJob::new(index, time)?;
                job.during(|| (0..4).try_for_each(|_| client.run(work, op, time / 2).map(drop)))?;
                let (measure, keeps) = job.during(|| subject.runs(client, work, op, time))?;
                drop(job);
                // The daemon backs off beside a compute job, and must recover before the next row.
                client.run(work, op, self.options.settle_time(false) / 3)?;
                Ok((Measure { neighbour_keeps: Some(keeps), ..measure }, None))
            }
            _ => {
                // This lets the back end adapt to the change from the last row's load.
                client.run(work, op, time / 2)?;
                Ok((subject.runs(client, work, op, time)?, None))
            }
        }
    }

    /// A new connection as `row` needs it, and the requests in each whole second of its settling.
    fn connect(&self, subject: &Subject, row: &Row, op: Op) -> Result<(LoadClient, Vec<u64>)> {
        // Each idle queue of a polling daemon would spin, and swell the row's CPU time.
        let queues = if row.flags == [POLLING] { 1 } else { full_load().queues };
        let full = Work { queues, interrupts: row.work.interrupts, ..full_load() };
        let load = if row.start == RowStart::Settled { full } else { row.work };
        let settle_time = self.options.settle_time(row.large);
        let time = if row.start == RowStart::Cold { Duration::ZERO } else { settle_time };
        let mut client = subject.connect(load, &self.buffers, self.buffers_of(row))?;
        // One request waits out whatever the back end still has to do for the last connection.
        client.run(Work { queues: 1, depth: 1, ..load }, op, Duration::ZERO)?;
        let mut seconds = client.run(load, op, time)?.seconds;
        seconds.truncate(if row.start == RowStart::Recorded { time.as_secs() as usize } else { 0 });
        Ok((client, seconds))
    }
}

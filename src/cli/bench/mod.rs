//! `bench`: measures a real daemon, driven through its socket by libblkio.
//!
//! This file runs the `rows`, each of which puts a `load` on a `subject`. `reference` measures the
//! bare driver for comparison, and `compression` has the rows of `--compress`.

mod compression;
mod compute_job;
mod load;
mod options;
mod reference;
mod report;
mod rows;
mod subject;

use std::time::Duration;

use anyhow::{Context, Result};

use self::compute_job::ComputeJob;
use self::load::{Buffers, Client, Work, alongside};
use self::report::{Measure, RUNS, Report};
use self::rows::{Beside, LARGE, Row, Start, full_load};
use self::subject::{Subject, Variant};
use super::output::{say, say_json};
use crate::device::{Info, Op, catalog};
use crate::text::size::{MIB, Size};

pub use self::options::Options;

pub fn run(options: &Options) -> Result<()> {
    super::private_daemon::save_environment();
    // --pages and --compress require each other.
    let report = match &options.pages {
        Some(pages) => compression::measure(options, pages)?,
        None => measure(options)?,
    };
    if options.json { say_json(&report) } else { Ok(say(report.text())) }
}

fn measure(options: &Options) -> Result<Report> {
    let mut rows = rows::named();
    let sweep = if options.sweep { rows::sweep() } else { Vec::new() };
    let ours = rows.iter().chain(&sweep).map(|row| row.name.as_str());
    options.check_rows(&reference::ROWS.into_iter().chain(ours).collect::<Vec<_>>())?;
    rows.retain(|row| options.wants(&row.name));
    rows.extend(sweep);

    let (mut report, mut device) = (Report::default(), None);
    let plain = &if let Some(path) = &options.socket_path {
        Subject::existing(path, options.allow_writes)?
    } else {
        // The references come first, so that this process has left the GPU before the daemon runs.
        let device = device.insert(catalog::resolve_one(options.first_device())?);
        report.rows = reference::measure(device, options)?;
        Subject::of_variant(options, Variant::Plain)?
    };
    let available = crate::sys::memory::available().unwrap_or(u64::MAX);
    let guest_memory = options.guest_memory(available)?;
    let mut buffers = Buffers::new(guest_memory * LARGE)?;
    buffers.fill(MIB as usize);
    report.size = plain.fill(&buffers)?;
    let mut runner =
        Runner { options, plain, device, settled: None, variant: None, buffers, guest_memory };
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
    Ok(Report { subject, guest_memory: guest_memory as u64, ready_seconds, ..report })
}

/// Runs rows, and keeps the daemon and the connection that the next row may share.
struct Runner<'a> {
    options: &'a Options,
    plain: &'a Subject,
    /// `None` for a back end that was running already.
    device: Option<Info>,
    /// The last row's connection. It is dropped before its daemon and its buffers.
    settled: Option<(Client, &'a Row)>,
    variant: Option<(Subject, Variant)>,
    buffers: Buffers,
    guest_memory: usize,
}

impl<'a> Runner<'a> {
    /// Why `row` cannot be run with `available` bytes of free memory, if it cannot.
    fn obstacle(&self, row: &Row, available: u64) -> Option<String> {
        let buffers = self.buffers_of(row) as u64;
        if row.variant != Variant::Plain && self.device.is_none() {
            Some("it needs a daemon of its own, not --socket-path".into())
        } else if row.beside == Beside::ComputeJob && self.cuda_index().is_none() {
            Some(compute_job::NEEDS_CUDA.into())
        } else if row.large && buffers > available / 4 * 3 {
            Some(format!("its {} of buffers would take most of the free memory", Size(buffers)))
        } else {
            None
        }
    }

    fn buffers_of(&self, row: &Row) -> usize {
        if row.large { self.guest_memory * LARGE } else { self.guest_memory }
    }

    fn cuda_index(&self) -> Option<usize> {
        compute_job::cuda_index(self.device.as_ref()?)
    }

    /// Measures the row's reads, and then its writes.
    fn measure(&mut self, row: &'a Row) -> Result<Vec<Measure>> {
        self.buffers.fill(self.buffers_of(row));
        let writes = row.work.pause.is_zero() && self.plain.writable;
        let mut measures = Vec::new();
        for op in self.options.ops().into_iter().filter(|&op| op == Op::Read || writes) {
            let shared = self.settled.take().filter(|(_, last)| row.can_follow(last));
            self.variant.take_if(|(_, running)| *running != row.variant);
            if row.variant != Variant::Plain && self.variant.is_none() {
                let subject = Subject::of_variant(self.options, row.variant)?;
                subject.fill(&self.buffers)?;
                self.variant = Some((subject, row.variant));
            }
            let buffers = &self.buffers;
            let churn = |go_on: &dyn Fn() -> bool| buffers.churn(row.churn, go_on);
            let work = || self.measure_op(row, op, shared.map(|(client, _)| client), &mut measures);
            let (client, ()) = alongside(churn, work).context(format!("the row '{}'", row.name))?;
            self.settled = (row.start != Start::Cold).then_some((client, row));
        }
        Ok(measures)
    }

    /// Adds to `measures`, and returns the connection, which is `shared` or a new one.
    fn measure_op(
        &self,
        row: &Row,
        op: Op,
        shared: Option<Client>,
        measures: &mut Vec<Measure>,
    ) -> Result<Client> {
        let subject = self.variant.as_ref().map_or(self.plain, |(subject, _)| subject);
        let (mut client, first_seconds) = match shared {
            Some(client) => (client, Vec::new()),
            None => self.connect(subject, row, op)?,
        };
        let (work, time) = (row.work, self.options.run_time());
        let mut on_ram = None;
        let measure = match row.beside {
            Beside::RamDisk if self.device.is_some() => {
                let ram_disk = Subject::on_ram(row.variant)?;
                ram_disk.fill(&self.buffers)?;
                let (mut ram_client, _) = self.connect(&ram_disk, row, op)?;
                let (mut ours, mut theirs) = (Vec::new(), Vec::new());
                // The two disks take turns run by run, so that the host treats both alike.
                for _ in 0..RUNS {
                    ours.push(subject.with_cpu_time(|| client.run(work, op, time))?);
                    theirs.push(ram_disk.with_cpu_time(|| ram_client.run(work, op, time))?);
                }
                on_ram = Some(Measure::of(&format!("{}-ram", row.name), op, work.bytes(), theirs));
                Measure::of("", op, work.bytes(), ours)
            }
            Beside::ComputeJob => {
                let index = self.cuda_index().context("CUDA no longer lists the card")?;
                let job = ComputeJob::new(index, time)?;
                job.during(|| (0..4).try_for_each(|_| client.run(work, op, time / 2).map(drop)))?;
                let (measure, keeps) = job.during(|| subject.runs(&mut client, work, op, time))?;
                drop(job);
                // The next row must not find the daemon still giving way.
                client.run(work, op, self.options.settle_time(false) / 3)?;
                Measure { neighbour_keeps: Some(keeps), ..measure }
            }
            _ => {
                // This lets the back end adapt to the change from the last row's load.
                client.run(work, op, time / 2)?;
                subject.runs(&mut client, work, op, time)?
            }
        };
        measures.push(Measure { name: row.name.clone(), first_seconds, ..measure });
        measures.extend(on_ram);
        Ok(client)
    }

    /// A new connection as `row` needs it, and the requests in each whole second of its settling.
    fn connect(&self, subject: &Subject, row: &Row, op: Op) -> Result<(Client, Vec<u64>)> {
        let full = Work { interrupts: row.work.interrupts, ..full_load() };
        let settle_time = self.options.settle_time(row.large);
        let (load, time) = match row.start {
            // Each idle queue would spin, and swell the row's CPU time.
            Start::Settled if row.variant == Variant::Polling => {
                (Work { queues: 1, ..full }, settle_time)
            }
            Start::Settled => (full, settle_time),
            Start::Recorded => (row.work, settle_time),
            Start::Cold => (row.work, Duration::ZERO),
        };
        let mut client = subject.connect(load, &self.buffers, self.buffers_of(row))?;
        // One request waits out whatever the back end still has to do for the last connection.
        client.run(Work { queues: 1, depth: 1, ..load }, op, Duration::ZERO)?;
        let mut seconds = client.run(load, op, time)?.seconds;
        seconds.truncate(if row.start == Start::Recorded { time.as_secs() as usize } else { 0 });
        Ok((client, seconds))
    }
}

//! Runs rows, and keeps the daemon and the connection that the next row may share.

use std::time::Duration;

use anyhow::{Context, Result};

use super::alongside::alongside;
use super::client::{Client, Work};
use super::guest_ram::GuestRam;
use super::neighbour::{self, ComputeJob};
use super::options::Options;
use super::report::{Measure, RUNS, Sample};
use super::rows::{Beside, LARGE, Row, Start, full_load};
use super::subject::{Launcher, Subject, Variant};
use crate::device::{Info, Op};
use crate::text::size::{MIB, Size};

/// The memory from which disks are filled.
const FILLING_BUFFERS: usize = MIB as usize;

pub struct Runner<'a> {
    options: &'a Options,
    launcher: &'a Launcher<'a>,
    plain: &'a Subject,
    /// `None` for a back end that was running already.
    device: Option<Info>,
    // The connection goes before its daemon, and before the memory that it uses.
    /// The last row's connection, if a row that starts settled may go on with it.
    settled: Option<(Client, Row)>,
    variant: Option<(Subject, Variant)>,
    ram: GuestRam,
    guest_memory: usize,
    available: u64,
    disk_size: u64,
}

impl<'a> Runner<'a> {
    pub fn new(
        options: &'a Options,
        launcher: &'a Launcher<'a>,
        plain: &'a Subject,
        device: Option<Info>,
    ) -> Result<Self> {
        let available = crate::sys::memory::available().unwrap_or(u64::MAX);
        let guest_memory = options.guest_memory(available)?;
        let mut ram = GuestRam::new(guest_memory * LARGE)?;
        ram.fill(FILLING_BUFFERS);
        let disk_size = fill_disk(plain, &ram)?;
        Ok(Self {
            options,
            launcher,
            plain,
            device,
            settled: None,
            variant: None,
            ram,
            guest_memory,
            available,
            disk_size,
        })
    }

    pub fn disk_size(&self) -> u64 {
        self.disk_size
    }

    pub fn guest_memory(&self) -> u64 {
        self.guest_memory as u64
    }

    /// Why `row` cannot be run here, if it cannot.
    pub fn obstacle(&self, row: &Row) -> Option<String> {
        let buffers = self.buffers_of(row) as u64;
        if row.variant != Variant::Plain && self.device.is_none() {
            Some("it needs a daemon of its own, not --socket-path".into())
        } else if row.beside == Beside::ComputeJob && self.cuda_index().is_none() {
            Some("its compute job needs a --device that CUDA can use".into())
        } else if row.large && buffers > self.available / 4 * 3 {
            Some(format!("its {} of buffers would take most of the free memory", Size(buffers)))
        } else {
            None
        }
    }

    fn buffers_of(&self, row: &Row) -> usize {
        if row.large { self.guest_memory * LARGE } else { self.guest_memory }
    }

    fn cuda_index(&self) -> Option<usize> {
        neighbour::cuda_index(self.device.as_ref()?)
    }

    /// Measures the row's reads, and then its writes.
    pub fn measure(&mut self, row: &Row) -> Result<Vec<Measure>> {
        self.ram.fill(self.buffers_of(row));
        let writes = row.work.pause.is_zero() && self.plain.writable;
        let mut measures = Vec::new();
        for op in self.options.ops().into_iter().filter(|&op| op == Op::Read || writes) {
            let shared = self.settled.take().filter(|(_, last)| can_follow(row, last));
            self.start_variant(row.variant)?;
            let ram = &self.ram;
            let churn = |go_on: &dyn Fn() -> bool| ram.churn(row.churn, go_on);
            let (result, ()) = alongside(churn, || self.measure_op(row, op, shared.map(|it| it.0)))
                .with_context(|| format!("the row '{}'", row.name))?;
            let (client, found) = result;
            measures.extend(found);
            if row.start != Start::Cold {
                self.settled = Some((client, row.clone()));
            }
        }
        Ok(measures)
    }

    fn start_variant(&mut self, variant: Variant) -> Result<()> {
        self.variant.take_if(|(_, running)| *running != variant);
        if variant != Variant::Plain && self.variant.is_none() {
            let subject = self.launcher.start(variant)?;
            fill_disk(&subject, &self.ram)?;
            self.variant = Some((subject, variant));
        }
        Ok(())
    }

    fn subject(&self) -> &Subject {
        self.variant.as_ref().map_or(self.plain, |(subject, _)| subject)
    }

    /// A new connection as `row` needs it, and the requests in each whole second of its settling.
    fn connect(&self, subject: &Subject, row: &Row, op: Op) -> Result<(Client, Vec<u64>)> {
        let load = match row.start {
            // Each idle queue would spin, and swell the row's CPU time.
            Start::Settled if row.variant == Variant::Polling => {
                Work { queues: 1, interrupts: row.work.interrupts, ..full_load() }
            }
            Start::Settled => Work { interrupts: row.work.interrupts, ..full_load() },
            Start::Recorded | Start::Cold => row.work,
        };
        let mut client = Client::connect(subject, load, &self.ram, self.buffers_of(row))?;
        // One request waits out whatever the back end still has to do for the last connection.
        client.run(Work { queues: 1, depth: 1, ..load }, op, Duration::ZERO)?;
        let time = match row.start {
            Start::Settled | Start::Recorded => self.options.settle_time(row.large),
            Start::Cold => Duration::ZERO,
        };
        let mut seconds = client.run(load, op, time)?.seconds;
        seconds.truncate(if row.start == Start::Recorded { time.as_secs() as usize } else { 0 });
        Ok((client, seconds))
    }

    fn measure_op(
        &self,
        row: &Row,
        op: Op,
        shared: Option<Client>,
    ) -> Result<(Client, Vec<Measure>)> {
        let (mut client, first_seconds) = match shared {
            Some(client) => (client, Vec::new()),
            None => self.connect(self.subject(), row, op)?,
        };
        let mut measures = match row.beside {
            Beside::RamDisk if self.device.is_some() => self.beside_ram(row, op, &mut client)?,
            Beside::ComputeJob => vec![self.beside_compute_job(row, op, &mut client)?],
            _ => {
                self.warm_up(row, op, &mut client)?;
                vec![self.runs(row, op, &mut client)?]
            }
        };
        measures[0].first_seconds = first_seconds;
        Ok((client, measures))
    }

    /// Lets the back end adapt to the change from the last row's load.
    fn warm_up(&self, row: &Row, op: Op, client: &mut Client) -> Result<()> {
        client.run(row.work, op, self.options.run_time() / 2).map(drop)
    }

    fn runs(&self, row: &Row, op: Op, client: &mut Client) -> Result<Measure> {
        let samples = (0..RUNS).map(|_| self.run(self.subject(), row, op, client));
        Ok(Measure::of(&row.name, op, row.work.shape.bytes(), samples.collect::<Result<_>>()?))
    }

    fn run(&self, subject: &Subject, row: &Row, op: Op, client: &mut Client) -> Result<Sample> {
        subject.with_cpu_time(|| client.run(row.work, op, self.options.run_time()))
    }

    /// The two disks take turns run by run, so that the host treats both alike.
    fn beside_ram(&self, row: &Row, op: Op, client: &mut Client) -> Result<Vec<Measure>> {
        let ram_disk = self.launcher.start_on_ram(row.variant)?;
        fill_disk(&ram_disk, &self.ram)?;
        let (mut ram_client, _) = self.connect(&ram_disk, row, op)?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            ours.push(self.run(self.subject(), row, op, client)?);
            theirs.push(self.run(&ram_disk, row, op, &mut ram_client)?);
        }
        let bytes = row.work.shape.bytes();
        Ok(vec![
            Measure::of(&row.name, op, bytes, ours),
            Measure::of(&format!("{}-ram", row.name), op, bytes, theirs),
        ])
    }

    fn beside_compute_job(&self, row: &Row, op: Op, client: &mut Client) -> Result<Measure> {
        let job = ComputeJob::new(self.cuda_index().context("CUDA no longer lists the card")?)?;
        let alone = job.rate_alone(self.options.run_time())?;
        job.during(|| (0..4).try_for_each(|_| self.warm_up(row, op, client)))?;
        let (measure, shared) = job.during(|| self.runs(row, op, client))?;
        drop(job);
        // The next row must not find the daemon still giving way.
        client.run(row.work, op, self.options.settle_time(false) / 3)?;
        Ok(Measure { neighbour_keeps: Some(shared / alone), ..measure })
    }
}

/// Whether `row` can use the connection that `last` has left.
fn can_follow(row: &Row, last: &Row) -> bool {
    row.start == Start::Settled
        && (last.start == Start::Settled || last.work.queues >= row.work.queues)
        && row.variant == last.variant
        && row.large == last.large
        && row.work.interrupts == last.work.interrupts
}

fn fill_disk(subject: &Subject, ram: &GuestRam) -> Result<u64> {
    super::client::fill_disk(subject, ram, FILLING_BUFFERS)
}

//! What is measured: the flags, and the rows that they choose from.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::PossibleValue;
use clap::{ValueEnum, value_parser};

use super::load::{Churn, ONE_PAGE, Work};
use crate::config::PinMode;
use crate::device::{Engine, Op, Spec};
use crate::store::Share;
use crate::sys::host;
use crate::text::size::{GIB, MIB, Size};

const STAGED: &str = "--pin=never";
pub const POLLING: &str = "--poll=always";

#[derive(clap::Args)]
pub struct Options {
    /// What to measure, as for serving [default: auto]
    #[arg(long, value_name = "SPEC")]
    device: Vec<Share>,
    /// The size of the disk to measure
    #[arg(long)]
    pub size: Option<Size>,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    engine: Engine,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    pin: PinMode,
    /// Measure the vhost-user-blk back end at this socket instead; it is only read
    #[arg(long, value_name = "PATH", conflicts_with_all = ["device", "size", "engine", "pin"])]
    pub socket_path: Option<PathBuf>,
    /// Also write to --socket-path, which DESTROYS ITS CONTENTS
    #[arg(long, requires = "socket_path")]
    pub allow_writes: bool,
    /// Measure a compressed disk instead, with rows of its own
    #[arg(long, requires = "pages", conflicts_with_all = ["socket_path", "sweep", "op"])]
    compress: bool,
    /// The pages of 4 KiB that --compress writes, as the example `sample-pages` makes them
    #[arg(long, value_name = "FILE", requires = "compress")]
    pub pages: Option<PathBuf>,
    /// Measure instead how the disk gives way to other programs; for a moment this takes ALL OF THE
    /// CARD'S MEMORY
    #[arg(long, conflicts_with_all = ["socket_path", "sweep", "op", "compress"])]
    pub sharing: bool,
    /// Measure instead a cached disk and a base image, on a temporary file in this folder, beside
    /// qemu-storage-daemon
    #[arg(long, value_name = "DIR", conflicts_with_all = ["socket_path", "sweep", "op", "compress", "sharing"])]
    pub cached: Option<PathBuf>,

    /// Run only these rows, such as 4k-1q,link
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Measure only reads, or only writes
    #[arg(long, value_parser = ["read", "write"])]
    op: Option<String>,
    /// Add rows at rising depths, for a plot of throughput against latency
    #[arg(long)]
    pub sweep: bool,
    /// The memory in which the buffers lie; the `large` rows take four times as much
    /// [default: 4G, or less if memory is scarce or the runs are too short to touch it]
    #[arg(long, value_name = "SIZE")]
    guest_memory: Option<Size>,
    /// The length of each of a row's three runs
    #[arg(long, value_name = "MS", default_value_t = 300, value_parser = value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    /// How long a new connection is loaded before its runs
    /// [default: 17 runs' time, and 34 for the `large` rows]
    #[arg(long, value_name = "MS", value_parser = value_parser!(u64).range(0..=600_000))]
    settle: Option<u64>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Options {
    pub fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == row)
    }

    /// Fails unless `--only` names nothing but `rows`.
    pub fn check_rows(&self, rows: &[&str]) -> Result<()> {
        for name in &self.only {
            let known = rows.contains(&name.as_str());
            ensure!(known, "there is no row '{name}'; there are {}", rows.join(", "));
        }
        Ok(())
    }

    /// The note for a row that cannot be run. Fails if the row was asked for by name.
    pub fn leave_out(&self, row: &str, why: &str) -> Result<String> {
        ensure!(self.only.is_empty(), "cannot run the row '{row}': {why}");
        Ok(format!("{row}: {why}"))
    }

    /// The device that the references are measured on.
    pub fn first_device(&self) -> &Spec {
        self.device.first().map_or(&Spec::Auto, |share| &share.device)
    }

    pub fn ops(&self) -> &[Op] {
        match self.op.as_deref() {
            Some("read") => &[Op::Read],
            Some(_) => &[Op::Write],
            None => &[Op::Read, Op::Write],
        }
    }

    /// The flags of a daemon that has a disk of `size`, and the `extra` flags.
    pub fn daemon_flags(&self, size: Option<Size>, extra: &[&str]) -> Vec<String> {
        let mut flags: Vec<_> = extra.iter().map(|flag| flag.to_string()).collect();
        let name = |value: Option<PossibleValue>| value.unwrap_or_default().get_name().to_owned();
        flags.push(format!("--engine={}", name(self.engine.to_possible_value())));
        if !extra.contains(&STAGED) {
            flags.push(format!("--pin={}", name(self.pin.to_possible_value())));
        }
        flags.extend(size.map(|size| format!("--size={}", size.0)));
        flags.extend(self.device.iter().map(|it| format!("--device={}", String::from(it.clone()))));
        flags
    }

    pub fn run_time(&self) -> Duration {
        Duration::from_millis(self.milliseconds)
    }

    pub fn settle_time(&self, large: bool) -> Duration {
        let runs = if large { 34 } else { 17 };
        Duration::from_millis(self.settle.unwrap_or(runs * self.milliseconds))
    }

    /// `--size`, in whole MiB.
    pub fn size_or(&self, by_default: u64) -> u64 {
        whole_mib(self.size, by_default)
    }

    /// In whole MiB.
    pub fn guest_memory(&self) -> Result<usize> {
        let available = available_memory();
        // A fast link moves about this much in a millisecond.
        let within_reach = self.milliseconds * 48 * MIB;
        let by_default = (4 * GIB).min(within_reach).min(available / 4);
        let bytes = whole_mib(self.guest_memory, by_default);
        let (need, free) = (Size(bytes), Size(available));
        ensure!(
            need <= free,
            "the buffers need {need}, and only {free} of memory is free: lower --guest-memory"
        );
        Ok(bytes as usize)
    }
}

fn whole_mib(given: Option<Size>, by_default: u64) -> u64 {
    (given.map_or(by_default, |size| size.0) / MIB).max(1) * MIB
}

pub fn available_memory() -> u64 {
    host::available_memory().unwrap_or(u64::MAX)
}

/// The `large` rows have this many times the guest memory of the others.
pub const LARGE: usize = 4;

/// How a row's connection begins.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum RowStart {
    /// Full load has run for a while, so the back end has pinned what it wants to.
    #[default]
    Settled,
    /// Reads and writes each get a new connection, and each second of its warm-up is recorded.
    Recorded,
    /// The connection is new, and the runs begin at once.
    Cold,
}

/// What runs beside a row.
#[derive(Clone, Copy, PartialEq)]
pub enum Beside {
    /// Another process's arithmetic on the same GPU.
    ComputeJob,
    /// The same row on a `ram` disk, run by run, as `NAME-ram`.
    RamDisk,
}

#[derive(Default)]
pub struct Row {
    pub name: String,
    pub work: Work,
    /// What its daemon needs beyond the flags of the command line.
    pub flags: &'static [&'static str],
    pub start: RowStart,
    pub beside: Option<Beside>,
    pub churn: Option<Churn>,
    pub large: bool,
    /// Its buffers are few, so that they are used again and again.
    pub reused: bool,

    /// The row that has the same load with `--pin never`.
    pub staged_twin: Option<&'static str>,
}

impl Row {
    fn new(name: &str, work: Work) -> Self {
        Self { name: name.into(), work, ..Self::default() }
    }

    /// Whether this row can use the connection that `last` has left.
    pub fn can_follow(&self, last: &Row) -> bool {
        let setting = |row: &Row| (row.flags, row.large, row.reused, row.work.interrupts);
        self.start == RowStart::Settled
            && (last.start == RowStart::Settled || last.work.queues >= self.work.queues)
            && setting(self) == setting(last)
    }
}

/// The most queues that a row uses. Each takes a core of the client's and one of the daemon's.
pub fn most_queues() -> usize {
    (host::cpu_count() / 2).clamp(1, 6)
}

/// Four queues, if there are cores for them.
pub fn four_queues() -> Work {
    Work { queues: most_queues().min(4), ..full_load() }
}

pub fn full_load() -> Work {
    Work { depth: 128, queues: most_queues(), ..ONE_PAGE }
}

/// In an order that lets neighbouring rows share a daemon and a connection.
pub fn named_rows() -> Vec<Row> {
    let deep = Work { depth: 256, ..ONE_PAGE };
    let long = Work { depth: 8, queues: most_queues().min(2), ..ONE_PAGE };
    let one_irq = Work { interrupts: true, ..ONE_PAGE };
    let every = |milliseconds| Work { pause: Duration::from_millis(milliseconds), ..one_irq };
    let recorded = |name| Row { start: RowStart::Recorded, ..Row::new(name, full_load()) };
    let pinned = |name, twin| Row { staged_twin: Some(twin), ..recorded(name) };
    let staged = |name| Row { flags: &[STAGED], ..recorded(name) };
    let beside_job = |name, work| Row { beside: Some(Beside::ComputeJob), ..Row::new(name, work) };
    let beside_ram = |name, work| Row { beside: Some(Beside::RamDisk), ..Row::new(name, work) };
    vec![
        pinned("4k-multi", "staged"),
        Row::new("4k-depth1", ONE_PAGE),
        Row::new("4k-1q", deep),
        Row::new("4k-1q80", Work { depth: 80, ..ONE_PAGE }),
        Row::new("scattered", Work { segments: 126, ..long }),
        beside_job("neighbour", full_load()),
        beside_job("neighbour-4q", four_queues()),
        beside_job("neighbour-sequential", Work { is_sequential: true, ..four_queues() }),
        beside_job("neighbour-depth1", ONE_PAGE),
        // This row settles under its own load, since some devices pin only for long transfers.
        Row { work: Work { segment_len: 1 << 20, ..long }, ..recorded("1m") },
        Row::new("4k-depth1-irq", one_irq),
        Row::new("4k-1q-irq", Work { interrupts: true, ..deep }),
        Row::new("4k-multi-irq", Work { interrupts: true, ..full_load() }),
        Row::new("1ms", every(1)),
        beside_ram("trickle", every(10)),
        beside_job("neighbour-trickle", every(10)),
        Row { start: RowStart::Cold, ..Row::new("4k-depth1-cold", one_irq) },
        Row { churn: Some(Churn::Holes), ..pinned("holes", "holes-staged") },
        Row { churn: Some(Churn::FreshPages), ..pinned("fresh", "fresh-staged") },
        Row { large: true, ..pinned("large", "large-staged") },
        Row { large: true, flags: &["--pin-limit=1T"], ..pinned("large-pinned", "large-staged") },
        Row { large: true, flags: &["--pin-limit=1T"], ..Row::new("large-4q", four_queues()) },
        Row { reused: true, flags: &["--pin-limit=1T"], ..Row::new("reused-4q", four_queues()) },
        Row { flags: &["--migratable"], ..recorded("migratable") },
        staged("staged"),
        Row { churn: Some(Churn::Holes), ..staged("holes-staged") },
        Row { churn: Some(Churn::FreshPages), ..staged("fresh-staged") },
        Row { large: true, ..staged("large-staged") },
        Row { flags: &[POLLING], ..beside_ram("1ms-poll", every(1)) },
    ]
}

/// Rising depths, for a plot of throughput against latency.
pub fn sweep_rows() -> Vec<Row> {
    let most = most_queues();
    let mut points = vec![(1, 1), (1, 4), (1, 16), (1, 64)];
    points.extend([(most.min(2), 64), (most.min(4), 64), (most, 64), (most, 256)]);
    points.dedup();
    let loads = points.into_iter().map(|(queues, depth)| Work { queues, depth, ..ONE_PAGE });
    loads.map(|work| Row::new(&format!("sweep-{}x{}", work.queues, work.depth), work)).collect()
}

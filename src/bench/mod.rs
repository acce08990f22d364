//! The benchmark: a real daemon, driven through its socket by libblkio.

mod client;
mod reference;
mod subject;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use self::client::{Client, Shape, Work};
use self::subject::Subject;
use crate::config::PinMode;
use crate::device::{Engine, Op, Spec, catalog};
use crate::size::Size;
use crate::volume::Share;

const RUNS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure, as for serving [default: auto]
    #[arg(long, value_name = "SPEC")]
    device: Vec<Share>,
    /// The size of the disk to measure
    #[arg(long)]
    size: Option<Size>,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    engine: Engine,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    pin: PinMode,
    /// Measure the vhost-user-blk back end at this socket instead; it is only read
    #[arg(long, value_name = "PATH", conflicts_with_all = ["device", "size", "engine", "pin"])]
    socket_path: Option<PathBuf>,
    /// Also write to --socket-path, which DESTROYS ITS CONTENTS
    #[arg(long, requires = "socket_path")]
    allow_writes: bool,
    /// Run only these rows, such as 4k-1q,link
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    only: Vec<String>,
    /// Add rows at rising depths, for a plot of throughput against latency
    #[arg(long)]
    sweep: bool,
    /// The length of each of a row's three runs
    #[arg(long, value_name = "MS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Report {
    pub subject: String,
    pub size: u64,
    pub ready_seconds: Option<f64>,
    pub rows: Vec<Measure>,
}

/// The median rate of three runs, and the latencies of all.
#[derive(Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Measure {
    pub name: String,
    pub op: &'static str,
    pub requests_per_second: f64,
    pub bytes_per_second: f64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    /// The back end's CPU time for each request.
    pub daemon_cpu_ns: Option<f64>,
}

/// One run.
#[derive(Default)]
struct Sample {
    requests: u64,
    per_second: f64,
    latencies_ns: Vec<u64>,
    daemon_cpu_ns: Option<u64>,
}

impl Measure {
    fn median(
        name: &str,
        op: Op,
        bytes: usize,
        mut run: impl FnMut() -> Result<Sample>,
    ) -> Result<Self> {
        Ok(Self::of(name, op, bytes, (0..RUNS).map(|_| run()).collect::<Result<_>>()?))
    }

    fn of(name: &str, op: Op, bytes: usize, mut samples: Vec<Sample>) -> Self {
        let requests: u64 = samples.iter().map(|sample| sample.requests).sum();
        let cpu_ns: Option<u64> = samples.iter().map(|sample| sample.daemon_cpu_ns).sum();
        samples.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        let per_second = samples[RUNS / 2].per_second;
        let mut latencies_ns: Vec<_> = samples.into_iter().flat_map(|it| it.latencies_ns).collect();
        latencies_ns.sort_unstable();
        let percentile = |percent: usize| {
            latencies_ns.get(latencies_ns.len() * percent / 100).copied().unwrap_or(0)
        };
        Self {
            name: name.into(),
            op: if op == Op::Read { "read" } else { "write" },
            requests_per_second: per_second,
            bytes_per_second: per_second * bytes as f64,
            p50_ns: percentile(50),
            p99_ns: percentile(99),
            daemon_cpu_ns: cpu_ns.map(|ns| ns as f64 / requests as f64),
        }
    }
}

fn rows(sweep: bool) -> Vec<(String, Work)> {
    // Each queue takes a core of the client's and one of the daemon's.
    let many = (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, 6);
    let page = Work {
        shape: Shape::Contiguous(4096),
        queues: 1,
        depth: 1,
        interrupts: false,
        pause: Duration::ZERO,
    };
    let (deep, wide) = (Work { depth: 256, ..page }, Work { depth: 128, queues: many, ..page });
    let large = Work { depth: 8, queues: many.min(2), ..page };
    let named = [
        ("4k-depth1", page),
        ("4k-1q", deep),
        ("4k-multi", wide),
        ("1m", Work { shape: Shape::Contiguous(1 << 20), ..large }),
        ("scattered", Work { shape: Shape::Pages(126), ..large }),
        ("4k-depth1-irq", Work { interrupts: true, ..page }),
        ("4k-1q-irq", Work { interrupts: true, ..deep }),
        ("4k-multi-irq", Work { interrupts: true, ..wide }),
        ("trickle", Work { interrupts: true, pause: Duration::from_millis(10), ..page }),
    ];
    let points = [
        (1, 1),
        (1, 4),
        (1, 16),
        (1, 64),
        (many.min(2), 64),
        (many.min(4), 64),
        (many, 64),
        (many, 256),
    ];
    let point =
        |(queues, depth)| (format!("sweep-{queues}x{depth}"), Work { queues, depth, ..page });
    let mut rows: Vec<_> = named.map(|(name, work)| (name.to_owned(), work)).into();
    rows.extend(points.into_iter().filter(|_| sweep).map(point));
    rows.dedup_by(|a, b| a.0 == b.0);
    rows
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == row) || row.starts_with("sweep")
    }

    fn duration(&self) -> Duration {
        Duration::from_millis(self.milliseconds)
    }
}

/// A row for each named subject. They take turns run by run, so that the host treats all alike.
fn measure(subjects: &[(&str, &Subject)], work: Work, options: &Options) -> Result<Vec<Measure>> {
    let connect = |(_, it): &(_, &Subject)| Client::connect(&it.socket, work, it.writable);
    let mut clients = subjects.iter().map(connect).collect::<Result<Vec<_>>>()?;
    let writes = work.pause.is_zero() && subjects.iter().all(|(_, subject)| subject.writable);
    let mut rows = Vec::new();
    for op in [Op::Read].into_iter().chain(writes.then_some(Op::Write)) {
        clients.iter_mut().try_for_each(|client| client.warm_up(op))?;
        let mut samples: Vec<Vec<Sample>> = subjects.iter().map(|_| Vec::new()).collect();
        for turn in (0..subjects.len()).cycle().take(RUNS * subjects.len()) {
            let subject = subjects[turn].1;
            let (before, sample) = (subject.cpu_ns(), clients[turn].run(op, options.duration())?);
            let used = subject.cpu_ns().zip(before).map(|(now, then)| now.saturating_sub(then));
            samples[turn].push(Sample { daemon_cpu_ns: used, ..sample });
        }
        let row = |(&(name, _), samples)| Measure::of(name, op, work.shape.bytes(), samples);
        rows.extend(subjects.iter().zip(samples).map(row));
    }
    Ok(rows)
}

pub fn run(options: &Options) -> Result<Report> {
    let rows = rows(options.sweep);
    let names: Vec<_> =
        reference::ROWS.into_iter().chain(rows.iter().map(|(name, _)| name.as_str())).collect();
    for name in &options.only {
        ensure!(
            names.contains(&name.as_str()),
            "there is no row '{name}'; there are {}",
            names.join(", ")
        );
    }
    // Taken before any driver loads: NVIDIA's OpenCL loader cuts OCL_ICD_FILENAMES short in place.
    let environment: Vec<_> = std::env::vars_os().collect();
    let mut measures = Vec::new();
    let subject = if let Some(path) = &options.socket_path {
        Subject::existing(path, options.allow_writes)?
    } else {
        // The references come first, so that this process has left the GPU before the daemon runs.
        let info = catalog::resolve_one(
            options.device.first().map_or(&Spec::Auto, |share| &share.device),
        )?;
        measures = reference::measure(&info, options)?;
        Subject::start(options, &environment, &options.device, options.size)?
    };
    let size = client::prepare(&subject.socket, subject.writable)?;
    for (name, work) in rows.iter().filter(|(name, _)| options.wants(name)) {
        if name == "trickle" && options.socket_path.is_none() {
            let ram = Subject::start(
                options,
                &environment,
                &[Share { device: Spec::RAM, size: None }],
                Some(Size(256 << 20)),
            )?;
            client::prepare(&ram.socket, true)?;
            measures.extend(measure(&[(name, &subject), ("trickle-ram", &ram)], *work, options)?);
        } else {
            measures.extend(measure(&[(name, &subject)], *work, options)?);
        }
    }
    Ok(Report {
        subject: subject.description.clone(),
        size,
        ready_seconds: subject.ready_seconds,
        rows: measures,
    })
}

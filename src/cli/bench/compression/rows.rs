//! The rows of `bench --compress`. Only one daemon runs at a time, so that none disturbs another.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::disk::{Disk, load};
use super::pages::{self, OneCore};
use crate::cli::bench::figure::{Figure, Unit};
use crate::cli::bench::guest_ram::{GuestRam, noise};
use crate::cli::bench::neighbour::{self, ComputeJob};
use crate::cli::bench::options::Options;
use crate::cli::bench::report::{Measure, Report};
use crate::cli::bench::rows::ONE_PAGE;
use crate::cli::bench::subject::Launcher;
use crate::device::{Op, catalog};
use crate::text::size::{GIB, MIB, Size};

const RATIO: &str = "ratio";
const WRITES: &str = "writes";
const READS: &str = "reads";
const DEPTH1: &str = "depth1";
const NEIGHBOUR: &str = "neighbour";
const RECOVERY: &str = "recovery";
const EMPTY: &str = "empty";
const NOISE: &str = "noise";
const ROWS: [&str; 8] = [RATIO, WRITES, READS, DEPTH1, NEIGHBOUR, RECOVERY, EMPTY, NOISE];

/// The disk of `recovery` is this many times the size of the others.
const RECOVERY_SIZES: u64 = 8;
/// A memory limit is this much more than liblz4 would need for the full disk.
const HEADROOM: f64 = 1.25;
/// Limits are multiples of this. Less would leave a compressed disk no room to work in.
const LEAST_LIMIT: u64 = 16 * MIB;
const PLAIN: &str = "a plain disk";
const ONE_CORE: &str = "one core, liblz4";

struct Bench<'a> {
    options: &'a Options,
    launcher: Launcher<'a>,
    ram: GuestRam,
    buffers: usize,
    size: u64,
    liblz4: OneCore,
    /// The card's number in CUDA, for the compute job.
    cuda_index: Option<usize>,
}

/// What a plain disk does, as far as the chosen rows need it.
#[derive(Default)]
struct Plain {
    depth1: Vec<(Op, Measure)>,
    writes_per_second: f64,
    pause_ns: u64,
}

pub fn run(options: &Options, pages: &Path) -> Result<Report> {
    options.check_rows(&ROWS)?;
    let buffers = options.guest_memory(crate::sys::memory::available().unwrap_or(u64::MAX))?;
    let pages = pages::load(pages, buffers)?;
    // This comes before any driver loads, since it notes the environment.
    let launcher = Launcher::new(options);
    let device = catalog::resolve_one(options.first_device())?;
    let cuda_index = neighbour::cuda_index(&device);
    let mut left_out = Vec::new();
    if options.wants(NEIGHBOUR) && cuda_index.is_none() {
        let why = "its compute job needs a --device that CUDA can use";
        if !options.only.is_empty() {
            bail!("cannot run the row '{NEIGHBOUR}': {why}");
        }
        left_out.push(format!("{NEIGHBOUR}: {why}"));
    }
    let mut ram = GuestRam::new(buffers)?;
    ram.repeat(pages.as_flattened(), 0..buffers);
    // The largest disk should fit the device even if its pages shrink only by half.
    let by_default = (8 * GIB).min(device.total / RECOVERY_SIZES);
    let size = (options.size.map_or(by_default, |size| size.0) / MIB).max(1) * MIB;
    let liblz4 = OneCore::measure(&pages, options.run_time())?;
    let mut bench = Bench { options, launcher, ram, buffers, size, liblz4, cuda_index };
    Ok(Report {
        subject: format!("{} ({})", device.spec(), device.name),
        size,
        guest_memory: buffers as u64,
        ready_seconds: None,
        rows: Vec::new(),
        compression: bench.measure()?,
        left_out,
    })
}

impl<'a> Bench<'a> {
    fn wants_any(&self, rows: &[&str]) -> bool {
        rows.iter().any(|row| self.options.wants(row))
    }

    fn measure(&mut self) -> Result<Vec<Figure>> {
        let mut figures = Vec::new();
        let mut plain = Plain::default();
        if self.wants_any(&[DEPTH1, RECOVERY, NOISE]) {
            plain = self.plain().context("the plain disk")?;
        }
        if self.wants_any(&[RATIO, WRITES, READS, DEPTH1, NEIGHBOUR]) {
            figures.extend(self.full_disk(&plain)?);
        }
        if self.options.wants(RECOVERY) {
            figures.push(self.recovery(&plain).context("the row 'recovery'")?);
        }
        if self.options.wants(EMPTY) {
            figures.push(self.empty().context("the row 'empty'")?);
        }
        // This comes last, since it takes the sample out of the buffers.
        if self.options.wants(NOISE) {
            self.ram.repeat(&noise(), 0..self.buffers);
            figures.extend(self.noise(&plain).context("the row 'noise'")?);
        }
        Ok(figures)
    }

    fn start(&self, size: u64, memory_limit: Option<u64>) -> Result<Disk<'a>> {
        let subject = self.launcher.start_sized(size, memory_limit)?;
        Disk::connect(subject, self.options, &self.ram, self.buffers)
    }

    /// The memory limit for `size` bytes that shrink by `ratio`.
    fn limit_for(size: u64, ratio: f64) -> u64 {
        ((size as f64 / ratio * HEADROOM) as u64).next_multiple_of(LEAST_LIMIT)
    }

    fn plain(&self) -> Result<Plain> {
        let mut disk = self.start(self.size, None)?;
        let mut plain = Plain::default();
        disk.fill()?;
        disk.settle()?;
        if self.options.wants(DEPTH1) {
            for op in [Op::Read, Op::Write] {
                plain.depth1.push((op, disk.runs(ONE_PAGE, op)?));
            }
        }
        if self.options.wants(NOISE) {
            plain.writes_per_second = disk.runs(load(), Op::Write)?.requests_per_second;
        }
        if self.options.wants(RECOVERY) {
            plain.pause_ns = disk.pause_after_a_kill()?;
        }
        Ok(plain)
    }

    /// The rows that share one disk, which is full of the sample.
    fn full_disk(&self, plain: &Plain) -> Result<Vec<Figure>> {
        let limit = Self::limit_for(self.size, self.liblz4.ratio);
        let mut disk = self.start(self.size, Some(limit))?;
        disk.fill().with_context(|| format!("cannot fill the disk within {}", Size(limit)))?;
        disk.settle()?;
        let mut figures = Vec::new();
        if self.wants_any(&[RATIO, WRITES]) {
            let writes =
                disk.overwrite((3 * self.size).max(4 * limit)).context("the overwrites")?;
            if self.options.wants(WRITES) {
                figures.extend(under_load(WRITES, &writes, self.liblz4.packed_per_second));
            }
        }
        if self.options.wants(RATIO) {
            let found = disk.at_rest()?;
            let stored = found.stored_bytes as f64;
            let ratio = stored / found.memory_bytes as f64;
            let figure = Figure::new(RATIO, "stored for each byte of memory", Unit::Ratio, ratio);
            figures.push(figure.against("liblz4, exact lengths", self.liblz4.ratio));
            let share = found.host_bytes as f64 / stored;
            figures.push(Figure::new(RATIO, "host memory, of what is stored", Unit::Share, share));
            // Under Vulkan, a card lowers its clock while the disk comes to rest.
            disk.settle()?;
        }
        if self.options.wants(READS) {
            let reads = disk.runs(load(), Op::Read).context("the row 'reads'")?;
            figures.extend(under_load(READS, &reads, self.liblz4.unpacked_per_second));
        }
        for (op, theirs) in &plain.depth1 {
            let ours = disk.runs(ONE_PAGE, *op).context("the row 'depth1'")?;
            let pairs =
                [("median", ours.p50_ns, theirs.p50_ns), ("p99", ours.p99_ns, theirs.p99_ns)];
            for (name, ns, plain_ns) in pairs {
                let figure = Figure::new(
                    DEPTH1,
                    format!("{name} {}", ours.op),
                    Unit::Nanoseconds,
                    ns as f64,
                );
                figures.push(figure.against(PLAIN, plain_ns as f64));
            }
        }
        if let Some(index) = self.cuda_index.filter(|_| self.options.wants(NEIGHBOUR)) {
            figures.extend(self.neighbour(&mut disk, index).context("the row 'neighbour'")?);
        }
        Ok(figures)
    }

    fn neighbour(&self, disk: &mut Disk<'_>, cuda_index: usize) -> Result<Vec<Figure>> {
        // Compaction must be over, or it would slow the job's run alone.
        disk.at_rest()?;
        let job = ComputeJob::new(cuda_index)?;
        let alone = job.rate_alone(self.options.run_time())?;
        let mut figures = Vec::new();
        for op in [Op::Read, Op::Write] {
            let Measure { op, requests_per_second, neighbour_keeps, .. } =
                disk.beside(&job, alone, op)?;
            figures.push(Figure::new(
                NEIGHBOUR,
                format!("{op}s a second"),
                Unit::PerSecond,
                requests_per_second,
            ));
            let what = format!("the compute job keeps, beside {op}s");
            figures.extend(neighbour_keeps.map(|it| Figure::new(NEIGHBOUR, what, Unit::Share, it)));
        }
        Ok(figures)
    }

    fn recovery(&self, plain: &Plain) -> Result<Figure> {
        let size = self.size * RECOVERY_SIZES;
        let mut disk = self.start(size, Some(Self::limit_for(size, self.liblz4.ratio)))?;
        disk.fill()?;
        let what = format!("pause after a kill, {} stored", Size(disk.compression()?.stored_bytes));
        let figure =
            Figure::new(RECOVERY, what, Unit::Nanoseconds, disk.pause_after_a_kill()? as f64);
        Ok(figure.against("a plain disk of --size", plain.pause_ns as f64))
    }

    fn empty(&self) -> Result<Figure> {
        let resident = |size| self.launcher.start_sized(size, Some(LEAST_LIMIT))?.resident_bytes();
        let what = "the daemon's host memory, at 1 TiB";
        let figure = Figure::new(EMPTY, what, Unit::Bytes, resident(1024 * GIB)? as f64);
        Ok(figure.against("the same at 1 GiB", resident(GIB)? as f64))
    }

    fn noise(&self, plain: &Plain) -> Result<Vec<Figure>> {
        let limit = self.size.next_multiple_of(LEAST_LIMIT);
        let held = self.start(2 * limit, Some(limit))?.client.fill_until_refused()?;
        let capacity = Figure::new(NOISE, "held until a write fails", Unit::Bytes, held as f64);

        let size = (self.size / 2).next_multiple_of(MIB);
        let limit_for_rate = Self::limit_for(size, 1.0);
        let mut disk = self.start(size, Some(limit_for_rate))?;
        disk.fill()?;
        disk.settle()?;
        let per_second = disk.overwrite(4 * limit_for_rate)?.requests_per_second;
        let rate = Figure::new(NOISE, "writes a second", Unit::PerSecond, per_second);
        Ok(vec![
            capacity.against(PLAIN, limit as f64),
            rate.against(PLAIN, plain.writes_per_second),
        ])
    }
}

/// The rate and the CPU time of a full load, beside one core that does `core_per_second`.
fn under_load(row: &'static str, measure: &Measure, core_per_second: f64) -> Vec<Figure> {
    let rate =
        Figure::new(row, format!("{row} a second"), Unit::PerSecond, measure.requests_per_second);
    let mut figures = vec![rate.against(ONE_CORE, core_per_second)];
    if let Some(ns) = measure.daemon_cpu_ns {
        let cpu = Figure::new(row, "the daemon's CPU for each", Unit::Nanoseconds, ns);
        figures.push(cpu.against(ONE_CORE, 1e9 / core_per_second));
    }
    figures.push(Figure::new(row, "p99", Unit::Nanoseconds, measure.p99_ns as f64));
    figures
}

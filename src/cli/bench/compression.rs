//! `bench --compress`: what a compressed disk holds and how fast it is, each figure beside a
//! reference from the same run. Only one daemon runs at a time, so that none disturbs another.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::compute_job::{self, ComputeJob};
use super::load::{Buffers, LoadClient, ONE_PAGE, Work, noise};
use super::plan::{Options, four_queues};
use super::report::Unit::{Bytes, Nanoseconds, PerSecond, Ratio, Share};
use super::report::{BenchReport, Figure, Measure, RUNS, label_with_row};
use super::subject::Subject;
use crate::device::block::PAGE;
use crate::device::liblz4::Liblz4;
use crate::device::{Op, catalog};
use crate::store::Compression;
use crate::text::size::{GIB, MIB, Size};

const ROWS: [&str; 9] =
    ["ratio", "writes", "reads", "depth1", "neighbour", "cold", "recovery", "empty", "noise"];
/// The disk of `recovery` is this many times the size of the others.
const RECOVERY_SIZES: u64 = 8;
/// A memory limit is this much more than liblz4 would need for the full disk.
const HEADROOM: f64 = 1.25;
/// Limits are multiples of this. Less would leave a compressed disk no room to work in.
const LEAST_LIMIT: u64 = 16 * MIB;
/// A disk is at rest once its memory has not fallen for this long.
const REST: Duration = Duration::from_secs(2);
/// How long the count of pages that await compression may stand still.
const STALL: Duration = Duration::from_secs(30);
const PLAIN: &str = "a plain disk";

pub fn measure(options: &Options, pages: &Path) -> Result<BenchReport> {
    options.check_rows(&ROWS)?;
    let len = options.guest_memory()?;
    let pages = read_pages(pages, len)?;
    let device = catalog::resolve_one(options.first_device())?;
    let cuda_index = compute_job::cuda_index(device.pci.as_deref());
    let mut left_out = Vec::new();
    if options.wants("neighbour") && cuda_index.is_none() {
        left_out.push(options.leave_out("neighbour", compute_job::NEEDS_CUDA)?);
    }
    let mut buffers = Buffers::new(len)?;
    buffers.repeat(pages.as_flattened(), 0..len);
    // The largest disk should fit the device even if its pages shrink only by half.
    let size = options.size_or((8 * GIB).min(device.total / RECOVERY_SIZES));
    let liblz4 = OneCore::measure(&pages, options.run_time())?;
    let libzstd_ratio = libzstd_ratio(&pages)?;
    let compression =
        Bench { options, buffers, size, liblz4, libzstd_ratio, cuda_index }.measure()?;
    let (subject, guest_memory) = (format!("{} ({})", device.spec(), device.name), len as u64);
    Ok(BenchReport { subject, size, guest_memory, compression, left_out, ..BenchReport::default() })
}

struct Bench<'a> {
    options: &'a Options,
    buffers: Buffers,
    size: u64,
    liblz4: OneCore,
    libzstd_ratio: f64,
    /// The card's number in CUDA, for the compute job.
    cuda_index: Option<usize>,
}

/// What a plain disk does, as far as the chosen rows need it.
#[derive(Default)]
struct Plain {
    depth1: Vec<(Op, Measure)>,
    writes_per_second: f64,
    pause_ns: f64,
}

impl<'a> Bench<'a> {
    fn wants(&self, rows: &[&str]) -> bool {
        rows.iter().any(|row| self.options.wants(row))
    }

    fn measure(mut self) -> Result<Vec<Figure>> {
        let plain = self.plain().context("the plain disk")?;
        let mut figures = Vec::new();
        if self.wants(&["ratio", "writes", "reads", "depth1", "neighbour"]) {
            figures = self.full_disk(&plain)?;
        }
        if self.wants(&["cold"]) {
            figures.extend(label_with_row("cold", self.cold())?);
        }
        if self.wants(&["recovery"]) {
            figures.extend(label_with_row("recovery", self.recovery(&plain))?);
        }
        if self.wants(&["empty"]) {
            figures.extend(label_with_row("empty", self.empty())?);
        }
        // This comes last, since it takes the sample out of the buffers.
        if self.wants(&["noise"]) {
            self.buffers.repeat(&noise(1 << 20), 0..self.buffers.filled);
            figures.extend(label_with_row("noise", self.noise(&plain))?);
        }
        Ok(figures)
    }

    /// With a `memory_limit`, its disk is compressed.
    fn daemon(&self, size: u64, memory_limit: Option<u64>) -> Result<Subject> {
        let mut flags = self.options.daemon_flags(Some(Size(size)), &[]);
        if let Some(limit) = memory_limit {
            flags.extend(["--compress".into(), format!("--memory-limit={limit}")]);
            flags.push("--recompress-after=0".into());
        }
        Subject::start_with(&flags, &[])
    }

    fn connect(&self, subject: Subject) -> Result<Disk<'a>> {
        let client = subject.connect(four_queues(), &self.buffers, self.buffers.filled)?;
        Ok(Disk { client, subject, options: self.options })
    }

    /// A disk that is filled from the buffers, and has compressed all of that.
    fn start_full(&self, size: u64, memory_limit: Option<u64>) -> Result<Disk<'a>> {
        let mut disk = self.connect(self.daemon(size, memory_limit)?)?;
        let filled = disk.client.fill().and_then(|()| wait_until_compressed(&disk.subject));
        let within = Size(memory_limit.unwrap_or(size));
        filled.context(format!("cannot fill the disk within {within}")).map(|()| disk)
    }

    fn plain(&self) -> Result<Plain> {
        let mut plain = Plain::default();
        if !self.wants(&["depth1", "recovery", "noise"]) {
            return Ok(plain);
        }
        let mut disk = self.start_full(self.size, None)?;
        disk.settle()?;
        for op in [Op::Read, Op::Write].into_iter().filter(|_| self.wants(&["depth1"])) {
            plain.depth1.push((op, disk.runs(ONE_PAGE, op)?));
        }
        if self.wants(&["noise"]) {
            plain.writes_per_second = disk.runs(four_queues(), Op::Write)?.requests_per_second;
        }
        if self.wants(&["recovery"]) {
            plain.pause_ns = disk.pause_after_a_kill()?;
        }
        Ok(plain)
    }

    /// The rows that share one disk, which is full of the sample.
    fn full_disk(&self, plain: &Plain) -> Result<Vec<Figure>> {
        let (size, limit) = (self.size, limit_for(self.size, self.liblz4.ratio));
        let mut disk = self.start_full(size, Some(limit))?;
        disk.settle()?;
        let mut figures = Vec::new();
        if self.wants(&["ratio", "writes"]) {
            let writes = disk.overwrite((3 * size).max(4 * limit)).context("the overwrites")?;
            if self.wants(&["writes"]) {
                figures = under_load("writes", &writes, self.liblz4.compressions);
            }
        }
        if self.wants(&["ratio"]) {
            let found = disk.at_rest()?;
            let stored = found.stored_bytes as f64;
            let ratio = stored / found.memory_bytes as f64;
            let host = found.host_bytes as f64 / stored;
            let ratio = Figure::new("stored for each byte of memory", Ratio, ratio);
            let ratio = ratio.against("liblz4, exact lengths", self.liblz4.ratio);
            let host = Figure::new("host memory, of what is stored", Share, host);
            figures.extend([ratio, host].map(|figure| figure.in_row("ratio")));
            // Under Vulkan, a card lowers its clock while the disk comes to rest.
            disk.settle()?;
        }
        if self.wants(&["reads"]) {
            let reads = disk.runs(four_queues(), Op::Read).context("the row 'reads'")?;
            figures.extend(under_load("reads", &reads, self.liblz4.decompressions));
        }
        for (op, plain) in &plain.depth1 {
            let ours = disk.runs(ONE_PAGE, *op).context("the row 'depth1'")?;
            let times = [("median", ours.p50_ns, plain.p50_ns), ("p99", ours.p99_ns, plain.p99_ns)];
            for (what, ns, plain_ns) in times {
                let figure = Figure::new(format!("{what} {}", ours.op), Nanoseconds, ns as f64);
                figures.push(figure.against(PLAIN, plain_ns as f64).in_row("depth1"));
            }
        }
        if let Some(index) = self.cuda_index.filter(|_| self.wants(&["neighbour"])) {
            figures.extend(label_with_row("neighbour", self.neighbour(&mut disk, index))?);
        }
        Ok(figures)
    }

    fn neighbour(&self, disk: &mut Disk<'_>, cuda_index: usize) -> Result<Vec<Figure>> {
        // Compaction must be over, or it would slow the job's run alone.
        disk.at_rest()?;
        let job = ComputeJob::new(cuda_index, self.options.run_time())?;
        let mut figures = Vec::new();
        for op in [Op::Read, Op::Write] {
            job.during(|| disk.client.run(four_queues(), op, self.options.run_time() * 2))?;
            let (measure, keeps) = job.during(|| disk.runs(four_queues(), op))?;
            let (op, rate) = (measure.op, measure.requests_per_second);
            figures.push(Figure::new(format!("{op}s a second"), PerSecond, rate));
            let what = format!("the compute job keeps, beside {op}s");
            figures.push(Figure::new(what, Share, keeps));
        }
        Ok(figures)
    }

    /// A disk that zstd takes over. The first half goes while it is idle, and the second under
    /// load.
    fn cold(&self) -> Result<Vec<Figure>> {
        let limit = limit_for(self.size, 1.0);
        let of_lz4 = self.start_full(self.size, Some(limit))?.runs(ONE_PAGE, Op::Read)?;
        let flags = ["--compress", "--recompress-after=2"];
        let mut disk =
            self.connect(Subject::start(self.options, Some(Size(self.size)), &flags)?)?;
        disk.client.fill()?;
        wait_until_compressed(&disk.subject)?;

        let first = disk.await_zstd(1)?;
        let began = Instant::now();
        let (held, cpu_ns) = disk.subject.cpu_ns_during(|| disk.await_zstd(self.size / 2));
        let ns = began.elapsed().as_nanos() as f64;
        let gib = held?.saturating_sub(first).max(1) as f64 / GIB as f64;
        let mut figures = vec![Figure::new("recompressing 1 GiB", Nanoseconds, ns / gib)];
        let of_core = cpu_ns.map(|cpu_ns| cpu_ns as f64 / ns);
        figures.extend(of_core.map(|share| Figure::new("of one core, meanwhile", Share, share)));

        // Sweeps get to the end of the disk last, and these reads keep it hot.
        let hot = (self.size - self.size / 16) / PAGE as u64..self.size / PAGE as u64;
        let hot_reads = |disk: &mut Disk<'_>, time| {
            let choose = |rng: &mut fastrand::Rng| rng.u64(hot.clone()) * PAGE as u64;
            anyhow::Ok(disk.client.run_at(four_queues(), Op::Read, time, choose)?.per_second)
        };
        let time = self.options.run_time() * RUNS as u32;
        hot_reads(&mut disk, self.options.settle_time(false))?;
        let meanwhile = hot_reads(&mut disk, time)?;
        let mut last = 0;
        while std::mem::replace(&mut last, disk.compression()?.zstd.stored_bytes) < last {
            hot_reads(&mut disk, time)?;
        }
        let rate = Figure::new("hot reads a second, meanwhile", PerSecond, meanwhile);
        figures.push(rate.against("afterwards", hot_reads(&mut disk, time)?));

        disk.await_zstd(self.size)?;
        let ratio = disk.at_rest()?.ratio.context("the disk holds nothing")?;
        let ratio = Figure::new("stored for each byte of memory", Ratio, ratio);
        figures.push(ratio.against("libzstd, exact lengths", self.libzstd_ratio));
        let of_zstd = disk.runs(ONE_PAGE, Op::Read)?;
        let read = Figure::new("median read", Nanoseconds, of_zstd.p50_ns as f64);
        figures.push(read.against("a page of LZ4's", of_lz4.p50_ns as f64));
        Ok(figures)
    }

    fn recovery(&self, plain: &Plain) -> Result<Vec<Figure>> {
        let size = self.size * RECOVERY_SIZES;
        let mut disk = self.start_full(size, Some(limit_for(size, self.liblz4.ratio)))?;
        let what = format!("pause after a kill, {} stored", Size(disk.compression()?.stored_bytes));
        let figure = Figure::new(what, Nanoseconds, disk.pause_after_a_kill()?);
        Ok(vec![figure.against("a plain disk of --size", plain.pause_ns)])
    }

    fn empty(&self) -> Result<Vec<Figure>> {
        let used = |size| self.daemon(size, Some(LEAST_LIMIT))?.resident_bytes();
        let what = "the daemon's host memory, at 1 TiB";
        let figure = Figure::new(what, Bytes, used(1024 * GIB)? as f64);
        Ok(vec![figure.against("the same at 1 GiB", used(GIB)? as f64)])
    }

    fn noise(&self, plain: &Plain) -> Result<Vec<Figure>> {
        let limit = self.size.next_multiple_of(LEAST_LIMIT);
        let taken =
            self.connect(self.daemon(2 * limit, Some(limit))?)?.client.fill_until_refused()?;
        let capacity = Figure::new("held until a write fails", Bytes, taken as f64);
        let capacity = capacity.against(PLAIN, limit as f64);

        let size = (self.size / 2).next_multiple_of(MIB);
        let mut disk = self.start_full(size, Some(limit_for(size, 1.0)))?;
        disk.settle()?;
        let per_second = disk.overwrite(4 * limit_for(size, 1.0))?.requests_per_second;
        let rate = Figure::new("writes a second", PerSecond, per_second);
        Ok(vec![capacity, rate.against(PLAIN, plain.writes_per_second)])
    }
}

/// The memory limit for `size` bytes that shrink by `ratio`.
fn limit_for(size: u64, ratio: f64) -> u64 {
    ((size as f64 / ratio * HEADROOM) as u64).next_multiple_of(LEAST_LIMIT)
}

/// The rate and the CPU time of a full load, beside one core that does `core_per_second`.
fn under_load(row: &'static str, measure: &Measure, core_per_second: f64) -> Vec<Figure> {
    let rate = Figure::new(format!("{row} a second"), PerSecond, measure.requests_per_second);
    let mut figures = vec![rate.against("one core, liblz4", core_per_second)];
    if let Some(ns) = measure.daemon_cpu_ns {
        let cpu = Figure::new("the daemon's CPU for each", Nanoseconds, ns);
        figures.push(cpu.against("one core, liblz4", 1e9 / core_per_second));
    }
    figures.push(Figure::new("p99", Nanoseconds, measure.p99_ns as f64));
    figures.into_iter().map(|figure| figure.in_row(row)).collect()
}

/// A daemon and a connection, which is dropped first. Both must be dropped before the buffers.
struct Disk<'a> {
    client: LoadClient,
    subject: Subject,
    options: &'a Options,
}

impl Disk<'_> {
    /// Reads for a while, so that the daemon pins the buffers. The disk was filled from the
    /// buffers, so the reads leave the same kind of data in them.
    fn settle(&mut self) -> Result<()> {
        self.client.run(four_queues(), Op::Read, self.options.settle_time(false)).map(drop)
    }

    fn compression(&self) -> Result<Compression> {
        self.subject.daemon()?.disk()?.compression.context("the daemon reports no compression")
    }

    /// Waits until zstd holds `bytes`, or has stopped taking pages. Returns how much it holds.
    fn await_zstd(&self, bytes: u64) -> Result<u64> {
        let held = || self.compression().map(|it| it.zstd.stored_bytes);
        wait_while_falling(2 * REST, || Ok(bytes.saturating_sub(held()?)))?;
        held()
    }

    /// Waits until the daemon has stopped giving memory back.
    fn at_rest(&self) -> Result<Compression> {
        wait_while_falling(REST, || Ok(self.compression()?.memory_bytes))?;
        self.compression()
    }

    /// Writes `bytes` at random. The CPU time includes compressing what is left over at the end.
    fn overwrite(&mut self, bytes: u64) -> Result<Measure> {
        let sample = self.subject.with_cpu_time(|| {
            let sample = self.client.transfer(four_queues(), Op::Write, bytes)?;
            wait_until_compressed(&self.subject).map(|()| sample)
        })?;
        Ok(Measure::of("", Op::Write, PAGE, vec![sample]))
    }

    /// The usual runs. Every page is compressed before they begin.
    fn runs(&mut self, work: Work, op: Op) -> Result<Measure> {
        wait_until_compressed(&self.subject)?;
        self.client.run(work, op, self.options.run_time() / 2)?;
        self.subject.runs(&mut self.client, work, op, self.options.run_time())
    }

    /// Kills the serving process, and returns the longest that a read then waited, in nanoseconds.
    fn pause_after_a_kill(&mut self) -> Result<f64> {
        let daemon = self.subject.daemon()?;
        let killed = daemon.kill_serving_process()?;
        // The first few reads may still be answered by the dying process.
        let sample = self.client.run(ONE_PAGE, Op::Read, Duration::from_millis(100))?;
        ensure!(daemon.status()?.pid != killed, "the serving process was not replaced");
        Ok(sample.latencies_ns.into_iter().max().context("no read was timed")? as f64)
    }
}

fn wait_until_compressed(subject: &Subject) -> Result<()> {
    let waiting = || Ok(subject.daemon()?.disk()?.compression.map_or(0, |it| it.waiting_bytes));
    let left = wait_while_falling(STALL, waiting)?;
    ensure!(left == 0, "{left} bytes have waited {STALL:?} to be compressed");
    Ok(())
}

/// Polls a figure until it is zero, or has reached no new low for `quiet`. Returns its last value.
fn wait_while_falling(quiet: Duration, figure: impl Fn() -> Result<u64>) -> Result<u64> {
    let began = Instant::now();
    let (mut least, mut since) = (u64::MAX, began);
    loop {
        let now = figure()?;
        if now < least {
            (least, since) = (now, Instant::now());
        }
        if now == 0 || since.elapsed() >= quiet {
            return Ok(now);
        }
        // Each look costs the daemon CPU time, which some rows count.
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(20), REST / 4));
    }
}

/// Up to `most` bytes of the file's pages, shuffled so that any part is like the whole. Same-filled
/// pages are left out, since they take no memory and would flatter the ratio.
fn read_pages(path: &Path, most: usize) -> Result<Vec<Page>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(most as u64).read_to_end(&mut bytes));
    read.context(format!("cannot read {name}"))?;
    let pages = bytes.as_chunks::<PAGE>().0.iter();
    let mut pages: Vec<_> = pages.filter(|page| page[8..] != page[..PAGE - 8]).copied().collect();
    ensure!(
        !pages.is_empty(),
        "{name} has no page of 4 KiB that is not same-filled; the example `sample-pages` makes some"
    );
    fastrand::Rng::with_seed(0).shuffle(&mut pages);
    Ok(pages)
}

type Page = [u8; PAGE];

/// At level 1, with no rounding of compressed lengths. A page that does not shrink counts whole.
fn libzstd_ratio(pages: &[Page]) -> Result<f64> {
    let (mut compressor, mut stored) = (zstd::bulk::Compressor::new(1)?, 0);
    for page in pages {
        stored += compressor.compress(page)?.len().min(PAGE);
    }
    Ok((pages.len() * PAGE) as f64 / stored as f64)
}

/// What one core with liblz4 makes of the pages.
struct OneCore {
    /// With no rounding of compressed lengths. A page that does not shrink counts whole.
    ratio: f64,
    /// This and `decompressions` are in pages a second.
    compressions: f64,
    decompressions: f64,
}

impl OneCore {
    fn measure(pages: &[Page], time: Duration) -> Result<Self> {
        let liblz4 = Liblz4::load()?;
        let mut out = [0; 2 * PAGE];
        let block = |page: &Page| liblz4.compress(page, &mut out).map(|len| out[..len].to_vec());
        let blocks: Option<Vec<_>> = pages.iter().map(block).collect();
        let blocks = blocks.context("liblz4 cannot compress a page")?;
        let stored: usize = blocks.iter().map(|block| block.len().min(PAGE)).sum();
        let ratio = (pages.len() * PAGE) as f64 / stored as f64;
        let compressions = best_rate(pages, time, |it| liblz4.compress(it, &mut out).is_some())?;
        let out = &mut out[..PAGE];
        let decompressions = best_rate(&blocks, time, |it| liblz4.decompress(it, out).is_some())?;
        Ok(Self { ratio, compressions, decompressions })
    }
}

/// The most items a second in any run. A run goes over all items at least once.
fn best_rate<T>(all: &[T], time: Duration, mut work: impl FnMut(&T) -> bool) -> Result<f64> {
    let mut best = 0.0;
    for _ in 0..RUNS {
        let (began, mut done) = (Instant::now(), 0);
        while done == 0 || began.elapsed() < time {
            ensure!(all.iter().all(&mut work), "liblz4 has failed");
            done += all.len();
        }
        best = f64::max(best, done as f64 / began.elapsed().as_secs_f64());
    }
    Ok(best)
}

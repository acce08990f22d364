//! `bench --cached`: a disk on a backing file and disks on a base image, each figure beside a
//! reference from the same run.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tempfile::TempDir;

use super::load::{Buffers, LoadClient, ONE_PAGE, Work, noise};
use super::plan::{Options, four_queues};
use super::report::Unit::{Bytes, Nanoseconds, PerSecond};
use super::report::{BenchReport, Figure, Measure, RUNS, label_with_row};
use super::subject::Subject;
use crate::cli::client::wait_until;
use crate::device::block::PAGE;
use crate::device::{Op, catalog};
use crate::store::CacheStatus;
use crate::sys::process;
use crate::text::quote::shown;
use crate::text::size::{GIB, MIB, Size};

const ROWS: [&str; 6] = ["hits", "misses", "writes", "mixed", "base", "lone"];
const QEMU: &str = "qemu-storage-daemon";
const FILE: &str = "disk.raw";
/// A cache of this size holds so little of the file that nearly all reads miss.
const SMALL_CACHE: u64 = 8 * MIB;

pub fn measure(options: &Options, folder: &Path) -> Result<BenchReport> {
    options.check_rows(&ROWS)?;
    let device = catalog::resolve_one(options.first_device())?;
    let size = options.size_or(2 * GIB).max(8 * MIB);
    let folder =
        tempfile::tempdir_in(std::path::absolute(folder)?).with_context(|| shown(folder))?;
    let (mut file, data) = (std::fs::File::create(folder.path().join(FILE))?, noise(MIB as usize));
    (0..size / MIB).try_for_each(|_| file.write_all(&data))?;
    file.sync_all()?;
    let len = options.guest_memory()?;
    let mut buffers = Buffers::new(len)?;
    buffers.fill(len);

    let bench = Bench { options, folder, buffers, size };
    let mut cached = Vec::new();
    for row in ROWS.into_iter().filter(|row| options.wants(row)) {
        let figures = match row {
            "hits" => bench.hits(),
            "misses" => bench.uncached("reads a second", Op::Read),
            "writes" => bench.uncached("writes a second", Op::Write),
            "mixed" => bench.mixed(),
            "base" => bench.base(),
            _ => bench.lone(),
        };
        cached.extend(label_with_row(row, figures)?);
    }
    let subject = format!("{} ({})", device.spec(), device.name);
    Ok(BenchReport { subject, size, guest_memory: len as u64, cached, ..BenchReport::default() })
}

/// QEMU's own back end, with direct I/O on the file. Dropping it kills it.
struct StorageDaemon(Child);

impl Drop for StorageDaemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Bench<'a> {
    options: &'a Options,
    folder: TempDir,
    buffers: Buffers,
    size: u64,
}

impl Bench<'_> {
    /// A daemon that has the file as `flag`, and a cache of at most `limit` bytes.
    fn daemon(&self, flag: &str, limit: u64) -> Result<Subject> {
        let file = format!("{flag}={}", self.folder.path().join(FILE).display());
        let limit = format!("--memory-limit={}", limit.max(SMALL_CACHE));
        Subject::start(self.options, None, &[&file, &limit])
    }

    fn connect(&self, subject: &Subject, work: Work) -> Result<LoadClient> {
        subject.connect(work, &self.buffers, self.buffers.filled)
    }

    /// Random requests a second on four queues, once a new connection has settled.
    fn rate(&self, subject: Subject, op: Op) -> Result<f64> {
        let work = four_queues();
        let mut client = self.connect(&subject, work)?;
        client.run(work, op, self.options.settle_time(false))?;
        Ok(subject.runs(&mut client, work, op, self.options.run_time())?.requests_per_second)
    }

    /// Reads the first `len` bytes until the cache holds them all.
    fn warm(&self, subject: &Subject, len: u64) -> Result<()> {
        let mut client = self.connect(subject, four_queues())?;
        for _ in 0..100 {
            let before = cache_of(subject)?.misses;
            client.cover(Op::Read, len)?;
            if cache_of(subject)?.misses == before {
                return Ok(());
            }
        }
        anyhow::bail!("the cache does not take {}: lower --size", Size(len))
    }

    fn rate_of_qemu(&self, op: Op) -> Result<f64> {
        let socket = self.folder.path().join("qemu.sock");
        let file = format!("file,node-name=file,filename={FILE},cache.direct=on,aio=native");
        let export = "vhost-user-blk,id=disk,node-name=file,writable=on,num-queues=4,addr.type=unix,addr.path=qemu.sock";
        let mut command = Command::new(QEMU);
        command.args(["--blockdev", &file, "--export", export]);
        command.current_dir(&self.folder).stdin(Stdio::null());
        process::end_with_this_thread(&mut command);
        let _daemon = StorageDaemon(command.spawn().context(format!("cannot run {QEMU}"))?);
        let listens = wait_until(Duration::from_secs(10), || UnixStream::connect(&socket).is_ok());
        ensure!(listens, "{QEMU} did not start");
        self.rate(Subject::existing(&socket, true)?, op)
    }

    /// A daemon whose cache holds all of the file.
    fn all_cached(&self) -> Result<Subject> {
        let subject = self.daemon("--backing", 2 * self.size)?;
        self.warm(&subject, self.size).map(|()| subject)
    }

    fn hits(&self) -> Result<Vec<Figure>> {
        let plain = Subject::start(self.options, Some(Size(self.size)), &[])?;
        plain.fill(&self.buffers)?;
        let plain = self.rate(plain, Op::Read)?;
        let ours = self.rate(self.all_cached()?, Op::Read)?;
        let qemu = self.rate_of_qemu(Op::Read)?;
        let figure = || Figure::new("reads a second", PerSecond, ours);
        Ok(vec![figure().against("a plain disk", plain), figure().against(QEMU, qemu)])
    }

    fn uncached(&self, what: &str, op: Op) -> Result<Vec<Figure>> {
        let ours = self.rate(self.daemon("--backing", SMALL_CACHE)?, op)?;
        Ok(vec![Figure::new(what, PerSecond, ours).against(QEMU, self.rate_of_qemu(op)?)])
    }

    /// Hits on the first eighth of the disk, with and without reads of the rest among them.
    fn mixed(&self) -> Result<Vec<Figure>> {
        let (subject, hot) = (self.daemon("--backing", self.size / 4)?, self.size / 8 / MIB * MIB);
        self.warm(&subject, hot)?;
        let work = Work { depth: 32, untimed_from: Some(hot), ..ONE_PAGE };
        let mut client = self.connect(&subject, work)?;
        let mut p99 = |cold_percent: u8, time: Duration| {
            let size = self.size;
            let choose = move |rng: &mut fastrand::Rng| {
                let offset =
                    if rng.u8(..100) < cold_percent { rng.u64(hot..size) } else { rng.u64(..hot) };
                offset - offset % PAGE as u64
            };
            let runs = (0..RUNS).map(|_| client.run_at(work, Op::Read, time, choose));
            anyhow::Ok(Measure::of("", Op::Read, PAGE, runs.try_collect()?).p99_ns as f64)
        };
        p99(0, self.options.settle_time(false) / RUNS as u32)?;
        let (alone, mixed) = (p99(0, self.options.run_time())?, p99(5, self.options.run_time())?);
        let figure = Figure::new("the hits' p99, with 5% cold reads", Nanoseconds, mixed);
        Ok(vec![figure.against("with none", alone)])
    }

    /// Ten disks read the same part of one base, as their guests would to boot.
    fn base(&self) -> Result<Vec<Figure>> {
        let (subject, len) = (self.daemon("--base", self.size)?, self.size / 4 / MIB * MIB);
        self.warm(&subject, len)?;
        let of_one = memory_of(&subject)?;
        for number in 1..10 {
            let socket = self.folder.path().join(format!("disk-{number}.sock"));
            let mut add = Command::new(std::env::current_exe()?);
            add.args(["add", "--socket-path"]).arg(&socket);
            add.arg("--base").arg(self.folder.path().join(FILE));
            add.args(self.options.daemon_flags(None, &[]));
            add.arg("--control").arg(&subject.daemon()?.control);
            ensure!(add.stdout(Stdio::null()).status()?.success(), "cannot add a disk");
            let disk = Subject::existing(&socket, false)?;
            self.connect(&disk, four_queues())?.cover(Op::Read, len)?;
        }
        let figure = Figure::new("the devices' memory for ten disks", Bytes, memory_of(&subject)?);
        Ok(vec![figure.against("for one", of_one)])
    }

    /// One request at a time, on the two kinds of memory that even NVIDIA's driver lets the CPU
    /// copy: a cache, and a disk that ends with this process.
    fn lone(&self) -> Result<Vec<Figure>> {
        let cached = self.all_cached()?;
        let flags = ["--device=ram".into(), format!("--size={}", self.size)];
        let in_ram = Subject::start_with(&flags, &[])?;
        in_ram.fill(&self.buffers)?;
        let mut figures = self.medians(Op::Read, &cached, &in_ram)?;
        drop((cached, in_ram));

        // These disks would log each of our connections.
        log::set_max_level(log::max_level().min(log::LevelFilter::Warn));
        let own_disk = |name: &str, device: &str| {
            let socket = self.folder.path().join(name);
            let disk = crate::Disk::builder(&socket).size(self.size).device(device).start()?;
            let subject = Subject::existing(&socket, true)?;
            subject.fill(&self.buffers).map(|_| (subject, disk))
        };
        let ours = own_disk("own.sock", &self.options.first_device().to_string())?;
        let in_ram = own_disk("ram.sock", "ram")?;
        figures.extend(self.medians(Op::Write, &ours.0, &in_ram.0)?);
        Ok(figures)
    }

    fn medians(&self, op: Op, ours: &Subject, in_ram: &Subject) -> Result<Vec<Figure>> {
        let mut figures = Vec::new();
        for (milliseconds, what) in [(0, "back to back"), (1, "1 ms apart")] {
            let work =
                Work { interrupts: true, pause: Duration::from_millis(milliseconds), ..ONE_PAGE };
            let median = |subject: &Subject| {
                subject.runs(&mut self.connect(subject, work)?, work, op, self.options.run_time())
            };
            let (ours, in_ram) = (median(ours)?, median(in_ram)?);
            let what = format!("median {}, {what}", ours.op);
            let figure = Figure::new(what, Nanoseconds, ours.p50_ns as f64);
            figures.push(figure.against("a disk in RAM", in_ram.p50_ns as f64));
        }
        Ok(figures)
    }
}

fn cache_of(subject: &Subject) -> Result<CacheStatus> {
    subject.daemon()?.disk()?.cache.context("the daemon reports no cache")
}

fn memory_of(subject: &Subject) -> Result<f64> {
    Ok(subject.daemon()?.status()?.devices.iter().map(|it| it.used_bytes as f64).sum())
}

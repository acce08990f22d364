//! `bench --sharing`: how well a full disk gives way to other programs, and what that costs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nvml_wrapper::Nvml;

use super::checked_load::CheckedLoad;
use super::compute_job::{self, CudaContext};
use super::load::Buffers;
use super::plan::{Options, full_load};
use super::report::Unit::{Bytes, BytesPerSecond, Nanoseconds, PerSecond, Share, Watts};
use super::report::{BenchReport, Figure, label_with_row};
use super::subject::Subject;
use crate::api::status::DeviceStatus;
use crate::api::{self, Request};
use crate::cli::client::wait_until;
use crate::cli::harness::PrivateDaemon;
use crate::device::Op;
use crate::sharing::CardStatus;
use crate::text::size::{GIB, MIB, Size};

/// In the order in which they run. `power` is first, since the others warm the card up.
const ROWS: [&str; 7] = ["power", "boost", "watching", "moving", "hot-set", "withheld", "yield"];
const NEED_NVIDIA: [&str; 4] = ["power", "boost", "withheld", "yield"];
/// The other program allocates this much at a time, and 2 GiB in a second.
const STEP: u64 = 64 * MIB;
const STEP_TIME: Duration = Duration::from_micros(31_250);
/// It takes at once what lies further than this from the disk, which only saves time.
const RUN_UP: u64 = 8 * GIB;
const PATIENCE: Duration = Duration::from_secs(30);
const UNWATCHED: &str = "--keep-free=0";

pub fn measure(options: &Options) -> Result<BenchReport> {
    options.check_rows(&ROWS)?;
    // A daemon looks for the device. Had this process loaded Vulkan, NVIDIA's driver would list it
    // as a graphics program, and it could no longer play a compute program.
    let probe = Subject::start(options, Some(Size(4 * MIB)), &[])?;
    let device = probe.daemon()?.status()?.devices.pop().context("the daemon has no device")?;
    drop(probe);
    let size = options.size_or((8 * GIB).min(device.total_bytes / 2));
    let subject = format!("{} ({})", device.device, device.name);
    let guest_memory = options.guest_memory()?;
    let cuda_index = compute_job::cuda_index(device.pci.as_deref());
    let bench = Bench { options, device, size, guest_memory, cuda_index };
    let mut report =
        BenchReport { subject, size, guest_memory: guest_memory as u64, ..BenchReport::default() };
    for row in ROWS.into_iter().filter(|row| options.wants(row)) {
        if NEED_NVIDIA.contains(&row) && cuda_index.is_none() {
            report.left_out.push(options.leave_out(row, "it needs a --device that CUDA can use")?);
            continue;
        }
        let figures = match row {
            "power" => bench.power(),
            "boost" => bench.boost(),
            "watching" => bench.watching(),
            "moving" => bench.moving(),
            "hot-set" => bench.hot_set(),
            "withheld" => bench.withheld(),
            _ => bench.yielding(),
        };
        report.sharing.extend(label_with_row(row, figures)?);
    }
    Ok(report)
}

struct Bench<'a> {
    options: &'a Options,
    device: DeviceStatus,
    size: u64,
    guest_memory: usize,
    cuda_index: Option<usize>,
}

fn set_limit(daemon: &PrivateDaemon, bytes: u64) -> Result<CardStatus> {
    let vram_limit = Some(Size(bytes));
    let request = Request::LimitCards { keep_free: None, vram_limit, yield_to_compute: None };
    let mut cards: Vec<CardStatus> = api::call(&daemon.control, &request)?;
    let card = cards.pop().context("the disk is on no GPU")?;
    ensure!(card.held_bytes <= bytes, "{card}: {}", card.why_stuck.as_deref().unwrap_or_default());
    Ok(card)
}

/// The bytes that all devices have moved so far, and the part of that on GPUs.
fn traffic(daemon: &PrivateDaemon) -> Result<(u64, u64)> {
    let (mut all, mut on_gpus) = (0, 0);
    for device in daemon.status()?.devices {
        let bytes = device.pinned_bytes + device.staged_bytes + device.cpu_bytes;
        all += bytes;
        on_gpus += if device.device.is_gpu() { bytes } else { 0 };
    }
    Ok((all, on_gpus))
}

fn wait_figure(longest: Duration) -> Figure {
    Figure::new("the longest wait of a request", Nanoseconds, longest.as_nanos() as f64)
}

impl Bench<'_> {
    fn start(&self, flags: &[&str]) -> Result<Subject> {
        Subject::start(self.options, Some(Size(self.size)), flags)
    }

    fn start_full(&self, flags: &[&str]) -> Result<(Subject, CheckedLoad)> {
        let subject = self.start(flags)?;
        let load = CheckedLoad::start(&subject.daemon()?.socket)?;
        Ok((subject, load))
    }

    /// The time of `count` runs, which by default take 300 ms each.
    fn runs(&self, count: u32) -> Duration {
        self.options.run_time() * count
    }

    fn context(&self) -> Result<CudaContext> {
        CudaContext::new(self.cuda_index.context("CUDA no longer lists the card")?)
    }

    fn power(&self) -> Result<Vec<Figure>> {
        let nvml = Nvml::init()?;
        let card = nvml.device_by_pci_bus_id(self.device.pci.clone().unwrap_or_default())?;
        let watts_at_rest = || {
            sleep(self.runs(30));
            let sample = |_| card.power_usage().inspect(|_| sleep(self.runs(1)));
            anyhow::Ok(f64::from((0..10).map(sample).sum::<Result<u32, _>>()?) / 10e3)
        };
        let without = watts_at_rest()?;
        let (_subject, _load) = self.start_full(&[])?;
        let figure = Figure::new("the card, with an idle disk", Watts, watts_at_rest()?);
        Ok(vec![figure.against("with no disk", without)])
    }

    /// Random reads a second under full load.
    fn peak_rate(&self, subject: &Subject) -> Result<f64> {
        let mut buffers = Buffers::new(self.guest_memory)?;
        buffers.fill(self.guest_memory);
        subject.fill(&buffers)?;
        let mut client = subject.connect(full_load(), &buffers, self.guest_memory)?;
        client.run(full_load(), Op::Read, self.options.settle_time(false))?;
        Ok(subject.runs(&mut client, full_load(), Op::Read, self.runs(2))?.requests_per_second)
    }

    fn boost(&self) -> Result<Vec<Figure>> {
        let flags = self.options.daemon_flags(Some(Size(self.size)), &[]);
        let boosted =
            self.peak_rate(&Subject::start_with(&flags, &[("CUDA_DISABLE_PERF_BOOST", "0")])?)?;
        let figure = Figure::new("4 KiB reads", PerSecond, self.peak_rate(&self.start(&[])?)?);
        Ok(vec![figure.against("at the top clock", boosted)])
    }

    fn watching(&self) -> Result<Vec<Figure>> {
        let costs = |flags: &[&str]| {
            let subject = self.start(flags)?;
            sleep(self.runs(5));
            let began = Instant::now();
            let ((), used) = subject.cpu_ns_during(|| sleep(self.runs(20)));
            let used = used.context("the daemon's CPU time is hidden")? as f64;
            anyhow::Ok((used / began.elapsed().as_nanos() as f64, self.peak_rate(&subject)?))
        };
        let ((idle_unwatched, rate_unwatched), (idle, rate)) = (costs(&[UNWATCHED])?, costs(&[])?);
        let rate = Figure::new("4 KiB reads", PerSecond, rate);
        let idle = Figure::new("a core, by the idle daemon", Share, idle);
        Ok(vec![rate.against(UNWATCHED, rate_unwatched), idle.against(UNWATCHED, idle_unwatched)])
    }

    fn moving(&self) -> Result<Vec<Figure>> {
        let (subject, mut load) = self.start_full(&[])?;
        let (daemon, all) = (subject.daemon()?, 0..load.pages());
        let ((), at_rest) = load.during(all.clone(), true, || {
            sleep(self.runs(5));
            Ok(())
        })?;
        // A little stays, since leaving the card altogether also replaces the serving process.
        let move_off = || {
            let began = Instant::now();
            let card = set_limit(daemon, (self.size / 16).max(4 * MIB))?;
            Ok(card.parked_bytes as f64 / began.elapsed().as_secs_f64())
        };
        let (rate, longest) = load.during(all, true, move_off)?;
        Ok(vec![
            Figure::new("moved off the card and freed", BytesPerSecond, rate),
            wait_figure(longest).against("with no move", at_rest.as_nanos() as f64),
        ])
    }

    fn hot_set(&self) -> Result<Vec<Figure>> {
        let (subject, mut load) = self.start_full(&[])?;
        let (daemon, pages) = (subject.daemon()?, load.pages());
        // The second half is in use as the limit falls, so the first half leaves.
        let lower_the_limit = || {
            sleep(self.runs(10));
            set_limit(daemon, self.size / 2)
        };
        load.during(pages / 2..pages, false, lower_the_limit)?;
        let share_on_card = |time| {
            let (all_before, on_gpus_before) = traffic(daemon)?;
            sleep(time);
            let (all, on_gpus) = traffic(daemon)?;
            let on_gpus = on_gpus.saturating_sub(on_gpus_before);
            anyhow::Ok(on_gpus as f64 / all.saturating_sub(all_before) as f64)
        };
        let first_and_last = || {
            let first = share_on_card(self.runs(1))?;
            sleep(self.runs(96));
            Ok((first, share_on_card(self.runs(3))?))
        };
        let ((first, last), _) = load.during(0..pages / 4, false, first_and_last)?;
        let what = format!("served from the card after {:.0?}", self.runs(100));
        Ok(vec![Figure::new(what, Share, last).against("at first", first)])
    }

    fn withheld(&self) -> Result<Vec<Figure>> {
        let alone = self.context()?;
        let most = std::iter::repeat(STEP).take_while(|&len| alone.allocate(len)).sum::<u64>();
        drop(alone);
        let (_subject, mut load) = self.start_full(&[])?;
        let grow = || {
            let program = self.context()?;
            let mut taken = most.saturating_sub(self.size + RUN_UP) / STEP * STEP;
            ensure!(taken == 0 || program.allocate(taken), "the card has less room than before");
            let mut next = Instant::now();
            while program.allocate(STEP) {
                taken += STEP;
                next += STEP_TIME;
                sleep(next.saturating_duration_since(Instant::now()));
            }
            Ok(most.saturating_sub(taken))
        };
        let (withheld, longest) = load.during(0..load.pages(), true, grow)?;
        let figure = Figure::new("from a program that grows", Bytes, withheld as f64);
        Ok(vec![figure.against("the disk", self.size as f64), wait_figure(longest)])
    }

    fn yielding(&self) -> Result<Vec<Figure>> {
        let (subject, mut load) = self.start_full(&["--yield-to-compute"])?;
        let daemon = subject.daemon()?;
        let arrive = || {
            let program = self.context()?;
            let (began, at_first) = (Instant::now(), program.free_memory()?);
            let has_left =
                || daemon.status().is_ok_and(|it| it.cards.iter().all(|card| card.has_left));
            ensure!(wait_until(PATIENCE, has_left), "the daemon did not leave the card");
            let took_ns = began.elapsed().as_nanos() as f64;
            sleep(self.runs(5));
            Ok((took_ns, program.free_memory()?.saturating_sub(at_first)))
        };
        let ((took_ns, missed), longest) = load.during(0..load.pages(), true, arrive)?;
        let took = Figure::new("from a program's context to a free card", Nanoseconds, took_ns);
        let missed = Figure::new("missed by a program that looks at once", Bytes, missed as f64);
        Ok(vec![took, missed.against("the disk", self.size as f64), wait_figure(longest)])
    }
}

//! `selftest`: proves a card by checking data through the socket of a real, confined daemon.
//!
//! Each of the [`CHECKS`] has a daemon of its own, with `guest` as the front end. So no check
//! inherits another's damage, and a report shows exactly which things a card gets wrong.

mod guest;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::Serialize;

use self::Outcome::{Failed, Passed, Skipped};
use self::guest::{FakeGuest, IoError, MEMORY, QUEUES};
use super::client::wait_until;
use super::harness::{self, PrivateDaemon};
use super::output::{say, size};
use crate::api::status::{CodecStatus, DeviceStatus, DiskPart, Status};
use crate::api::{self, Moved, Request};
use crate::device::{Class, Info, Spec, catalog};
use crate::transfer::{CopyMethod, CopyMethodState as State};

/// Small enough for a card that is nearly full, and large enough to be several allocations.
const DISK_SIZE: u64 = 4 * MEMORY as u64;
/// Rounds of mixed requests. Each moves about 2 MiB.
const ROUNDS: usize = 150;
const COMPRESSED_ROUNDS: usize = 20;
const PUNCHES: usize = 3;
const KILLS: u64 = 2;
/// How long the daemon may take to pin busy memory, to compress, or to replace a killed process.
const TIMEOUT: Duration = Duration::from_secs(30);
const LOG_LINES: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// What to test, as for serving; repeat it for several [default: every card that auto takes]
    #[arg(long, value_name = "SPEC")]
    device: Vec<Spec>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    version: &'static str,
    kernel: String,
    /// Whether no check failed.
    passed: bool,
    devices: &'a [DeviceReport],
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct DeviceReport {
    device: Spec,
    name: String,
    pci: Option<String>,
    total_bytes: u64,
    driver: Option<String>,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
    /// The last lines that the daemon logged, if the check failed.
    log: Vec<String>,
    #[serde(skip)]
    daemon_started: bool,
}

impl Finding {
    fn verdict(&self) -> (&'static str, &str) {
        match &self.outcome {
            Passed(detail) => ("ok", detail),
            Skipped(detail) => ("skipped", detail),
            Failed(detail) => ("FAILED", detail),
        }
    }

    fn lines(&self) -> String {
        let (word, detail) = self.verdict();
        let log = self.log.iter().map(|line| format!("\n{:22}log: {line}", "")).join("");
        format!("  {word:8}{:12}{detail}{log}", self.name)
    }
}

pub fn run(options: &Options) -> Result<()> {
    harness::save_environment();
    let devices = devices(&options.device)?;
    // A check can take a while on a bad card, so text is shown line by line as it becomes known.
    let show = if options.json { drop } else { say };
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
    let release = release.as_deref().map_or("of unknown version", str::trim);
    let kernel = format!("Linux {release} on {}", std::env::consts::ARCH);
    let version = env!("CARGO_PKG_VERSION");
    show(format!("vhost-user-vram {version}, {kernel}"));
    let devices = &devices.iter().map(|device| test(device, show)).collect_vec();

    let is_failure = |check: &Finding| matches!(check.outcome, Failed(_));
    let bad = devices.iter().filter(|it| it.checks.iter().any(is_failure));
    let bad = bad.map(|it| &it.device).join(" or ");
    if options.json {
        let passed = bad.is_empty();
        say(serde_json::to_string_pretty(&Report { version, kernel, passed, devices })?);
    }
    let verdicts = devices.iter().flat_map(|it| &it.checks).counts_by(|check| check.verdict().0);
    let [passed, skipped, failed] =
        ["ok", "skipped", "FAILED"].map(|it| verdicts.get(it).unwrap_or(&0));
    show(format!("\n{passed} passed, {skipped} skipped, {failed} failed."));
    ensure!(bad.is_empty(), "do not trust data to {bad}: a check failed");
    Ok(())
}

/// The devices that `specs` mean, each once. All are looked up before any is tested.
fn devices(specs: &[Spec]) -> Result<Vec<Info>> {
    let mut devices = Vec::new();
    for spec in if specs.is_empty() { &[Spec::Auto] } else { specs } {
        devices.extend(if *spec == Spec::Auto { cards()? } else { catalog::resolve(spec)? });
    }
    Ok(devices.into_iter().unique_by(|device| device.spec().to_string()).collect())
}

/// The cards that `auto` tries first. A card that does not open is included, and fails its test.
fn cards() -> Result<Vec<Info>> {
    let selection = catalog::select(|card| Ok(card.clone()))?;
    selection.passed_over.iter().for_each(|why| log::warn!("{why}"));
    // Serving falls back to RAM, but a test that passed on RAM would vouch for no card.
    let are_cards = selection.devices.iter().all(|device| device.spec() != Spec::RAM);
    ensure!(are_cards, "there is no GPU to test: `vhost-user-vram devices` says what is missing");
    Ok(selection.devices)
}

fn test(info: &Info, show: fn(String)) -> DeviceReport {
    let mut driver = None;
    let first = run_check("start", info, None, |trial| {
        driver = trial.device_status()?.driver;
        start(trial)
    });
    let (device, name, pci) = (info.spec(), info.describe(), info.pci.clone());
    let address = pci.as_ref().map_or(String::new(), |pci| format!(" at {pci}"));
    let shown_driver = driver.as_deref().unwrap_or("unknown");
    show(format!("\n{device}: {name}; {}{address}; driver: {shown_driver}", size(info.total)));
    // A card with a faulty copy method may still serve by the others, which is worth knowing.
    let serves = first.daemon_started;
    let skipped = || Skipped("no daemon starts on this device".into());
    let others = CHECKS.into_iter().map(|(name, flag, check)| match serves {
        true => run_check(name, info, flag, check),
        false => Finding { name, outcome: skipped(), log: Vec::new(), daemon_started: false },
    });
    let checks = [first].into_iter().chain(others).inspect(|it| show(it.lines())).collect();
    DeviceReport { device, name, pci, total_bytes: info.total, driver, checks }
}

/// Runs `check` on a new daemon that has `flag` besides its device and size.
fn run_check(
    name: &'static str,
    device: &Info,
    flag: Option<&str>,
    check: impl FnOnce(&mut Trial<'_>) -> Result<Outcome>,
) -> Finding {
    let mut flags = vec![format!("--device={}", device.spec()), format!("--size={DISK_SIZE}")];
    flags.extend(["--seccomp=on"].into_iter().chain(flag).map(String::from));
    let (mut log_file, mut daemon_started) = (None, false);
    let attempt = || {
        let log = tempfile::tempfile().context("cannot make a temporary file (see TMPDIR)")?;
        let daemon = &PrivateDaemon::start(&flags, &[], log_file.insert(log).try_clone()?.into())?;
        daemon_started = true;
        let mut trial =
            Trial { device, daemon, guest: FakeGuest::connect(&daemon.socket)?, kills: 0 };
        let outcome = check(&mut trial)?;
        trial.finish().and_then(|()| daemon.stop()).map(|()| outcome)
    };
    let outcome = attempt().unwrap_or_else(|error| Failed(format!("{error:#}")));
    let log = log_file.filter(|_| matches!(outcome, Failed(_))).as_ref().map(last_lines);
    Finding { name, outcome, log: log.unwrap_or_default(), daemon_started }
}

fn last_lines(log: &File) -> Vec<String> {
    let mut tail = vec![0; 4096];
    let len = log.metadata().map_or(0, |metadata| metadata.len());
    let read = log.read_at(&mut tail, len.saturating_sub(4096)).unwrap_or(0);
    String::from_utf8_lossy(&tail[..read]).lines().map(String::from).tail(LOG_LINES).collect()
}

/// A check that fails returns an error.
type Check = fn(&mut Trial<'_>) -> Result<Outcome>;

/// The checks that follow [`start`], each with its name and with the flag that its daemon needs.
const CHECKS: [(&str, Option<&str>, Check); 9] = [
    ("mixed-io", None, mixed_io),
    ("kernel", Some("--engine=kernel"), |it| mixed_io_by(it, CopyMethod::Kernel)),
    ("copy-engine", Some("--engine=copy"), |it| mixed_io_by(it, CopyMethod::CopyEngine)),
    ("staged", Some("--pin=never"), |it| mixed_io_by(it, CopyMethod::Staged)),
    ("holes", None, holes),
    ("kill", None, kill),
    ("move", None, move_to_ram_and_back),
    ("compress", Some("--compress"), compress),
    ("in-vram", None, in_vram),
];

/// How a check ended, with what it saw or the reason.
#[derive(Serialize)]
#[serde(tag = "outcome", content = "detail", rename_all = "kebab-case")]
enum Outcome {
    Passed(String),
    /// The check cannot be made on this device.
    Skipped(String),
    Failed(String),
}

/// What one check works with: a fresh daemon, and a guest connected to it.
struct Trial<'a> {
    device: &'a Info,
    daemon: &'a PrivateDaemon,
    guest: FakeGuest,
    /// How often the check has killed the serving process. Any other restart is a failure.
    kills: u64,
}

impl Trial<'_> {
    /// The daemon hides a crash from its guest, so a check that passed may still have caused one.
    fn finish(self) -> Result<()> {
        let Status { history, devices, .. } = self.daemon.status()?;
        let why = history.last_restart.unwrap_or_default();
        ensure!(history.restarts == self.kills, "the serving process had to be replaced: {why}");
        let failure = devices.into_iter().find_map(|it| Some((it.device, it.failure?)));
        failure.map_or(Ok(()), |(device, why)| bail!("{device} has failed: {why}"))
    }

    /// What `status` says about the device under test.
    fn device_status(&self) -> Result<DeviceStatus> {
        let mut devices = self.daemon.status()?.devices.into_iter();
        devices.find(|it| it.device == self.device.spec()).context("the device is not open")
    }

    /// The disk's part on its device. There must be only one.
    fn part(&self) -> Result<DiskPart> {
        let [only] = self.daemon.disk()?.homes.try_into().map_err(|all: Vec<_>| {
            anyhow!("the disk is on {} devices, and should be on one", all.len())
        })?;
        Ok(only)
    }

    /// Why the daemon does not move data by `method`, if it does not.
    fn why_unused(&self, method: CopyMethod) -> Result<Option<String>> {
        let methods = self.device_status()?.methods;
        let Some(status) = methods.into_iter().find(|it| it.method == method) else {
            return Ok(Some(format!("this device has no {method} path")));
        };
        let why = status.why.unwrap_or_default();
        Ok((!status.used).then(|| format!("the {method} path is not used: {why}")))
    }

    /// Keeps the guest busy for as long as `action` takes on another thread.
    fn under_load<T: Send>(&mut self, action: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| {
            let thread = scope.spawn(action);
            while !thread.is_finished() {
                self.guest.mixed_round()?;
            }
            thread.join().ok().context("a thread of the test failed")?
        })
    }
}

/// Each copy method has passed the daemon's own test, and a new disk has no old data of the card's.
fn start(trial: &mut Trial<'_>) -> Result<Outcome> {
    let (mut proved, mut unused) = (Vec::new(), String::new());
    for status in trial.device_status()?.methods {
        let (method, why) = (status.method, status.why.unwrap_or_default());
        match status.state {
            State::Proved => proved.push(method.to_string()),
            State::Unavailable => unused += &format!("; {method} is unavailable ({why})"),
            State::Failed => bail!("the {method} path failed its proof, so it is not used: {why}"),
            State::Unproved => bail!("the proof of {method} could not run: {why}"),
        }
    }
    trial.guest.check_disk().context("a new disk is not blank")?;
    let methods = match proved.as_slice() {
        [] => "the CPU does all the copying".into(),
        proved => format!("proved: {}", proved.join(", ")),
    };
    Ok(Passed(format!("a new disk is blank; {methods}{unused}")))
}

fn mixed_io(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.fill_disk()?;
    (0..ROUNDS).try_for_each(|_| trial.guest.mixed_round())?;
    trial.guest.check_disk()?;
    let DeviceStatus { pinned_bytes, staged_bytes, cpu_bytes, .. } = trial.device_status()?;
    let [direct, staged, cpu] = [pinned_bytes, staged_bytes, cpu_bytes].map(size);
    let requests = format!("{} requests on {QUEUES} queues", trial.guest.requests);
    Ok(Passed(format!("{requests}: {direct} direct, {staged} staged, {cpu} by the CPU")))
}

/// The same load, on a daemon whose flags ask for `method`.
fn mixed_io_by(trial: &mut Trial<'_>, method: CopyMethod) -> Result<Outcome> {
    trial.why_unused(method)?.map_or_else(|| mixed_io(trial), |why| Ok(Skipped(why)))
}

/// A balloon takes away pages that the device has pinned, and the device must not go on using them.
fn holes(trial: &mut Trial<'_>) -> Result<Outcome> {
    if let Some(why) = trial.why_unused(CopyMethod::Pinned)? {
        return Ok(Skipped(why));
    }
    trial.guest.fill_disk()?;
    for _ in 0..PUNCHES {
        // A punch proves something only if it hits pins, so the load runs until they carry data.
        let (began, before) = (Instant::now(), trial.device_status()?.pinned_bytes);
        while trial.device_status()?.pinned_bytes < before + DISK_SIZE / 4 {
            if began.elapsed() > TIMEOUT {
                bail!("busy guest memory was not pinned in {TIMEOUT:?}: {}", trial.part()?.pin);
            }
            trial.guest.mixed_round()?;
        }
        trial.guest.replace_memory()?;
        trial.guest.mixed_round()?;
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("pinned guest memory was taken away {PUNCHES} times, as by a balloon")))
}

/// The guest cannot reconnect, so it must see nothing of a crash but a pause.
fn kill(trial: &mut Trial<'_>) -> Result<Outcome> {
    let daemon = trial.daemon;
    let kill_and_wait = || {
        let killed = daemon.kill_serving_process()?;
        let is_replaced = wait_until(TIMEOUT, || daemon.status().is_ok_and(|it| it.pid != killed));
        ensure!(is_replaced, "no new serving process came in {TIMEOUT:?}");
        Ok(())
    };
    trial.guest.fill_disk()?;
    if !trial.part()?.survives_crash {
        trial.kills += 1;
        kill_and_wait()?;
        let why = "this driver cannot keep memory through a crash; the lost data gave I/O errors";
        return match trial.guest.check_disk() {
            Err(error) if error.is::<IoError>() => Ok(Skipped(why.into())),
            Err(error) => Err(error),
            Ok(()) => bail!("the daemon said that a crash loses the data, and yet it was served"),
        };
    }
    for _ in 0..KILLS {
        trial.kills += 1;
        trial.under_load(kill_and_wait)?;
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("the serving process was killed {KILLS} times under load; nothing was lost")))
}

fn move_to_ram_and_back(trial: &mut Trial<'_>) -> Result<Outcome> {
    let (device, control) = (trial.device.spec(), &trial.daemon.control);
    if device == Spec::RAM {
        return Ok(Skipped("the disk is in RAM already".into()));
    }
    trial.guest.fill_disk()?;
    for (from, to) in [(device.clone(), Spec::RAM), (Spec::RAM, device)] {
        let request = Request::Move { disk: None, from, to: to.clone() };
        trial.under_load(|| api::call::<Moved>(control, &request))?;
        let found = trial.part()?.device;
        ensure!(found == to, "after a move to {to} the disk is on {found}");
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("{} went to RAM and back under load", size(DISK_SIZE))))
}

/// Pages of every shape are compressed, and decompressed both under load and alone.
fn compress(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.writes_compressible = true;
    trial.guest.fill_disk()?;
    (0..COMPRESSED_ROUNDS).try_for_each(|_| trial.guest.mixed_round())?;
    trial.guest.fill_disk()?;
    let began = Instant::now();
    loop {
        let now = trial.daemon.disk()?.compression.context("the disk is not compressed")?;
        if now.waiting_bytes == 0 && now.memory_bytes < now.stored_bytes {
            break;
        }
        let [stored, memory] = [now.stored_bytes, now.memory_bytes].map(size);
        ensure!(began.elapsed() < TIMEOUT, "after {TIMEOUT:?}, {stored} still take {memory}");
        std::thread::sleep(Duration::from_millis(50));
    }
    trial.guest.check_disk()?;
    let by = match trial.device_status()?.codec {
        None => "the CPU",
        Some(CodecStatus { why_unused: None }) => "the GPU",
        Some(CodecStatus { why_unused: Some(why) }) => bail!("the GPU cannot compress: {why}"),
    };
    Ok(Passed(format!("{} of pages of every shape were compressed by {by}", size(DISK_SIZE))))
}

fn in_vram(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.fill_disk()?;
    // Some drivers leave busy memory out of their count, so it is read with the disk idle.
    let (status, class) = (trial.device_status()?, trial.device.class);
    let Some(bytes) = status.resident_bytes.filter(|_| class != Class::Integrated) else {
        return Ok(Skipped(match class {
            Class::Discrete => "this driver does not tell where it keeps memory".into(),
            _ => "this device's memory is host RAM".into(),
        }));
    };
    let [resident, used] = [bytes, status.used_bytes].map(size);
    ensure!(
        bytes >= status.used_bytes,
        "only {resident} of a disk of {used} is in the card's memory, and the rest is in host RAM: \
         close what else uses the card"
    );
    Ok(Passed(format!("the driver counts {resident} in VRAM, for a disk of {used}")))
}

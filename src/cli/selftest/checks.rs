//! The checks. Each returns an error if it fails.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::Outcome::{Passed, Skipped};
use super::guest::{Guest, IoError, MEMORY, QUEUES};
use crate::api::status::{CodecStatus, DeviceStatus, Home};
use crate::api::{self, Moved, Request};
use crate::cli::client::wait_until;
use crate::cli::output::size;
use crate::cli::private_daemon::PrivateDaemon;
use crate::device::{Class, Info, Spec};
use crate::transfer::{CopyMethod, CopyMethodState};

/// Small enough for a card that is nearly full, and large enough to be several allocations.
pub const DISK_SIZE: u64 = 4 * MEMORY as u64;
/// Rounds of mixed requests. Each moves about 2 MiB.
const ROUNDS: usize = 150;
const COMPRESSED_ROUNDS: usize = 20;
const PUNCHES: usize = 3;
const KILLS: u64 = 2;
/// How long the daemon may take to pin busy memory, to compress, or to replace a killed process.
const TIMEOUT: Duration = Duration::from_secs(30);

type Check = fn(&mut Trial<'_>) -> Result<Outcome>;

/// The checks that follow [`start`], each with its name and with the flag that its daemon needs.
pub const CHECKS: [(&str, Option<&str>, Check); 9] = [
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
#[derive(serde::Serialize)]
#[serde(tag = "outcome", content = "detail", rename_all = "kebab-case")]
pub enum Outcome {
    Passed(String),
    /// The check cannot be made on this device.
    Skipped(String),
    Failed(String),
}

/// What one check works with: a fresh daemon, and a guest connected to it.
pub struct Trial<'a> {
    device: &'a Info,
    daemon: &'a PrivateDaemon,
    guest: Guest,
    /// How often the check has killed the serving process. Any other restart is a failure.
    kills: u64,
}

impl Trial<'_> {
    pub fn run(
        device: &Info,
        daemon: &PrivateDaemon,
        check: impl FnOnce(&mut Trial<'_>) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let mut trial = Trial { device, daemon, guest: Guest::connect(&daemon.socket)?, kills: 0 };
        let outcome = check(&mut trial)?;
        // The daemon hides a crash from its guest, so a check that passed may have caused one.
        let status = daemon.status()?;
        let why = status.history.last_restart.unwrap_or_default();
        let is_expected = status.history.restarts == trial.kills;
        ensure!(is_expected, "the serving process had to be replaced: {why}");
        match status.devices.into_iter().find_map(|it| Some((it.device, it.failure?))) {
            Some((device, why)) => bail!("{device} has failed: {why}"),
            None => Ok(outcome),
        }
    }

    /// What `status` says about the device under test.
    pub fn device_status(&self) -> Result<DeviceStatus> {
        let mut devices = self.daemon.status()?.devices.into_iter();
        devices.find(|it| it.device == self.device.spec()).context("the device is not open")
    }

    /// Where the disk is, which must be one device.
    fn placement(&self) -> Result<Home> {
        let [only] = self.daemon.disk()?.homes.try_into().map_err(|all: Vec<_>| {
            anyhow!("the disk is on {} devices, and should be on one", all.len())
        })?;
        Ok(only)
    }

    /// Why the daemon does not move data by `method`, if it does not.
    fn why_unused(&self, method: CopyMethod) -> Result<Option<String>> {
        let Some(status) = self.device_status()?.ways.into_iter().find(|it| it.way == method)
        else {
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

/// The daemon has proved each copy method, and a new disk holds none of the card's past.
pub fn start(trial: &mut Trial<'_>) -> Result<Outcome> {
    let (mut proved, mut unused) = (Vec::new(), String::new());
    for status in trial.device_status()?.ways {
        let (method, why) = (status.way, status.why.unwrap_or_default());
        match status.state {
            CopyMethodState::Proved => proved.push(method.to_string()),
            CopyMethodState::Unavailable => unused += &format!("; {method} is unavailable ({why})"),
            CopyMethodState::Failed => {
                bail!("the {method} path failed its proof, so it is not used: {why}")
            }
            CopyMethodState::Unproved => bail!("the proof of {method} could not run: {why}"),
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
                let why = trial.placement()?.pin;
                bail!("busy guest memory was not pinned in {TIMEOUT:?}: {why}");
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
    if !trial.placement()?.survives_crash {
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
        let found = trial.placement()?.device;
        ensure!(found == to, "after a move to {to} the disk is on {found}");
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("{} went to RAM and back under load", size(DISK_SIZE))))
}

/// Pages of every shape are compressed, and decompressed both under load and alone.
fn compress(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.writes_compressible_data = true;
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

//! The checks. Each returns an error if it fails.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};

use super::guest::{IoError, QUEUES};
use super::report::Outcome::{self, Passed, Skipped};
use super::trial::{DISK_SIZE, Trial};
use crate::api::Request;
use crate::api::status::CodecStatus;
use crate::cli::private_daemon::PrivateDaemon;
use crate::device::{Class, Spec};
use crate::text::size::Size;
use crate::transfer::{CopyMethod, CopyMethodState};

/// Rounds of mixed requests. Each moves about 2 MiB.
const ROUNDS: usize = 150;
const COMPRESSED_ROUNDS: usize = 20;
const PUNCHES: usize = 3;
const KILLS: u64 = 2;
/// How long the daemon may take to pin busy memory, or to replace a killed process.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Check {
    pub name: &'static str,
    /// What its daemon is started with.
    pub flags: &'static [&'static str],
    pub run: fn(&mut Trial<'_>) -> Result<Outcome>,
}

/// The checks that follow [`opens`].
pub const CHECKS: [Check; 9] = [
    Check { name: "mixed-io", flags: &[], run: mixed_io },
    Check { name: "kernel", flags: &["--engine=kernel"], run: |it| engine(it, CopyMethod::Kernel) },
    Check {
        name: "copy-engine",
        flags: &["--engine=copy"],
        run: |it| engine(it, CopyMethod::CopyEngine),
    },
    Check { name: "staged", flags: &["--pin=never"], run: |it| engine(it, CopyMethod::Staged) },
    Check { name: "holes", flags: &[], run: holes },
    Check { name: "kill", flags: &[], run: kill },
    Check { name: "move", flags: &[], run: move_to_ram_and_back },
    Check { name: "compress", flags: &["--compress"], run: compress },
    Check { name: "in-vram", flags: &[], run: in_vram },
];

/// The daemon has proved each way of moving data, and a new disk holds none of the card's past.
pub fn opens(trial: &mut Trial<'_>) -> Result<Outcome> {
    let mut proved = Vec::new();
    let mut unused = String::new();
    for way in trial.device_status()?.ways {
        let why = way.why.unwrap_or_default();
        match way.state {
            CopyMethodState::Proved => proved.push(way.way.to_string()),
            CopyMethodState::Unavailable => {
                unused += &format!("; {} is unavailable ({why})", way.way)
            }
            CopyMethodState::Failed => {
                bail!("the {} path failed its proof, so it is not used: {why}", way.way)
            }
            CopyMethodState::Unproved => bail!("the proof of {} could not run: {why}", way.way),
        }
    }
    trial.guest.check_disk().context("a new disk is not blank")?;
    let ways = if proved.is_empty() {
        "the CPU does all the copying".into()
    } else {
        format!("proved: {}", proved.join(", "))
    };
    Ok(Passed(format!("a new disk is blank; {ways}{unused}")))
}

/// Why the daemon does not move data in this way, if it does not.
fn why_unused(trial: &Trial<'_>, way: CopyMethod) -> Result<Option<String>> {
    let ways = trial.device_status()?.ways;
    Ok(match ways.into_iter().find(|it| it.way == way) {
        None => Some(format!("this device has no {way} path")),
        Some(status) if status.used => None,
        Some(status) => {
            Some(format!("the {way} path is not used: {}", status.why.unwrap_or_default()))
        }
    })
}

fn mixed_io(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.fill_disk()?;
    for _ in 0..ROUNDS {
        trial.guest.mixed_round()?;
    }
    trial.guest.check_disk()?;
    let traffic = trial.device_status()?;
    Ok(Passed(format!(
        "{} requests on {QUEUES} queues: {} direct, {} staged, {} by the CPU",
        trial.guest.requests(),
        Size(traffic.pinned_bytes),
        Size(traffic.staged_bytes),
        Size(traffic.cpu_bytes)
    )))
}

/// The same load, on a daemon whose flags ask for `way`.
fn engine(trial: &mut Trial<'_>, way: CopyMethod) -> Result<Outcome> {
    match why_unused(trial, way)? {
        Some(why) => Ok(Skipped(why)),
        None => mixed_io(trial),
    }
}

/// A balloon takes away pages that the device has pinned, and the device must not go on using them.
fn holes(trial: &mut Trial<'_>) -> Result<Outcome> {
    if let Some(why) = why_unused(trial, CopyMethod::Pinned)? {
        return Ok(Skipped(why));
    }
    trial.guest.fill_disk()?;
    for _ in 0..PUNCHES {
        // A punch proves something only if it hits pins, so the load runs until they carry data.
        let before = trial.device_status()?.pinned_bytes;
        let began = Instant::now();
        while trial.device_status()?.pinned_bytes < before + DISK_SIZE as u64 / 4 {
            if began.elapsed() > PATIENCE {
                bail!("busy guest memory was not pinned in {PATIENCE:?}: {}", trial.home()?.pin);
            }
            trial.guest.mixed_round()?;
        }
        trial.guest.punch_holes()?;
        trial.guest.mixed_round()?;
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("pinned guest memory was taken away {PUNCHES} times, as by a balloon")))
}

/// The guest cannot reconnect, so it must see nothing of a crash but a pause.
fn kill(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.fill_disk()?;
    if !trial.home()?.survives_crash {
        trial.kills += 1;
        kill_serving_process(trial.daemon)?;
        return match trial.guest.check_disk() {
            Err(error) if error.is::<IoError>() => Ok(Skipped(
                "this driver cannot keep memory through a crash; the lost data gave I/O errors"
                    .into(),
            )),
            Err(error) => Err(error),
            Ok(()) => bail!("the daemon said that a crash loses the data, and yet it was served"),
        };
    }
    for _ in 0..KILLS {
        trial.kills += 1;
        trial.under_load(kill_serving_process)?;
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("the serving process was killed {KILLS} times under load; nothing was lost")))
}

/// Kills it, and waits until another serves.
fn kill_serving_process(daemon: &PrivateDaemon) -> Result<()> {
    let old = daemon.status()?.pid;
    let pid = Pid::from_raw(old as i32).context("the daemon names no serving process")?;
    rustix::process::kill_process(pid, Signal::KILL)?;
    let began = Instant::now();
    while !daemon.status().is_ok_and(|status| status.pid != old) {
        ensure!(began.elapsed() < PATIENCE, "no new serving process came in {PATIENCE:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn move_to_ram_and_back(trial: &mut Trial<'_>) -> Result<Outcome> {
    let device = trial.device.spec();
    if device == Spec::RAM {
        return Ok(Skipped("the disk is in RAM already".into()));
    }
    trial.guest.fill_disk()?;
    for (from, to) in [(device.clone(), Spec::RAM), (Spec::RAM, device)] {
        let request = Request::Move { disk: None, from, to: to.clone() };
        trial.under_load(|daemon| daemon.ask(&request).map(drop))?;
        let home = trial.home()?.device;
        ensure!(home == to, "after a move to {to} the disk is on {home}");
        trial.guest.check_disk()?;
    }
    Ok(Passed(format!("{} went to RAM and back under load", Size(DISK_SIZE as u64))))
}

/// Pages of every shape are packed, and unpacked both under load and alone.
fn compress(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.writes_packable_data = true;
    trial.guest.fill_disk()?;
    for _ in 0..COMPRESSED_ROUNDS {
        trial.guest.mixed_round()?;
    }
    trial.guest.fill_disk()?;
    let began = Instant::now();
    loop {
        let disk = trial.daemon.status()?.disks.pop().context("the daemon has no disk")?;
        let now = disk.compression.context("the disk is not compressed")?;
        if now.waiting_bytes == 0 && now.memory_bytes < now.stored_bytes {
            break;
        }
        ensure!(
            began.elapsed() < PATIENCE,
            "after {PATIENCE:?}, {} still take {}",
            Size(now.stored_bytes),
            Size(now.memory_bytes)
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    trial.guest.check_disk()?;
    let by = match trial.device_status()?.codec {
        None => "the CPU",
        Some(CodecStatus { why_unused: None }) => "the GPU",
        Some(CodecStatus { why_unused: Some(why) }) => bail!("the GPU cannot compress: {why}"),
    };
    Ok(Passed(format!("{} of pages of every shape were packed by {by}", Size(DISK_SIZE as u64))))
}

fn in_vram(trial: &mut Trial<'_>) -> Result<Outcome> {
    trial.guest.fill_disk()?;
    let class = trial.device.class;
    // Some drivers leave busy memory out of their count, so it is read with the disk idle.
    let status = trial.device_status()?;
    let used = Size(status.used_bytes);
    match status.resident_bytes {
        Some(resident) if class != Class::Integrated => {
            ensure!(
                resident >= status.used_bytes,
                "only {} of a disk of {used} is in the card's memory, and the rest is in host RAM: \
                 close what else uses the card",
                Size(resident)
            );
            Ok(Passed(format!(
                "the driver counts {} in VRAM, for a disk of {used}",
                Size(resident)
            )))
        }
        _ if class != Class::Discrete => Ok(Skipped("this device's memory is host RAM".into())),
        _ => Ok(Skipped("this driver does not tell where it keeps memory".into())),
    }
}

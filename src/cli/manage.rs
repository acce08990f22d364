//! The subcommands that show or change a running daemon and its disks.

use std::fs::File;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::client::{Daemon, Target, wait_until};
use super::output::say;
use super::render;
use crate::api::link::Manner;
use crate::api::status::DiskStatus;
use crate::api::{self, ErrorCode, HandOverAction, HandedOver, Reloaded, Request};
use crate::config::DiskConfig;
use crate::disk::Process;
use crate::export::vhost::Client;
use crate::server::{OpenedImage, Replacement, is_foreign_qcow2};
use crate::sharing::CardStatus;
use crate::sys::file::is_claimed;
use crate::sys::process::open_without_reading;
use crate::sys::systemd::Manager;
use crate::text::amount::Amount;
use crate::text::quote::{abridged, quoted, shown};
use crate::text::size::Size;
use crate::upgrade;

/// How long a daemon whose disks are wiped may take to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Front ends that reconnect try at least every few seconds.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct View {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl View {
    pub fn names_a_disk(&self) -> bool {
        self.target.disk().is_some()
    }

    /// The reply stays untyped at first, so that `--json` has even fields that this release lacks.
    pub fn show<T: DeserializeOwned>(self, ask: Request, text: fn(T) -> String) -> Result<String> {
        let mut reply: Value = self.target.daemon.ask(&ask)?;
        let disks = if reply.is_array() { &mut reply } else { &mut reply["disks"] };
        if let (Some(name), Some(disks)) = (&self.target.disk(), disks.as_array_mut()) {
            disks.retain(|disk| disk["name"] == name.as_str());
            ensure!(
                !disks.is_empty(),
                "there is no disk {}: `vhost-user-vram list` shows them",
                quoted(name)
            );
        }
        Ok(if self.json { format!("{reply:#}") } else { text(T::deserialize(reply)?) })
    }
}

/// Many programs take `-` for standard output, so nobody means a file by it.
pub fn check_not_standard_output(image: Option<&Path>) -> Result<()> {
    ensure!(
        image.is_none_or(|path| path.as_os_str() != "-"),
        "an image cannot go to standard output, since it is not written in order: name a file (./- \
         for one of that name)"
    );
    Ok(())
}

/// With an `owner`, the disk also ends with this process.
pub fn add(
    daemon: &Daemon,
    mut disk: Box<DiskConfig>,
    owner: Option<String>,
) -> Result<DiskStatus> {
    disk.choose_socket(Some(daemon.socket()?))?;
    check_not_standard_output(disk.save_on_exit.as_deref())?;
    disk.anchor(&std::env::current_dir()?);
    disk.validate()?;
    disk.warnings().iter().for_each(|warning| log::warn!("{warning}"));
    let open = |path: &Path| {
        OpenedImage::open(path, &disk).with_context(|| format!("cannot load {}", shown(path)))
    };
    let (mut files, mut note) = (Vec::new(), None);
    if let Some(image) = daemon.attach(disk.required_image(), open)? {
        files = [image.file].into_iter().chain(image.backing_files).collect();
        note = image.note;
    }
    let (attached, backing_files) = (!files.is_empty(), files.len().saturating_sub(1));
    let while_client_lives = owner.is_some();
    let request = Request::Add { disk, owner, attached, note, backing_files, while_client_lives };
    daemon.send(&request, &files)
}

pub fn save(target: Target, file: &Path) -> Result<String> {
    let (daemon, disk) = (&target.daemon, target.disk());
    check_not_standard_output(Some(file))?;
    let is_a_name =
        || daemon.disks().is_ok_and(|all| all.iter().any(|it| file == Path::new(&it.name)));
    if disk.is_none() && is_a_name() {
        log::warn!(
            "{} is taken as the file's name: to choose a disk, write `save NAME FILE`",
            shown(file)
        );
    }
    let path = absolute(file)?;
    ensure!(
        !is_foreign_qcow2(&path),
        "{} is a qcow2 image, and `save` writes raw ones: choose another name, or delete it first",
        shown(file)
    );
    // Only the daemon can tell whether it is this disk that has the file for --save-on-exit.
    let new_image = daemon.attach(Some(&*path).filter(|it| !is_claimed(it)), Replacement::begin)?;
    let request = Request::Save { disk, file: path, attached: new_image.is_some() };
    let saved: api::Saved = daemon.send(&request, new_image.as_slice())?;
    if let Some(image) = new_image {
        image.commit(saved.guest, saved.block_size)?;
    }
    Ok(format!("Saved {}.", shown(file)))
}

pub fn remove(target: Target, force: bool) -> Result<String> {
    let name = target.disk().context("say which disk: vhost-user-vram remove NAME")?;
    target.daemon.check_is_unambiguous(Some(&name))?;
    target.daemon.tell(&Request::Remove { disk: name.clone(), force, owner: None })?;
    Ok(format!("Removed {name}."))
}

pub fn wipe(target: Target, force: bool) -> Result<String> {
    target.daemon.check_is_unambiguous(target.disk().as_deref())?;
    target.daemon.tell(&Request::Wipe { disk: target.disk(), force }).map(|()| "Wiped.".into())
}

pub fn hand_over(target: Target, cancel: bool) -> Result<String> {
    let (daemon, disk) = (&target.daemon, target.disk());
    if !cancel {
        let announced = daemon.tell(&Request::HandOver { disk, action: HandOverAction::Announce });
        return announced.map(|()| "The disk is kept for its guest, until that is back.".into());
    }
    daemon.check_is_unambiguous(disk.as_deref())?;
    let request = Request::HandOver { disk, action: HandOverAction::Cancel };
    Ok(String::from(match daemon.ask::<HandedOver>(&request)?.was_wiped {
        true => "Wiped, since the disk has --wipe-on-disconnect and its guest has left.",
        false => "No hand-over or mirror is pending now. The disk's contents are unchanged.",
    }))
}

#[derive(clap::Args)]
pub struct Limit {
    /// Requests a second; 0 is no limit
    #[arg(long, value_name = "N")]
    max_iops: Option<u64>,
    /// Bytes a second; 0 is no limit
    #[arg(long, value_name = "SIZE")]
    max_bandwidth: Option<Size>,
    /// Raise the most memory that a thin or compressed disk may take
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Amount>,
    /// For each card: what to keep free once another program grows; 0 turns that off
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["disk", "name"])]
    keep_free: Option<Size>,
    /// For each card: the most that all disks together hold; 0 is no limit
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["disk", "name"])]
    vram_limit: Option<Size>,
    /// For each card: whether to leave it while a compute program is on it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", conflicts_with_all = ["disk", "name"])]
    yield_to_compute: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn limit(options: Limit) -> Result<String> {
    let Limit { max_iops, max_bandwidth, memory_limit, target, .. } = options;
    let Limit { keep_free, vram_limit, yield_to_compute, .. } = options;
    let is_for_cards = keep_free.or(vram_limit).is_some() || yield_to_compute.is_some();
    let is_for_disk = max_iops.is_some() || max_bandwidth.is_some() || memory_limit.is_some();
    let mut text = String::new();
    if is_for_disk || !is_for_cards {
        let request = Request::Limit { disk: target.disk(), max_iops, max_bandwidth, memory_limit };
        let limits = render::limits(target.daemon.ask(&request)?);
        let memory = match memory_limit {
            Some(Amount::Bytes(size)) => format!("The disk may take {size} of memory."),
            Some(Amount::Percent(it)) => format!("The disk may take {it}% of its devices' memory."),
            None => String::new(),
        };
        text = format!("Limits: {limits}. {memory}\n");
    }
    if is_for_cards {
        let request = Request::LimitCards { keep_free, vram_limit, yield_to_compute };
        let cards: Vec<CardStatus> = target.daemon.ask(&request)?;
        text += &format!("The settings are changed.\n{}", render::cards(&cards));
        ensure!(cards.iter().all(|card| card.why_stuck.is_none()), "{}", text.trim_end());
    }
    Ok(text)
}

pub fn resize(target: Target, size: Option<Amount>) -> Result<String> {
    let mut disk = target.disk();
    // A lone argument is the size.
    let size = size.or_else(|| disk.take()?.parse().ok());
    let size = size.context("say how large, like: vhost-user-vram resize NAME 8G")?;
    let api::Resized { disk: name, bytes } = target.daemon.ask(&Request::Resize { disk, size })?;
    Ok(format!("'{name}' has {bytes}. What the guest keeps on it has to be grown there."))
}

pub fn reload(daemon: &Daemon, config: Option<PathBuf>, dry_run: bool) -> Result<ExitCode> {
    let config = config.map(absolute).transpose()?;
    let file = daemon.attach(config.as_deref(), |path| File::open(path).context(shown(path)))?;
    let request = Request::Reload { config, attached: file.is_some(), dry_run };
    let Reloaded { applied, not_applied, failed } = daemon.send(&request, file.as_slice())?;
    let done = if dry_run { "To do" } else { "Done" };
    let mut text = String::new();
    for (label, lines) in [(done, &applied), ("Not applied", &not_applied), ("FAILED", &failed)] {
        text.extend(lines.iter().map(|line| format!("{label}: {}\n", abridged(line, 1000))));
    }
    say(if text.is_empty() { "The daemon runs as the file says." } else { &text });
    Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns once the daemon has gone, so that the next daemon can have its sockets.
pub fn stop(daemon: &Daemon, discard: bool) -> Result<String> {
    daemon.check_is_unambiguous(None)?;
    let api::Stopped { pid } = daemon.ask(&Request::Stop { discard, if_unused: false })?;
    // In another process namespace, the id is not the daemon's.
    let process = Process::with_id(pid).filter(|it| it.started.is_some());
    wait_until(EXIT_TIMEOUT, || process.is_none_or(|it| it.has_ended()));
    Ok("Stopped.".into())
}

/// The units' `ExecStop`. It tells the daemon what the signal that follows means, since systemd
/// sends the same one for a restart, a stop and the host's shutdown.
///
/// Prints `restart` if the disks are going to stay, and otherwise `stop`.
pub fn expect_stop(daemon: &Daemon, unit: &str, is_user_unit: bool) -> Result<()> {
    let manager = if is_user_unit { Manager::User } else { Manager::System };
    // The runtime folder ends with its manager, and takes the key of any stowed disks with it.
    let mut managers = [manager].into_iter().chain(is_user_unit.then_some(Manager::System));
    let manner = if managers.any(Manager::is_shutting_down) {
        Manner::Discard
    } else if manager.is_restarting(unit) {
        Manner::Detach
    } else {
        Manner::Stow
    };
    // systemd also runs this after the daemon has ended, and restarts a daemon that was killed.
    let is_running = std::env::var_os("MAINPID").is_some();
    let was_killed = !is_running && std::env::var("SERVICE_RESULT").is_ok_and(|it| it != "success");
    let disks_stay = manner == Manner::Detach || (was_killed && manner != Manner::Discard);
    say(if disks_stay { "restart" } else { "stop" });
    if is_running { daemon.tell(&Request::ExpectStop { manner }) } else { Ok(()) }
}

/// The command, and not the daemon, checks that the front ends have reconnected, so that the check
/// works under a parent of any release.
pub fn restart(mut daemon: Daemon, binary: Option<PathBuf>) -> Result<String> {
    let binary = binary.map(absolute).transpose()?;
    let mut missing = front_ends(&daemon);
    let open = |it: &Path| open_without_reading(it).context(format!("cannot open {}", shown(it)));
    let file = daemon.attach(binary.as_deref(), open)?;
    let request = |attached| Request::Restart { binary: binary.clone(), attached };
    let mut outcome = daemon.send(&request(file.is_some()), file.as_slice());
    if file.is_some() && outcome.as_ref().is_err_and(upgrade::may_have_refused_a_file) {
        log::debug!("an earlier release has refused, so it is asked again with no file attached");
        outcome = daemon.ask(&request(false));
    }
    let new: api::Restarted = outcome?;
    // The new settings may have moved the control socket.
    if let Some(path) = new.control.filter(|_| daemon.socket().is_ok_and(|old| !old.exists())) {
        daemon = Daemon::at(path);
    }
    match new.not_applied {
        Some(why) => log::warn!("the config file is not applied: {why}"),
        None => warn_if_the_config_differs(&daemon),
    }
    let mut text = format!("Version {} serves, as process {}.", new.version, new.pid);
    if new.parent_pid.is_none() {
        text += " Its parent stays at an earlier version until the daemon's next start.";
    }
    wait_until(RECONNECT_TIMEOUT, || {
        for (disk, client) in front_ends(&daemon) {
            missing.retain(|(its_disk, it)| *its_disk != disk || it.pid != client.pid);
        }
        missing.is_empty()
    });
    if !missing.is_empty() {
        text += &format!(
            "\nA front end has not come back: {}. Its data is kept, but a guest that does not \
             reconnect gets the disk again only when it is plugged in anew.",
            missing.iter().map(|(disk, it)| format!("{} on disk '{disk}'", it.who())).join(", ")
        );
    }
    Ok(text)
}

/// The connected front ends, each with its disk's name.
fn front_ends(daemon: &Daemon) -> Vec<(String, Client)> {
    /// What every release says of a disk.
    #[derive(Deserialize)]
    struct Listed {
        name: String,
        client: Option<Client>,
    }
    // In a crash loop no process answers, and a restart may be the cure.
    let disks: Vec<Listed> = daemon.ask(&Request::List {}).unwrap_or_default();
    disks.into_iter().filter_map(|disk| Some((disk.name, disk.client?))).collect()
}

/// People expect a restart to apply all of the file.
fn warn_if_the_config_differs(daemon: &Daemon) {
    let request = Request::Reload { config: None, attached: false, dry_run: true };
    match daemon.ask::<Reloaded>(&request) {
        Ok(difference) if difference.applied.is_empty() && difference.not_applied.is_empty() => {}
        Ok(_) => log::warn!(
            "the config file differs from what is running, and a restart does not change disks: \
             `vhost-user-vram reload` does"
        ),
        Err(error) if ErrorCode::of(&error) == ErrorCode::NoConfigFile => {}
        Err(error) => log::warn!("the config file would not load: {error:#}"),
    }
}

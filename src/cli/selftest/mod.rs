//! `selftest`: proves a card by checking data through the socket of a real, confined daemon.
//!
//! Each of the `checks` has a daemon of its own, with `guest` as the front end. So no check
//! inherits another's damage, and a report shows exactly which things a card gets wrong.

mod checks;
mod guest;

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use self::checks::{CHECKS, DISK_SIZE, Outcome, Trial};
use super::output::say;
use super::private_daemon::{self, PrivateDaemon};
use crate::device::{Info, Spec, catalog};
use crate::text::size::Size;

const LOG_LINES: usize = 5;

#[derive(clap::Args)]
#[group(id = "selftest")]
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
}

impl Finding {
    fn verdict(&self) -> (&'static str, &str) {
        match &self.outcome {
            Outcome::Passed(detail) => ("ok", detail),
            Outcome::Skipped(detail) => ("skipped", detail),
            Outcome::Failed(detail) => ("FAILED", detail),
        }
    }

    fn lines(&self) -> String {
        let (word, detail) = self.verdict();
        let log = self.log.iter().map(|line| format!("\n{:22}log: {line}", "")).join("");
        format!("  {word:8}{:12}{detail}{log}", self.name)
    }
}

pub fn run(options: &Options) -> Result<()> {
    private_daemon::save_environment();
    let devices = devices(&options.device)?;
    // A check can take a while on a bad card, so text is shown line by line as it becomes known.
    let show = if options.json { drop } else { say };
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
    let release = release.as_deref().map_or("of unknown version", str::trim);
    let kernel = format!("Linux {release} on {}", std::env::consts::ARCH);
    let version = env!("CARGO_PKG_VERSION");
    show(format!("vhost-user-vram {version}, {kernel}"));
    let devices = &devices.iter().map(|device| test(device, show)).collect_vec();

    let is_failure = |check: &Finding| matches!(check.outcome, Outcome::Failed(_));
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

/// The cards that `auto` tries first. `auto` passes over one that does not open, but here it fails.
fn cards() -> Result<Vec<Info>> {
    let selection = catalog::select(|card| Ok(card.clone()))?;
    selection.passed_over.iter().for_each(|why| log::warn!("{why}"));
    // Serving falls back to RAM, but a test that passed on RAM would vouch for no card.
    let are_cards = selection.devices.iter().all(|device| device.spec() != Spec::RAM);
    ensure!(are_cards, "there is no GPU to test: `vhost-user-vram devices` says what is missing");
    Ok(selection.devices)
}

fn test(info: &Info, show: fn(String)) -> DeviceReport {
    let (mut serves, mut driver) = (false, None);
    let start = with_daemon("start", info, None, |daemon| {
        // A card with a faulty copy method may still serve by the others, which is worth knowing.
        serves = true;
        Trial::run(info, daemon, |trial| {
            driver = trial.device_status()?.driver;
            checks::start(trial)
        })
    });
    let (device, name, pci) = (info.spec(), info.describe(), info.pci.clone());
    let address = pci.as_ref().map_or(String::new(), |pci| format!(" at {pci}"));
    let shown_driver = driver.as_deref().unwrap_or("unknown");
    show(format!("\n{device}: {name}; {}{address}; driver: {shown_driver}", Size(info.total)));
    let others = CHECKS.into_iter().map(|(name, flag, check)| {
        if serves {
            return with_daemon(name, info, flag, |daemon| Trial::run(info, daemon, check));
        }
        let outcome = Outcome::Skipped("no daemon starts on this device".into());
        Finding { name, outcome, log: Vec::new() }
    });
    let checks = [start].into_iter().chain(others).inspect(|it| show(it.lines())).collect();
    DeviceReport { device, name, pci, total_bytes: info.total, driver, checks }
}

/// Runs `check` on a new daemon that has `flag` besides its device and size.
fn with_daemon(
    name: &'static str,
    device: &Info,
    flag: Option<&str>,
    check: impl FnOnce(&PrivateDaemon) -> Result<Outcome>,
) -> Finding {
    let mut flags = vec![format!("--device={}", device.spec()), format!("--size={DISK_SIZE}")];
    flags.extend(["--seccomp=on"].into_iter().chain(flag).map(String::from));
    let mut log_file = None;
    let attempt = || {
        let log = tempfile::tempfile().context("cannot make a temporary file (see TMPDIR)")?;
        let daemon = PrivateDaemon::start(&flags, log_file.insert(log).try_clone()?.into())?;
        let outcome = check(&daemon)?;
        daemon.stop().map(|()| Finding { name, outcome, log: Vec::new() })
    };
    attempt().unwrap_or_else(|error| {
        let log = log_file.as_ref().map(last_lines).unwrap_or_default();
        Finding { name, outcome: Outcome::Failed(format!("{error:#}")), log }
    })
}

fn last_lines(log: &File) -> Vec<String> {
    let mut tail = vec![0; 4096];
    let len = log.metadata().map_or(0, |metadata| metadata.len());
    let read = log.read_at(&mut tail, len.saturating_sub(4096)).unwrap_or(0);
    String::from_utf8_lossy(&tail[..read]).lines().map(String::from).tail(LOG_LINES).collect()
}

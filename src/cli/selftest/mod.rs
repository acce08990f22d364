//! `selftest`: proves a card by checking data through the socket of a real, confined daemon.
//!
//! `checks` says what is tried. Each check runs as a `trial`, on a daemon of its own, with `guest`
//! as the front end. `report` holds what is printed.

mod checks;
mod guest;
mod report;
mod trial;

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Result, ensure};

use self::checks::CHECKS;
use self::report::{DeviceReport, Finding, Outcome, Report};
use self::trial::Trial;
use crate::device::{Info, Spec, catalog};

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

pub fn run(options: &Options) -> Result<()> {
    // This comes before any driver loads, as `PrivateDaemon::start` asks.
    let environment: Vec<_> = std::env::vars_os().collect();
    let devices = devices(&options.device)?;
    // A check can take a while on a bad card, so text is shown line by line as it becomes known.
    let show = |line: String| {
        if !options.json {
            print(&line);
        }
    };
    let mut report = Report::of_this_host();
    show(report.heading());
    for device in &devices {
        report.add(test(device, &environment, &show));
    }
    if options.json {
        print(&serde_json::to_string_pretty(&report)?);
    }
    show(format!("\n{}", report.summary()));
    let failed: Vec<_> = report.failed_devices().map(Spec::to_string).collect();
    ensure!(failed.is_empty(), "do not trust data to {}: a check failed", failed.join(" or "));
    Ok(())
}

/// A reader that has left, as `head` does, is no reason to panic.
fn print(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// The devices that `specs` mean, each once. All are looked up before any is tested.
fn devices(specs: &[Spec]) -> Result<Vec<Info>> {
    let specs = if specs.is_empty() { &[Spec::Auto] } else { specs };
    let mut devices: Vec<Info> = Vec::new();
    for spec in specs {
        let found = if *spec == Spec::Auto { cards()? } else { catalog::resolve(spec)? };
        for device in found {
            if devices.iter().all(|known| known.spec() != device.spec()) {
                devices.push(device);
            }
        }
    }
    Ok(devices)
}

/// The cards that `auto` tries first. It would pass over one that does not open, and here that fails.
fn cards() -> Result<Vec<Info>> {
    let selection = catalog::select(|card| Ok(card.clone()))?;
    for why in selection.passed_over {
        log::warn!("{why}");
    }
    // Serving falls back to RAM, but a test that passed on RAM would vouch for no card.
    ensure!(
        selection.devices.iter().all(|device| device.spec() != Spec::RAM),
        "there is no GPU to test: `vhost-user-vram devices` says what is missing"
    );
    Ok(selection.devices)
}

fn test(
    device: &Info,
    environment: &[(OsString, OsString)],
    show: &dyn Fn(String),
) -> DeviceReport {
    let mut report = DeviceReport::of(device);
    let opening = Trial::run(device, &[], environment, |trial| {
        report.driver = trial.device_status()?.driver;
        checks::opens(trial)
    });
    show(format!("\n{}", report.heading()));
    // A card that has a faulty way may still serve by the others, which is worth knowing.
    let serves = opening.daemon_started;
    let mut note = |finding: Finding| {
        show(finding.lines());
        report.checks.push(finding);
    };
    note(Finding::new("start", opening.outcome, opening.log));
    for check in CHECKS {
        if serves {
            let result = Trial::run(device, check.flags, environment, check.run);
            note(Finding::new(check.name, result.outcome, result.log));
        } else {
            let outcome = Outcome::Skipped("no daemon starts on this device".into());
            note(Finding::new(check.name, outcome, Vec::new()));
        }
    }
    report
}

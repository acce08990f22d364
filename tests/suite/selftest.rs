//! `selftest` passes a good device, fails a bad one, and leaves nothing behind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

fn selftest(flags: &str) -> Launch {
    Launch::bare(&format!("selftest {flags}"))
}

/// With its temporary files in a folder of their own, so that leftovers show.
fn command(launch: &Launch) -> Command {
    let temporary = launch.folder.path().join("tmp");
    fs::create_dir(&temporary).unwrap();
    output_of(Command::new("chmod").arg("777").arg(&temporary));
    let mut command = launch.command();
    command.env("TMPDIR", temporary).stdout(Stdio::piped());
    command
}

/// The processes that run in the launch's folder, which a daemon inherits from `selftest`.
fn processes(launch: &Launch) -> usize {
    let all = fs::read_dir("/proc").unwrap().flatten();
    all.filter(|it| fs::read_link(it.path().join("cwd")).is_ok_and(|at| at == launch.folder.path()))
        .count()
}

#[track_caller]
fn assert_nothing_is_left(launch: &Launch) {
    assert_eq!(fs::read_dir(launch.folder.path().join("tmp")).unwrap().count(), 0);
    assert_eq!(processes(launch), 0);
}

/// What `selftest --json` said about one device.
pub struct Findings(Value);

impl Findings {
    /// Also checks that the exit status agrees with the report.
    pub fn of(launch: Launch) -> Self {
        let output = command(&launch).arg("--json").output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        let mut report: Value = serde_json::from_slice(&output.stdout).expect(&errors);
        assert_nothing_is_left(&launch);
        let findings = Self(report["devices"][0].take());
        println!("{:#}", findings.0);
        let passed = findings.named("failed").is_empty();
        assert_eq!(report["passed"], passed);
        assert_eq!(output.status.code(), Some(if passed { 0 } else { 1 }), "{errors}");
        findings
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    /// The checks with this outcome.
    pub fn named(&self, outcome: &str) -> Vec<&str> {
        let matching = self.checks().filter(|check| check["outcome"] == outcome);
        matching.map(|check| check["name"].as_str().unwrap()).collect()
    }

    /// A check's detail and log.
    pub fn says(&self, name: &str) -> String {
        let check = self.checks().find(|check| check["name"] == name).unwrap();
        format!("{} {}", check["detail"], check["log"])
    }
}

/// Nothing fails on `device`, and exactly these checks cannot be made.
#[track_caller]
pub fn passes(device: &str, skipped: &[&str]) -> Findings {
    let findings = Findings::of(selftest(&format!("--device {device}")));
    assert_eq!(findings.named("failed"), [""; 0]);
    assert_eq!(findings.named("skipped"), skipped);
    findings
}

#[test]
#[ignore = "slow"]
fn an_unprivileged_user_gets_a_line_for_each_check_on_a_nearly_full_card() {
    let launch = selftest("--device sim:0 --device ram --device SIM:0")
        .file("sim:0", format!("capacity={}", 96 * MIB))
        .confined();
    let text = output_of(&mut command(&launch));
    println!("{text}");
    assert_nothing_is_left(&launch);
    assert_contains(&text, fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim());
    assert_eq!(text.matches("\nsim:0: simulated GPU").count(), 1);
    for check in [
        "start",
        "mixed-io",
        "copy-engine",
        "staged",
        "holes",
        "kill",
        "move",
        "compress",
        "in-vram",
    ] {
        assert_contains(&text, &format!("\n  ok      {check} "));
    }
    assert_contains(&text, "\n  skipped in-vram     this device's memory is host RAM\n");
    assert_contains(&text, " skipped, 0 failed.\n");
}

#[test]
#[ignore = "needs lavapipe"]
fn vulkan_passes() {
    passes("vulkan:0", &["in-vram"]);
}

#[test]
#[ignore = "needs PoCL"]
fn opencl_passes_and_says_that_a_crash_loses_its_data() {
    let findings = passes("opencl:0", &["kernel", "kill", "in-vram"]);
    assert_contains(&findings.says("kill"), "cannot keep memory through a crash");
}

#[test]
#[ignore = "needs ROCr"]
fn hsa_passes() {
    passes("hsa:0", &["kernel", "in-vram"]);
}

#[test]
fn a_device_that_executes_nothing_fails() {
    let findings = Findings::of(selftest("--device sim:0").file("sim:0", "executes-nothing"));
    assert_eq!(findings.named("failed"), ["start"]);
    assert_eq!(findings.named("passed"), [""; 0]);
    assert_contains(&findings.says("start"), "no working copy method");
}

#[test]
#[ignore = "slow"]
fn a_device_that_stops_executing_later_fails() {
    let fault = "executes-nothing-after=1500";
    let findings = Findings::of(selftest("--device sim:0").file("sim:0", fault));
    assert!(findings.named("passed").contains(&"start"));
    assert_contains(&findings.says("mixed-io"), "WRONG DATA");
}

/// The daemon serves well without the faulty way, but its owner should hear of such a card.
#[test]
#[ignore = "slow"]
fn a_copy_method_that_fails_its_proof_fails_though_the_others_work() {
    let findings = Findings::of(selftest("--device sim:0").file("sim:0", "sloppy=pinned"));
    assert_eq!(findings.named("failed"), ["start"]);
    assert_contains(&findings.says("start"), "the pinned path failed its proof");
    assert_eq!(findings.named("skipped"), ["holes"]);
}

#[test]
#[ignore = "slow"]
fn a_gpu_that_packs_wrongly_fails_that_check_alone() {
    let findings = Findings::of(selftest("--device sim:0").file("sim:0", "sloppy=compressor"));
    assert_eq!(findings.named("failed"), ["compress"]);
    assert_contains(&findings.says("compress"), "it failed its proof");
}

#[test]
#[ignore = "slow"]
fn stale_pins_memory_lost_in_a_crash_and_eviction_each_fail_their_own_check() {
    let launch = selftest("--device sim:0").hooks("no-guard").file("sim:0", "amnesia evicted");
    let findings = Findings::of(launch);
    assert_eq!(findings.named("failed"), ["holes", "kill", "in-vram"]);
    assert_contains(&findings.says("holes"), "WRONG DATA");
    assert_contains(&findings.says("kill"), "got an I/O error");
    assert_contains(&findings.says("in-vram"), "the rest is in host RAM");
}

#[test]
fn every_card_that_auto_would_try_is_tested_by_default() {
    let mut launch = selftest("").hooks("sim-cards");
    for card in ["sim:0", "sim:1", "sim:2", "sim:3"] {
        launch = launch.file(card, "absent");
    }
    let output = command(&launch).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("FAILED  start").count(), 4);
    assert_contains(
        &String::from_utf8_lossy(&output.stderr),
        "do not trust data to sim:0 or sim:1",
    );
}

#[test]
fn nothing_passes_without_the_card() {
    assert_contains(&selftest("").fails(), "there is no GPU to test");
    assert_contains(&selftest("--device ram --device sim:9").fails(), "there is no device sim:9");
}

#[test]
fn an_interruption_leaves_nothing_behind_and_reports_no_failure() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let launch = selftest("--device sim:0");
        let mut process = command(&launch).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("  ok      start")));
        eventually("the next check's daemon serves", || processes(&launch) == 4);
        daemon::signal(process.id(), signal);
        assert_eq!(process.wait().unwrap().signal(), Some(signal.as_raw()));
        assert!(lines.all(|line| !line.contains("FAILED")));
        if signal == Signal::KILL {
            // No program can remove its folder after this one, but the card must be let go.
            eventually("the daemon has stopped", || processes(&launch) == 0);
        } else {
            assert_nothing_is_left(&launch);
        }
    }
}

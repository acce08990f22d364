//! Times what `vhost-user-vram bench` does not: start-up, recovery, moves, limits and idling.
//!
//!     cargo bench --bench operations -- cuda:0 [moves] [large] [limits] [idle]

#[path = "../tests/suite/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only a part of the tests' tools is needed")]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use support::front::{DATA, OUT};
use support::ring::readable;
use support::*;

const GIB: u64 = 1 << 30;

/// Runs `bench` on a daemon's socket, and returns each row's requests a second.
fn rates(daemon: &Daemon, rows: &str, milliseconds: u32) -> Vec<f64> {
    let mut bench = Command::new(daemon::binary());
    bench.args(["bench", "--json", "--allow-writes", "--settle=2500"]);
    bench.args(["--only", rows, "--milliseconds"]);
    bench.arg(milliseconds.to_string()).arg("--socket-path").arg(daemon.socket());
    let report: Value = serde_json::from_str(&output_of(&mut bench)).unwrap();
    let value = |row: &Value| row["requests-per-second"].as_f64().unwrap().round();
    report["rows"].as_array().unwrap().iter().map(value).collect()
}

/// The longest that one write at a time waits while `operation` runs.
fn longest_wait(
    front: &mut Front,
    operation: impl FnOnce() -> String + Send,
) -> (String, Duration) {
    front.read(0, 4096).unwrap();
    let pages = front.capacity() / 4096;
    let mut longest = Duration::ZERO;
    let said = during(operation, || {
        let chain = front.chain(OUT, fastrand::u64(..pages) * 4096, &[readable(DATA, 4096)]);
        let began = Instant::now();
        front.run(0, &chain).unwrap();
        longest = longest.max(began.elapsed());
    });
    assert_eq!(front.reconnects, 0, "the connection was to be kept");
    (said.trim().into(), longest)
}

fn stall_of_a_kill(daemon: &Daemon, front: &mut Front) -> Duration {
    let kill = || {
        daemon.replace_child();
        String::new()
    };
    longest_wait(front, kill).1
}

fn recovery_and_moves(device: &str) {
    let daemon = Daemon::start(&format!("--size 8G --device {device}"));
    rates(&daemon, "4k-depth1", 1);
    let mut front = Front::connect(&daemon.socket());
    println!("8 GiB: a kill stalls I/O for {:.0?}", stall_of_a_kill(&daemon, &mut front));
    let restart = || {
        daemon.run("restart");
        pause(100);
        String::new()
    };
    println!("8 GiB: a restart stalls I/O for {:.0?}", longest_wait(&mut front, restart).1);
    for (from, to) in [(device, "ram"), ("ram", device)] {
        let (said, wait) =
            longest_wait(&mut front, || daemon.run(&format!("move --from {from} --to {to}")));
        println!("{from} to {to}: {said} The longest wait was {wait:.1?}.");
    }
}

fn large_disk(device: &str) {
    let began = Instant::now();
    let daemon = Daemon::start(&format!("--size {} --device {device}", 64 * GIB));
    println!(
        "64 GiB: ready in {:.2?}, {} KiB of private host memory",
        began.elapsed(),
        daemon.proc_status("RssAnon")
    );
    println!("64 GiB: 4k-1q and 4k-multi {:?}", rates(&daemon, "4k-1q,4k-multi", 150));
    let mut front = Front::connect(&daemon.socket());
    println!("64 GiB: a kill stalls I/O for {:.0?}", stall_of_a_kill(&daemon, &mut front));
}

fn limits(device: &str) {
    let daemon = Daemon::start(&format!("--size 64M --device {device}"));
    daemon.run("limit --max-iops 50000");
    println!("--max-iops 50000: {:?}", rates(&daemon, "4k-multi", 300));
    daemon.run("limit --max-iops 0 --max-bandwidth 1000M");
    println!("--max-bandwidth 1000M, in MiB: {:?}", rates(&daemon, "1m", 300));
}

/// The CPU time of a daemon whose guest is connected, has used the disk, and now asks for nothing.
fn idling(device: &str) {
    let daemon = Daemon::start(&format!("--size 64M --device {device}"));
    let mut front = Front::with_queues(&daemon.socket(), 4);
    Model::filled(&mut front, 1).rounds(&mut front, 5);
    let cpu_ns = || -> u64 {
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", daemon.child())).unwrap().flatten();
        let stats =
            threads.filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    pause(500);
    let before = cpu_ns();
    pause(2000);
    println!("idle: {:.2}% of a core", cpu_ns().saturating_sub(before) as f64 / 2e7);
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let (device, only) =
        words.split_first().expect("name a device, like cuda:0, and perhaps some parts");
    let parts = [
        ("moves", recovery_and_moves as fn(&str)),
        ("large", large_disk),
        ("limits", limits),
        ("idle", idling),
    ];
    for (name, part) in parts {
        if only.is_empty() || only.iter().any(|wanted| wanted == name) {
            part(device);
        }
    }
}

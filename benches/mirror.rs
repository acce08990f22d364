//! Times a migration over a local pipe, and what `--migratable` costs while there is none.
//!
//!     cargo bench --bench mirror -- cuda:0 [copy] [pause] [cost]

#[path = "../tests/suite/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only a part of the tests' tools is needed")]
mod support;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use support::front::{DATA, IN, OUT};
use support::mirror::{Mirror, incoming, move_guest};
use support::ring::{readable, writable};
use support::*;

const GIB: u64 = 1 << 30;
const COPIED: u64 = 2 * GIB;
/// The size that a daemon gives the pipe.
const PIPE_SIZE: usize = 1 << 20;
const ROUNDS: usize = 5;
/// It takes many short runs to tell a cost of one percent from noise.
const PAIRS: usize = 21;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn gigabytes_a_second(bytes: u64, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e9
}

/// `cat FILE | cat >/dev/null`, for a file in memory.
fn time_cat(file: &std::path::Path) -> Duration {
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&writer, PIPE_SIZE).unwrap();
    let began = Instant::now();
    let mut sender = Command::new("cat").arg(file).stdout(writer).spawn().unwrap();
    let received = Command::new("cat").stdin(reader).stdout(Stdio::null()).status().unwrap();
    assert!(received.success() && sender.wait().unwrap().success());
    began.elapsed()
}

/// The time until the copy begins, and until the command has ended.
fn time_mirror(source: &Daemon, destination: &Daemon) -> (Duration, Duration) {
    let began = Instant::now();
    let mut mirror = Mirror::between(source, destination);
    mirror.await_words("0%");
    let blanking = began.elapsed();
    mirror.succeeds();
    (blanking, began.elapsed())
}

fn first_copy(device: &str) {
    let block = random_bytes(1, 8 * MIB);
    let mut image = tempfile::NamedTempFile::new().unwrap();
    for _ in 0..COPIED / (8 * MIB) {
        image.write_all(&block).unwrap();
    }
    image.as_file().sync_all().unwrap();
    let flags = format!("--size {COPIED} --device {device} --migratable");
    let source = Daemon::start(&format!("{flags} --load {}", image.path().display()));
    let destination = Daemon::start(&flags);
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let cat = time_cat(image.path());
        let (blanking, whole) = time_mirror(&source, &destination);
        println!(
            "first copy: {:.2} GB/s, and cat {:.2} GB/s. That counts the {blanking:.0?} of \
             starting and of blanking the destination",
            gigabytes_a_second(COPIED, whole),
            gigabytes_a_second(COPIED, cat),
        );
        ratios.push(cat.as_secs_f64() / whole.as_secs_f64());
    }
    println!("first copy: {:.0}% of cat, in the median", median(ratios) * 100.0);
}

/// Writes 64 KiB at a time, as fast as it can, to 32 stretches that are spread over the whole disk.
fn write_for(front: &mut Front, time: Duration) {
    let size = front.capacity();
    front.memory.write(DATA, &random_bytes(2, 64 * KIB));
    let began = Instant::now();
    while began.elapsed() < time {
        let offset = fastrand::u64(..32) * (size / 32) + fastrand::u64(..256) * 64 * KIB;
        front.request(OUT, offset, &[readable(DATA, 64 * KIB)]).unwrap();
    }
}

/// From the first ring's stop at the source until a read has been served at the destination. The
/// guest writes flat out until that very moment, and the front end adds no time of its own.
fn pause_of_the_guest(device: &str) {
    for size in [GIB, 64 * GIB] {
        let flags = format!("--size {size} --thin --device {device} --migratable");
        let hosts = [Daemon::start(&flags), Daemon::start(&flags)];
        let mut front = Front::with_queues(&hosts[0].socket(), 2);
        write_for(&mut front, Duration::from_millis(300));
        let mut pauses = Vec::new();
        for round in 0..ROUNDS {
            let destination = &hosts[1 - round % 2];
            let mut next = incoming(destination, &front);
            let mut mirror = Mirror::between(&hosts[round % 2], destination).in_step();
            write_for(&mut front, Duration::from_millis(400));
            let began = Instant::now();
            move_guest(&mut front, &mut next);
            next.request(IN, 0, &[writable(DATA, 4096)]).unwrap();
            pauses.push(began.elapsed().as_secs_f64() * 1e3);
            front = next;
            mirror.succeeds();
        }
        let longest = pauses.iter().copied().fold(0.0, f64::max);
        println!(
            "pause at {} GiB: {:.1} ms in the median, and {longest:.1} ms at most",
            size / GIB,
            median(pauses)
        );
    }
}

/// Each row's name and requests a second.
fn rates(daemon: &Daemon) -> Vec<(String, f64)> {
    let mut bench = Command::new(daemon::binary());
    bench.args(["bench", "--json", "--allow-writes", "--settle=150", "--milliseconds=40"]);
    bench.args(["--guest-memory=32M", "--only=4k-1q", "--socket-path"]).arg(daemon.socket());
    let report: Value = serde_json::from_str(&output_of(&mut bench)).unwrap();
    let rate = |row: &Value| {
        (
            ["name", "op"].map(|key| row[key].as_str().unwrap()).join(" "),
            row["requests-per-second"].as_f64().unwrap(),
        )
    };
    report["rows"].as_array().unwrap().iter().map(rate).collect()
}

fn cost_of_the_flag(device: &str) {
    let flags = format!("--size 1G --device {device}");
    let plain = Daemon::start(&flags);
    let migratable = Daemon::start(&format!("{flags} --migratable"));
    let mut ratios: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for pair in 0..PAIRS {
        // Neither always runs first.
        let (without, with) = if pair % 2 == 0 {
            let without = rates(&plain);
            (without, rates(&migratable))
        } else {
            let with = rates(&migratable);
            (rates(&plain), with)
        };
        for ((name, without), (_, with)) in without.into_iter().zip(with) {
            ratios.entry(name).or_default().push(100.0 * with / without);
        }
    }
    for (name, mut percent) in ratios {
        percent.sort_by(f64::total_cmp);
        let [low, middle, high] = [1, 2, 3].map(|quarter| percent[PAIRS * quarter / 4]);
        println!(
            "{name}: with --migratable, {middle:.1}% of the requests a second without it, in the \
             median. Half of the pairs lie between {low:.1}% and {high:.1}%"
        );
    }
}

fn main() {
    let parts = [
        ("copy", first_copy as fn(&str)),
        ("pause", pause_of_the_guest),
        ("cost", cost_of_the_flag),
    ];
    let mut words = std::env::args().skip(1).filter(|word| !word.starts_with('-'));
    let device = words.next().expect("name a device, like cuda:0, and perhaps some parts");
    let only: Vec<_> = words.collect();
    for (name, part) in parts {
        if only.is_empty() || only.iter().any(|wanted| wanted == name) {
            part(&device);
        }
    }
}

//! Pins: never stale, never in the balloon's way, and within their limit.

use crate::support::front::{DATA, IN, OUT};
use crate::support::memory::Memory;
use crate::support::ring::{readable, writable};
use crate::support::*;

const WINDOW: u64 = 2 * MIB;
pub const WINDOWS: u64 = 10;
const LEN: u64 = 64 * KIB;

fn window(index: u64) -> u64 {
    DATA + index * WINDOW
}

fn warm(front: &mut Front) {
    (0..WINDOWS)
        .for_each(|index| _ = front.request(IN, 0, &[writable(window(index), 2 * LEN)]).unwrap());
}

fn pin_all(daemon: &Daemon, front: &mut Front) {
    front.memory.fill(DATA, WINDOWS * WINDOW, 1);
    eventually("all windows are pinned and used", || {
        let staged = daemon.traffic("staged-bytes");
        warm(front);
        daemon.pinned() == WINDOWS * WINDOW && daemon.traffic("staged-bytes") == staged
    });
}

/// Punches a hole under each pin in turn and reuses the page at once, for a write or a read.
/// Returns how many of those moved wrong data.
pub fn wrong_transfers(daemon: &Daemon, front: &mut Front) -> u64 {
    let mut wrong = 0;
    for pass in 0..2 {
        pin_all(daemon, front);
        for index in 0..WINDOWS {
            let (buffer, data) = (window(index) + LEN, random_bytes(pass * WINDOWS + index, LEN));
            // An odd address is always staged, so it shows what the disk really holds.
            let honest = window(index) + MIB + 1;
            // This lets the guard verify the window just before the punch.
            (0..3).for_each(|_| _ = front.request(IN, 0, &[writable(buffer, LEN)]).unwrap());
            front.memory.punch(buffer + 4096 * index, if pass == 0 { 4096 } else { LEN });
            let (from, to) = if index % 2 == 0 { (buffer, honest) } else { (honest, buffer) };
            front.memory.write(from, &data);
            front.request(OUT, 0, &[readable(from, LEN)]).unwrap();
            front.request(IN, 0, &[writable(to, LEN)]).unwrap();
            wrong += u64::from(front.memory.read(to, LEN) != data);
        }
    }
    wrong
}

fn punch(launch: Launch) -> u64 {
    let daemon = launch.start();
    wrong_transfers(&daemon, &mut Front::connect(&daemon.socket()))
}

pub fn holes_never_give_wrong_data(device: &str) {
    let launch = || Launch::new(&format!("--size 8M {device}")).hooks("no-cpu-access");
    assert_eq!(punch(launch()), 0);
    assert_eq!(punch(launch().hooks("coarse-stamps")), 0);
}

/// Only for devices whose pins really go stale.
pub fn holes_give_wrong_data_without_the_guard(device: &str) {
    assert!(punch(Launch::new(&format!("--size 8M {device}")).hooks("no-guard")) >= WINDOWS);
}

pub fn holes_are_safe_when_confined(launch: Launch) {
    let daemon = launch.confined().start();
    assert_eq!((daemon.proc_status("Seccomp"), daemon.proc_status("NoNewPrivs")), (2, 1));
    assert_ne!(daemon.proc_status("Uid"), 0);
    let mut front = Front::connect(&daemon.socket());
    front.memory.fill(DATA, WINDOW, 1);
    for seed in 0..3 {
        let pinned = daemon.traffic("pinned-bytes");
        eventually("the window is pinned", || {
            front.read(0, LEN).unwrap();
            daemon.traffic("pinned-bytes") > pinned
        });
        front.memory.punch(DATA, LEN);
        front.write(0, &random_bytes(seed, LEN)).unwrap();
        front.request(IN, 0, &[writable(DATA + MIB + 1, LEN)]).unwrap();
        assert!(front.memory.read(DATA + MIB + 1, LEN) == random_bytes(seed, LEN));
    }
}

#[test]
fn punched_holes_never_give_wrong_data() {
    holes_never_give_wrong_data("--device sim:0");
}

#[test]
fn the_guard_covers_every_kind_that_pins() {
    ["--device vulkan:0", "--device opencl:0", "--device hsa:0"]
        .into_iter()
        .for_each(holes_never_give_wrong_data);
}

#[test]
fn punched_holes_give_wrong_data_once_the_guard_is_removed() {
    holes_give_wrong_data_without_the_guard("--device sim:0");
}

#[test]
fn the_guard_works_confined_and_unprivileged() {
    holes_are_safe_when_confined(Launch::new("--size 8M --device sim:0"));
}

#[test]
fn punched_and_then_idle_memory_is_unpinned() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    pin_all(&daemon, &mut front);
    front.memory.punch(window(4), 6 * WINDOW);
    eventually("only the punched windows are unpinned", || {
        (0..4).for_each(|index| _ = front.request(IN, 0, &[writable(window(index), LEN)]).unwrap());
        daemon.pinned() == 4 * WINDOW
    });
    eventually("the idle windows are unpinned", || {
        daemon.pinned() == 0 && daemon.proc_status("VmPin") == 0
    });
}

#[test]
fn pinning_commits_no_page_that_the_guest_has_not() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    front.read(0, 4096).unwrap();
    front.memory.fill(DATA, LEN, 1);
    let committed = front.memory.committed();
    eventually("the buffer is pinned", || front.read(0, LEN).is_ok() && daemon.pinned() == LEN);
    assert_eq!(front.memory.committed(), committed);
    eventually("the pin grows with use", || front.read(0, MIB).is_ok() && daemon.pinned() == MIB);
}

#[test]
fn pins_stay_within_their_limit() {
    let daemon = Daemon::start("--size 8M --device sim:0 --pin-limit 5M");
    let mut front = Front::connect(&daemon.socket());
    front.memory.fill(DATA, WINDOWS * WINDOW, 1);
    eventually("the limit is met", || {
        warm(&mut front);
        daemon.run("status").contains("the pin limit of 5 MiB is reached")
    });
    assert_eq!(daemon.pinned(), 2 * WINDOW);
}

fn all_is_staged(daemon: &Daemon, front: &mut Front, why: &str) {
    let mut model = Model::filled(front, 1);
    model.rounds(front, 10);
    eventually("the status says why", || daemon.run("status").contains(why));
    assert_eq!(daemon.traffic("pinned-bytes"), 0);
}

#[test]
fn staging_takes_over_when_pinning_fails() {
    let daemon = Launch::new("--size 8M --device sim:0").file("sim:0", "no-pin").start();
    all_is_staged(&daemon, &mut Front::connect(&daemon.socket()), "SIM_ERROR_NO_PIN");
}

fn front_in(daemon: &Daemon, file: std::fs::File) -> Front {
    let (stream, profile) =
        (std::os::unix::net::UnixStream::connect(daemon.socket()).unwrap(), Profile::default());
    Front::over(stream, profile, Memory::in_file(file, profile.memory)).started()
}

#[test]
fn memory_in_an_ordinary_file_is_staged() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    all_is_staged(&daemon, &mut front_in(&daemon, file), "not on tmpfs");
}

#[test]
#[ignore = "needs 24 free huge pages: sysctl vm.nr_hugepages=24"]
fn holes_in_huge_pages_never_give_wrong_data() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let file = rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::HUGETLB).unwrap();
    let mut front = front_in(&daemon, file.into());
    pin_all(&daemon, &mut front);
    front.memory.punch(DATA, WINDOW);
    front.write(0, &random_bytes(1, LEN)).unwrap();
    front.request(IN, 0, &[writable(window(1), LEN)]).unwrap();
    assert!(front.memory.read(window(1), LEN) == random_bytes(1, LEN));
}

#[test]
fn a_terabyte_of_guest_memory_costs_nothing() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front =
        Front::with(&daemon.socket(), Profile { memory: 1 << 40, ..Profile::default() });
    front.write(0, &[7; 4096]).unwrap();
    front.request(IN, 0, &[writable((1 << 40) - 4096, 4096)]).unwrap();
    assert_eq!(front.memory.read((1 << 40) - 4096, 4096), [7; 4096]);
    assert!(front.memory.committed() < MIB && daemon.proc_status("RssAnon") < 16 * KIB);
}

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

/// What became of the transfers that reused a punched page.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    wrong_data: u64,
    /// Those that went through the old pin. A stand-in for a GPU gets away with that.
    through_the_old_pin: u64,
}

/// Punches a hole under each pin in turn and reuses the page at once, for a write or a read.
fn reuse_punched_pages(daemon: &Daemon, front: &mut Front) -> Outcome {
    let mut outcome = Outcome::default();
    // OpenCL stages short buffers in any case.
    let is_opencl = daemon.disk()["homes"][0]["device"].as_str().unwrap().starts_with("opencl");
    // A hole in the middle of a long buffer, and then one that is all of a short one.
    for len in [LEN, if is_opencl { LEN } else { 4096 }] {
        pin_all(daemon, front);
        for index in 0..WINDOWS {
            let buffer = window(index) + LEN;
            let data = random_bytes(len + index, len);
            // An odd address is always staged, so it shows what the disk really holds.
            let honest = window(index) + MIB + 1;
            if len == LEN || index == 0 {
                wait_until_pinned(daemon, front, buffer, len);
            }
            let staged = daemon.traffic("staged-bytes");
            front.memory.punch(buffer + 4096 * index % len, 4096);
            let (from, to) = if index % 2 == 0 { (buffer, honest) } else { (honest, buffer) };
            front.memory.write(from, &data);
            front.request(OUT, 0, &[readable(from, len)]).unwrap();
            front.request(IN, 0, &[writable(to, len)]).unwrap();
            outcome.wrong_data += u64::from(front.memory.read(to, len) != data);
            outcome.through_the_old_pin +=
                u64::from(daemon.traffic("staged-bytes") == staged + len);
        }
    }
    outcome
}

/// Reads into `buffer` until the guard trusts its pin.
fn wait_until_pinned(daemon: &Daemon, front: &mut Front, buffer: u64, len: u64) {
    eventually("the buffer is used in place", || {
        warm(front);
        let staged = daemon.traffic("staged-bytes");
        front.request(IN, 0, &[writable(buffer, len)]).unwrap();
        daemon.traffic("staged-bytes") == staged
    });
}

/// How many transfers moved wrong data when they reused a punched page.
pub fn wrong_transfers(daemon: &Daemon, front: &mut Front) -> u64 {
    reuse_punched_pages(daemon, front).wrong_data
}

fn punch(device: &str, hooks: &str) -> Outcome {
    let daemon = Launch::new(&format!("--size 8M {device}")).hooks(hooks).start();
    reuse_punched_pages(&daemon, &mut Front::connect(&daemon.socket()))
}

/// With the tripwire, and with the stamps that stand in for it, as fine and as coarse as Linux's.
pub fn holes_never_give_wrong_data(device: &str) {
    for hooks in ["", "no-tripwire", "no-tripwire,coarse-stamps"] {
        assert_eq!(punch(device, hooks), Outcome::default(), "{device} {hooks}");
    }
}

/// Only for devices whose pins really go stale.
pub fn holes_give_wrong_data_without_the_guard(device: &str) {
    assert!(punch(device, "no-guard").wrong_data >= WINDOWS);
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
#[ignore = "needs root, to pin memory without a limit"]
fn punched_holes_never_give_wrong_data() {
    holes_never_give_wrong_data("--device sim:0");
}

#[test]
#[ignore = "needs lavapipe"]
fn the_guard_covers_every_kind_that_pins() {
    // Left to itself, Vulkan would have the CPU copy these lone requests, with no pin.
    for device in ["--device vulkan:0 --engine kernel", "--device opencl:0", "--device hsa:0"] {
        assert_eq!(punch(device, ""), Outcome::default(), "{device}");
        // These stand-ins copy with the CPU, so the control cannot show wrong data. It shows that
        // the guard alone keeps their transfers away from the old pin.
        assert_eq!(punch(device, "no-guard").through_the_old_pin, 2 * WINDOWS, "{device}");
    }
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn punched_holes_give_wrong_data_once_the_guard_is_removed() {
    holes_give_wrong_data_without_the_guard("--device sim:0");
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn the_guard_works_confined_and_unprivileged() {
    holes_are_safe_when_confined(Launch::new("--size 8M --device sim:0"));
}

/// This fails where `userfaultfd` is forbidden, as under Docker's default filter.
#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn holes_and_fresh_pages_elsewhere_send_nothing_to_staging() {
    let daemon = Launch::new("--size 8M --device sim:0").confined().start();
    let mut front = Front::connect(&daemon.socket());
    // An unprivileged user may lock only a little memory in the simulated device.
    front.memory.fill(DATA, LEN, 1);
    eventually("the buffer is pinned", || front.read(0, LEN).is_ok() && daemon.pinned() == LEN);
    front.read(0, 4096).unwrap();
    let staged = daemon.traffic("staged-bytes");
    for page in (0..100).map(|index| window(1) + index * 4096) {
        front.memory.fill(page, 4096, 1);
        front.read(0, 4096).unwrap();
        front.memory.punch(page, 4096);
        front.read(0, 4096).unwrap();
    }
    assert_eq!(daemon.traffic("staged-bytes"), staged, "{}", daemon.log());
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_stray_sigbus_leaves_the_tripwire_harmless() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    pin_all(&daemon, &mut front);
    let child = daemon.child();
    daemon::signal(child, rustix::process::Signal::BUS);
    assert_eq!(reuse_punched_pages(&daemon, &mut front), Outcome::default());
    assert_eq!(daemon.child(), child);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_buffer_across_two_pins_is_cut_between_sectors() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    pin_all(&daemon, &mut front);
    let (buffer, data) = (window(1) - 4096 - 16, random_bytes(1, LEN));
    let staged = daemon.traffic("staged-bytes");
    front.memory.write(buffer, &data);
    front.request(OUT, 0, &[readable(buffer, LEN)]).unwrap();
    assert_eq!(daemon.traffic("staged-bytes"), staged + 512);
    front.assert_holds(0, &data);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn short_requests_one_at_a_time_pin_nothing() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    front.memory.fill(DATA, WINDOW + LEN, 1);
    for _ in 0..100 {
        front.read(0, 4096).unwrap();
    }
    // Windows are pinned in the order in which they ask, so the first would be there by now.
    eventually("the second window is pinned", || {
        front.request(IN, 0, &[writable(window(1), LEN)]).unwrap();
        daemon.pinned() > 0
    });
    assert_eq!(daemon.pinned(), LEN);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_driver_that_refills_holes_gets_no_more_pins() {
    let daemon = Launch::new("--size 8M --device sim:0").file("sim:0", "refaults").start();
    let mut front = Front::connect(&daemon.socket());
    pin_all(&daemon, &mut front);
    let mut spare = (0..WINDOWS).cycle();
    eventually("the driver is found out, and its pins are gone", || {
        // A sweep may come between a punch and the refill, so there is more than one.
        front.memory.punch(window(spare.next().unwrap()) + MIB, 4096);
        warm(&mut front);
        daemon.run("status -v").contains("faults back in the pages") && daemon.pinned() == 0
    });
    let committed = front.memory.committed();
    front.memory.punch(window(0) + LEN * 4, LEN);
    for _ in 0..20 {
        warm(&mut front);
    }
    assert_eq!((daemon.pinned(), front.memory.committed()), (0, committed - LEN));
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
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
#[ignore = "needs root, to pin memory without a limit"]
fn pinning_commits_no_page_that_the_guest_has_not() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    pins_only_what_is_there(&daemon, &mut Front::connect(&daemon.socket()));
}

/// To such a user, `mincore` calls every page of the file resident.
#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_user_who_may_not_open_the_memory_file_commits_no_page_either() {
    use std::os::unix::fs::PermissionsExt;
    let daemon = Launch::new("--size 8M --device sim:0").confined().start();
    let file = Memory::new(4096).file;
    file.set_permissions(std::fs::Permissions::from_mode(0o600)).unwrap();
    pins_only_what_is_there(&daemon, &mut front_in(&daemon, file));
}

fn pins_only_what_is_there(daemon: &Daemon, front: &mut Front) {
    front.read(0, 4096).unwrap();
    front.memory.fill(DATA, LEN, 1);
    let committed = front.memory.committed();
    eventually("the buffer is pinned", || front.read(0, LEN).is_ok() && daemon.pinned() == LEN);
    assert_eq!(front.memory.committed(), committed);
    eventually("the pin grows with use", || front.read(0, MIB).is_ok() && daemon.pinned() == MIB);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn pins_stay_within_their_limit() {
    let daemon = Daemon::start("--size 8M --device sim:0 --pin-limit 5M");
    let mut front = Front::connect(&daemon.socket());
    front.memory.fill(DATA, WINDOWS * WINDOW, 1);
    eventually("the limit is met", || {
        warm(&mut front);
        daemon.run("status -v").contains("the pin limit of 5 MiB is reached")
    });
    assert_eq!(daemon.pinned(), 2 * WINDOW);
}

fn all_is_staged(daemon: &Daemon, front: &mut Front, why: &str) {
    let mut model = Model::filled(front, 1);
    model.rounds(front, 10);
    eventually("the status says why", || daemon.run("status -v").contains(why));
    assert_eq!(daemon.traffic("pinned-bytes"), 0);
}

#[test]
fn staging_takes_over_when_pinning_fails() {
    let daemon = Launch::new("--size 8M --device sim:0").file("sim:0", "no-pin").start();
    all_is_staged(&daemon, &mut Front::connect(&daemon.socket()), "SIM_ERROR_NO_PIN");
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_driver_that_refuses_a_guests_memory_is_not_asked_again() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    daemon.fault("sim:0", "no-pin");
    let mut front = Front::connect(&daemon.socket());
    all_is_staged(&daemon, &mut front, "SIM_ERROR_NO_PIN");
    // Were it asked again, as each window may once a second, it would now agree.
    daemon.fault("sim:0", "");
    for _ in 0..25 {
        warm(&mut front);
        pause(100);
    }
    assert_eq!(daemon.pinned(), 0);
    drop(front);
    pin_all(&daemon, &mut Front::connect(&daemon.socket()));
}

fn front_in(daemon: &Daemon, file: std::fs::File) -> Front {
    let (stream, profile) =
        (std::os::unix::net::UnixStream::connect(daemon.socket()).unwrap(), Profile::default());
    Front::over(stream, profile, Memory::in_file(file, profile.memory)).started()
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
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

#[test]
#[ignore = "slow"]
fn bench_runs_a_guests_loads_and_says_what_it_leaves_out() {
    let flags = "bench --json --device sim:0 --size 16M --milliseconds 1 --guest-memory 8M";
    let report: serde_json::Value =
        serde_json::from_str(&output_of(&mut Launch::bare(flags).command())).unwrap();
    let rows = report["rows"].as_array().unwrap();
    for name in ["4k-multi", "holes", "fresh", "large", "large-pinned"] {
        let found: Vec<_> = rows.iter().filter(|row| row["name"] == name).collect();
        assert_eq!(found.len(), 2, "{name} has reads and writes");
        for field in ["requests-per-second", "daemon-cpu-ns", "worst-against-staged"] {
            assert!(found.iter().all(|row| row[field].as_f64() > Some(0.0)), "{name}: {field}");
        }
    }
    assert_contains(&report["left-out"].to_string(), "neighbour: its compute job needs");
    assert_contains(
        &Launch::bare("bench --device sim:0 --size 16M --milliseconds 1 --only neighbour").fails(),
        "cannot run the row 'neighbour'",
    );
}

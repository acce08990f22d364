//! Each way of moving data is proved before it carries any.

use serde_json::Value;

use super::first_device;
use crate::support::front::{IOERR, WRITE_ZEROES, range};
use crate::support::*;

const SIZE: u64 = 8 * MIB;

fn with_fault(fault: &str) -> Launch {
    Launch::new("--size 8M --device sim:0").file("sim:0", fault)
}

/// Each way that is not both proved and used, as "way: state, used or unused".
fn doubtful_methods(device: &Value) -> Vec<String> {
    let ways = device["ways"].as_array().unwrap();
    assert!(ways.len() >= 3, "{device}");
    let describe = |way: &Value| {
        let used = if way["used"] == true { "used" } else { "unused" };
        format!("{}: {}, {used}", way["way"].as_str().unwrap(), way["state"].as_str().unwrap())
    };
    ways.iter().map(describe).filter(|way| !way.ends_with(": proved, used")).collect()
}

/// Whether short and long writes and a run of zeros all read back, staged and perhaps pinned.
fn carries_data(daemon: &Daemon) -> bool {
    let mut front = Front::connect(&daemon.socket());
    let pins = first_device(daemon)["ways"][4]["used"] == true;
    let mut right = true;
    let mut seed = 0;
    eventually("each way has carried data", || {
        let was_pinned = daemon.traffic("pinned-bytes") > 0;
        for len in [4 * KIB, 256 * KIB] {
            seed += 1;
            let bytes = random_bytes(seed, len);
            front.write(0, &bytes).unwrap();
            right &= front.read(0, len).unwrap() == bytes;
        }
        front.zero(WRITE_ZEROES, &range(0, 200 * KIB, 0)).unwrap();
        right &= front.read(0, 256 * KIB).unwrap()[..200 << 10].iter().all(|&byte| byte == 0);
        was_pinned || !pins
    });
    right
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn every_copy_method_of_a_sound_device_is_proved() {
    for (flags, ways) in [
        ("--device sim:0", 5),
        ("--device hsa:0", 4),
        ("--device vulkan:0", 6),
        ("--device opencl:0 --seccomp off", 5),
        ("--device opencl-map:0", 3),
    ] {
        let device = first_device(&Daemon::start(&format!("--size 4M {flags}")));
        assert_eq!(doubtful_methods(&device), [""; 0], "{device}");
        assert_eq!(device["ways"].as_array().unwrap().len(), ways, "{device}");
        assert!(device["driver"].is_string(), "{device}");
    }
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_copy_method_that_moves_wrong_bytes_is_not_used() {
    for way in ["kernel", "copy-engine", "zeroing", "pinned"] {
        let fault = format!("sloppy={way}");
        let daemon = with_fault(&fault).start();
        assert_eq!(doubtful_methods(&first_device(&daemon)), [format!("{way}: failed, unused")]);
        assert_contains(
            &daemon.run("status -v"),
            &format!("'{way}' FAILED its proof and is not used"),
        );
        assert_contains(&daemon.log(), "bytes came back wrong");
        assert!(carries_data(&daemon), "{way}");
        let mut front = Front::with_queues(&daemon.socket(), 3);
        let mut model = Model::filled(&mut front, 1);
        model.rounds(&mut front, 10);
        model.check_all(&mut front);

        assert!(!carries_data(&with_fault(&fault).hooks("no-proof").start()), "control: {way}");
    }
}

#[test]
fn without_a_fill_command_new_memory_is_still_blank() {
    let daemon = with_fault("sloppy=zeroing").start();
    Model::new(SIZE, 0).check_all(&mut Front::connect(&daemon.socket()));
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_copy_method_that_kills_the_context_or_hangs_costs_only_itself() {
    for (fault, why) in
        [("crashing=kernel", "SIM_ERROR_CRASHED"), ("stuck=kernel", "did not finish")]
    {
        let daemon = with_fault(fault).hooks("short-timeouts").start();
        assert_eq!(doubtful_methods(&first_device(&daemon)), ["kernel: failed, unused"]);
        assert_contains(&daemon.run("status -v"), why);
        assert!(carries_data(&daemon), "{fault}");
        assert_eq!(daemon.status()["restarts"], 0);
    }
}

#[test]
fn a_device_with_no_working_copy_method_is_refused_by_name() {
    for fault in ["executes-nothing", "sloppy=kernel sloppy=copy-engine", "error", "hang"] {
        let message = with_fault(fault).hooks("short-timeouts").fails();
        assert_contains(&message, "sim:0: simulated GPU has no working copy method");
    }
}

#[test]
fn a_driver_that_declines_pins_has_not_failed() {
    let daemon = with_fault("no-pin").start();
    assert_eq!(doubtful_methods(&first_device(&daemon)), ["pinned: unavailable, unused"]);
    assert_contains(&daemon.run("status -v"), "pinning: staged (SIM_ERROR_NO_PIN)");
}

/// Fills a disk, and has a new process take it over with `fault` in force.
fn taken_over(launch: Launch, fault: &str) -> (Daemon, Model) {
    let daemon = launch.start();
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    daemon.fault("sim:0", fault);
    daemon.replace_child();
    (daemon, model)
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn on_a_card_that_a_game_has_filled_the_preallocated_scratch_memory_is_used() {
    let (daemon, model) = taken_over(with_fault(""), "capacity=0");
    model.check_all(&mut Front::connect(&daemon.socket()));
    let device = first_device(&daemon);
    assert_eq!(doubtful_methods(&device), [""; 0]);
    assert!(!device.to_string().contains("earlier process"), "{device}");
}

#[test]
fn a_proof_that_cannot_run_condemns_no_data_and_admits_no_new_disk() {
    let (daemon, mut model) = taken_over(with_fault("").hooks("no-scratch"), "capacity=0");
    let expected = [
        "copy-engine: unproved, used",
        "kernel: unproved, unused",
        "staged: unproved, used",
        "zeroing: unproved, unused",
        "pinned: unproved, unused",
    ];
    assert_eq!(doubtful_methods(&first_device(&daemon)), expected);
    let mut front = Front::connect(&daemon.socket());
    model.rounds(&mut front, 10);
    model.check_all(&mut front);

    daemon.fault("sim:0", "");
    let add = "add --name second --socket-path second.sock --size 4M --device sim:0";
    assert_contains(&daemon.refuses(add), "sim:0 could not be tested");
    daemon.run("add --name third --socket-path third.sock --size 4M --device ram");
    assert_contains(&daemon.refuses("move --from ram --to sim:0"), "sim:0 could not be tested");
    daemon.run("restart");
    daemon.run(add);
}

#[test]
fn a_proof_that_runs_out_of_memory_midway_leaves_the_data_a_fresh_context() {
    let (daemon, model) = taken_over(with_fault(""), "full-once");
    model.check_all(&mut Front::connect(&daemon.socket()));
    assert_eq!(daemon.status()["restarts"], 1);
    assert_contains(&daemon.run("status -v"), "skipped: out of memory (SIM_ERROR_FULL)");
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_slow_proof_gives_way_to_the_last_verdicts() {
    let (daemon, model) = taken_over(with_fault("sloppy=pinned"), "sloppy=pinned stuck=zeroing");
    model.check_all(&mut Front::connect(&daemon.socket()));
    assert_eq!(doubtful_methods(&first_device(&daemon)), ["pinned: failed, unused"]);
    assert_contains(&daemon.run("status -v"), "'zeroing' is proved (by an earlier process");
    daemon.fault("sim:0", "");
}

#[test]
fn data_on_a_device_that_fails_its_proof_gives_errors_until_it_passes() {
    let (daemon, model) = taken_over(with_fault(""), "executes-nothing");
    let mut front = Front::connect(&daemon.socket());
    assert_eq!(front.read(0, 512), Err(IOERR));
    assert_eq!(front.write(0, &[1; 512]), Err(IOERR));
    daemon.fault("sim:0", "");
    daemon.run("restart");
    model.check_all(&mut front);
}

#[test]
fn the_scratch_memory_goes_when_the_card_is_left() {
    let daemon = with_fault("").start();
    let scratch_held = || {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap();
        let lengths = descriptors.filter_map(|fd| std::fs::metadata(fd.ok()?.path()).ok());
        lengths.filter(|file| file.len() == 256 * KIB).count()
    };
    assert_eq!(scratch_held(), 1);
    daemon.run("restart");
    eventually("the parent holds it once", || scratch_held() == 1);
    daemon.run("park --to ram");
    eventually("the parent has let it go", || scratch_held() == 0);
}

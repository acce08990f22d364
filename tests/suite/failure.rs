//! A failing device never passes for a healthy one.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::front::{DATA, IOERR};
use crate::support::*;

const STRIPE: u64 = 64 * KIB;

fn on_first_device(offset: u64) -> bool {
    (offset / STRIPE).is_multiple_of(2)
}

fn striped(first: &str) -> (Daemon, Front, Model) {
    let flags = format!("--size 16M --stripe-size 64K --device {first} --device sim:1");
    let daemon = Launch::new(&flags).hooks("short-timeouts").start();
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let model = Model::filled(&mut front, 1);
    (daemon, front, model)
}

/// Requests that touch the first device fail, for good, and the others are right.
fn assert_only_the_first_fails(daemon: &Daemon, front: &mut Front, model: &mut Model) {
    model.may_fail = Some(on_first_device);
    model.rounds(front, 15);
    assert!(model.failures > 0 && model.failures < model.requests);
    daemon.fault("sim:0", "");
    daemon.replace_child();
    assert_eq!(front.read(0, 512), Err(IOERR));
    model.rounds(front, 5);
    assert_contains(&daemon.run("status -v"), "8 MiB LOST");
}

#[test]
fn a_device_error_fails_its_stripes_and_no_others() {
    for (fault, name) in
        [("error", "SIM_ERROR_COPY"), ("ecc", "uncorrectable ECC error (SIM_ERROR_ECC)")]
    {
        let (daemon, mut front, mut model) = striped("sim:0");
        daemon.fault("sim:0", fault);
        assert_eq!(front.read(0, 512), Err(IOERR));
        assert_eq!(daemon.status()["restarts"], 0);
        assert_contains(&daemon.log(), name);
        assert_only_the_first_fails(&daemon, &mut front, &mut model);
        daemon.run("restart");
        assert_eq!(
            front.read(0, 512).is_ok(),
            fault == "error",
            "a restart retries all but damage"
        );
    }
}

#[test]
#[ignore = "needs ROCr"]
fn a_failed_hsa_copy_is_an_error() {
    let (daemon, mut front, mut model) = striped("hsa:0");
    daemon.fault("hsa-fails", "");
    assert_only_the_first_fails(&daemon, &mut front, &mut model);
}

#[test]
fn a_poisoned_context_is_replaced_without_an_error() {
    let (daemon, mut front, mut model) = striped("sim:0");
    daemon.fault("sim:0", "lost-once");
    model.rounds(&mut front, 10);
    model.check_all(&mut front);
    assert_contains(
        &daemon.run("status -v"),
        "1 restarts (last: sim:0: device lost (SIM_ERROR_LOST))",
    );
}

#[test]
fn a_device_that_is_lost_again_soon_is_given_up() {
    let (daemon, mut front, mut model) = striped("sim:0");
    daemon.fault("sim:0", "lost-once");
    model.check_all(&mut front);
    daemon.fault("sim:0", "lost");
    assert_only_the_first_fails(&daemon, &mut front, &mut model);
}

#[test]
fn a_device_that_stays_lost_fails_its_proof_and_keeps_its_data() {
    let (daemon, mut front, mut model) = striped("sim:0");
    daemon.fault("sim:0", "lost");
    model.may_fail = Some(on_first_device);
    model.rounds(&mut front, 15);
    assert!(model.failures > 0 && model.failures < model.requests);
    assert_contains(&daemon.log(), "has no working copy method");
    daemon.fault("sim:0", "");
    daemon.run("restart");
    assert!(front.read(0, 512).is_ok());
}

#[test]
fn a_first_hang_or_lack_of_memory_is_cured_by_a_new_process() {
    for (fault, why) in
        [("hang-once", "device lost (no copy finished"), ("full-once", "out of memory")]
    {
        let (daemon, mut front, mut model) = striped("sim:0");
        daemon.fault("sim:0", fault);
        // One request alone meets the fault, so that no other device queue reports its consequences
        // first.
        front.assert_holds(0, &model.bytes[..512]);
        model.rounds(&mut front, 10);
        model.check_all(&mut front);
        assert_contains(&daemon.run("status -v"), &format!("1 restarts (last: sim:0: {why}"));
    }
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_hung_copy_fails_and_never_lands_late() {
    for (fault, restarts) in [("hang", 1), ("hang-for-good", 2), ("stuck-call", 2)] {
        let (daemon, mut front, mut model) = striped("sim:0");
        // This uses up the device's one retry, and is the first restart.
        daemon.fault("sim:0", "lost-once");
        model.check_all(&mut front);
        eventually("reads are direct", || {
            let staged = daemon.traffic("staged-bytes");
            front.read(0, STRIPE).is_ok() && daemon.traffic("staged-bytes") == staged
        });
        daemon.fault("sim:0", fault);
        assert_eq!(front.read(0, STRIPE), Err(IOERR), "{fault}");
        daemon.fault("sim:0", "");
        assert_stays(&format!("no copy lands after {fault}"), 200, || {
            front.memory.read(DATA, STRIPE) == [0xee; STRIPE as usize]
        });
        assert_eq!(daemon.status()["restarts"], restarts, "{fault}");
        assert_only_the_first_fails(&daemon, &mut front, &mut model);
    }
}

#[test]
#[ignore = "slow"]
fn a_device_that_hangs_the_new_process_too_is_given_up() {
    let (daemon, mut front, mut model) = striped("sim:0");
    daemon.fault("sim:0", "hang");
    assert_eq!(front.read(0, 512), Err(IOERR));
    assert_only_the_first_fails(&daemon, &mut front, &mut model);
}

#[test]
fn a_stopped_process_blames_no_device() {
    let (daemon, mut front, mut model) = striped("sim:0");
    let child = daemon.child();
    daemon.fault("sim:0", "slow");
    let writes = || daemon.disk()["io"]["writes"].clone();
    let before = writes();
    let freeze = || {
        eventually("requests are running", || writes() != before);
        daemon::signal(child, rustix::process::Signal::STOP);
        pause(2500);
        daemon::signal(child, rustix::process::Signal::CONT);
    };
    during(freeze, || model.round(&mut front));
    model.check_all(&mut front);
}

#[test]
fn memory_that_comes_back_blank_or_not_at_all_is_never_served() {
    for fault in ["amnesia", "absent"] {
        let (daemon, mut front, model) = striped("sim:0");
        daemon.fault("sim:0", fault);
        if fault == "absent" {
            assert_contains(&daemon.refuses("restart"), "cannot open sim:0");
            front.assert_holds(0, &model.bytes[..512]);
        }
        daemon.replace_child();
        assert_eq!(front.read(0, 512), Err(IOERR));
        front.assert_holds(STRIPE, &model.bytes[STRIPE as usize..][..STRIPE as usize]);
        assert_contains(&daemon.refuses("save image.raw"), "the data on sim:0 is lost");
        daemon.fault("sim:0", "");
        daemon.run("restart");
        model.check_all(&mut front);
    }
}

fn gets_ready(launch: &Launch) -> bool {
    let mut command = launch.command();
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    let ready = lines.any(|line| line.unwrap() == "Ready.");
    if ready {
        daemon::signal(process.id(), rustix::process::Signal::TERM);
    }
    process.wait().unwrap();
    ready
}

#[test]
fn a_failure_at_each_step_of_start_up_is_clean() {
    let launch = |step: u32| {
        Launch::new("--size 8M --device sim:0").file("sim:0", format!("fail-step={step}"))
    };
    let steps = (0..20).find(|&step| gets_ready(&launch(step))).unwrap();
    // The device, a device queue, the scratch memory, two pieces, and the exports of those three.
    assert!(steps >= 8, "{steps}");
    for step in 0..steps {
        assert_contains(&launch(step).fails(), "out of memory (SIM_ERROR_INJECTED)");
    }
    // The next is a second queue's device queue, which is tried again.
    let daemon = launch(steps).start();
    Model::new(8 * MIB, 1).rounds(&mut Front::with_queues(&daemon.socket(), 4), 10);
    assert_contains(&daemon.log(), "cannot open a command queue");
}

#[test]
fn on_a_full_card_busy_queues_take_turns_with_one_device_queue() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    daemon.fault("sim:0", "no-queue");
    let mut front = Front::with_queues(&daemon.socket(), 2);
    front.read(0, 512).unwrap();
    front.submit(1, &front.chain(front::IN, 0, &[ring::writable(DATA + MIB, 512)]));
    while front.rings[1].reap(&front.memory).map(|(_, len)| assert_eq!(len, 513)).is_none() {
        front.submit(0, &front.chain(front::IN, 0, &[ring::writable(DATA, 512)]));
        assert_eq!(front.wait(0).1, 513);
    }
}

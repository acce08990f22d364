//! Resets and shadow copies under OpenCL and HSA.

use std::process::Command;

use serde_json::Value;

use super::build_double;
use crate::support::front::{DATA, IOERR};
use crate::support::*;

/// The double calls itself a GPU, so the kernel is built, and PoCL needs to run a linker for that.
fn opencl(device: &str, hooks: &str) -> Launch {
    with_opencl_gpu(Launch::new(&format!("--size 8M --seccomp off --device {device}")).hooks(hooks))
}

pub fn with_opencl_gpu(launch: Launch) -> Launch {
    let double = build_double(&launch, "tests/opencl/double.c", "cl.so", &["-l:libOpenCL.so.1"]);
    launch.variable("OPENCL_DYLIB_PATH", &double)
}

#[test]
#[ignore = "needs PoCL"]
fn opencl_commands_that_a_reset_skips_give_errors() {
    let after_a_reset = |device: &str, hooks: &str| {
        let daemon = opencl(device, hooks).start();
        let mut front = Front::with_queues(&daemon.socket(), 2);
        Model::filled(&mut front, 1).rounds(&mut front, 10);
        daemon.fault("opencl-skips", "");
        front.write(0, &[7; 4096])
    };
    assert_eq!(after_a_reset("opencl:0", ""), Err(IOERR));
    assert_eq!(after_a_reset("opencl-map:0", ""), Err(IOERR));
    assert_eq!(after_a_reset("opencl:0", "no-completion-check"), Ok(()), "the control");
}

#[test]
#[ignore = "needs PoCL"]
fn an_opencl_device_that_executes_nothing_is_refused() {
    let message = opencl("opencl:0", "").file("opencl-skips", "").fails();
    assert_contains(&message, "has no working copy method");
}

/// Whether a guest that counts in its own memory sees a store undone, while I/O beside the counter
/// makes the daemon want to pin that memory. `enough` says when to stop trying.
fn a_store_is_undone(daemon: &Daemon, mut enough: impl FnMut(bool, u64) -> bool) -> bool {
    let counter = DATA + MIB;
    let mut front = Front::connect(&daemon.socket());
    front.memory.fill(DATA, 2 * MIB, 0);
    let mut undone = false;
    let mut rounds = 0;
    eventually("the guest has tried enough", || {
        rounds += 1;
        front.memory.store(counter, rounds as u16);
        front.read(0, 128 * KIB).unwrap();
        pause(5);
        undone |= front.memory.load(counter) != rounds as u16;
        enough(undone, rounds)
    });
    undone
}

#[test]
#[ignore = "needs PoCL"]
fn a_driver_that_keeps_a_shadow_copy_never_gets_guest_memory() {
    let daemon = opencl("opencl:0", "").start();
    assert!(!a_store_is_undone(&daemon, |_, rounds| rounds == 50));
    assert_eq!(daemon.pinned(), 0);
    assert_contains(
        &daemon.run("status -v"),
        "staged (the OpenCL driver keeps a copy of host memory)",
    );

    // Whether the write-back lands between a store and its check is chance, so the control tries
    // with new guests until it does.
    let control = opencl("opencl:0", "no-in-place-proof").start();
    eventually("the control undoes a store", || {
        a_store_is_undone(&control, |undone, _| undone || control.pinned() > 0)
    });
}

#[test]
#[ignore = "needs PoCL"]
fn opencl_says_that_it_does_not_know_the_room() {
    let daemon = opencl("opencl:0", "").start();
    assert_contains(&daemon.log(), "The driver does not tell how much VRAM is free");
    assert_eq!(super::first_device(&daemon)["room-known"], false);
}

/// Resets one of the HSA double's GPUs, and waits until that has happened.
fn reset(daemon: &Daemon, how: &str) {
    daemon.fault("hsa-reset", how);
    eventually("the GPU is reset", || !daemon.path("hsa-reset").exists());
}

/// What a read gives after `resets`, on a disk on the first GPU that was full of sevens.
fn read_after(resets: &[&str], hooks: &str) -> Result<Vec<u8>, u8> {
    let daemon = Launch::new("--size 4M --device hsa:0").hooks(hooks).start();
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 512]).unwrap();
    for how in resets {
        reset(&daemon, how);
    }
    front.read(0, 512)
}

#[test]
#[ignore = "needs ROCr"]
fn after_a_reset_hsa_never_serves_wiped_memory() {
    assert_eq!(read_after(&["0"], "no-completion-check"), Err(IOERR), "ROCr reports it");
    // An old ROCr reports no reset, and a new one only the first, which may be another GPU's.
    for unreported in [&["0 silently"][..], &["1", "0"]] {
        assert_eq!(read_after(unreported, ""), Err(IOERR));
        assert_eq!(read_after(unreported, "no-completion-check"), Ok(vec![0; 512]), "the control");
    }
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn the_reset_of_another_amd_gpu_does_not_end_the_serving_process() {
    let through_hsa = |hooks| Launch::new("--size 4M --device hsa:0").hooks(hooks);
    let under_opencl =
        |hooks| opencl("opencl:0", hooks).with_hsa(true).variable("OPENCL_DOUBLE_STARTS_ROCR", "1");
    let launches: [&dyn Fn(&'static str) -> Launch; 2] = [&through_hsa, &under_opencl];
    for launch in launches {
        let daemon = launch("").start();
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        reset(&daemon, "1");
        model.check_all(&mut front);
        assert_eq!(daemon.status()["restarts"], 0);

        let control = launch("no-reset-handler").start();
        let old = control.child();
        reset(&control, "1");
        eventually("a new process serves", || control.child() != old);
        assert_contains(&control.log(), "HW Exception");
    }
}

#[test]
#[ignore = "needs ROCr"]
fn an_hsa_apu_is_known_by_its_memory_properties() {
    let mut command = Command::new(daemon::binary());
    command.args(["devices", "--json"]).env("LD_LIBRARY_PATH", daemon::hsa_double(true));
    let listing: Value = serde_json::from_str(&output_of(&mut command)).unwrap();
    let class = |spec: &str| {
        let mut devices = listing["devices"].as_array().unwrap().iter();
        devices.find(|device| device["spec"] == spec).unwrap()["class"].clone()
    };
    assert_eq!([class("hsa:0"), class("hsa:1")], ["discrete", "integrated"]);
}

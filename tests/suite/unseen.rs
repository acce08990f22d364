//! Front ends that cannot reconnect see nothing of kills and restarts but a pause.
//!
//! `examples` does the same to a disk that libvirt plugs in, and `nested` to cloud-hypervisor.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use crate::support::vm::Vm;
use crate::support::*;

/// Replaces the serving process 50 times, by three kills for each restart. `before_each` is told
/// how many replacements there have been.
pub fn fifty_kills_and_restarts(daemon: &Daemon, mut before_each: impl FnMut(u32)) {
    let mut rng = fastrand::Rng::with_seed(5);
    let restarts = || daemon.status()["restarts"].as_u64().unwrap();
    for count in 0..50 {
        before_each(count);
        pause(rng.u64(..40));
        let before = restarts();
        if count % 4 == 3 {
            daemon.run("restart");
        } else {
            daemon.kill_child();
        }
        // One successor is killed too, while it takes over. That comes first, since later in a
        // run of crashes the daemon would wait for seconds before its next try.
        if count == 0 {
            pause(rng.u64(5..20));
            daemon.kill_child();
        }
        eventually("a new process serves", || restarts() > before);
    }
}

/// Waits until the present serving process has answered some reads.
pub fn await_reads(daemon: &Daemon) {
    eventually("the front end is served", || {
        let disks = daemon.status()["disks"].take();
        disks.as_array().unwrap().iter().any(|disk| disk["io"]["reads"].as_u64() > Some(20))
    });
}

pub fn libblkio(device: &str) {
    let daemon = Daemon::start(&format!("--size 32M --device {device}"));
    let mut model = vec![0; 32 * MIB as usize];
    let finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let disruption =
            scope.spawn(|| fifty_kills_and_restarts(&daemon, |_| await_reads(&daemon)));
        scope.spawn(|| {
            blkio::check_while(&daemon.socket(), &mut model, 2, |_| !finished.load(Relaxed))
        });
        let outcome = disruption.join();
        finished.store(true, Relaxed);
        outcome.unwrap();
    });
    Front::connect(&daemon.socket()).assert_holds(0, &model);
}

pub fn swapping_guest(device: &str) {
    let daemon = Daemon::start(&format!("--size 256M --device {device}"));
    let mut vm = Vm::on(&daemon.socket());
    vm.shell.begin_swapping(170);
    fifty_kills_and_restarts(&daemon, |_| await_reads(&daemon));
    await_reads(&daemon);
    assert_contains(&daemon.run(&format!("move --from {device} --to ram")), "is released");
    daemon.run(&format!("move --from ram --to {device}"));
    vm.shell.end();
}

/// More than twice the memory limit is in swap all the while, and no spill takes any of it.
pub fn guest_swapping_to_a_compressed_disk(device: &str, kills: u32) {
    let daemon =
        Daemon::start(&format!("--size 200M --compress --memory-limit 76M --device {device}"));
    let mut vm = Vm::on(&daemon.socket());
    vm.sh("mkswap /dev/vda && swapon /dev/vda");
    vm.shell.begin("packable 222");
    let stored = || crate::compression::figure(&daemon, "stored-bytes");
    for quarter in 1..=4 {
        eventually("more is in swap", || stored() > quarter * 38 * MIB);
    }
    for count in 0..kills {
        await_reads(&daemon);
        if count % 4 == 3 {
            daemon.run("restart");
        } else {
            daemon.replace_child();
        }
    }
    assert_contains(&daemon.run(&format!("move --from {device} --to ram")), "is released");
    await_reads(&daemon);
    daemon.run(&format!("move --from ram --to {device}"));
    assert!(stored() > 152 * MIB && daemon.held_on(device) <= 76 * MIB);
    vm.shell.end();
}

#[test]
#[ignore = "needs the guest images"]
fn a_guest_swaps_twice_the_memory_limit_through_kills_and_a_move() {
    guest_swapping_to_a_compressed_disk("sim:0", 8);
}

#[test]
#[ignore = "slow"]
fn libblkio_checks_its_data_through_fifty_kills_and_restarts() {
    libblkio("sim:0");
}

#[test]
#[ignore = "needs the guest images"]
fn a_swapping_guest_lives_through_fifty_kills_and_restarts_and_a_move() {
    swapping_guest("vulkan:0");
}

#[test]
#[ignore = "needs the guest images"]
fn a_paused_guest_lives_through_fifty_kills_and_restarts() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    let mut vm = Vm::on(&daemon.socket());
    vm.shell.begin("disk /dev/vda");
    fifty_kills_and_restarts(&daemon, |count| {
        // It runs for a moment now and then, so that several pauses are tried.
        if count % 10 == 0 {
            vm.qmp("cont", json!({}));
            await_reads(&daemon);
            vm.qmp("stop", json!({}));
        }
    });
    vm.qmp("cont", json!({}));
    await_reads(&daemon);
    vm.shell.end();
}

//! Live migration of real Linux guests under QEMU.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::support::mirror::{Link, Mirror, receive_on, stage};
use crate::support::vm::{Machine, Vm, disk_flags};
use crate::support::*;

fn host(device: &str) -> Daemon {
    Daemon::start(&format!(
        "--size 256M --block-size 4K --migratable --wipe-on-disconnect {device}"
    ))
}

fn incoming(daemon: &Daemon) -> Vm {
    Machine::default().incoming(&disk_flags(&daemon.socket(), ""))
}

/// Waits until the guest has read more from swap, which it checks.
fn swaps_on(vm: &mut Vm) {
    let wanted = vm.swapped_in() + 1500;
    vm.shell.until(&format!("[ $(awk '/^pswpin/ {{print $2}}' /proc/vmstat) -gt {wanted} ]"));
}

fn migrate(mut vm: Vm, from: &Daemon, to: &Daemon) -> Vm {
    let mut next = incoming(to);
    let mut mirror = Mirror::between(from, to).in_step();
    vm.migrate_to(&mut next);
    drop(vm);
    mirror.succeeds();
    next
}

/// The first try is cancelled when the guest has stopped, and the destination has committed.
fn migrate_after_a_cancel(mut vm: Vm, from: &Daemon, to: &Daemon) -> Vm {
    let pause_before_switching = |vm: &mut Vm, state: bool| {
        let capability = json!({"capability": "pause-before-switchover", "state": state});
        vm.qmp("migrate-set-capabilities", json!({"capabilities": [capability]}));
    };
    let mut mirror = Mirror::between(from, to).in_step();
    let abandoned = incoming(to);
    pause_before_switching(&mut vm, true);
    vm.begin_migration(&abandoned);
    vm.await_migration("pre-switchover");
    eventually("the mirror has sent the rest", || from.disk()["mirror"]["bytes-left"] == 0);
    vm.qmp("migrate_cancel", json!({}));
    vm.await_migration("cancelled");
    drop(abandoned);
    swaps_on(&mut vm);

    pause_before_switching(&mut vm, false);
    let mut next = incoming(to);
    vm.migrate_to(&mut next);
    drop(vm);
    mirror.succeeds();
    next
}

/// QEMU succeeds and the old one quits, while the guest's last writes are still at the source.
fn migrate_over_a_broken_pipe(mut vm: Vm, from: &Daemon, to: &Daemon) -> Vm {
    let mut next = incoming(to);
    let mut mirror = Mirror::over(Link::default(), from, &receive_on(to)).in_step();
    mirror.link.is_stalled.store(true, SeqCst);
    swaps_on(&mut vm);
    vm.migrate_to(&mut next);
    assert_contains(&mirror.break_pipe(), "run this again");
    drop(vm);
    assert_eq!([stage(from), stage(to)], ["unfinished", "incomplete"]);
    Mirror::between(from, to).succeeds();
    next
}

/// `after_each` is given the daemon that the guest has arrived at.
fn back_and_forth(hosts: [&Daemon; 2], times: usize, mut after_each: impl FnMut(&Daemon)) {
    let mut vm = Vm::on(&hosts[0].socket());
    vm.shell.begin_swapping_with("packable 170");
    for round in 0..times {
        let from = hosts[round % 2];
        let to = hosts[1 - round % 2];
        vm = match round {
            1 => migrate_after_a_cancel(vm, from, to),
            2 => migrate_over_a_broken_pipe(vm, from, to),
            _ => migrate(vm, from, to),
        };
        swaps_on(&mut vm);
        after_each(to);
    }
    // The round that is running began before the last migration, and checks every page.
    vm.shell.end();
    for daemon in hosts {
        assert_eq!(daemon.disk()["refused-guests"], 0);
    }
}

#[test]
#[ignore = "needs the guest images"]
fn a_swapping_guest_migrates_back_and_forth_ten_times() {
    let first = host("--device sim:0 --device vulkan:0 --device ram");
    let second = host("--device sim:0 --compress");
    back_and_forth([&first, &second], 10, |_| ());
    assert!(first.traffic("pinned-bytes") > 0);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_a_swapping_guest_migrates_with_pinned_memory() {
    let first = host("--device cuda:0");
    let second = host("--device cuda:0 --device cuda:0 --thin");
    back_and_forth([&first, &second], 4, |daemon| {
        let before = daemon.traffic("pinned-bytes");
        eventually("pins are in use", || daemon.traffic("pinned-bytes") > before + MIB);
    });
}

#[test]
#[ignore = "needs the guest images"]
fn a_migration_with_no_mirror_gives_errors_and_not_data() {
    let from = host("--device ram");
    let to = host("--device ram");
    let read = "dd if=/dev/vda of=/dev/null bs=4096 count=1 iflag=direct 2>&1";
    let mut vm = Vm::on(&from.socket());
    vm.sh("echo precious | dd of=/dev/vda conv=fsync");
    vm.sh(read);
    let mut next = incoming(&to);
    vm.migrate_to(&mut next);
    assert_contains(&next.sh(&format!("! {read}")), "Input/output error");
    assert_contains(&to.log(), "is refused");
}

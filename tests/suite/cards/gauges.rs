//! The daemon sees other programs by each kernel driver's own figures, and wakes no card for that.

use super::{Host, open_files, with_failing_cuda, with_render_nodes};
use crate::sharing::card;
use crate::support::*;

const CARD: &str = "0000:51:00.0";
const FOLDER: &str = "sys/bus/pci/devices/0000:51:00.0";

fn host_with(driver: &str, flags: &str) -> (Host, Launch) {
    let launch = Launch::new(&format!("--size 16M {flags}")).hooks("quick-sharing");
    let (host, launch) = Host::for_launch(launch);
    host.add_card(CARD, driver, &[("mem_info_vram_total", "4294967296"), ("power/control", "on")]);
    set_used(&host, 100);
    (host, with_render_nodes(launch))
}

/// What all programs together use of the card's 4096 MiB, for whichever driver is asked.
fn set_used(host: &Host, mib: u64) {
    for file in [&format!("{FOLDER}/mem_info_vram_used"), "../intel-used"] {
        host.write("next", &(mib * MIB).to_string());
        std::fs::rename(host.0.join("next"), host.0.join(file)).unwrap();
    }
}

fn watching(launch: Launch) -> Daemon {
    let daemon = launch.start();
    eventually("the card is watched", || card(&daemon)["keep-free"] == 512 * MIB);
    daemon
}

fn await_on_card(daemon: &Daemon, mib: u64) {
    eventually("the data has moved", || card(daemon)["held-bytes"] == mib * MIB);
}

#[test]
#[ignore = "slow"]
fn a_disk_gives_way_by_the_figures_of_amdgpu_xe_and_i915() {
    for driver in ["amdgpu", "xe", "i915"] {
        let (host, launch) = host_with(driver, "--device sim:0");
        let daemon = watching(launch);
        assert_eq!(card(&daemon)["card"], CARD);
        set_used(&host, 4000);
        await_on_card(&daemon, 0);
        set_used(&host, 100);
        await_on_card(&daemon, 16);
    }
}

#[test]
fn a_card_whose_figures_are_hidden_is_said_to_be_unwatched() {
    let (host, launch) = host_with("i915", "--device sim:0");
    set_used(&host, 0);
    let daemon = launch.start();
    let why = "NOT WATCHED: its driver tells that only to a process with CAP_PERFMON";
    eventually("status says so", || daemon.run("status -v").contains(why));
    assert_contains(&daemon.log(), "cannot tell what other programs use of the card 0000:51:00.0");
}

#[test]
fn a_rocm_program_is_yielded_to() {
    let (host, launch) = host_with("amdgpu", "--device sim:0 --yield-to-compute");
    let daemon = watching(launch);
    let process = |pid| format!("sys/class/kfd/kfd/proc/{pid}/pasid");
    host.write(process(daemon.child()), "");
    host.write(process(daemon.standby()), "");
    assert_stays("daemons do not count", 500, || card(&daemon)["reason"].is_null());
    host.write(process(std::process::id()), "");
    await_on_card(&daemon, 0);
}

#[test]
fn a_sleeping_card_is_not_read_until_it_wakes() {
    let (host, launch) = host_with("xe", "--device sim:0");
    let daemon = watching(launch);
    host.write(format!("{FOLDER}/power/runtime_status"), "suspended\n");
    eventually("the gauge is closed", || open_files(&daemon, "renderD128").is_empty());
    set_used(&host, 4000);
    assert_stays("the figures are not read", 700, || card(&daemon)["held-bytes"] == 16 * MIB);
    host.write(format!("{FOLDER}/power/runtime_status"), "active\n");
    await_on_card(&daemon, 0);
}

#[test]
fn a_card_that_has_been_left_has_no_node_open_and_is_not_returned_to_while_a_vm_has_it() {
    let (host, launch) = host_with("amdgpu", "");
    host.write("dev/nvidiactl", "");
    let daemon = with_failing_cuda(launch).start();
    eventually("the cards are watched", || card(&daemon)["keep-free"] == 512 * MIB);
    for other in 1..4 {
        daemon.run(&format!("move --from sim:{other} --to sim:0"));
    }
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    assert!(!open_files(&daemon, "/dev/nvidia").is_empty());
    set_used(&host, 4000);
    let has_left = || daemon.status()["restarts"] == 1;
    during(|| eventually("a new process serves", has_left), || model.round(&mut front));
    assert!(open_files(&daemon, "/dev/nvidia").is_empty());

    let bind = |driver: &str| {
        std::os::unix::fs::symlink(format!("../../drivers/{driver}"), host.0.join("link")).unwrap();
        std::fs::rename(host.0.join("link"), host.0.join(FOLDER).join("driver")).unwrap();
    };
    bind("vfio-pci");
    set_used(&host, 100);
    assert_stays("the data stays off", 1800, || daemon.held_on("sim:0") == 0);
    bind("amdgpu");
    await_on_card(&daemon, 16);
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}

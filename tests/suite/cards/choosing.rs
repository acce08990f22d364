//! What `auto` takes, what it passes over, and what it leaves alone.

use super::drivers::with_opencl_gpu;
use super::{Host, with_failing_cuda};
use crate::support::*;
use crate::upgrade;

fn devices_in_use(daemon: &Daemon) -> Vec<String> {
    let homes = daemon.disk()["homes"].take();
    homes.as_array().unwrap().iter().map(|home| home["device"].as_str().unwrap().into()).collect()
}

#[test]
fn auto_passes_over_the_cards_that_it_cannot_use_and_says_so() {
    let (host, launch) = Host::for_launch(Launch::new("--size 16M"));
    host.add_card("0000:52:00.0", "i915", &[]);
    host.add_card("0000:53:00.0", "vfio-pci", &[("vendor", "0x10de"), ("class", "0x030000")]);
    let daemon = launch.file("sim:0", "executes-nothing").file("sim:2", "absent").start();
    assert_eq!(devices_in_use(&daemon), ["sim:1", "sim:3"]);
    let log = daemon.log();
    assert_contains(
        &log,
        "auto passes over sim:0: cannot open sim:0: simulated GPU has no working",
    );
    assert_contains(
        &log,
        "auto passes over sim:2: cannot open sim:2: device lost (SIM_ERROR_ABSENT)",
    );
    assert_contains(&log, "auto passes over the GPU at 0000:52:00.0, since none of the APIs");
    assert!(!log.contains("0000:53:00.0") && !log.contains("CUDA"), "{log}");
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1).check_all(&mut front);
}

#[test]
fn auto_says_when_libcuda_is_there_and_fails() {
    let daemon = with_failing_cuda(Launch::new("--size 4M")).start();
    assert_eq!(devices_in_use(&daemon), ["ram"]);
    assert_contains(&daemon.log(), "CUDA is passed over: cuInit: CUDA_ERROR_UNKNOWN");
    assert_contains(&daemon.log(), "nvidia-modprobe");
}

#[test]
#[ignore = "needs ROCr"]
fn auto_does_not_start_rocr_for_a_gpu_that_it_does_not_need() {
    let beside_an_amd_gpu = |hooks: &str, fault: &str| {
        let (host, mut launch) = Host::for_launch(Launch::new("--size 16M").with_hsa(true));
        host.add_card("0000:52:00.0", "amdgpu", &[]);
        for index in 0..4 {
            launch = launch.file(&format!("sim:{index}"), fault);
        }
        launch.hooks(hooks).start()
    };
    let has_rocr = |daemon: &Daemon| daemon.proc("maps").contains("libhsa-runtime64");
    let daemon = beside_an_amd_gpu("", "");
    assert!(!has_rocr(&daemon) && !daemon.proc("maps").contains("libOpenCL"));
    assert_contains(&daemon.log(), "name it with --device 0000:52:00.0");
    assert!(has_rocr(&beside_an_amd_gpu("always-start-rocr", "")), "the control");
    // With no other card, it is needed.
    assert_eq!(devices_in_use(&beside_an_amd_gpu("", "absent")), ["hsa:0"]);
}

#[test]
fn auto_passes_over_a_card_whose_memory_would_be_lost_in_a_crash() {
    let (_host, launch) = Host::for_launch(Launch::new("--size 16M"));
    let daemon = launch.file("sim:1", "no-export").start();
    assert_eq!(devices_in_use(&daemon), ["sim:0", "sim:2", "sim:3"]);
    assert_contains(&daemon.log(), "accept that with --device sim:1");
}

fn only_opencl() -> Launch {
    with_opencl_gpu(Launch::new("--size 8M --seccomp off")).variable("POCL_DEVICES", "pthread")
}

#[test]
#[ignore = "needs PoCL"]
fn auto_leaves_opencl_to_those_who_name_it() {
    let daemon = only_opencl().start();
    assert_eq!(devices_in_use(&daemon), ["ram"]);
    assert_contains(&daemon.log(), "accept that with --device opencl:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.replace_child();
    model.check_all(&mut front);
}

#[test]
#[ignore = "needs PoCL and an earlier release"]
fn a_disk_that_auto_once_put_on_opencl_stays_there_through_an_upgrade() {
    let daemon = upgrade::of_release(2, only_opencl()).start();
    assert_eq!(devices_in_use(&daemon), ["opencl:0"]);
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    upgrade::install(&daemon::binary(), &daemon.path(""));
    daemon.run("restart");
    eventually("the data is back", || daemon.held_on("opencl:0") == 8 * MIB);
    model.check_all(&mut front);
}

//! The disk stays in VRAM, or we say that it has not.

use super::{Host, first_device, free_address, metrics, open_files, with_render_nodes};
use crate::support::*;

const CARD: &str = "0000:51:00.0";

#[test]
fn status_and_metrics_show_what_the_driver_says_is_resident() {
    let address = free_address();
    let flags = format!("--size 8M --device sim:0 --metrics {address}");
    let (host, launch) = Host::for_launch(Launch::new(&flags));
    host.add_card(CARD, "amdgpu", &[]);
    let daemon = launch.start();
    assert!(first_device(&daemon)["resident-bytes"].is_null());
    assert!(!metrics(&address).contains("vram_device_resident_bytes"));

    let set_resident = |kib: u64| {
        let text = format!("drm-client-id:\t4\ndrm-pdev:\t{CARD}\ndrm-memory-vram:\t{kib} KiB\n");
        host.write("proc/self/fdinfo/9", &text);
    };
    set_resident(9000);
    assert!(!daemon.run("status -v").contains("NOT IN VRAM"));
    set_resident(2048);
    assert_contains(&daemon.run("status -v"), "counts 6 MiB of the data as NOT IN VRAM");
    assert_contains(&metrics(&address), "vram_device_resident_bytes{device=\"sim:0\"} 2097152\n");
    assert_contains(&metrics(&address), "vram_device_used_bytes{device=\"sim:0\"} 8388608\n");
}

#[test]
fn an_idle_radeon_is_kept_awake_until_the_disk_leaves_it() {
    let (host, launch) = Host::for_launch(Launch::new("--size 4M --device sim:0"));
    host.add_card(CARD, "amdgpu", &[("power/control", "auto\n")]);
    let daemon = with_render_nodes(launch).start();
    assert_contains(&daemon.log(), "The card is kept from powering down");
    let calls = || std::fs::metadata(daemon.path("host/dev/dri/renderD128")).unwrap().len();
    eventually("the card has been called twice", || calls() >= 2);

    let holds_the_node = || !open_files(&daemon, "renderD128").is_empty();
    assert!(holds_the_node());
    daemon.run("park");
    eventually("the card is left to sleep", || !holds_the_node());
}

#[test]
fn a_radeons_room_counts_what_other_programs_use() {
    let (host, launch) = Host::for_launch(Launch::new("--size 64M --device sim:0"));
    let [total, used] = [4096 * MIB, 4064 * MIB].map(|bytes| format!("{bytes}\n"));
    host.add_card(
        CARD,
        "amdgpu",
        &[("mem_info_vram_total", &total), ("mem_info_vram_used", &used)],
    );
    assert_contains(&launch.fails(), "has 32 MiB free");
}

#[test]
fn an_arcs_free_figure_is_not_believed_without_privileges() {
    for (driver, known) in [("i915", false), ("xe", false), ("nvidia", true)] {
        let (host, launch) = Host::for_launch(Launch::new("--size 4M --device sim:0").confined());
        host.add_card(CARD, driver, &[]);
        let daemon = launch.start();
        assert_eq!(first_device(&daemon)["room-known"], known, "{driver}");
        assert_eq!(daemon.log().contains("does not tell how much VRAM is free"), !known);
    }
}

#[test]
fn xe_is_believed_without_privileges_once_it_reports_any_use() {
    let with_used = |bytes: u64| {
        let (host, launch) = Host::for_launch(Launch::new("--size 4M --device sim:0").confined());
        host.add_card(CARD, "xe", &[]);
        with_render_nodes(launch).file("intel-used", bytes.to_string())
    };
    assert_eq!(first_device(&with_used(0).start())["room-known"], false);
    assert_contains(&with_used(4094 * MIB).fails(), "has 2 MiB free");
}

#[test]
fn a_card_that_sleeps_comes_with_the_command_that_keeps_it_awake() {
    for (control, time_asleep, sleeps) in
        [("auto", "5000", true), ("auto", "0", false), ("on", "5000", false)]
    {
        let (host, launch) = Host::for_launch(Launch::new("--size 4M --device sim:0"));
        let power = [("power/control", control), ("power/runtime_suspended_time", time_asleep)];
        host.add_card(CARD, "nvidia", &power);
        let command = format!("echo on | sudo tee /sys/bus/pci/devices/{CARD}/power/control");
        assert_eq!(launch.start().log().contains(&command), sleeps, "{control} {time_asleep}");
    }
}

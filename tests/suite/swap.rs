//! A swap disk is private, and has room for every write.

use std::fs;

use crate::support::front::GET_ID;
use crate::support::mirror::Mirror;
use crate::support::ring::writable;
use crate::support::*;

fn swap_out(front: &mut Front) {
    front.write(0, &[7; 4096]).unwrap();
}

fn serial_of(socket: &std::path::Path) -> String {
    let mut front = Front::connect(socket);
    front.request(GET_ID, 0, &[writable(front::DATA, 20)]).unwrap();
    String::from_utf8(front.memory.read(front::DATA, 20)).unwrap().trim_end_matches('\0').into()
}

#[test]
fn no_other_vm_reads_a_disk_that_has_the_flag_the_name_or_the_serial() {
    for (flags, serial) in [
        ("--swap", "vram-swap"),
        ("--name swap", "vram-swap"),
        ("--name swap --serial other", "other"),
        ("--serial vram-swap2", "vram-swap2"),
        ("--swap --name swap-b", "vram-swap-b"),
    ] {
        let daemon = Daemon::start(&format!("--size 1M --device ram {flags}"));
        assert_eq!(serial_of(&daemon.socket()), serial);
        let mut front = Front::connect(&daemon.socket());
        swap_out(&mut front);
        // cloud-hypervisor's snapshot looks like a shutdown, and its guest comes back all the same.
        front.stop_rings();
        let guest = front.snapshot();
        daemon.see_off(front);
        guest.restore(&daemon.socket()).assert_holds(0, &[7; 4096]);
        Stranger::boot(&daemon.socket()).front.assert_holds(0, &[0; 4096]);
    }
}

#[test]
fn a_swap_disk_that_is_saved_on_exit_serves_its_guest_and_no_other() {
    for has_note in [true, false] {
        let daemon = Daemon::start("--size 1M --device ram --name swap --save-on-exit image");
        let mut front = Front::connect(&daemon.socket());
        swap_out(&mut front);
        let daemon = daemon.finish().start();
        front.assert_holds(0, &[7; 4096]);
        let launch = daemon.finish();
        if !has_note {
            fs::remove_file(launch.folder.path().join("image.guest")).unwrap();
        }
        let daemon = launch.start();
        // The guest's process still runs, so the disk would wait for it.
        daemon.run("hand-over --cancel");
        Stranger::boot(&daemon.socket()).front.assert_holds(0, &[0; 4096]);
    }
}

#[test]
#[ignore = "slow"]
fn private_data_stays_private_in_a_disk_that_is_not() {
    const PLAIN: &str = "--size 1M --device ram --migratable";
    for flag in ["--swap", "--wipe-on-disconnect"] {
        let source = Daemon::start(&format!("{PLAIN} {flag}"));
        let mut front = Front::connect(&source.socket());
        swap_out(&mut front);
        let load =
            |image| Daemon::start(&format!("{PLAIN} --load {}", source.path(image).display()));
        source.run("save of-running");
        let mirrored = Daemon::start(PLAIN);
        let mut mirror = Mirror::between(&source, &mirrored).in_step();
        let guest = front.save();
        source.run("save of-paused");
        drop(front);
        mirror.succeeds();

        // The guest runs on in a plain disk, and its data is passed on from there.
        let loaded = load("of-paused");
        let mut restored = guest.restore(&loaded.socket());
        restored.assert_holds(0, &[7; 4096]);
        restored.write(4096, &[8; 512]).unwrap();
        loaded.see_off(restored);
        let passed_on = Daemon::start(PLAIN);
        Mirror::between(&loaded, &passed_on).succeeds();

        for daemon in [load("of-running"), load("of-paused"), mirrored, loaded, passed_on] {
            daemon.replace_child();
            let mut stranger = Stranger::boot(&daemon.socket());
            stranger.front.assert_holds(0, &[0; 8192]);
            // The privacy has gone with the data.
            stranger.front.write(0, &[9; 512]).unwrap();
            drop(stranger);
            Front::connect(&daemon.socket()).assert_holds(0, &[9; 512]);
        }
    }
}

#[test]
fn a_swap_disk_with_a_limit_and_no_spill_takes_every_write() {
    for flags in ["--swap --thin", "--serial vram-swap --compress", "--name swap --compress --thin"]
    {
        let daemon = Daemon::start(&format!("--size 32M --device sim:0 --memory-limit 4M {flags}"));
        let mut front = Front::connect(&daemon.socket());
        let bytes = random_bytes(1, 32 * MIB);
        front.write(0, &bytes).unwrap();
        daemon.replace_child();
        front.assert_holds(0, &bytes);
        assert_contains(&daemon.disk()["homes"].to_string(), "/vhost-user-vram");
    }
}

#[test]
fn a_disk_whose_name_only_begins_like_swap_keeps_the_data_of_its_image() {
    let daemon = Daemon::start("--size 1M --device ram --name swapfiles --save-on-exit image");
    swap_out(&mut Front::connect(&daemon.socket()));
    daemon.await_vacancy();
    let daemon = daemon.finish().start();
    Stranger::boot(&daemon.socket()).front.assert_holds(0, &[7; 4096]);
}

#[test]
fn names_that_begin_alike_get_distinct_serials() {
    let daemon = Daemon::start("--size 1M --device ram --name fifteen-letters");
    assert_eq!(serial_of(&daemon.socket()), "vram-fifteen-letters");
    let serials = ["postgres-volume-data", "postgres-volume-logs"].map(|name| {
        daemon.run(&format!("add --socket-path {name}.sock --size 1M --device ram"));
        serial_of(&daemon.path(&format!("{name}.sock")))
    });
    // Guests find their disks by these, so they may never change.
    assert_eq!(serials, ["vram-postgr-50c80709", "vram-postgr-0db43236"]);
}

//! Where data goes when it gives way, as the host's memory allows.

use std::fs;

use super::{CARD, await_log, await_on_card, card, launch, mib_on, on_card, others_use, watching};
use crate::support::*;

/// Of the made-up host, in MiB. A quarter of it stays free, and data leaves it below an eighth.
const RAM: u64 = 8192;

fn meminfo(available: u64) -> String {
    format!("MemTotal: {} kB\nMemAvailable: {} kB\n", RAM * KIB, available * KIB)
}

fn on_a_host_with(available: u64, launch: Launch) -> Launch {
    let path = launch.folder.path().join("meminfo");
    launch.file("meminfo", meminfo(available)).variable("VRAM_TEST_MEMINFO", path.to_str().unwrap())
}

fn set_available(daemon: &Daemon, available: u64) {
    daemon.fault("meminfo", &meminfo(available));
}

#[test]
fn data_goes_to_the_state_folder_when_ram_is_not_plenty_or_runs_short() {
    let daemon = watching(on_a_host_with(RAM, launch("--size 16M --device sim:0", 0)));
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let places = || [mib_on(&daemon, "ram")[0], mib_on(&daemon, "file:")[0]];
    daemon.run("limit --vram-limit 8M");
    assert_eq!(places(), [8, 0]);
    set_available(&daemon, RAM / 4);
    others_use(&daemon, CARD);
    await_on_card(&daemon, 0);
    assert_eq!(places(), [8, 8]);
    set_available(&daemon, RAM / 8 - 100);
    eventually("RAM is given back", || places() == [0, 16]);
    assert_eq!(daemon.held_on(&format!("file:{}", daemon.own_folder().display())), 16 * MIB);
    model.check_all(&mut front);
}

#[test]
#[ignore = "slow"]
fn a_named_place_is_kept_to() {
    let daemon = watching(launch("--size 16M --device sim:0 --park-to file:.", 0));
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    others_use(&daemon, CARD);
    await_on_card(&daemon, 0);
    assert_stays("nothing is in RAM", 1500, || {
        model.round(&mut front);
        mib_on(&daemon, "ram") == [0]
    });

    let daemon = Daemon::start("--size 16M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    daemon.run("park --to file:.");
    assert_stays("nothing is in RAM", 1500, || {
        model.round(&mut front);
        mib_on(&daemon, "ram") == [0]
    });
}

#[test]
fn with_no_room_anywhere_the_data_stays_no_write_fails_and_the_log_says_so() {
    let launch = on_a_host_with(RAM / 4, launch("--size 16M --device sim:0 --thin", 0));
    // A file is in the state folder's way.
    let state = launch.folder.path().join("state");
    let daemon =
        watching(launch.file("state", "").variable("XDG_STATE_HOME", state.to_str().unwrap()));
    let mut front = Front::connect(&daemon.socket());
    let data = random_bytes(1, 16 * MIB);
    front.write(0, &data[..8 << 20]).unwrap();
    others_use(&daemon, CARD - 100);
    await_log(&daemon, "data stays where it is for now: disk: the host has no RAM to spare, and");
    front.write(8 * MIB, &data[8 << 20..]).unwrap();
    assert_eq!(on_card(&daemon), 16);
    eventually("status says so", || daemon.run("status -v").contains("data CANNOT MOVE"));
    assert_contains(&daemon.refuses("limit --vram-limit 4M"), "data CANNOT MOVE");
    fs::remove_file(state).unwrap();
    await_on_card(&daemon, 0);
    eventually("status says so no more", || card(&daemon)["why-stuck"].is_null());
    front.assert_holds(0, &data);
}

#[test]
fn park_takes_scarce_ram_if_there_is_no_state_folder() {
    let launch = on_a_host_with(RAM / 16, Launch::new("--size 16M --device sim:0"));
    let daemon = launch.variable("XDG_STATE_HOME", "/dev/null").start();
    daemon.run("park");
    assert_eq!(daemon.held_on("ram"), 16 * MIB);
    daemon.run("unpark");
    set_available(&daemon, 70);
    assert_contains(&daemon.refuses("park"), "ram has 6 MiB free and the state folder 0 B");
}

#[test]
fn a_disk_that_has_left_grows_into_its_spill_before_scarce_ram_and_no_write_fails() {
    for (spill, in_ram) in [("--spill file:.", 0), ("", 16)] {
        let flags = format!("--size 16M --device sim:0 --thin --park-to ram {spill}");
        let daemon = watching(on_a_host_with(RAM / 4, launch(&flags, 0)));
        others_use(&daemon, CARD);
        eventually("the card is left", || card(&daemon)["has-left"] == true);
        let mut front = Front::connect(&daemon.socket());
        Model::filled(&mut front, 1).check_all(&mut front);
        assert_eq!([mib_on(&daemon, "ram"), mib_on(&daemon, "file:")], [[in_ram], [16 - in_ram]]);
    }
}

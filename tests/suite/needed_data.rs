//! What destroys data is refused while somebody needs that data. The unit tests of `disk/ownership`
//! try every action in every state.

use std::fs;

use crate::support::front::{IOERR, Snapshot};
use crate::support::mirror::{Link, Mirror, await_stage, receive_on};
use crate::support::*;

const DISK: &str = "--size 1M --device ram --migratable";

/// A guest that has written its disk.
fn guest_on(daemon: &Daemon) -> Front {
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 4096]).unwrap();
    front
}

/// Each refusal must give this `reason`, and a way to force it.
#[track_caller]
fn assert_commands_refused(daemon: &Daemon, reason: &str) {
    for (command, force) in [("wipe", "--force"), ("remove disk", "--force"), ("stop", "--discard")]
    {
        let refusal = daemon.refuses(command);
        assert_contains(&refusal, reason);
        assert_contains(&refusal, force);
    }
    let refusal = Mirror::between(&Daemon::start(DISK), daemon).fails();
    assert_contains(&refusal, reason);
    assert_contains(&refusal, "--force");
}

#[track_caller]
fn assert_boot_refused(daemon: &Daemon, reason: &str) {
    let mut stranger = Stranger::boot(&daemon.socket());
    assert!(stranger.is_kept_out());
    daemon.see_off(stranger);
    let log = daemon.log();
    let refusal = log.rsplit_once("is refused").unwrap().1;
    assert_contains(refusal, reason);
    assert_contains(refusal, "hand-over --cancel");
}

/// Returns the guest, which has been saved with or without `hand-over`, and has left.
fn save_guest(daemon: &Daemon, is_announced: bool) -> Snapshot {
    let front = guest_on(daemon);
    let guest = if is_announced {
        daemon.run("hand-over");
        front.stop_rings();
        front.snapshot()
    } else {
        front.save()
    };
    daemon.see_off(front);
    guest
}

#[test]
#[ignore = "slow"]
fn a_guest_that_is_saved_or_handed_over_keeps_its_data() {
    for (flags, is_announced) in [
        ("--wipe-on-disconnect", false),
        ("--wipe-on-disconnect", true),
        ("", true),
        ("--swap", false),
    ] {
        let daemon = Daemon::start(&format!("{DISK} {flags}"));
        let guest = save_guest(&daemon, is_announced);
        assert_commands_refused(&daemon, "is reserved for a guest");
        assert_boot_refused(&daemon, "is reserved for a guest");
        guest.restore(&daemon.socket()).assert_holds(0, &[7; 4096]);
    }
}

#[test]
fn a_vm_that_dies_while_it_is_being_saved_has_no_claim() {
    let daemon = Daemon::start(&format!("{DISK} --wipe-on-disconnect"));
    let front = guest_on(&daemon);
    front.begin_logging();
    daemon.see_off(front);
    Stranger::boot(&daemon.socket()).front.assert_holds(0, &[0; 4096]);
}

#[test]
#[ignore = "slow"]
fn a_saved_guests_claim_goes_with_the_image_of_a_stop_and_with_a_mirror() {
    let daemon = Daemon::start(&format!("{DISK} --save-on-exit image"));
    let guest = save_guest(&daemon, false);
    let source = daemon.finish().start();
    assert_boot_refused(&source, "is reserved for a guest");
    let destination = Daemon::start(DISK);
    Mirror::between(&source, &destination).succeeds();
    assert_commands_refused(&destination, "is reserved for a guest");
    assert_boot_refused(&destination, "is reserved for a guest");
    guest.restore(&destination.socket()).assert_holds(0, &[7; 4096]);
    source.run("wipe");
}

#[test]
#[ignore = "slow"]
fn a_guest_that_has_lost_its_connection_keeps_its_data_while_its_process_lives() {
    let daemon = Daemon::start(&format!("{DISK} --swap"));
    let mut front = guest_on(&daemon);
    front.lose_connection();
    assert_boot_refused(&daemon, "has lost its connection");
    assert_commands_refused(&daemon, "has lost its connection");
    front.reconnect();
    front.assert_holds(0, &[7; 4096]);
    daemon.see_off(front);

    let mut other = Stranger::boot(&daemon.socket());
    other.front.write(0, &[8; 4096]).unwrap();
    other.front.lose_connection();
    other.end_process();
    Front::connect(&daemon.socket()).assert_holds(0, &[0; 4096]);
}

#[test]
#[ignore = "slow"]
fn a_connected_guest_loses_its_data_only_by_force() {
    let mut daemon = Daemon::start(DISK);
    let mut front = guest_on(&daemon);
    assert_commands_refused(&daemon, "in use by a guest");
    assert_contains(&daemon.refuses("stop"), &format!("guest is process {}", std::process::id()));
    let source = Daemon::start(DISK);
    assert_contains(&Mirror::overwriting(&source, &daemon).fails(), "in use by a guest");
    front.assert_holds(0, &[7; 4096]);
    assert_eq!(front.reconnects, 0);

    daemon.run("wipe --force");
    assert_eq!(front.read(0, 512), Err(IOERR));
    front.reset();
    front.assert_holds(0, &[0; 4096]);
    daemon.run("stop --discard");
    assert!(!daemon.socket().exists() && daemon.stop().success());
}

#[test]
fn an_unconfirmed_mirror_keeps_its_source() {
    let [source, destination] = [DISK; 2].map(Daemon::start);
    let front = guest_on(&source);
    Mirror::over(Link::default(), &source, &receive_on(&destination)).in_step().break_pipe();
    await_stage(&source, "unfinished");
    front.stop_rings();
    let guest = front.snapshot();
    source.see_off(front);
    assert_commands_refused(&source, "its mirror has not finished");
    Mirror::between(&source, &destination).succeeds();
    guest.restore(&destination.socket()).assert_holds(0, &[7; 4096]);
    source.run("stop");
}

#[test]
fn receive_overwrites_other_data_only_by_force_and_a_delivered_disk_freely() {
    let [here, there] = [DISK; 2].map(Daemon::start);
    here.see_off(guest_on(&here));
    Front::connect(&there.socket()).write(0, &[8; 4096]).unwrap();
    there.await_vacancy();
    let refusal = Mirror::between(&here, &there).fails();
    assert_contains(&refusal, "holds other data");
    assert_contains(&refusal, "--force");
    Front::connect(&there.socket()).assert_holds(0, &[8; 4096]);
    there.await_vacancy();
    Mirror::overwriting(&here, &there).succeeds();
    Front::connect(&there.socket()).write(512, &[9; 512]).unwrap();
    there.await_vacancy();
    Mirror::between(&there, &here).succeeds();
    Front::connect(&here.socket()).assert_holds(0, &[[7; 512], [9; 512]].concat());
}

#[test]
fn force_overrides_a_reservation() {
    for command in ["wipe --force", "remove disk --force", "stop --discard"] {
        let daemon = Daemon::start(DISK);
        save_guest(&daemon, true);
        daemon.run(command);
        if command == "wipe --force" {
            Stranger::boot(&daemon.socket()).front.assert_holds(0, &[0; 4096]);
        } else {
            assert!(!daemon.socket().exists());
        }
    }
}

#[test]
fn a_read_only_disks_image_is_not_wiped() {
    let launch = Launch::new("--device ram --read-only --save-on-exit image");
    let mut daemon = launch.file("image", [7; 8192]).start();
    for command in ["wipe", "wipe --force"] {
        assert_contains(&daemon.refuses(command), "would replace its image");
    }
    assert!(daemon.stop().success());
    assert_eq!(fs::read(daemon.path("image")).unwrap(), [7; 8192]);
}

#[test]
fn a_boot_neither_reads_nor_wipes_the_private_image_of_a_read_only_disk() {
    let swap = Daemon::start("--size 1M --device ram --swap");
    Front::connect(&swap.socket()).write(0, &[7; 4096]).unwrap();
    swap.run("save image");
    let image = swap.path("image");
    let mut daemon =
        Daemon::start(&format!("--device ram --read-only --save-on-exit {}", image.display()));
    let mut stranger = Stranger::boot(&daemon.socket());
    assert!(stranger.is_kept_out());
    daemon.see_off(stranger);
    assert_contains(&daemon.log(), "Its data is private");
    assert!(daemon.stop().success());
    assert_eq!(fs::read(image).unwrap()[..4096], [7; 4096]);
}

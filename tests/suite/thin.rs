//! Thin disks: growing, spilling, and giving memory back.

use std::process::Command;

use crate::support::front::{DISCARD, IOERR, range};
use crate::support::*;

const PIECE: u64 = 4 * MIB;

#[test]
fn a_thin_disk_takes_memory_as_written_and_returns_what_is_discarded() {
    let daemon = Daemon::start("--size 48M --device sim:0 --thin");
    let mut front = Front::connect(&daemon.socket());
    Model::new(48 * MIB, 0).check_all(&mut front);
    assert_eq!(daemon.held_on("sim:0"), 0);
    front.write(0, &[7; 12 << 20]).unwrap();
    assert_eq!(daemon.held_on("sim:0"), 12 * MIB);
    // In two steps, and one sector short of the last piece's end.
    front.zero(DISCARD, &range(0, MIB, 0)).unwrap();
    front.zero(DISCARD, &range(MIB, 11 * MIB - 512, 0)).unwrap();
    eventually("memory is returned", || daemon.held_on("sim:0") == 4 * MIB);
    daemon.run("move --from sim:0 --to sim:1");
    daemon.run("restart");
    front.assert_holds(12 * MIB - 1024, &[[0; 512], [7; 512], [0; 512]].concat());
    front.write(40 * MIB, &[1; 512]).unwrap();
    assert_eq!(daemon.held_on("sim:1"), 8 * MIB);
}

#[test]
#[ignore = "slow"]
fn a_write_that_races_with_freeing_is_kept() {
    let daemon = Daemon::start("--size 8M --device sim:0 --thin");
    let mut front = Front::connect(&daemon.socket());
    let read_back = || daemon.traffic("staged-bytes");
    // The piece is read back twice before it is freed. One write comes behind the first look and
    // must stop that, and one during the second and must wait for it.
    for (round, progress) in (1..).zip([MIB, PIECE + MIB, MIB, PIECE + MIB]) {
        front.write(0, &[0xff; 512]).unwrap();
        daemon.fault("sim:0", "slow");
        let before = read_back();
        front.zero(DISCARD, &range(0, 512, 0)).unwrap();
        eventually("the piece is being read back", || read_back() > before + progress);
        front.write(0, &[round; 512]).unwrap();
        daemon.fault("sim:0", "");
        // This waits for its turn, and so until the freeing is over.
        daemon.run("unpark");
        front.assert_holds(0, &[round; 512]);
        front.zero(DISCARD, &range(0, 512, 0)).unwrap();
        eventually("with no write, the piece is freed", || daemon.held_on("sim:0") == 0);
    }
}

#[test]
fn a_full_thin_disk_fails_writes_cleanly_or_spills() {
    for spill in [false, true] {
        let flags =
            format!("--size 48M --device sim:0 --thin {}", if spill { "--spill ram" } else { "" });
        let daemon = Launch::new(&flags).file("sim:0", "capacity=9000000").start();
        let (mut front, data) = (Front::connect(&daemon.socket()), random_bytes(1, 8 * MIB));
        front.write(0, &data).unwrap();
        assert_eq!(front.write(16 * MIB, &data), if spill { Ok(()) } else { Err(IOERR) });
        assert_eq!(daemon.held_on("ram"), if spill { 8 * MIB } else { 0 });
        front.assert_holds(0, &data);
        front.assert_holds(16 * MIB, if spill { &data } else { &[0; 4096] });
        front.zero(DISCARD, &range(0, 8 * MIB, 0)).unwrap();
        eventually("there is room again", || daemon.held_on("sim:0") == 0);
        front.write(32 * MIB, &data).unwrap();
        assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    }
}

#[test]
fn after_a_failed_move_a_thin_disk_grows_where_it_did() {
    for fault in ["capacity=9000000", "error"] {
        let daemon = Daemon::start("--size 48M --device sim:0 --thin");
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 12 * MIB);
        front.write(0, &data).unwrap();
        if fault.starts_with("capacity") {
            daemon.fault("sim:1", fault);
        } else {
            // Another disk has the device open, so that it fails only once the move has begun.
            daemon.run("add --name other --socket-path other.sock --size 4M --device sim:1");
            daemon.fault("sim:1", "error");
        }
        daemon.refuses("move --disk disk --from sim:0 --to sim:1");
        front.write(16 * MIB, &data).unwrap();
        daemon.kill_child();
        front.write(32 * MIB, &data).unwrap();
        assert_eq!(daemon.held_on("sim:0"), 36 * MIB);
        daemon.run("move --disk disk --from sim:0 --to sim:2");
        for offset in [0, 16 * MIB, 32 * MIB] {
            front.assert_holds(offset, &data);
        }
    }
}

#[test]
fn pieces_that_appear_during_a_move_go_along() {
    let daemon = Daemon::start("--size 48M --device sim:0 --thin");
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[1; 512]).unwrap();
    daemon.fault("sim:0", "slow");
    let mut replies = daemon.send(r#"{"command": "move", "from": "sim:0", "to": "sim:1"}"#);
    assert_eq!(replies.next().unwrap()["progress"]["total"], PIECE);
    front.write(PIECE, &[2; 512]).unwrap();
    assert!(replies.last().unwrap().get("ok").is_some());
    assert_eq!([daemon.held_on("sim:0"), daemon.held_on("sim:1")], [0, 2 * PIECE]);
    front.assert_holds(PIECE, &[2; 512]);
}

#[test]
fn a_disk_spills_as_before_once_its_spilled_data_has_been_moved_back() {
    for spill in ["ram", "sim:1"] {
        let flags = format!("--size 48M --device sim:0 --thin --spill {spill}");
        let daemon = Launch::new(&flags).file("sim:0", "capacity=5000000").start();
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 8 * MIB);
        front.write(0, &data).unwrap();
        assert_eq!(daemon.held_on(spill), PIECE);
        daemon.fault("sim:0", "capacity=9000000");
        daemon.run(&format!("move --from {spill} --to sim:0"));
        let parked = daemon.run("park");
        assert!(spill == "ram" || parked.contains("sim:1 is released"), "{parked}");
        daemon.run("unpark");
        daemon.run("restart");
        front.write(16 * MIB, &data).unwrap();
        assert_eq!([daemon.held_on("sim:0"), daemon.held_on(spill)], [8 * MIB; 2]);
        front.assert_holds(0, &data);
    }
}

fn with_open_files(limit: u32, launch: &Launch) -> Command {
    let inner = launch.command();
    let mut command = Command::new("prlimit");
    command.arg(format!("--nofile={limit}")).arg(inner.get_program()).args(inner.get_args());
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(&launch.folder);
    command
}

#[test]
#[ignore = "needs lavapipe"]
fn growth_stops_while_a_new_process_still_has_descriptors_to_start() {
    // lavapipe keeps a descriptor of its own for each allocation, and RAM does not.
    for device in ["ram", "vulkan:0"] {
        let launch = Launch::new(&format!("--size 512M --device {device} --thin"));
        let command = with_open_files(96, &launch);
        let daemon = launch.start_with(command);
        let mut front = Front::connect(&daemon.socket());
        let grown = (0..128).take_while(|&piece| front.write(piece * PIECE, &[7; 512]).is_ok());
        let pieces = grown.count() as u64;
        assert!((8..96).contains(&pieces), "{device}: {pieces}");
        eventually("the log says why", || daemon.log().contains("the limit of 96 open files"));
        daemon.kill_child();
        daemon.status();
        daemon.run("restart");
        for piece in 0..pieces {
            front.assert_holds(piece * PIECE, &[7; 512]);
        }
        daemon.run("save disk.raw");
    }
    let launch = Launch::new("--size 512M --device ram");
    let output = with_open_files(96, &launch).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), "and 128 would be needed: raise it");
}

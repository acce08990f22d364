//! Moving live data, and thin disks.

use crate::support::front::{DISCARD, IOERR, range};
use crate::support::*;

fn filled(flags: &str) -> (Daemon, Front, Model) {
    let daemon = Launch::new(&format!("--size 48M {flags}")).with_hsa(true).start();
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let model = Model::filled(&mut front, 1);
    (daemon, front, model)
}

#[test]
fn data_moves_between_all_kinds_under_io_and_each_source_is_released() {
    let (daemon, mut front, mut model) = filled("--device hsa:0");
    for pair in
        ["hsa:0", "sim:0", "vulkan:0", "opencl:0", "opencl-svm:1", "ram", "hsa:0"].windows(2)
    {
        let said = during(
            || daemon.run(&format!("move --from {} --to {}", pair[0], pair[1])),
            || model.round(&mut front),
        );
        assert_eq!(said.contains(&format!("{} is released", pair[0])), pair[0] != "ram", "{said}");
        assert_eq!(daemon.held_on(pair[1]), 48 * MIB);
        model.check_all(&mut front);
    }
    eventually("one device is open", || daemon.status()["devices"].as_array().unwrap().len() == 1);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_move_that_cannot_work_is_refused_before_it_starts() {
    let (daemon, mut front, model) = filled("--device sim:0");
    daemon.fault("sim:1", "capacity=40000000");
    for (words, message) in [
        ("--from sim:0 --to sim:1", "has 38.15 MiB free, and 48 MiB is needed"),
        ("--from ram --to sim:1", "no data is on ram; it is on sim:0"),
        ("--from sim:0 --to sim:0", "already"),
        ("--from sim:0 --to sim:9", "there is no device sim:9"),
        ("--from sim:0 --to hsa:0", "allocates at most 2 MiB"),
        ("--from sim:0 --to ram --disk other", "there is no disk 'other'"),
    ] {
        assert_contains(&daemon.refuses(&format!("move {words}")), message);
    }
    assert_eq!(daemon.held_on("sim:0"), 48 * MIB);
    model.check_all(&mut front);
}

#[test]
fn a_move_of_several_disks_needs_room_for_all() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    daemon.run("add --name other --socket-path other.sock --size 8M --device sim:0");
    daemon.fault("sim:1", "capacity=12000000");
    assert_contains(&daemon.refuses("move --from sim:0 --to sim:1"), "16 MiB is needed");
    assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
}

#[test]
fn no_request_waits_for_a_released_device_to_close() {
    // Without pins, a queue is the last to let go of the device.
    let (daemon, mut front, mut model) = filled("--device sim:0 --pin never");
    daemon.fault("sim:0", "stuck-close");
    during(|| daemon.run("park"), || model.round(&mut front));
    model.check_all(&mut front);
    daemon.fault("sim:0", "");
}

#[test]
fn a_card_too_full_for_another_command_queue_can_be_saved_and_left() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    daemon.fault("sim:0", "no-lane");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    during(|| daemon.run("save disk.img"), || model.round(&mut front));
    during(|| daemon.run("park"), || model.round(&mut front));
    model.check_all(&mut front);
}

const MOVE: &str = r#"{"command": "move", "from": "sim:0", "to": "sim:1"}"#;

#[test]
fn a_cancelled_or_failed_move_loses_nothing() {
    let (daemon, mut front, mut model) = filled("--device sim:0");
    daemon.fault("sim:0", "slow");
    assert_eq!(daemon.send(MOVE).next().unwrap()["progress"]["total"], 48 * MIB);
    // This waits for its turn, and so for the move's end.
    daemon.run("unpark");
    assert!(daemon.held_on("sim:0") > 0 && daemon.held_on("sim:1") > 0);
    daemon.fault("sim:0", "");
    daemon.fault("sim:2", "error");
    assert_contains(&daemon.refuses("move --from auto --to sim:2"), "SIM_ERROR_COPY");
    model.rounds(&mut front, 5);
    model.check_all(&mut front);
}

#[test]
fn a_kill_at_any_point_of_a_move_loses_nothing() {
    let (daemon, mut front, mut model) = filled("--device sim:0");
    let (mut rng, mut partial) = (fastrand::Rng::with_seed(3), 0);
    let interrupt = || {
        for round in 0..16 {
            let to = ["sim:1", "ram", "sim:0"][round % 3];
            let mut replies = daemon.send(&format!(
                r#"{{"command": "move", "from": "{}", "to": "{to}"}}"#,
                daemon.disk()["homes"][0]["device"].as_str().unwrap()
            ));
            while replies.next().is_some() && rng.bool() {}
            pause(rng.u64(..30));
            daemon.kill_child();
            partial += usize::from(daemon.disk()["homes"].as_array().unwrap().len() > 1);
        }
    };
    daemon.fault("sim:0", "slow");
    during(interrupt, || model.round(&mut front));
    daemon.fault("sim:0", "");
    model.check_all(&mut front);
    assert!(partial > 0);
}

#[test]
fn parked_data_returns_to_where_each_part_was() {
    let (daemon, mut front, model) = filled("--device sim:0=8M --device ram --device sim:1=16M");
    let held = || ["sim:0", "ram", "sim:1"].map(|device| daemon.held_on(device) / MIB);
    assert_contains(&daemon.run("park"), "sim:0 is released. sim:1 is released.");
    daemon.run("restart");
    assert_eq!(held(), [0, 48, 0]);
    daemon.run("unpark");
    assert_eq!(held(), [8, 24, 16]);
    model.check_all(&mut front);
}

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
fn a_write_that_races_with_freeing_is_kept() {
    let daemon = Launch::new("--size 8M --device sim:0 --thin").file("sim:0", "slow").start();
    let (mut front, mut rng) = (Front::connect(&daemon.socket()), fastrand::Rng::with_seed(1));
    for round in 1..=12 {
        front.write(0, &[round; 512]).unwrap();
        pause(rng.u64(..200));
        front.assert_holds(0, &[round; 512]);
        front.zero(DISCARD, &range(0, 512, 0)).unwrap();
        pause(rng.u64(..600));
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

//! Moving live data.

use crate::support::*;

fn filled(flags: &str) -> (Daemon, Front, Model) {
    let daemon = Launch::new(&format!("--size 48M {flags}")).with_hsa(true).start();
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let model = Model::filled(&mut front, 1);
    (daemon, front, model)
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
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
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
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
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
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
    daemon.fault("sim:0", "no-queue");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    during(|| daemon.run("save disk.img"), || model.round(&mut front));
    during(|| daemon.run("park"), || model.round(&mut front));
    model.check_all(&mut front);
}

const MOVE: &str = r#"{"command": "move", "from": "sim:0", "to": "sim:1"}"#;

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn a_cancelled_or_failed_move_loses_nothing() {
    let (daemon, mut front, mut model) = filled("--device sim:0");
    daemon.fault("sim:0", "slow");
    // On a busy machine a move may end before it is cancelled, or be cancelled before its first piece.
    eventually("a move is cancelled halfway", || {
        if daemon.held_on("sim:1") > 0 {
            daemon.run("move --from sim:1 --to sim:0");
        }
        assert_eq!(daemon.send(MOVE).next().unwrap()["progress"]["total"], 48 * MIB);
        // This waits for its turn, and so for the move's end.
        daemon.run("unpark");
        daemon.held_on("sim:0") > 0 && daemon.held_on("sim:1") > 0
    });
    daemon.fault("sim:0", "");
    daemon.fault("sim:2", "error");
    assert_contains(&daemon.refuses("move --from auto --to sim:2"), "SIM_ERROR_COPY");
    model.rounds(&mut front, 5);
    model.check_all(&mut front);
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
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
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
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
fn a_refused_move_of_a_disk_that_is_growing_says_that_nothing_has_moved() {
    let daemon = Daemon::start("--size 1G --device ram --thin");
    let mut front = Front::connect(&daemon.socket());
    daemon.fault("sim:0", "capacity=0");
    let mut offsets = (0..1024).step_by(4).map(|mebibytes| mebibytes * MIB);
    let mut grow = || {
        if let Some(offset) = offsets.next() {
            front.write(offset, &[1; 512]).unwrap();
        }
        pause(20);
    };
    grow();
    let refusal = during(|| daemon.refuses("move --from ram --to sim:0"), grow);
    assert_contains(&refusal, "Nothing has moved");
}

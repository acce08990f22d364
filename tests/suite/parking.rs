//! Giving the card back: holds, `park -- COMMAND`, and what a move says.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

fn park_around(daemon: &Daemon, script: &str) -> Command {
    let mut command = daemon.subcommand("park");
    command.args(["--", "sh", "-c", script]).env("PROGRAM", daemon::binary());
    command
}

/// Runs a command that lasts until the file `done` exists.
fn parked_for_a_while(daemon: &Daemon) -> Child {
    let _ = fs::remove_file(daemon.path("running"));
    let script = "touch running; until [ -e done ] || [ ! -e running ]; do sleep 0.05; done";
    let client = park_around(daemon, script).stderr(Stdio::null()).spawn().unwrap();
    eventually("the command runs", || daemon.path("running").exists());
    client
}

#[test]
fn a_suspend_does_not_undo_the_users_park_and_one_unpark_undoes_two_parks() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    for words in ["park", "park", "park --hold sleep"] {
        daemon.run(words);
    }
    daemon.replace_child();
    assert_contains(&daemon.run("status -v"), "PARKED: 8 MiB, held by sleep, user");
    assert_contains(&daemon.run("list"), "ram (parked)");
    assert_contains(&daemon.run("unpark --hold sleep"), "stays parked for 'user'");
    assert_eq!(daemon.held_on("ram"), 8 * MIB);
    daemon.run("unpark");
    assert_eq!((daemon.held_on("sim:0"), &daemon.disk()["holds"]), (8 * MIB, &json!([])));
    model.check_all(&mut front);
}

#[test]
fn only_a_park_that_names_a_place_moves_parked_data() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.run("park");
    assert_contains(&daemon.run("park --to file:."), "Moved 8 MiB");
    assert_contains(&daemon.run("park --hold sleep"), "Nothing had to move");
    assert_eq!(daemon.held_on("ram"), 0);
    daemon.run("unpark --hold sleep");
    assert_contains(
        &daemon.refuses("unpark --hold other"),
        "no disk is parked under the name 'other'",
    );
    daemon.run("unpark");
    assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    model.check_all(&mut front);
}

#[test]
fn a_disk_that_is_added_or_grown_while_parked_leaves_the_card_alone() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    daemon.run("park");
    daemon.fault("sim:0", "absent");
    assert_contains(&daemon.run("add --socket-path new.sock --size 8M --device sim:0"), "PARKED");
    daemon.run("resize --disk disk --size 16M");
    let mut front = Front::connect(&daemon.path("new.sock"));
    let model = Model::filled(&mut front, 1);
    assert_contains(&daemon.refuses("unpark"), "Nothing has moved: 'disk' has 16 MiB on file:");
    daemon.fault("sim:0", "");
    assert_contains(&daemon.run("unpark"), "Moved 24 MiB");
    assert!(!daemon.run("list").contains("ram"));
    model.check_all(&mut front);
}

#[test]
fn a_command_runs_parked_and_its_status_is_passed_on_however_it_ends() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let output =
        park_around(&daemon, "$PROGRAM list --control control.sock; exit 7").output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(listing.starts_with("NAME") && listing.contains("ram (parked)"), "{listing}");
    assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    assert_eq!(park_around(&daemon, "kill -9 $$").output().unwrap().status.code(), Some(137));
    let missing = daemon.subcommand("park").args(["--", "no-such-program"]).output().unwrap();
    assert_eq!((missing.status.code(), daemon.held_on("sim:0")), (Some(127), 8 * MIB));
    assert_contains(&String::from_utf8_lossy(&missing.stderr), "nothing is parked");
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let mut client = parked_for_a_while(&daemon);
        daemon.replace_child();
        daemon::signal(client.id(), signal);
        assert_eq!(client.wait().unwrap().code(), status);
        eventually("the data is back", || daemon.held_on("sim:0") == 8 * MIB);
    }
    fs::remove_file(daemon.path("running")).unwrap();
}

#[test]
fn a_park_whose_client_is_killed_halfway_is_undone() {
    let daemon = Daemon::start("--size 128M --device sim:0");
    daemon.fault("sim:0", "slow");
    let mut client = park_around(&daemon, "touch ran").stderr(Stdio::null()).spawn().unwrap();
    eventually("some has moved", || daemon.disk()["parked-bytes"] != 0);
    client.kill().and(client.wait()).unwrap();
    daemon.fault("sim:0", "");
    eventually("it is back", || {
        daemon.disk()["holds"] == json!([]) && daemon.disk()["parked-bytes"] == 0
    });
}

/// The allocations of 4 MiB on simulated cards whose descriptors `pid` holds, by their inodes.
fn allocations(pid: u32) -> HashMap<u64, File> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let is_memory = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:vram-disk"))
    };
    let open = |path| File::options().read(true).write(true).open(path);
    let files = descriptors.map(|it| it.path()).filter(is_memory).flat_map(open);
    let pieces = files.filter(|file| file.metadata().unwrap().len() == 4 * MIB);
    pieces.map(|file| (file.metadata().unwrap().ino(), file)).collect()
}

fn begins_with(file: &File, expected: &[u8]) -> bool {
    let mut bytes = vec![0; expected.len()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes == expected
}

#[test]
fn a_kill_in_the_middle_of_a_move_leaves_no_copy_on_a_card() {
    // The moment between the new copy's record and the old one's scrub is too short to hit.
    for hook in ["", "die-before-scrub"] {
        let daemon = Launch::new("--size 4M --device sim:0").hooks(hook).start();
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 4 * MIB);
        front.write(0, &data).unwrap();
        let (parent, child) = (daemon.process.id(), daemon.child());
        let mut copies = allocations(parent);
        daemon.fault("sim:0", "slow");
        let replies = daemon.send(r#"{"command": "move", "from": "sim:0", "to": "sim:1"}"#);
        if hook.is_empty() {
            eventually("both cards have data", || {
                copies.extend(allocations(child));
                copies.extend(allocations(parent));
                copies.values().filter(|copy| begins_with(copy, &data[..512])).count() == 2
            });
            daemon.replace_child();
        }
        replies.for_each(drop);
        daemon.fault("sim:0", "");
        assert_eq!(daemon.status()["restarts"], 1);
        front.assert_holds(0, &data);
        let in_use = allocations(parent);
        copies.retain(|inode, _| !in_use.contains_key(inode));
        assert_eq!((in_use.len(), copies.len()), (1, 1), "{hook}");
        assert!(copies.values().all(|copy| begins_with(copy, &vec![0; 4 << 20])), "{hook}");
    }
}

#[test]
fn a_kill_in_the_middle_of_a_removal_leaves_nothing_on_a_card_and_reports_no_loss() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    Front::connect(&daemon.socket()).write(0, &random_bytes(1, 8 * MIB)).unwrap();
    let (pieces, child) = (allocations(daemon.process.id()), daemon.child());
    assert_eq!(pieces.len(), 2);
    let remove = || daemon.send(r#"{"command": "remove", "disk": "disk", "force": true}"#);
    let replies = daemon.hang_a_copy("sim:0", remove);
    // A GPU zeroes in any order, so a kill can leave a piece with data and no reset marker.
    for piece in pieces.values() {
        piece.write_all_at(&[0; 4096], 4 * MIB - 4096).unwrap();
    }
    daemon::signal(child, Signal::KILL);
    replies.for_each(drop);
    daemon.fault("sim:0", "");
    assert_eq!(daemon.status()["disks"], json!([]));
    assert!(pieces.values().all(|piece| begins_with(piece, &vec![0; 4 << 20])));
    assert!(!daemon.log().contains("is lost"));
}

#[test]
fn a_command_does_not_run_if_the_data_cannot_be_parked_and_no_park_request_stays() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    assert_contains(&daemon.refuses("park --to sim:1"), "use `move`");
    assert_contains(&daemon.refuses("park --hold a/b"), "a hold's name");
    let mut command = daemon.subcommand("park --to file:/nowhere");
    assert_eq!(command.args(["--", "touch", "ran"]).output().unwrap().status.code(), Some(1));
    assert!(!daemon.path("ran").exists());
    assert_eq!((daemon.held_on("sim:0"), &daemon.disk()["holds"]), (8 * MIB, &json!([])));
}

#[test]
fn progress_is_of_all_disks_and_a_cancel_says_where_the_data_is() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    daemon.run("add --socket-path large.sock --size 120M --device sim:0");
    let replies: Vec<_> = daemon.send(r#"{"command": "park"}"#).collect();
    let progress: Vec<_> = replies.iter().filter_map(|reply| reply.get("progress")).collect();
    assert!(progress.iter().all(|it| it["total"] == 128 * MIB), "{progress:?}");
    assert!(progress.is_sorted_by_key(|it| it["done"].as_u64()));
    assert_eq!(progress.last().unwrap()["done"], 128 * MIB);
    daemon.fault("sim:0", "slow");
    let mut unpark = daemon.subcommand("unpark");
    // A script's background jobs ignore SIGINT, and the command would inherit that and respect it.
    // SAFETY: `signal` may be called between a fork and an exec.
    unsafe {
        unpark.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        });
    }
    let client = unpark.stderr(Stdio::piped()).spawn().unwrap();
    eventually("the first disk is back", || daemon.held_on("sim:0") == 8 * MIB);
    daemon::signal(client.id(), Signal::INT);
    let said = String::from_utf8(client.wait_with_output().unwrap().stderr).unwrap();
    assert_contains(
        &said,
        "cancelled. Part of the data has moved: 'disk' has 8 MiB on sim:0; 'large' has",
    );
}

#[test]
fn a_move_that_gives_up_crash_survival_says_so() {
    let daemon = Launch::new("--size 8M --device sim:0").file("sim:1", "no-export").start();
    assert_contains(&daemon.run("move --from sim:0 --to sim:1"), "The data on sim:1 is LOST if");
    assert!(!daemon.run("move --from sim:1 --to sim:0").contains("LOST"));
}

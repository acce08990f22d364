//! The daemon does not end, or stand still, where that would cost a guest something.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::memory::Memory;
use crate::support::*;

/// A daemon whose image cannot be saved until the folder `images` is made again.
fn with_a_lost_folder() -> Daemon {
    let launch = Launch::new("--size 4M --device sim:0 --save-on-exit images/disk.raw");
    fs::create_dir(launch.folder.path().join("images")).unwrap();
    let daemon = launch.start();
    fs::remove_dir_all(daemon.path("images")).unwrap();
    daemon
}

#[test]
fn a_stop_whose_save_fails_serves_on_and_no_guest_notices() {
    let mut daemon = with_a_lost_folder();
    daemon.run("add --socket-path other.sock --size 1M --device ram --save-on-exit other.raw");
    let mut other = Front::connect(&daemon.path("other.sock"));
    let others_model = Model::filled(&mut other, 2);
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    for count in 1..3 {
        let stop = || {
            daemon::signal(daemon.process.id(), Signal::TERM);
            eventually("it says why", || {
                daemon.log().matches("The daemon serves on").count() == count
            });
        };
        during(stop, || model.round(&mut front));
    }
    assert_contains(&daemon.refuses("remove disk --force"), "the disk is kept");
    others_model.check_all(&mut other);
    assert_eq!(other.reconnects, 0);
    drop(other);
    assert_contains(&daemon.refuses("stop"), "cannot save to");
    model.rounds(&mut front, 2);
    assert_eq!(front.reconnects, 0);

    fs::create_dir(daemon.path("images")).unwrap();
    daemon.run("stop");
    assert!(daemon.stop().success());
    let _next = daemon.finish().start();
    model.check_all(&mut front);
}

#[test]
fn stop_with_discard_ends_a_daemon_whose_save_fails() {
    let mut daemon = with_a_lost_folder();
    daemon.run("stop --discard");
    assert_eq!(daemon.stop().code(), Some(1));
    assert_contains(&daemon.log(), "cannot save to");
}

#[test]
fn the_end_of_a_connected_fd_takes_only_its_own_disk() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let launch =
        Launch::bare("--fd 0 --control control.sock --size 1M --device ram --save-on-exit image");
    let mut command = launch.command();
    command.stdin(OwnedFd::from(theirs));
    let daemon = launch.start_with(command);
    let profile = Profile::default();
    let mut first = Front::over(ours, profile, Memory::new(profile.memory)).started();
    first.write(0, &[7; 512]).unwrap();
    daemon.run("add --socket-path added.sock --size 1M --device ram");
    let mut front = Front::connect(&daemon.path("added.sock"));
    let model = Model::filled(&mut front, 1);
    drop(first);
    eventually("its disk is removed", || {
        daemon.disk()["name"] == "added" && daemon.status()["disks"][1].is_null()
    });
    assert_eq!(fs::read(daemon.path("image")).unwrap()[..512], [7; 512]);
    daemon.replace_child();
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}

#[test]
#[ignore = "slow"]
fn a_slow_load_holds_up_no_other_disk_and_follows_them_when_they_are_parked() {
    let daemon = Daemon::start("--size 1M --device sim:0");
    output_of(Command::new("mkfifo").arg(daemon.path("pipe")));
    let mut pipe = File::options().read(true).write(true).open(daemon.path("pipe")).unwrap();
    let mut add =
        daemon.subcommand("add --socket-path slow.sock --size 1M --device sim:0 --load pipe");
    let mut add = add.stdout(Stdio::null()).spawn().unwrap();
    // A pipe holds less than this, so the load has begun.
    pipe.write_all(&[7; 512 << 10]).unwrap();
    for command in ["limit --disk disk --max-iops 100", "park", "remove disk"] {
        let mut process = daemon.subcommand(command).stdout(Stdio::null()).spawn().unwrap();
        eventually(command, || process.try_wait().unwrap().is_some());
        assert!(process.wait().unwrap().success());
    }
    let twin = "add --socket-path twin.sock --name slow --size 1M --device ram";
    assert_contains(&daemon.refuses(twin), "a disk named 'slow' already");
    drop(pipe);
    assert!(add.wait().unwrap().success());
    assert_eq!(daemon.held_on("ram"), MIB);
    Front::connect(&daemon.path("slow.sock")).assert_holds(0, &[7; 512 << 10]);
}

#[test]
fn a_socket_whose_file_is_deleted_is_made_again() {
    let daemon = Daemon::start("--size 1M --device ram");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    for is_killed in [false, true] {
        fs::remove_file(daemon.socket()).unwrap();
        eventually("it is back", || {
            daemon.log().matches("is made again").count() > is_killed.into()
        });
        model.check_all(&mut front);
        if is_killed {
            daemon.replace_child();
        }
        front.reconnect();
        model.check_all(&mut front);
    }
    let socket = daemon.socket();
    let _folder = daemon.finish();
    assert!(!socket.exists());
}

#[test]
fn commands_that_queue_for_a_lock_when_a_restart_comes_are_carried_out() {
    let daemon = Daemon::start("--size 64M --device sim:0 --save-on-exit image");
    daemon.run("add --socket-path other.sock --size 1M --device ram");
    let before = daemon.traffic("transfers");
    daemon.fault("sim:0", "slow");
    let removal = daemon.send(r#"{"command": "remove", "disk": "disk"}"#);
    eventually("the save has begun", || daemon.traffic("transfers") > before);
    let threads = |name: &str| {
        let tasks = fs::read_dir(format!("/proc/{}/task", daemon.child())).unwrap().flatten();
        tasks
            .filter(|it| {
                fs::read_to_string(it.path().join("comm")).is_ok_and(|it| it.trim() == name)
            })
            .count()
    };
    let limit = daemon.send(r#"{"command": "limit", "disk": "other", "max-iops": 5}"#);
    let restart = daemon.send(r#"{"command": "restart"}"#);
    eventually("the restart waits for both", || threads("restart") == 1);
    daemon.fault("sim:0", "");
    for replies in [removal, limit, restart] {
        let last = replies.last().unwrap();
        assert!(last["ok"].is_object(), "{last}");
    }
}

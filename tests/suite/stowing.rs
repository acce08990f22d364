//! Where a SIGKILL may follow the signal, the disks that guests need wait in files for the next start.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::front::IOERR;
use crate::support::*;

/// A daemon that takes itself for a service, with a state folder apart from its runtime folder.
pub fn as_a_service(launch: Launch) -> Launch {
    let state = launch.folder.path().join("state");
    launch
        .variable("NOTIFY_SOCKET", "/nonexistent")
        .variable("STATE_DIRECTORY", state.to_str().unwrap())
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = |entry: fs::DirEntry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files_under(&entry.path()),
        kind => Vec::from_iter(kind.is_file().then(|| entry.path())),
    };
    entries.flat_map(files).collect()
}

pub fn stop_by_signal(mut daemon: Daemon) -> Launch {
    daemon::signal(daemon.parent(), Signal::TERM);
    assert!(daemon.await_exit().success());
    daemon.into_launch()
}

#[test]
#[ignore = "slow"]
fn every_kind_of_disk_comes_back_for_its_guest_and_goes_back_to_its_device() {
    let mut daemon = as_a_service(Launch::new("--size 8M --device sim:0 --device sim:1")).start();
    let added = [
        ("ram", "--device ram --wipe-on-disconnect"),
        ("swap", "--device sim:1 --thin --memory-limit 4M"),
        ("packed", "--device sim:0 --compress --memory-limit 4M --spill ram"),
        ("filed", "--device file:."),
        ("parked", "--device sim:2"),
    ];
    for (name, flags) in added.into_iter().chain([("idle", "--device ram")]) {
        daemon.run(&format!("add --socket-path {name}.sock --size 8M {flags}"));
    }
    daemon.run("park --disk parked");
    let connect = |name: &str| {
        let mut front = Front::with_queues(&daemon.path(&format!("{name}.sock")), 2);
        let mut model = Model::filled(&mut front, 1);
        model.bytes[..4096].copy_from_slice(&b"a guest's secret".repeat(256));
        front.write(0, &model.bytes[..4096]).unwrap();
        (front, model)
    };
    let mut guests: Vec<_> = added.iter().map(|it| it.0).chain(["disk"]).map(connect).collect();
    for round in 0..2 {
        let state = daemon.path("state");
        let launch = stop_by_signal(daemon);
        let kept = files_under(&state);
        assert!(kept.iter().map(|it| it.metadata().unwrap().len()).sum::<u64>() >= 48 * MIB);
        for file in kept {
            assert_eq!(file.metadata().unwrap().mode() & 0o077, 0);
            assert!(
                round > 0 || !String::from_utf8_lossy(&fs::read(file).unwrap()).contains("secret")
            );
        }

        daemon = launch.start();
        assert!(files_under(&state).is_empty());
        assert!(Stranger::boot(&daemon.socket()).is_kept_out());
        for (front, model) in &mut guests {
            model.check_all(front);
            model.rounds(front, 2);
        }
        eventually("the data is back", || {
            let disks = daemon.status()["disks"].take();
            let on_files = |disk: &&serde_json::Value| disk["parked-bytes"] != 0;
            disks.as_array().unwrap().iter().filter(on_files).map(|it| &it["name"]).eq(["parked"])
        });
        assert!(!daemon.path("idle.sock").exists());
        daemon.replace_child();
    }
    daemon.run("unpark");
    guests.iter_mut().for_each(|(front, model)| model.check_all(front));
    drop(guests);
    daemon.run("stop");
}

#[test]
fn nothing_is_written_for_no_guest_or_at_the_hosts_shutdown() {
    let daemon = as_a_service(Launch::new("--size 1M --device ram")).start();
    let state = daemon.path("state");
    Model::filled(&mut Front::connect(&daemon.socket()), 1);
    let daemon = stop_by_signal(daemon).start();
    assert!(!daemon.log().contains("taken up"));

    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1);
    daemon.send(r#"{"command": "expect-stop", "manner": "discard"}"#).last();
    let _launch = stop_by_signal(daemon);
    assert!(!state.exists());
}

#[test]
fn the_copy_goes_when_its_guest_or_its_key_has() {
    for is_rebooted in [false, true] {
        let daemon = as_a_service(Launch::new("--size 1M --device ram")).start();
        let (state, runtime) = (daemon.path("state"), daemon.own_folder());
        let mut guest = Stranger::boot(&daemon.socket());
        guest.front.write(0, &[7; 512]).unwrap();
        let launch = stop_by_signal(daemon);
        assert!(!files_under(&state).is_empty());
        if is_rebooted {
            fs::remove_dir_all(&runtime).unwrap();
            let daemon = launch.start();
            Front::connect(&daemon.socket()).assert_holds(0, &[0; 512]);
            assert!(files_under(&state).is_empty());
        } else {
            let mut sweep = Command::new(daemon::binary());
            sweep.args(["sweep", "--stowed"]).env("XDG_RUNTIME_DIR", launch.runtime.path());
            let mut sweep = sweep.env("STATE_DIRECTORY", &state).spawn().unwrap();
            guest.end_process();
            assert!(sweep.wait().unwrap().success());
            assert!(files_under(&state).is_empty() && files_under(&runtime).is_empty());
        }
    }
}

#[test]
fn a_disk_whose_image_cannot_be_saved_is_stowed_in_its_place() {
    let launch = as_a_service(Launch::new("--size 1M --device ram --save-on-exit images/disk"));
    let images = launch.folder.path().join("images");
    fs::create_dir(&images).unwrap();
    let daemon = launch.start();
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    fs::remove_dir_all(&images).unwrap();
    let launch = stop_by_signal(daemon);
    fs::create_dir(&images).unwrap();
    let _launch = stop_by_signal(launch.start());
    assert!(fs::read(images.join("disk")).unwrap() == model.bytes);
}

#[test]
fn a_daemon_that_cannot_stow_serves_on_until_its_guest_has_gone() {
    for is_the_runtime_folder in [false, true] {
        let mut daemon = as_a_service(Launch::new("--size 4M --device sim:0")).start();
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        let in_the_way =
            if is_the_runtime_folder { daemon.own_folder() } else { daemon.path("state") };
        let _ = fs::remove_dir_all(&in_the_way);
        fs::write(in_the_way, "").unwrap();
        daemon::signal(daemon.parent(), Signal::TERM);
        eventually("it says why", || daemon.log().contains("cannot put the disks away"));
        model.check_all(&mut front);
        eventually("the data is back", || daemon.held_on("sim:0") == 4 * MIB);
        drop(front);
        assert!(daemon.await_exit().success());
    }
}

#[test]
#[ignore = "slow"]
fn a_kill_at_any_point_of_a_stop_or_a_start_loses_nothing() {
    let mut daemon = as_a_service(Launch::new("--size 8M --device sim:0")).start();
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    let kill_a_child = |parent| {
        for (pid, _) in daemon::children_of(parent).iter().filter(|it| it.1 == "vram-serve") {
            // SAFETY: sending a signal touches no memory.
            unsafe { libc::kill(*pid as i32, libc::SIGKILL) };
        }
    };
    for delay in (0..12).map(|step| step * 30) {
        daemon::signal(daemon.parent(), Signal::TERM);
        pause(delay);
        kill_a_child(daemon.parent());
        daemon = daemon.into_launch().start();
        pause(delay / 10);
        kill_a_child(daemon.parent());
        model.check_all(&mut front);
        model.round(&mut front);
    }
}

#[test]
fn another_daemon_of_the_same_user_does_not_take_the_stow() {
    let daemon = as_a_service(Launch::new("--size 1M --device ram")).start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let launch = stop_by_signal(daemon);
    let runtime = launch.runtime.path().to_str().unwrap();
    let other = Launch::new("--size 1M --device ram").variable("XDG_RUNTIME_DIR", runtime).start();
    assert_eq!(front.snapshot().restore(&other.socket()).read(0, 512), Err(IOERR));
    let _daemon = launch.start();
    model.check_all(&mut front);
}

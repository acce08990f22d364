//! Saving and loading raw images.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::support::memory::Memory;
use crate::support::*;

#[test]
fn an_image_is_sparse_private_readable_by_qemu_and_loads_into_another_layout() {
    let daemon = Daemon::start("--device sim:0=10240512 --device ram=20M --stripe-size 64K");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::new(front.capacity(), 1);
    model.rounds(&mut front, 4);
    daemon.run("save disk.raw");
    let (path, file) = (daemon.path("disk.raw"), fs::metadata(daemon.path("disk.raw")).unwrap());
    assert!(fs::read(&path).unwrap() == model.bytes && file.blocks() * 512 < file.len() / 2);
    assert_eq!(file.mode() & 0o777, 0o600);
    output_of(
        Command::new("qemu-img")
            .args(["convert", "-O", "qcow2", "disk.raw", "disk.qcow2"])
            .current_dir(daemon.path("")),
    );
    let qcow2 = Launch::new(&format!("--load {}", daemon.path("disk.qcow2").display()));
    assert_contains(&qcow2.fails(), "convert it with `qemu-img convert -O raw");
    assert_contains(
        &Launch::new(&format!("--size 1M --load {}", path.display())).fails(),
        "and the disk only 1048576",
    );
    let copy = Daemon::start(&format!("--device sim:1 --thin --load {}", path.display()));
    model.check_all(&mut Front::connect(&copy.socket()));
}

#[test]
fn an_image_of_an_odd_length_is_padded_with_zeros() {
    let daemon = Launch::new("--device sim:0 --load odd.raw").file("odd.raw", [9; 700]).start();
    Front::connect(&daemon.socket()).assert_holds(0, &[&[9; 700][..], &[0; 324]].concat());
}

#[test]
fn a_save_under_writes_is_of_one_moment() {
    let daemon = Launch::new("--size 48M --device sim:0").start();
    let (mut front, mut count) = (Front::connect(&daemon.socket()), 0u64);
    // Write N goes to piece 5N mod 12, so the image must hold twelve consecutive numbers.
    let mut write = || {
        count += 1;
        front.write(count * 5 % 12 * 4 * MIB, &count.to_le_bytes().repeat(64)).unwrap();
    };
    (0..12).for_each(|_| write());
    daemon.fault("sim:0", "slow");
    during(|| daemon.run("save disk.raw"), write);
    let image = fs::read(daemon.path("disk.raw")).unwrap();
    let mut found: Vec<_> = image
        .chunks(4 << 20)
        .map(|piece| u64::from_le_bytes(piece[..8].try_into().unwrap()))
        .collect();
    found.sort();
    assert_eq!(found, (found[0]..found[0] + 12).collect::<Vec<_>>());
    assert!(count > found[11] + 1, "no write ran during the save");
}

#[test]
fn a_kill_or_a_full_file_system_leaves_the_old_image_and_the_disk() {
    let daemon = Launch::new("--size 48M --device sim:0").file("disk.raw", "old").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("sim:0", "slow");
    let files = || fs::read_dir(daemon.path("")).unwrap().count();
    let (before, mut saving) = (files(), daemon.send(r#"{"command": "save", "file": "disk.raw"}"#));
    saving.find(|line| line["progress"]["done"] != 0).unwrap();
    daemon.kill_child();
    daemon.fault("sim:0", "");
    assert!(saving.all(|line| line.get("ok").is_none()));
    assert_eq!((fs::read(daemon.path("disk.raw")).unwrap(), files()), (b"old".to_vec(), before));
    model.check_all(&mut front);

    // A small file system of the daemon's own, in a namespace of its own.
    let launch = Launch::new("--size 8M --device ram --save-on-exit small/disk.raw");
    let (inner, mut command) = (launch.command(), Command::new("unshare"));
    let script = r#"mkdir small && mount -t tmpfs -o size=1M none small && printf old >small/disk.raw && exec "$@""#;
    command
        .args(["--map-root-user", "--mount", "sh", "-c", script, "sh"])
        .arg(inner.get_program())
        .args(inner.get_args());
    command.current_dir(&launch.folder).env("VRAM_TEST", "dumpable");
    let mut daemon = launch.start_with(command);
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 2);
    assert_contains(&daemon.refuses("save small/disk.raw"), "No space left");
    assert_contains(&daemon.refuses("remove disk"), "the disk is kept");
    assert_eq!(fs::read(format!("/proc/{}/cwd/small/disk.raw", daemon.child())).unwrap(), b"old");
    model.check_all(&mut Front::connect(&daemon.socket()));
    assert_eq!(daemon.stop().code(), Some(1));
    assert_contains(&daemon.log(), "error: cannot save to");
}

#[test]
fn save_on_exit_keeps_a_disk_over_a_reboot() {
    let daemon = Daemon::start("--size 8M --device sim:0 --save-on-exit disk.raw");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    model.bytes[..4].copy_from_slice(b"QFI\xfb");
    front.write(0, &model.bytes[..512]).unwrap();
    let daemon = daemon.finish().start();
    model.check_all(&mut Front::connect(&daemon.socket()));
}

#[test]
fn a_signal_does_not_cancel_the_save_of_a_daemon_that_is_already_leaving() {
    let ((ours, theirs), profile) = (UnixStream::pair().unwrap(), Profile::default());
    let launch = Launch::bare("--fd 0 --size 48M --device sim:0 --save-on-exit disk.raw");
    let mut command = launch.command();
    command.stdin(OwnedFd::from(theirs));
    let mut daemon = launch.start_with(command);
    let mut front = Front::over(ours, profile, Memory::new(profile.memory)).started();
    let model = Model::filled(&mut front, 1);
    // The save begins within half a second, and then takes two.
    daemon.fault("sim:0", "slow");
    drop(front);
    pause(800);
    assert!(daemon.stop().success());
    assert!(fs::read(daemon.path("disk.raw")).unwrap() == model.bytes);
}

//! Saving and loading raw images.

mod users_files;

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::Signal;

use crate::support::front::{DATA, OUT};
use crate::support::memory::Memory;
use crate::support::ring::{indirect, readable};
use crate::support::*;

#[test]
#[ignore = "needs QEMU"]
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
    model.check_all(&mut Front::connect(&qcow2.start().socket()));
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
#[ignore = "needs root, to mount a small file system"]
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
    // The command would open the file itself, outside that namespace.
    let replies = daemon.send(r#"{"command": "save", "file": "small/disk.raw"}"#);
    assert_contains(&replies.last().unwrap().to_string(), "No space left");
    assert_contains(&daemon.refuses("remove disk"), "the disk is kept");
    assert_eq!(fs::read(format!("/proc/{}/cwd/small/disk.raw", daemon.child())).unwrap(), b"old");
    model.check_all(&mut Front::connect(&daemon.socket()));
    assert_contains(&daemon.refuses("stop"), "No space left");
    daemon.run("stop --discard");
    assert_eq!(daemon.await_exit().code(), Some(1));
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
    daemon.hang_a_copy("sim:0", || drop(front));
    // The save has begun, and takes two more seconds.
    daemon.fault("sim:0", "slow");
    assert!(daemon.stop().success());
    assert!(fs::read(daemon.path("disk.raw")).unwrap() == model.bytes);
}

const TAKEN: &str = "another disk is saved to that file already";

#[test]
fn a_file_is_saved_to_by_one_disk_only_whatever_it_is_called() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit disk.raw");
    fs::create_dir(daemon.path("s")).unwrap();
    symlink("../disk.raw", daemon.path("s/link")).unwrap();
    symlink(daemon.path(""), daemon.path("here")).unwrap();
    let assert_taken = |names: &[&str], daemon: &Daemon| {
        for name in names {
            let flags =
                format!("--size 1M --device ram --save-on-exit {}", daemon.path(name).display());
            assert_contains(&Launch::new(&flags).fails(), TAKEN);
            let add = format!("add --socket-path other.sock {flags}");
            assert_contains(&daemon.refuses(&add), "is saved to that file already");
        }
    };
    let names = ["disk.raw", "s/../disk.raw", "s/link", "here/disk.raw"];
    assert_taken(&names, &daemon);
    // The claim outlasts the file, and is held even while there is no serving process.
    daemon.run("save disk.raw");
    daemon.kill_child();
    assert_taken(&names, &daemon);

    daemon.run("add --socket-path beside.sock --size 1M --device ram --save-on-exit beside.raw");
    daemon.run("remove beside");
    daemon.run("add --socket-path again.sock --device ram --save-on-exit s/../beside.raw");

    let launch = daemon.finish();
    fs::hard_link(launch.folder.path().join("disk.raw"), launch.folder.path().join("s/hard"))
        .unwrap();
    let daemon = launch.start();
    let flags = format!("--device ram --save-on-exit {}", daemon.path("s/hard").display());
    assert_contains(&Launch::new(&flags).fails(), "it is in use");
}

#[test]
#[ignore = "needs QEMU"]
fn a_container_or_a_compressed_image_is_refused_with_a_command_that_works() {
    let folder = tempfile::tempdir().unwrap();
    let contents = random_bytes(1, MIB);
    fs::write(folder.path().join("source"), &contents).unwrap();
    let shell = |line: &str| output_of(Command::new("sh").args(["-c", line]).current_dir(&folder));
    let by_qemu =
        ["qcow", "qed", "vmdk", "vdi", "vhdx", "vpc", "vpc -o subformat=fixed", "parallels"];
    let by_qemu = by_qemu.map(|format| format!("qemu-img convert -O {format} source image"));
    let by_pipe = ["gzip", "xz", "xz --format=lzma"].map(|tool| format!("{tool} <source >image"));
    let load = format!("--device ram --load {}", folder.path().join("image").display());
    for make in by_qemu.iter().chain(&by_pipe) {
        shell(&format!("rm -f image disk.raw && {make}"));
        let message = Launch::new(&load).fails();
        shell(message.split('`').nth(1).expect(&message));
        assert!(fs::read(folder.path().join("disk.raw")).unwrap().starts_with(&contents), "{make}");
    }
    // It must not pass for a disk's own image and be overwritten, either.
    shell("rm image && qemu-img convert -O qcow2 source image && chmod 644 image");
    assert_contains(&Launch::new(&load.replace("--load", "--save-on-exit")).fails(), "qcow2");
}

#[test]
fn our_own_image_or_one_declared_raw_is_never_judged_by_its_bytes() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit exit.raw");
    let sector = [&b"QFI\xfb"[..], &[0; 508]].concat();
    Front::connect(&daemon.socket()).write(0, &sector).unwrap();
    daemon.run("save saved.raw");
    let folder = daemon.finish().folder;
    let launch = |flag: &str, name: &str| {
        Launch::new(&format!("--device ram {flag} {}", folder.path().join(name).display()))
    };
    let loads = |launch: Launch| Front::connect(&launch.start().socket()).assert_holds(0, &sector);
    loads(launch("--save-on-exit", "exit.raw"));
    loads(launch("--size 2M --load", "saved.raw"));

    // A copy has no mark, like an image of an earlier release.
    let copy = folder.path().join("copy.raw");
    fs::write(&copy, fs::read(folder.path().join("saved.raw")).unwrap()).unwrap();
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).unwrap();
    assert_contains(&launch("--load", "copy.raw").fails(), "or add --assume-raw");
    loads(launch("--assume-raw --load", "copy.raw"));
    loads(launch("--save-on-exit", "copy.raw"));

    // Overwriting a file keeps its mark.
    fs::remove_file(folder.path().join("saved.raw.guest")).unwrap();
    fs::write(folder.path().join("saved.raw"), &sector).unwrap();
    assert_contains(&launch("--load", "saved.raw").fails(), "it is a qcow2 image");
}

#[test]
fn an_image_loads_from_a_pipe_whose_size_is_given() {
    let contents = random_bytes(1, 5 * MIB + 100);
    let launch = |flags: &str| {
        let launch =
            Launch::new(&format!("--device sim:0 --load pipe {flags}")).hooks("short-timeouts");
        output_of(Command::new("mkfifo").arg("pipe").current_dir(&launch.folder));
        launch
    };
    let fed = |flags: &str| {
        let launch = launch(flags);
        let pipe = launch.folder.path().join("pipe");
        let contents = contents.clone();
        // A daemon that refuses the image does not read it to its end.
        std::thread::spawn(move || fs::File::create(pipe)?.write_all(&contents));
        launch
    };
    let daemon = fed("--size 6M").start();
    let mut padded = contents.clone();
    padded.resize(6 << 20, 0);
    Front::connect(&daemon.socket()).assert_holds(0, &padded);

    let from_input = Launch::new("--device ram --size 1M --load /dev/stdin");
    let (output, mut input) = std::io::pipe().unwrap();
    input.write_all(&[7; 512]).unwrap();
    drop(input);
    let mut command = from_input.command();
    command.stdin(output);
    Front::connect(&from_input.start_with(command).socket()).assert_holds(0, &[7; 512]);

    assert_contains(&fed("").fails(), "add --size");
    assert_contains(&fed("--size 5M").fails(), "it is longer than the disk's 5242880 bytes");
    assert_contains(&launch("--size 1M").fails(), "nothing came through it");
}

#[test]
fn an_image_that_shrinks_while_it_loads_is_an_error() {
    // One cut leaves the reader in what looks like a final hole, and one in a short read.
    for cut in [MIB, 47 * MIB + 4096] {
        let daemon = Launch::bare("--config disks.toml")
            .file("disks.toml", "control = 'control.sock'")
            .file("disk.raw", random_bytes(1, 48 * MIB))
            .file("sim:0", "slow")
            .start();
        let add = "add --socket-path disk.sock --device sim:0 --thin --load disk.raw";
        let message = std::thread::scope(|scope| {
            let adding = scope.spawn(|| daemon.refuses(add));
            eventually("it is loading", || daemon.traffic("staged-bytes") > 2 * MIB);
            fs::File::options()
                .write(true)
                .open(daemon.path("disk.raw"))
                .unwrap()
                .set_len(cut)
                .unwrap();
            daemon.fault("sim:0", "");
            adding.join().unwrap()
        });
        assert_contains(&message, "it changed while it was being read");
    }
}

#[test]
fn the_largest_thin_disk_is_saved_without_visiting_its_empty_pieces() {
    let daemon = Daemon::start("--size 4T --device ram --thin");
    Front::connect(&daemon.socket()).write(1 << 41, &[7; 512]).unwrap();
    let mut replies = daemon.send(r#"{"command": "save", "file": "disk.raw"}"#);
    assert_eq!(replies.next().unwrap()["progress"]["done"], (4 << 40) - 32 * MIB);
    assert_eq!(replies.last().unwrap()["ok"]["bytes"], 4u64 << 40);
    assert!(fs::metadata(daemon.path("disk.raw")).unwrap().blocks() < 64);
}

/// Kills the serving process in the midst of long writes, whose guest goes away with it. Returns
/// whether the image that is saved then has a sector that is part old and part new.
fn a_kill_tears_a_sector(daemon: &Daemon) -> bool {
    for _ in 0..50 {
        let mut front = Front::connect(&daemon.socket());
        let child = daemon.child();
        // Two writes of the whole disk take turns.
        let chains = [1, 2].map(|value| {
            let buffer = readable(DATA + value * 4 * MIB, 2 * MIB);
            front.memory.fill(buffer.address, buffer.len, value as u8);
            indirect(&front.memory, DATA + value * 4096, &front.chain(OUT, 0, &[buffer]))
        });
        for chain in chains.iter().cycle().take(250) {
            front.submit(0, &[*chain]);
        }
        front.wait(0);
        daemon::signal(child, Signal::STOP);
        drop(front);
        daemon::signal(child, Signal::KILL);
        eventually("a new process serves", || daemon.child() != child);
        daemon.run("save disk.raw");
        let image = fs::read(daemon.path("disk.raw")).unwrap();
        // Otherwise the kill fell between two writes, and shows nothing.
        if image.contains(&1) && image.contains(&2) {
            return image.chunks(512).any(|sector| sector.contains(&1) && sector.contains(&2));
        }
    }
    panic!("no kill fell within a write");
}

#[test]
#[ignore = "slow"]
fn a_kill_tears_no_sector_even_if_the_guest_never_returns() {
    let daemon = Daemon::start("--size 2M --device ram");
    assert!(!(0..5).any(|_| a_kill_tears_a_sector(&daemon)));
}

#[test]
fn control_without_the_journal_a_kill_tears_sectors() {
    let daemon = Launch::new("--size 2M --device ram").hooks("no-journal").start();
    assert!((0..30).any(|_| a_kill_tears_a_sector(&daemon)));
}

#[test]
fn a_disk_starts_with_the_size_that_it_was_saved_with() {
    let contents = random_bytes(1, 3 * MIB);
    let launch = Launch::new("--device sim:0=1M --device ram=1M --save-on-exit disk.raw");
    let daemon = launch.file("disk.raw", &contents).start();
    Front::connect(&daemon.socket()).assert_holds(0, &contents);
    assert_contains(&daemon.log(), "it starts with the 3 MiB that it was saved with");
}

#[test]
fn a_save_finds_whole_sectors_though_buffers_end_within_them() {
    let daemon = Daemon::start("--size 2M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    // Each buffer is long enough to be sent on its own, so a save can stop the write between two.
    let chains = [1, 2].map(|value| {
        let start = DATA + value * 4 * MIB;
        front.memory.fill(start, 4 * MIB, value as u8);
        let buffers: Vec<_> = (0..96).map(|at| readable(start + at * 32768, 16384 + 16)).collect();
        indirect(&front.memory, DATA + value * 4096, &front.chain(OUT, 0, &buffers))
    });
    let mut write_on = || {
        for chain in chains.iter().cycle().take(16) {
            front.submit(0, &[*chain]);
        }
        (0..16).for_each(|_| _ = front.wait(0));
        assert_eq!(front.status(), Ok(()));
    };
    for _ in 0..30 {
        during(|| daemon.run("save disk.raw"), &mut write_on);
        let image = fs::read(daemon.path("disk.raw")).unwrap();
        assert!(image.chunks(512).all(|sector| sector.iter().all(|&byte| byte == sector[0])));
    }
}

#[test]
fn a_silent_pipe_does_not_hold_up_a_daemon_that_is_told_to_stop() {
    let mut daemon = Daemon::start("--size 1M --device ram --save-on-exit disk.raw");
    output_of(Command::new("mkfifo").arg(daemon.path("pipe")));
    let disk = r#"{"socket-path": "other.sock", "size": "1M", "device": "ram", "load": "pipe"}"#;
    let replies = daemon.send(&format!(r#"{{"command": "add", "disk": {disk}}}"#));
    // This returns once the daemon has opened the other end.
    let _silent = fs::File::create(daemon.path("pipe")).unwrap();
    assert!(daemon.stop().success() && daemon.path("disk.raw").exists());
    assert_contains(&replies.last().unwrap().to_string(), "cannot load pipe: cancelled");
}

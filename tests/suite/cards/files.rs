//! The `file:` device.

mod encrypted;
mod preallocated;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use tempfile::TempDir;

use super::build_double;
use crate::support::front::{DATA, IOERR, OUT};
use crate::support::ring::readable;
use crate::support::*;

/// A folder on real storage, which the daemon's own may not be, and the device that names it.
fn storage() -> (TempDir, String) {
    let mut builder = tempfile::Builder::new();
    let folder = builder.prefix("Odd\"name").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let device = format!("file:{}", folder.path().display());
    (folder, device)
}

/// The files in `folder` that a process holds.
fn held_files(pid: u32, folder: &TempDir) -> Vec<File> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|it| it.unwrap().path());
    let inside = descriptors.filter(|fd| fs::read_link(fd).is_ok_and(|to| to.starts_with(folder)));
    inside.filter_map(|fd| File::open(fd).ok()).collect()
}

fn cached_bytes(file: &File) -> u64 {
    let len = file.metadata().unwrap().len() as usize;
    let mut pages = vec![0u8; len.div_ceil(4096)];
    // SAFETY: the mapping is our own, is never touched, and `pages` has a byte for each page.
    unsafe {
        let null = std::ptr::null_mut();
        let map = libc::mmap(null, len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_eq!(libc::mincore(map, len, pages.as_mut_ptr()), 0);
        libc::munmap(map, len);
    }
    4096 * pages.iter().filter(|&&page| page & 1 != 0).count() as u64
}

#[test]
fn files_are_unnamed_private_preallocated_and_not_cached() {
    let (folder, device) = storage();
    let daemon = Daemon::start(&format!("--size 32M --device {device}"));
    let files = held_files(daemon.child(), &folder);
    let preallocated =
        || files.iter().map(|file| file.metadata().unwrap().blocks() * 512).sum::<u64>();
    assert!(preallocated() >= 32 * MIB);
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let mut model = Model::filled(&mut front, 1);
    model.rounds(&mut front, 10);
    model.check_all(&mut front);
    assert!(preallocated() >= 32 * MIB, "discards gave space away");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    assert!(files.iter().all(|file| file.metadata().unwrap().mode() & 0o077 == 0));
    let cached: u64 = files.iter().map(cached_bytes).sum();
    assert!(cached <= 2 * MIB, "{cached} bytes are cached");
}

#[test]
fn a_disk_moves_to_files_and_back_and_survives_kills_there() {
    let (folder, device) = storage();
    let daemon = Daemon::start("--size 16M --device sim:0");
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::filled(&mut front, 1);
    during(|| daemon.run(&format!("move --from sim:0 --to {device}/")), || model.round(&mut front));
    assert_eq!(daemon.held_on(&device), 16 * MIB);
    during(|| daemon.replace_child(), || model.round(&mut front));
    // The data is in the descriptors, and needs no folder.
    fs::remove_dir(&folder).unwrap();
    daemon.replace_child();
    daemon.run("restart");
    model.check_all(&mut front);
    daemon.run(&format!("move --from {device} --to sim:0"));
    model.check_all(&mut front);
    for pid in [daemon.child(), daemon.process.id()] {
        eventually("the files are let go", || held_files(pid, &folder).is_empty());
    }
}

#[test]
fn a_thin_disk_spills_to_files() {
    let (_folder, device) = storage();
    let launch = Launch::new(&format!("--size 16M --thin --device sim:0 --spill {device}"));
    let daemon = launch.file("sim:0", format!("capacity={}", 9 * MIB)).start();
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1).check_all(&mut front);
    assert_eq!(daemon.held_on(&device), 8 * MIB);
}

#[test]
fn a_folder_that_is_missing_or_too_small_is_refused() {
    let (_folder, device) = storage();
    let refusal = |flags: String| Launch::new(&flags).fails();
    assert_contains(&refusal(format!("--size 4M --device {device}/no")), "No such file");
    assert_contains(&refusal("--size 4M --device file:/dev/null".into()), "it is not a folder");
    assert_contains(&refusal("--size 4M --device file:".into()), "file:DIR");
    assert_contains(&refusal(format!("--size 4T --device {device}")), "free, and 4 TiB is needed");
}

fn on_bad_storage(flags: &str, hooks: &str) -> Daemon {
    let launch = Launch::new(flags).hooks(hooks);
    let double = build_double(&launch, "tests/host/bad_storage.c", "storage.so", &[]);
    launch.variable("LD_PRELOAD", &double).start()
}

#[test]
fn a_write_that_the_storage_refuses_or_loses_is_an_error() {
    let (_folder, device) = storage();
    let flags = format!("--size 4M --device {device}");
    for (fault, why) in [("storage-full", "No space left"), ("storage-loses", "Input/output error")]
    {
        let daemon = on_bad_storage(&flags, "");
        let mut front = Front::connect(&daemon.socket());
        front.write(MIB, &[7; 512]).unwrap();
        daemon.fault(fault, "");
        assert_eq!(front.write(0, &[8; 512]), Err(IOERR));
        assert_contains(&daemon.run("status -v"), why);
        assert_eq!(daemon.status()["restarts"], 0);
        fs::remove_file(daemon.path(fault)).unwrap();
        daemon.run("restart");
        front.assert_holds(MIB, &[7; 512]);
    }
    let control = on_bad_storage(&flags, "no-write-back-check");
    let mut front = Front::connect(&control.socket());
    control.fault("storage-loses", "");
    front.write(0, &[8; 512]).unwrap();
    front.assert_holds(0, &[0; 512]);
}

#[test]
fn a_move_to_failing_storage_leaves_the_data_where_it_was() {
    let (_folder, device) = storage();
    let daemon = on_bad_storage("--size 8M --device sim:0 --pin never", "");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("storage-loses", "");
    assert_contains(&daemon.refuses(&format!("move --from sim:0 --to {device}")), "a write failed");
    assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    model.check_all(&mut front);
}

#[test]
#[ignore = "slow"]
fn storage_that_hangs_stalls_no_other_disk_and_ends_no_process() {
    let (_folder, device) = storage();
    let daemon = on_bad_storage(&format!("--size 4M --device {device}"), "short-timeouts");
    let mut stalled = Front::connect(&daemon.socket());
    stalled.write(MIB, &[7; 512]).unwrap();
    daemon.fault("storage-stalls", "");
    stalled.submit(0, &stalled.chain(OUT, 0, &[readable(DATA, 512)]));

    daemon.run("add --name other --socket-path other.sock --size 8M --device sim:0");
    let mut front = Front::connect(&daemon.path("other.sock"));
    let mut model = Model::filled(&mut front, 1);
    eventually("the storage is given up", || {
        model.round(&mut front);
        pause(200);
        daemon.run("status -v").contains("FAILED")
    });
    stalled.wait(0);
    assert_eq!(stalled.status(), Err(IOERR));
    assert_eq!(daemon.status()["restarts"], 0);
    model.check_all(&mut front);
    fs::remove_file(daemon.path("storage-stalls")).unwrap();
    daemon.run("restart");
    stalled.assert_holds(MIB, &[7; 512]);
}

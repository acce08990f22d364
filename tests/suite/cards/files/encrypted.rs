//! What the storage gets to see of a guest's data.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek};

use tempfile::TempDir;

use super::{held_files, storage};
use crate::support::front::{DISCARD, range};
use crate::support::*;
use crate::upgrade::{install, of_release};

/// Compression leaves a page's first bytes as they are, so this shows in a compressed disk too.
const SECRET: &[u8; 16] = b"a guest's secret";

/// Pages that start with the secret, and do not compress.
fn secrets(len: u64) -> Vec<u8> {
    let mut data = random_bytes(1, len);
    for page in data.chunks_mut(4096) {
        page[..SECRET.len()].copy_from_slice(SECRET);
    }
    data
}

fn contents(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

/// What is stored at the start of each 4 KiB of the daemon's files, unless that is zeros.
fn stored(pid: u32, folder: &TempDir) -> Vec<[u8; 16]> {
    let mut starts = Vec::new();
    for file in held_files(pid, folder) {
        starts.extend(contents(&file).chunks(4096).filter_map(|page| page.first_chunk().copied()));
    }
    starts.retain(|start| *start != [0; 16]);
    starts
}

#[track_caller]
fn assert_encrypted(pid: u32, folder: &TempDir, least: u64) {
    let starts = stored(pid, folder);
    assert!(!starts.contains(SECRET), "the secret is on the storage");
    let distinct = starts.iter().collect::<HashSet<_>>().len() as u64;
    assert!(distinct >= least / 4096, "only {distinct} pages look different");
}

#[test]
fn no_file_shows_a_guests_data_and_the_key_outlasts_kills_and_restarts() {
    for (flags, command) in [
        ("--device FILE", "status"),
        ("--device sim:0", "park --to FILE"),
        ("--device sim:0 --thin --spill FILE", "status"),
        ("--device sim:0 --compress --spill FILE", "status"),
    ] {
        let (folder, device) = storage();
        let launch = Launch::new(&format!("--size 4M {}", flags.replace("FILE", &device)));
        let fault = if flags.contains("--spill") { "capacity=1000000" } else { "" };
        let daemon = launch.file("sim:0", fault).start();
        let mut front = Front::connect(&daemon.socket());
        let mut data = secrets(MIB);
        front.write(0, &data).unwrap();
        daemon.run(&command.replace("FILE", &device));
        assert_encrypted(daemon.process.id(), &folder, MIB);

        front.zero(DISCARD, &range(8 * KIB, 8 * KIB, 0)).unwrap();
        data[8 << 10..16 << 10].fill(0);
        data.resize(2 << 20, 0);
        daemon.replace_child();
        daemon.run("restart");
        front.assert_holds(0, &data);
    }
}

#[test]
fn a_program_that_embeds_a_disk_encrypts_its_files_too() {
    let (folder, device) = storage();
    let sockets = tempfile::tempdir().unwrap();
    let socket = sockets.path().join("disk.sock");
    let builder = vhost_user_vram::Disk::builder(&socket).size(4 * MIB).device(&device);
    let _disk = builder.start().unwrap();
    let mut front = Front::connect(&socket);
    front.write(0, &secrets(MIB)).unwrap();
    assert_encrypted(std::process::id(), &folder, MIB);
    front.assert_holds(0, &secrets(MIB));
}

#[test]
fn the_key_is_in_locked_memory() {
    let (_folder, device) = storage();
    let daemon = Daemon::start("--size 4M --device ram");
    assert_eq!(daemon.proc_status("VmLck"), 0);
    daemon.run(&format!("move --from ram --to {device}"));
    assert!(daemon.proc_status("VmLck") > 0);
}

#[test]
#[ignore = "needs the earlier releases"]
fn an_upgrade_encrypts_the_files_of_the_last_release_and_overwrites_them() {
    for flags in ["--device FILE", "--device sim:0 --compress --memory-limit 4M --spill FILE"] {
        let (folder, device) = storage();
        let launch = Launch::new(&format!("--size 8M {}", flags.replace("FILE", &device)));
        let daemon = of_release(2, launch).start();
        let mut front = Front::connect(&daemon.socket());
        let mut data = secrets(8 * MIB);
        front.write(0, &data).unwrap();
        assert!(stored(daemon.process.id(), &folder).contains(SECRET));
        let mut old_files = held_files(daemon.process.id(), &folder);
        // The others are scratch space for testing the folder.
        old_files.retain(|file| file.metadata().unwrap().len() == 4 * MIB);

        install(&daemon::binary(), &daemon.path(""));
        daemon.run("restart");
        let mut round = 0;
        eventually("the old files are overwritten", || {
            round += 1;
            let page = &mut data[round * 4096 % (8 << 20)..][..4096];
            page[100] ^= 1;
            front.write(round as u64 * 4096 % (8 * MIB), page).unwrap();
            old_files.retain(|file| contents(file) != vec![0; 4 << 20]);
            old_files.is_empty()
        });
        assert_encrypted(daemon.process.id(), &folder, 4 * MIB);
        daemon.replace_child();
        front.assert_holds(0, &data);
    }
}

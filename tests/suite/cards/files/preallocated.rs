//! The room that is set aside for a swap disk, so that none of its writes can fail.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{held_files, storage};
use crate::support::front::{DISCARD, range};
use crate::support::*;

/// Each with the fault of its card.
const KINDS: [(&str, &str); 4] = [
    ("--thin --memory-limit 4M", ""),
    ("--thin", "capacity=5000000"),
    ("--compress --memory-limit 4M", ""),
    ("--compress --thin", "capacity=5000000"),
];

fn swap_disk((flags, fault): (&str, &str), more: &str) -> Launch {
    Launch::new(&format!("--name swap --size 8M --device sim:0 {flags} {more}"))
        .file("sim:0", fault)
}

/// The blocks that the file system has given to the daemon's files.
fn allocated(daemon: &Daemon, folder: &TempDir) -> u64 {
    let files = held_files(daemon.process.id(), folder);
    let metadata = files.iter().map(|file| file.metadata().unwrap());
    let by_inode: HashMap<_, _> = metadata.map(|it| (it.ino(), it.blocks() * 512)).collect();
    by_inode.values().sum()
}

/// Grows the disk, has `exhaust` take away what is not set aside, and then does all that might need
/// room. `check` is called between the steps.
fn no_write_fails(daemon: &Daemon, exhaust: impl FnOnce(), check: impl Fn()) {
    const SIZE: u64 = 12 * MIB;
    daemon.run("resize --size 12M");
    exhaust();
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &random_bytes(1, SIZE)).unwrap();
    front.zero(DISCARD, &range(0, SIZE, 0)).unwrap();
    eventually("the card's memory is returned", || daemon.held_on("sim:0") == 0);
    check();
    daemon.replace_child();
    daemon.run("restart");
    assert_eq!(daemon.disk()["can-run-out"], false);
    let data = random_bytes(2, SIZE);
    front.write(0, &data).unwrap();
    front.assert_holds(0, &data);
    assert_eq!(daemon.held_on("sim:0"), 4 * MIB);
    check();
}

#[test]
#[ignore = "slow"]
fn a_swap_disk_has_its_blocks_from_the_start_and_never_needs_another_file() {
    for kind in KINDS {
        let (folder, device) = storage();
        let daemon = swap_disk(kind, &format!("--spill {device}")).start();
        assert_contains(&daemon.log(), "No write can fail");
        assert!(allocated(&daemon, &folder) >= 8 * MIB, "{kind:?}");
        let check = || assert!(allocated(&daemon, &folder) >= 12 * MIB, "{kind:?}");
        no_write_fails(&daemon, || fs::remove_dir(&folder).unwrap(), check);
    }
}

struct Tmpfs<'a>(&'a Path);

impl<'a> Tmpfs<'a> {
    fn mount(folder: &'a Path) -> Self {
        output_of(
            Command::new("mount").args(["-t", "tmpfs", "-o", "size=48M", "test"]).arg(folder),
        );
        Self(folder)
    }

    fn fill(&self) {
        let mut filler = fs::File::options().create(true).append(true).open(self.0.join("filler"));
        let full = std::io::copy(&mut std::io::repeat(1), filler.as_mut().unwrap()).unwrap_err();
        assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
    }
}

impl Drop for Tmpfs<'_> {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn no_write_to_a_swap_disk_fails_while_another_program_takes_every_free_block() {
    for kind in KINDS {
        let (folder, device) = storage();
        let system = Tmpfs::mount(folder.path());
        let daemon = swap_disk(kind, &format!("--spill {device}")).start();
        no_write_fails(&daemon, || system.fill(), || system.fill());
        assert_contains(&daemon.refuses("resize --size 16M"), "cannot set 4 MiB aside");
        assert_eq!(
            (&daemon.disk()["size"], &daemon.disk()["can-run-out"]),
            (&(12 * MIB).into(), &false.into())
        );
    }
}

#[test]
fn a_swap_disk_that_spills_to_a_device_has_its_room_in_the_state_folder() {
    for kind in [KINDS[0], KINDS[2]] {
        let (folder, _) = storage();
        let launch = swap_disk(kind, "--spill sim:1").file("sim:1", "capacity=5000000");
        let daemon = launch.variable("STATE_DIRECTORY", folder.path().to_str().unwrap()).start();
        assert_eq!(daemon.held_on("sim:1"), 0);
        let check = || assert!(allocated(&daemon, &folder) >= 12 * MIB, "{kind:?}");
        no_write_fails(&daemon, || (), check);
        assert_eq!(daemon.held_on("sim:1"), 4 * MIB);
    }
}

#[test]
fn a_piece_that_returns_to_its_preallocated_file_finds_none_of_its_old_data() {
    let (_folder, device) = storage();
    let daemon = swap_disk(("--thin", "capacity=1000000"), &format!("--spill {device}")).start();
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 8192]).unwrap();
    daemon.run(&format!("move --from {device} --to ram"));
    front.zero(DISCARD, &range(0, 8192, 0)).unwrap();
    eventually("the piece is freed", || daemon.held_on("ram") == 0);
    front.write(0, &[8; 4096]).unwrap();
    assert_eq!(daemon.held_on(&device), 4 * MIB);
    front.assert_holds(0, &[[8; 4096], [0; 4096]].concat());
}

#[test]
fn a_swap_disk_whose_room_cannot_be_set_aside_is_refused_with_the_figures() {
    let (_folder, device) = storage();
    for kind in ["--thin", "--compress --thin"] {
        let flags = format!("--swap --size 4T --device sim:0 {kind} --spill {device}");
        let refusal = Launch::new(&flags).fails();
        for part in ["TiB aside on file:", "free, and ", "TiB is needed", "--spill file:DIR"] {
            assert_contains(&refusal, part);
        }
    }
}

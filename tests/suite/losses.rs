//! Memory that has lost its contents is never served, and what was wiped never comes back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::front::{DISCARD, IOERR, range};
use crate::support::*;

const PIECE: u64 = 4 * MIB;

/// How many of the disk's pieces are whole, give errors, and give wrong data.
fn census(front: &mut Front, model: &Model) -> [usize; 3] {
    let mut counts = [0; 3];
    for (offset, expected) in (0..).step_by(PIECE as usize).zip(model.bytes.chunks(PIECE as usize))
    {
        let verdict = match front.read(offset, PIECE) {
            Ok(found) if found == expected => 0,
            Ok(_) => 2,
            Err(_) => {
                // Its last sector is kept elsewhere, and is no less lost.
                assert_eq!(front.read(offset + PIECE - 512, 512), Err(IOERR));
                1
            }
        };
        counts[verdict] += 1;
    }
    counts
}

fn after_a_reset_of_every_third_allocation(hooks: &str) -> [usize; 3] {
    let daemon = Launch::new("--size 24M --device sim:0").hooks(hooks).start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("sim:0", "reset-wipes-every=3");
    daemon.run("restart");
    census(&mut front, &model)
}

#[test]
fn a_reset_that_spares_some_allocations_costs_exactly_the_others() {
    assert_eq!(after_a_reset_of_every_third_allocation(""), [4, 2, 0]);
}

#[test]
fn control_one_marker_for_a_device_serves_wiped_memory() {
    assert_eq!(after_a_reset_of_every_third_allocation("one-marker"), [4, 0, 2]);
}

/// The memory files that the parent holds, whose names contain `name`.
fn memory_files(daemon: &Daemon, name: &str) -> Vec<File> {
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap().flatten() {
        if fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().contains(name)) {
            files.push(File::options().read(true).write(true).open(entry.path()).unwrap());
        }
    }
    files
}

#[test]
fn memory_that_was_blanked_without_a_word_is_not_saved_moved_or_freed() {
    for command in ["save disk.raw", "move --from sim:0 --to ram", "discard"] {
        let daemon = Daemon::start("--size 4M --device sim:0 --thin");
        let mut front = Front::connect(&daemon.socket());
        front.write(0, &[7; 8192]).unwrap();
        let mut files = memory_files(&daemon, "vram-disk");
        files.retain(|file| file.metadata().unwrap().len() == PIECE);
        files[0].write_all_at(&vec![0; PIECE as usize], 0).unwrap();
        if command == "discard" {
            front.zero(DISCARD, &range(0, 512, 0)).unwrap();
        } else {
            daemon.refuses(command);
        }
        eventually("the loss is known", || front.read(4096, 512) == Err(IOERR));
        assert!(!daemon.path("disk.raw").exists());
    }
}

#[test]
#[ignore = "slow"]
fn the_ends_of_pieces_are_like_all_other_bytes() {
    // The last piece is shorter than what a reset marker displaces.
    let size = 2 * PIECE + 1024;
    for thin in ["", "--thin"] {
        let daemon = Daemon::start(&format!("--size {size} --device sim:0 {thin}"));
        let mut front = Front::connect(&daemon.socket());
        let mut model = Model::filled(&mut front, 1);
        let moves = ["move --from sim:0 --to sim:1", "park", "unpark"];
        for command in moves.into_iter().flat_map(|command| [command, "restart"]) {
            let write_across_an_end = || {
                let offset = model.rng.u64(1..3) * PIECE - model.rng.u64(1..12) * 512;
                let len = (model.rng.u64(1..12) * 512).min(size - offset);
                let bytes = random_bytes(model.rng.u64(..), len);
                front.write(offset, &bytes).unwrap();
                model.bytes[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
                front.assert_holds(PIECE - 8192, &model.bytes[PIECE as usize - 8192..][..16384]);
            };
            during(|| daemon.run(command), write_across_an_end);
            model.check_all(&mut front);
        }
        daemon.run("save disk.raw");
        assert!(fs::read(daemon.path("disk.raw")).unwrap() == model.bytes);

        drop(front);
        daemon.run("wipe");
        let mut tails = [1; 3 * 4096];
        memory_files(&daemon, "vram-tails")[0].read_exact_at(&mut tails, 0).unwrap();
        assert!(tails.iter().all(|&byte| byte == 0));
        daemon.run("restart");
        Model::new(size, 0).check_all(&mut Front::connect(&daemon.socket()));
    }
}

#[test]
fn a_wipe_blanks_the_healthy_stripes_and_gives_up_the_failed_ones_for_good() {
    const STRIPE: u64 = 512 * KIB;
    // The device fails before the wipe, or during it, and either stripe may be the one.
    for (failing, healthy, noticed) in [(0, 1, true), (1, 0, false)] {
        let daemon = Daemon::start("--size 16M --device sim:0 --device sim:1");
        let mut front = Front::connect(&daemon.socket());
        Model::filled(&mut front, 1);
        let device = format!("sim:{failing}");
        daemon.fault(&device, "error");
        if noticed {
            assert_eq!(front.read(failing * STRIPE, 512), Err(IOERR));
        }
        drop(front);
        daemon.run("wipe");
        daemon.fault(&device, "");

        let mut front = Front::connect(&daemon.socket());
        for restart in [false, true] {
            if restart {
                // The device works again, and still has the old contents.
                daemon.run("restart");
            }
            for row in 0..16 {
                front.assert_holds((2 * row + healthy) * STRIPE, &[0; STRIPE as usize]);
                assert_eq!(front.read((2 * row + failing) * STRIPE, 512), Err(IOERR));
            }
        }
        drop(front);
        daemon.run("wipe");
        Model::new(16 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
    }
}

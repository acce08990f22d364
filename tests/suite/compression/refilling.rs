//! Filling a disk from an image or a mirror: what a disk has held fits again.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use super::{await_compressors, figure, fill_up};
use crate::support::front::{DISCARD, IOERR, range};
use crate::support::mirror::{Link, Mirror, incoming, move_guest, receive_on};
use crate::support::pages::{PAGE, varied, with_noise};
use crate::support::*;

const SIZE: u64 = 24 * MIB;
/// A disk that is full at its limit, one whose card is full, and a thin one. Each with its card's fault.
const KINDS: [(&str, &str); 3] = [
    ("--compress --memory-limit 8M", ""),
    ("--compress", "capacity=9000000"),
    ("--thin --memory-limit 8M", ""),
];

fn launch((flags, fault): (&str, &str), more: &str) -> Launch {
    Launch::new(&format!("--size 24M --device sim:0 {flags} {more}")).file("sim:0", fault)
}

/// Writes mixed pages until the disk is full, and then small ones into whatever gaps are left.
/// Returns the disk's contents.
fn fill_to_the_brim(front: &mut Front) -> Vec<u8> {
    let mut data = varied(1, SIZE);
    let fitted = fill_up(front, &data) as usize;
    data[fitted..].fill(0);
    top_up(front, &mut data);
    data
}

/// Returns how many more pages the disk has taken.
fn top_up(front: &mut Front, data: &mut [u8]) -> usize {
    let blank = |(_, page): &(u64, &mut [u8])| **page == [0; PAGE as usize];
    let pages = (0..).step_by(PAGE as usize).zip(data.chunks_mut(PAGE as usize)).filter(blank);
    let mut taken = 0;
    for (offset, page) in pages {
        let small = with_noise(offset, PAGE, 1000);
        if front.write(offset, &small).is_err() {
            break;
        }
        page.copy_from_slice(&small);
        taken += 1;
    }
    taken
}

#[test]
#[ignore = "slow"]
fn a_full_disk_starts_from_its_image_however_often_it_is_filled_up_again() {
    for kind in KINDS {
        let mut daemon = launch(kind, "--save-on-exit image.raw").start();
        let mut data = fill_to_the_brim(&mut Front::connect(&daemon.socket()));
        for _ in 0..3 {
            daemon = daemon.finish().start();
            let mut front = Front::connect(&daemon.socket());
            front.assert_holds(0, &data);
            assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
            top_up(&mut front, &mut data);
        }
    }
}

#[test]
fn a_full_disk_is_mirrored_into_one_with_the_same_settings() {
    for kind in KINDS {
        let [source, destination] = [0; 2].map(|_| launch(kind, "--migratable").start());
        let mut guest = Front::connect(&source.socket());
        let data = fill_to_the_brim(&mut guest);
        let mut mirror = Mirror::between(&source, &destination).in_step();
        let mut arrived = incoming(&destination, &guest);
        move_guest(&mut guest, &mut arrived);
        drop(guest);
        mirror.succeeds();
        arrived.assert_holds(0, &data);
        assert_eq!(destination.held_on("sim:0"), 8 * MIB);
    }
}

#[test]
fn a_thin_destination_frees_what_was_discarded_before_it_runs_out() {
    let [source, destination] = [0; 2].map(|_| launch(KINDS[2], "--migratable").start());
    let mut guest = Front::connect(&source.socket());
    for offset in [0, 4 * MIB] {
        guest.write(offset, &[7; 4096]).unwrap();
    }
    let mut mirror = Mirror::over(Link::default(), &source, &receive_on(&destination)).in_step();
    // The discard and the write then arrive together.
    mirror.link.is_stalled.store(true, SeqCst);
    guest.zero(DISCARD, &range(0, PAGE, 0)).unwrap();
    eventually("the source has room", || source.held_on("sim:0") == 4 * MIB);
    guest.write(16 * MIB, &[8; 4096]).unwrap();
    let mut arrived = incoming(&destination, &guest);
    mirror.link.is_stalled.store(false, SeqCst);
    move_guest(&mut guest, &mut arrived);
    drop(guest);
    mirror.succeeds();
    arrived.assert_holds(16 * MIB, &[8; 4096]);
}

#[test]
fn what_a_load_leaves_in_ram_gives_the_guest_no_more_room_and_comes_home() {
    let mut data = random_bytes(1, 9 * MIB);
    let daemon = launch(KINDS[0], "--load image.raw").file("image.raw", &data).start();
    await_compressors(&daemon);
    daemon.replace_child();
    assert!(daemon.held_on("ram") > 0);
    let mut front = Front::connect(&daemon.socket());
    assert_eq!(front.write(20 * MIB, &with_noise(1, PAGE, 100)), Err(IOERR));
    data = random_bytes(2, 9 * MIB);
    front.write(0, &data).unwrap();

    front.zero(DISCARD, &range(0, 2 * MIB, 0)).unwrap();
    data[..2 << 20].fill(0);
    front.write(20 * MIB, &with_noise(1, PAGE, 100)).unwrap();
    eventually("the RAM is returned", || daemon.held_on("ram") == 0);
    front.assert_holds(0, &data);
    assert_eq!(front.write(12 * MIB, &random_bytes(3, 2 * MIB)), Err(IOERR));
}

#[test]
fn loading_a_sparse_image_costs_what_its_data_does() {
    const PAGES: u64 = 128;
    // With holes in the file, and with zeros that are written out.
    for (gap, has_holes) in [(2 * MIB, true), (64 * KIB, false)] {
        let launch = Launch::new("--compress --device sim:0 --load image.raw");
        let image = File::create(launch.folder.path().join("image.raw")).unwrap();
        image.set_len(PAGES * gap).unwrap();
        for offset in (0..PAGES).map(|number| number * gap) {
            let mut bytes = random_bytes(offset, PAGE);
            bytes.resize(if has_holes { PAGE } else { gap } as usize, 0);
            image.write_all_at(&bytes, offset).unwrap();
        }
        let daemon = launch.start();
        await_compressors(&daemon);
        let moved = daemon.traffic("staged-bytes");
        assert!(moved <= 4 * PAGES * PAGE, "{moved} bytes have gone to and from the device");
        let io = daemon.proc("io");
        let read: u64 = io.split_whitespace().nth(1).unwrap().parse().unwrap();
        assert!(!has_holes || read <= 4 * PAGES * PAGE, "{io}");
        assert_eq!(figure(&daemon, "stored-bytes"), PAGES * PAGE);
        let mut front = Front::connect(&daemon.socket());
        for offset in (0..PAGES).map(|number| number * gap) {
            front.assert_holds(offset, &[random_bytes(offset, PAGE), vec![0; 4096]].concat());
        }
    }
}

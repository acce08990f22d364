//! Resizing, starting parked, and being released.

use std::sync::Arc;

use super::parent::{Parent, blueprint, fill, read_all};
use crate::device::Spec;
use crate::records::RecordStore;
use crate::store::linear::{Placement, PlainVolume};
use crate::text::size::{GIB, MIB};
use crate::transfer::Pool;

/// The MiB on each device, and how many of them are parked.
fn held(volume: &PlainVolume) -> Vec<(String, u64, u64)> {
    let usage = volume.usage().into_iter();
    usage.map(|it| (it.device.to_string(), it.bytes / MIB, it.parked_bytes / MIB)).collect()
}

#[test]
fn a_kill_at_any_step_of_a_resize_leaves_the_old_disk_or_the_new() {
    for thin in [false, true] {
        let parent = Arc::new(Parent::default());
        let volume = parent.create(&blueprint(&["sim:0=1049088", "ram=2M"], thin));
        let mut contents = fill(&volume, 1);
        for more in [512, 5 * MIB + 1024] {
            let mut longer = contents.clone();
            longer.resize(contents.len() + more as usize, 0);
            parent.expect(&[&contents, &longer]);
            volume.resize(longer.len() as u64).unwrap();
            parent.expect(&[]);
            assert!(read_all(&volume) == longer);
            contents = fill(&volume, more);
            assert!(read_all(&parent.restore(RecordStore::default())) == contents);
        }
    }
}

#[test]
fn a_resize_that_fails_or_is_killed_leaves_no_memory_behind() {
    let parent = Arc::new(Parent::default());
    let volume = parent.create(&blueprint(&["sim:0=4M"], false));
    let before = parent.text();
    for (size, why) in [(MIB, "cannot shrink"), (5 * GIB, "is needed"), (5 * MIB + 1, "512-byte")] {
        assert!(format!("{:#}", volume.resize(size).unwrap_err()).contains(why));
    }
    volume.resize(4 * MIB).unwrap();

    // The parent refuses the second of the new pieces, and then goes on.
    parent.refuse(1..2);
    assert!(volume.resize(16 * MIB).is_err());
    assert_eq!((volume.size(), parent.text()), (4 * MIB, before.clone()));

    // It hears nothing more after two of them.
    parent.refuse(2..usize::MAX);
    assert!(volume.resize(16 * MIB).is_err());
    assert!(parent.text().contains("piece/2"));
    parent.refuse(0..0);
    parent.restore(RecordStore::new(parent.clone())).finish_takeover().unwrap();
    assert_eq!(parent.text(), before);
}

#[test]
fn a_disk_that_starts_and_grows_parked_opens_no_gpu_until_it_is_unparked() {
    let pool = Arc::new(Pool::default());
    let mut blueprint = blueprint(&["sim:0=4M", "ram=2M"], false);
    blueprint.parked_on = Some(Spec::RAM);
    let volume = PlainVolume::create(&blueprint, &pool, RecordStore::default()).unwrap();
    volume.resize(18 * MIB).unwrap();
    let contents = fill(&volume, 1);
    assert_eq!(held(&volume), [("ram".into(), 18, 12)]);
    assert!(!pool.is_open(&"sim:0".parse().unwrap()));

    let unpark = |at: &Placement, _: &_| at.parked_from.clone().map(Placement::from);
    assert_eq!(PlainVolume::check_relocation([&volume], &unpark).unwrap().bytes, 12 * MIB);
    volume.relocate(&unpark, &|_, _| true).unwrap();
    assert_eq!(held(&volume), [("sim:0".into(), 12, 0), ("ram".into(), 6, 0)]);
    assert!(read_all(&volume) == contents);
}

#[test]
fn tails_keep_their_bytes_when_their_file_grows() {
    let parent = Arc::new(Parent::default());
    let volume = parent.create(&blueprint(&["sim:0=4M"], true));
    volume.resize(64 * GIB).unwrap();
    let pieces = [0, 2000, 300];
    let end_of = |volume: &PlainVolume, index: usize, bytes: &mut [u8], write: bool| {
        let backing = volume.tiers.piece(index).backing.snapshot().unwrap();
        let memory = backing.live().unwrap();
        let offset = memory.len() - bytes.len();
        if write { memory.write(offset, bytes) } else { memory.read(offset, bytes) }.unwrap();
    };
    for (value, index) in (1..).zip(pieces) {
        volume.grow(index).unwrap();
        end_of(&volume, index, &mut [value; 8192], true);
    }
    for volume in [&volume, &parent.restore(RecordStore::default())] {
        for (value, index) in (1..).zip(pieces) {
            let mut found = [0; 8192];
            end_of(volume, index, &mut found, false);
            assert!(found == [value; 8192]);
        }
    }
}

#[test]
fn a_released_volume_writes_no_record_and_no_image() {
    let parent = Arc::new(Parent::default());
    let volume = parent.create(&blueprint(&["sim:0=4M"], true));
    volume.release();
    volume.interrupt();
    let before = parent.text();
    assert_eq!(volume.relocate(&|_, _| Some(Spec::RAM.into()), &|_, _| true).unwrap(), 0);
    assert!(volume.resize(8 * MIB).is_err() && volume.wipe().is_err());
    assert!(volume.save_to(&tempfile::tempfile().unwrap(), &|_, _| true).is_err());
    assert_eq!(parent.text(), before);
}
